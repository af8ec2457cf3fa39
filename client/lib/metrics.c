/* The daemon's status in Prometheus' text format, version 0.0.4. */
#include "client/lib/metrics.h"

#include <string.h>

/* A name that ends in "_total" is a counter's. */
static void declare(FILE *out, const char *name, const char *help) {
    fprintf(out, "# HELP kmoe_%s %s\n# TYPE kmoe_%s %s\n", name, help, name,
            strstr(name, "_total") ? "counter" : "gauge");
}

static void print_one(FILE *out, const char *name, const char *help, double value) {
    declare(out, name, help);
    fprintf(out, "kmoe_%s %.15g\n", name, value);
}

static void print_label(FILE *out, const char *before, const char *text) {
    fprintf(out, "%s=\"", before);
    for (; *text; text++) fprintf(out, strchr("\\\"\n", *text) ? "\\%c" : "%c", *text == '\n' ? 'n' : *text);
    fputc('"', out);
}

static void print_memory(const Kmoe__Status *status, FILE *out) {
    declare(out, "device_bytes", "Memory that the plan takes on a device, by use.");
    for (size_t i = 0; i < status->n_devices; i++) {
        const Kmoe__Device *device = status->devices[i];
        const uint64_t bytes[] = {device->weight_bytes, device->cache_bytes, device->other_bytes};
        for (int use = 0; use < 3; use++) {
            print_label(out, "kmoe_device_bytes{device", device->name);
            fprintf(out, ",use=\"%s\"} %.15g\n", (const char *[]){"weights", "cache", "other"}[use],
                    (double)bytes[use]);
        }
    }
    declare(out, "node_weight_bytes", "Weights on a NUMA node.");
    for (size_t i = 0; i < status->n_nodes; i++)
        fprintf(out, "kmoe_node_weight_bytes{node=\"%u\"} %.15g\n", status->nodes[i]->id,
                (double)status->nodes[i]->weight_bytes);
}

static void print_work(const Kmoe__Queue *queue, const Kmoe__Rates *rates, FILE *out) {
    print_one(out, "requests_running", "Requests that hold pages of the KV cache.", queue->running);
    print_one(out, "requests_waiting", "Requests in the queue.", queue->waiting);
    print_one(out, "requests_finished_total", "Requests that have ended in any way.", (double)queue->finished);
    print_one(out, "preemptions_total", "Times that a request gave way to others.", (double)queue->preemptions);
    print_one(out, "passes_total", "Forward passes.", (double)rates->passes);
    print_one(out, "prefill_tokens_total", "Prompt tokens that were computed.", (double)rates->prefill_tokens);
    print_one(out, "prefill_seconds_total", "Time spent on them.", rates->prefill_seconds);
    print_one(out, "cached_tokens_total", "Prompt tokens that were found in the prefix cache.",
              (double)rates->cached_tokens);
    print_one(out, "decode_tokens_total", "Reply tokens after each reply's first.", (double)rates->decode_tokens);
    print_one(out, "decode_seconds_total", "Time spent on them.", rates->decode_seconds);
    print_one(out, "drafted_tokens_total", "Draft tokens that were tried.", (double)rates->drafted_tokens);
    print_one(out, "accepted_tokens_total", "Draft tokens that were right.", (double)rates->accepted_tokens);
}

static void print_expert_cache(const Kmoe__ExpertCache *cache, FILE *out) {
    print_one(out, "expert_cache_experts", "Experts that are cached in VRAM now.", (double)cache->experts);
    print_one(out, "expert_cache_slots", "Experts that it has room for while no request runs.", (double)cache->slots);
    print_one(out, "expert_cache_hits_total", "Uses of an expert in decode that found it cached.", (double)cache->hits);
    print_one(out, "expert_cache_misses_total", "Those that read it from RAM.", (double)cache->misses);
    print_one(out, "expert_cache_link_misses_total", "Misses that a GPU read over its link.",
              (double)cache->link_misses);
    print_one(out, "expert_cache_uploads_total", "Experts that were copied to it from RAM.", (double)cache->uploads);
    print_one(out, "expert_cache_kept_total", "Experts that it took from those streamed for a prompt.",
              (double)cache->kept);
}

static void print_disk(const Kmoe__Disk *disk, FILE *out) {
    print_one(out, "disk_hits_total", "Experts on disk that a pass found in memory.", (double)disk->hits);
    print_one(out, "disk_misses_total", "Those that were read for it.", (double)disk->misses);
    print_one(out, "disk_read_bytes_total", "Bytes read for experts.", (double)disk->read_bytes);
    print_one(out, "disk_wait_seconds_total", "Time with nothing to compute until a read ended.", disk->wait_seconds);
    print_one(out, "disk_failures_total", "Passes that failed on a read.", (double)disk->failures);
}

static void print_tiers(const Kmoe__Cache *cache, FILE *out) {
    print_one(out, "cache_ram_bytes", "KV pages and recurrent states in the RAM tier.", (double)cache->ram_bytes);
    print_one(out, "cache_ram_max_bytes", "Its limit, --cache-ram.", (double)cache->max_ram_bytes);
    print_one(out, "cache_ram_restored_tokens_total", "Tokens whose pages were restored from it.",
              (double)cache->tokens_from_ram);
    print_one(out, "cache_folder_restored_tokens_total", "Tokens whose pages were restored from --cache-dir.",
              (double)cache->tokens_from_folder);
}

static void print_cache_folder(const Kmoe__CacheFolder *folder, FILE *out) {
    print_one(out, "cache_folder_records", "KV pages and recurrent states in --cache-dir.", (double)folder->records);
    print_one(out, "cache_folder_bytes", "Their size.", (double)folder->bytes);
    print_one(out, "cache_folder_max_bytes", "Its limit, --cache-disk.", (double)folder->max_bytes);
    print_one(out, "cache_folder_read_bytes_total", "Bytes restored from it.", (double)folder->read_bytes);
    print_one(out, "cache_folder_written_bytes_total", "Bytes written to it.", (double)folder->written_bytes);
    print_one(out, "cache_folder_damaged_records_total", "Records that were unreadable, or not as they were written.",
              (double)folder->damaged_records);
    print_one(out, "cache_folder_failed_writes_total", "Records that could not be written, as on a full disk.",
              (double)folder->failed_writes);
}

static void print_ngram_table(const Kmoe__NgramTable *table, FILE *out) {
    print_one(out, "ngram_needed_rows_total", "Rows that tokens needed of an n-gram table on disk.",
              (double)table->needed_rows);
    print_one(out, "ngram_read_rows_total", "Rows that were read from it.", (double)table->read_rows);
    print_one(out, "ngram_wait_seconds_total", "Time spent waiting for those.", table->wait_seconds);
    print_one(out, "ngram_failures_total", "Passes that failed on a read of a row.", (double)table->failures);
}

static void print_hosts(const Kmoe__Status *status, FILE *out) {
    static const char *const names[][2] = {{"host_exchanges_total", "Requests to another host, each for one layer."},
                                           {"host_bytes_total", "Their bytes, and those of its answers."},
                                           {"host_wait_seconds_total", "Time spent waiting for those."}};
    for (int m = 0; m < 3; m++) {
        declare(out, names[m][0], names[m][1]);
        for (size_t i = 0; i < status->n_hosts; i++) {
            const Kmoe__Host *host = status->hosts[i];
            double values[] = {(double)host->exchanges, (double)(host->sent_bytes + host->received_bytes),
                               host->wait_seconds};
            fprintf(out, "kmoe_%s{rank=\"%u\"} %.15g\n", names[m][0], host->rank, values[m]);
        }
    }
}

void metrics_print(const Kmoe__Status *status, FILE *out) {
    declare(out, "info", "The daemon's version and model.");
    print_label(out, "kmoe_info{version", status->daemon_version);
    print_label(out, ",model", status->model ? status->model->name : "");
    fputs("} 1\n", out);
    print_one(out, "ready", "1 once the model is loaded, unless the daemon has a fault.",
              status->state == KMOE__STATUS__STATE__READY && !*status->fault);
    print_one(out, "uptime_seconds", "Time since the daemon started.", status->uptime_seconds);
    print_one(out, "resident_bytes", "The daemon's resident memory.", (double)status->resident_bytes);
    if (status->load) {
        print_one(out, "loaded_bytes", "Bytes that have been read from the model's files.",
                  (double)status->load->done_bytes);
        print_one(out, "load_bytes", "Bytes that are to be read in all.", (double)status->load->total_bytes);
    }
    if (status->cache) {
        print_one(out, "cache_tokens", "Tokens that the KV cache holds.", (double)status->cache->total_tokens);
        print_one(out, "cache_used_tokens", "Those in use by running requests.", (double)status->cache->used_tokens);
        print_one(out, "cache_kept_tokens", "Those kept as prefixes for later requests.",
                  (double)status->cache->kept_tokens);
        print_tiers(status->cache, out);
    }
    if (status->cache_folder) print_cache_folder(status->cache_folder, out);
    if (status->n_devices) print_memory(status, out);
    if (status->expert_cache) print_expert_cache(status->expert_cache, out);
    if (status->disk) print_disk(status->disk, out);
    if (status->ngram_table) print_ngram_table(status->ngram_table, out);
    if (status->n_hosts) print_hosts(status, out);
    if (status->queue && status->rates) print_work(status->queue, status->rates, out);
}
