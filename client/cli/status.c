/* kmoe status and kmoe wait. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/command.h"
#include "client/lib/connection.h"
#include "proto/support/size.h"

#define SIZE_TEXT(bytes) size_format((int64_t)(bytes)).text

static void print_state(const Kmoe__Status *status) {
    const Kmoe__Load *load = status->load;
    printf("daemon   kmoed %s, pid %u, up %.0f s\n", status->daemon_version, status->pid, status->uptime_seconds);
    if (status->state == KMOE__STATUS__STATE__READY) {
        printf("state    ready%s", status->vocab_only ? " (vocabulary only)" : "");
        if (load) printf(", loaded %s in %.1f s", SIZE_TEXT(load->total_bytes), load->seconds);
    } else if (load && load->done_bytes && load->seconds > 0) {
        double rate = (double)load->done_bytes / load->seconds;
        printf("state    loading, %s of %s at %s/s, %.0f s left", SIZE_TEXT(load->done_bytes),
               SIZE_TEXT(load->total_bytes), SIZE_TEXT(rate), (double)(load->total_bytes - load->done_bytes) / rate);
    } else {
        printf("state    %s", status->state == KMOE__STATUS__STATE__LOADING ? "loading" : "starting");
    }
    putchar('\n');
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
}

static void print_rate(const char *phase, uint64_t tokens, double seconds) {
    if (tokens && seconds > 0)
        printf("%-8s %.1f tokens/s over %" PRIu64 " tokens\n", phase, (double)tokens / seconds, tokens);
}

static void print_devices(const Kmoe__Status *status) {
    printf("\n%9s %9s %10s %10s %10s %10s %12s  %s\n", "attention", "experts", "weights", "cache", "other", "supply",
           "read a token", "device");
    for (size_t i = 0; i < status->n_devices; i++) {
        const Kmoe__Device *device = status->devices[i];
        printf("%9u %9" PRIu64 " %10s %10s %10s %10s %12s  %s\n", device->attention_layers, device->experts,
               SIZE_TEXT(device->weight_bytes), SIZE_TEXT(device->cache_bytes), SIZE_TEXT(device->other_bytes),
               SIZE_TEXT(device->supply_bytes), SIZE_TEXT(device->read_bytes_per_token), device->name);
    }
}

static void print_status(const Kmoe__Status *status) {
    print_state(status);
    if (status->model) print_model(status->model);
    if (status->kernels) print_kernels(status->kernels);
    if (status->queue)
        printf("queue    %u running, %u waiting, %" PRIu64 " finished\n", status->queue->running,
               status->queue->waiting, status->queue->finished);
    if (status->cache)
        printf("cache    %" PRIu64 " of %" PRIu64 " tokens in use, in %s; at most %u in a sequence, %u in a pass\n",
               status->cache->used_tokens, status->cache->total_tokens, status->cache->type, status->cache->context,
               status->cache->chunk);
    if (status->rates) {
        print_rate("prefill", status->rates->prefill_tokens, status->rates->prefill_seconds);
        print_rate("decode", status->rates->decode_tokens, status->rates->decode_seconds);
    }
    if (status->n_devices) print_devices(status);
}

static int run_status(const struct invocation *call) {
    const bool *json = call->options;
    enum kmoe_result result;
    if (*json) {
        const struct kmoe_status *status;
        result = kmoe_status(call->client, &status);
        if (!result) puts(status->json);
    } else {
        const Kmoe__Status *status;
        result = connection_status(call->client, &status);
        if (!result) print_status(status);
    }
    return exit_status(call, result);
}

const struct command status_command = {
    .name = "status",
    .synopsis = "[--json]",
    .summary = "Show the model, its placement, the queue, the cache and the rates",
    .options = (const struct option_spec[]){{"json", OPTION_FLAG, .help = "Print one JSON object"}, {0}},
    .options_size = sizeof(bool),
    .run = run_status,
};

struct wait_options {
    double timeout;
};

static int run_wait(const struct invocation *call) {
    const struct wait_options *options = call->options;
    if (!kmoe_wait(call->client, options->timeout)) return EXIT_SUCCESS;
    error_set(call->error, "%s", kmoe_message(call->client));
    return EXIT_FAILURE;
}

const struct command wait_command = {
    .name = "wait",
    .synopsis = "[--timeout SECONDS]",
    .summary = "Return once the daemon is ready, even if it has not started yet",
    .options = (const struct option_spec[]){{"timeout", OPTION_REAL, offsetof(struct wait_options, timeout), "SECONDS",
                                             .help = "Fail after this long; -1 waits for ever", .fallback = "-1",
                                             .least = -1, .most = 1e9},
                                            {0}},
    .options_size = sizeof(struct wait_options),
    .run = run_wait,
};
