/* The daemon's status, for people. */
#include "client/cli/status_text.h"

#include <inttypes.h>
#include <stdio.h>

#include "proto/support/size.h"

#define SIZE_TEXT(bytes) size_format((int64_t)(bytes)).text

static void print_state(const Kmoe__Status *status) {
    const Kmoe__Load *load = status->load;
    printf("daemon   kmoed %s, pid %u, up %.0f s\n", status->daemon_version, status->pid, status->uptime_seconds);
    if (status->state == KMOE__STATUS__STATE__READY) {
        printf("state    %s%s", *status->fault ? "failing" : "ready", status->vocab_only ? " (vocabulary only)" : "");
        if (load && load->adopted) printf(", with the weights of an earlier daemon");
        if (load && load->total_bytes) printf(", loaded %s in %.1f s", SIZE_TEXT(load->total_bytes), load->seconds);
    } else if (load && load->done_bytes && load->seconds > 0) {
        double rate = (double)load->done_bytes / load->seconds;
        printf("state    loading, %s of %s at %s/s, %.0f s left", SIZE_TEXT(load->done_bytes),
               SIZE_TEXT(load->total_bytes), SIZE_TEXT(rate), (double)(load->total_bytes - load->done_bytes) / rate);
    } else {
        printf("state    %s", status->state == KMOE__STATUS__STATE__LOADING ? "loading" : "starting");
    }
    putchar('\n');
    if (*status->fault) printf("fault    %s\n", status->fault);
}

static void print_model(const Kmoe__Model *model) {
    printf("model    %s", model->name);
    if (model->layers) printf(": %s, %u layers", model->family, model->layers);
    if (model->experts) printf(", %u of %u experts a token", model->experts_per_token, model->experts);
    printf("%s\n         %s\n", *model->tokenizer_hash ? "" : ", no tokenizer", model->path);
}

static void print_kernels(const Kmoe__Kernels *kernels) {
    printf("kernels  %s, threads: %u, shards: %u, GPUs: %u%s", kernels->cpu, kernels->threads, kernels->shards,
           kernels->gpus, kernels->graphs ? ", CUDA graphs" : "");
    if (kernels->deferred_experts) printf(", deferred experts: %u", kernels->deferred_experts);
    putchar('\n');
    if (*kernels->draft_model) printf("drafter  %s\n", kernels->draft_model);
}

static void print_rate(const char *phase, uint64_t tokens, double seconds) {
    if (tokens && seconds > 0)
        printf("%-8s %.1f tokens/s over %" PRIu64 " tokens\n", phase, (double)tokens / seconds, tokens);
}

void status_print_memory(const Kmoe__Status *status) {
    if (!status->n_devices) return;
    printf("memory   %s resident; weights:", SIZE_TEXT(status->resident_bytes));
    for (size_t i = 0; i < status->n_nodes; i++)
        printf("%s %s on node %u", i ? "," : "", SIZE_TEXT(status->nodes[i]->weight_bytes), status->nodes[i]->id);
    putchar('\n');
    printf("\n%9s %9s %10s %10s %10s %10s %12s  %s\n", "attention", "experts", "weights", "KV cache", "other", "supply",
           "read a token", "device");
    for (size_t i = 0; i < status->n_devices; i++) {
        const Kmoe__Device *device = status->devices[i];
        printf("%9u %9" PRIu64 " %10s %10s %10s %10s %12s  %s\n", device->attention_layers, device->experts,
               SIZE_TEXT(device->weight_bytes), SIZE_TEXT(device->cache_bytes), SIZE_TEXT(device->other_bytes),
               SIZE_TEXT(device->supply_bytes), SIZE_TEXT(device->read_bytes_per_token), device->name);
    }
}

void status_print_summary(const Kmoe__Status *status) {
    const Kmoe__Cache *cache = status->cache;
    print_state(status);
    if (status->model) print_model(status->model);
    if (status->kernels) print_kernels(status->kernels);
    if (status->queue)
        printf("queue    %u running, %u waiting, %" PRIu64 " finished, %" PRIu64 " preempted\n", status->queue->running,
               status->queue->waiting, status->queue->finished, status->queue->preemptions);
    if (cache)
        printf("KV cache %" PRIu64 " of %" PRIu64 " tokens in use, in %s; context length %u, chunk %u\n",
               cache->used_tokens, cache->total_tokens, cache->type, cache->context, cache->chunk);
    if (cache && status->rates)
        printf("prefixes %" PRIu64 " tokens cached, %" PRIu64 " reused\n", cache->kept_tokens,
               status->rates->cached_tokens);
    if (cache && cache->max_ram_bytes)
        printf("RAM tier %s of %s, %" PRIu64 " tokens restored\n", SIZE_TEXT(cache->ram_bytes),
               SIZE_TEXT(cache->max_ram_bytes), cache->tokens_from_ram);
}

static double percent(uint64_t part, uint64_t whole) {
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

static void print_expert_cache(const Kmoe__ExpertCache *now, const Kmoe__ExpertCache *before) {
    uint64_t hits = now->hits - before->hits, misses = now->misses - before->misses;
    printf("experts  %" PRIu64 " cached in VRAM, of %" PRIu64 " slots, %s\n", now->experts, now->slots,
           now->follows_routing ? "by recent routing" : "as planned");
    printf("         %" PRIu64 " hits (%.0f%%), %" PRIu64 " misses (%.0f%% over the link), %" PRIu64
           " uploads, %" PRIu64 " from prompts\n",
           hits, percent(hits, hits + misses), misses, percent(now->link_misses - before->link_misses, misses),
           now->uploads - before->uploads, now->kept - before->kept);
}

static void print_disk(const Kmoe__Disk *now, const Kmoe__Disk *before) {
    uint64_t hits = now->hits - before->hits, misses = now->misses - before->misses;
    printf("disk     %" PRIu64 " experts, %s, through an expert cache of %s", now->experts,
           SIZE_TEXT(now->weight_bytes), SIZE_TEXT(now->cache_bytes));
    if (now->failures) printf("; %" PRIu64 " passes failed", now->failures);
    printf("\n         %" PRIu64 " hits (%.0f%%), %" PRIu64 " reads (%.0f%% ahead) of %s, waited %.1f s\n", hits,
           percent(hits, hits + misses), misses, percent(now->good_guesses - before->good_guesses, misses),
           SIZE_TEXT(now->read_bytes - before->read_bytes), now->wait_seconds - before->wait_seconds);
}

static void print_ngram_table(const Kmoe__NgramTable *now, const Kmoe__NgramTable *before) {
    printf("n-grams  a table of %s %s", SIZE_TEXT(now->bytes), now->in_ram ? "in RAM" : "on disk");
    if (!now->in_ram)
        printf(": %" PRIu64 " rows needed, %" PRIu64 " read, waited %.1f s", now->needed_rows - before->needed_rows,
               now->read_rows - before->read_rows, now->wait_seconds - before->wait_seconds);
    if (now->failures) printf("; %" PRIu64 " passes failed", now->failures);
    putchar('\n');
}

static void print_host(const Kmoe__Host *now, const Kmoe__Host *before) {
    printf("host %-3u %s: %" PRIu64 " experts, %s; %" PRIu64 " exchanges, %s out and %s in, waited %.1f s\n", now->rank,
           now->name, now->experts, SIZE_TEXT(now->weight_bytes), now->exchanges - before->exchanges,
           SIZE_TEXT(now->sent_bytes - before->sent_bytes), SIZE_TEXT(now->received_bytes - before->received_bytes),
           now->wait_seconds - before->wait_seconds);
}

void status_print_cache_folder(const Kmoe__CacheFolder *now, const Kmoe__CacheFolder *before) {
    printf("folder   %s: %" PRIu64 " records, %s of %s\n         %s restored, %s written", now->path, now->records,
           SIZE_TEXT(now->bytes), SIZE_TEXT(now->max_bytes),
           SIZE_TEXT(now->read_bytes - (before ? before->read_bytes : 0)),
           SIZE_TEXT(now->written_bytes - (before ? before->written_bytes : 0)));
    if (now->damaged_records) printf("; %" PRIu64 " records were damaged", now->damaged_records);
    if (now->failed_writes) printf("; %" PRIu64 " writes failed", now->failed_writes);
    putchar('\n');
}

void status_print_elsewhere(const Kmoe__Status *now, const Kmoe__Status *before) {
    if (now->cache_folder) status_print_cache_folder(now->cache_folder, before ? before->cache_folder : NULL);
    if (now->expert_cache)
        print_expert_cache(now->expert_cache, before && before->expert_cache
                                                  ? before->expert_cache
                                                  : &(Kmoe__ExpertCache)KMOE__EXPERT_CACHE__INIT);
    if (now->disk) print_disk(now->disk, before && before->disk ? before->disk : &(Kmoe__Disk)KMOE__DISK__INIT);
    if (now->ngram_table)
        print_ngram_table(now->ngram_table, before && before->ngram_table ? before->ngram_table
                                                                          : &(Kmoe__NgramTable)KMOE__NGRAM_TABLE__INIT);
    for (size_t i = 0; i < now->n_hosts; i++)
        print_host(now->hosts[i], before && i < before->n_hosts ? before->hosts[i] : &(Kmoe__Host)KMOE__HOST__INIT);
}

void status_print_totals(const Kmoe__Status *status) {
    const Kmoe__Rates *rates = status->rates;
    if (!rates || !status->kernels) return;
    print_rate("prefill", rates->prefill_tokens, rates->prefill_seconds);
    print_rate("decode", rates->decode_tokens, rates->decode_seconds);
    printf("drafts   %s: %" PRIu64 " tried, %" PRIu64 " accepted\n", status->kernels->speculation,
           rates->drafted_tokens, rates->accepted_tokens);
}
