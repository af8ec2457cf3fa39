/* kmoe status and kmoe wait. */
#include <stdlib.h>

#include "client/cli/command.h"
#include "client/cli/status_text.h"
#include "client/lib/connection.h"
#include "client/lib/metrics.h"

struct status_options {
    bool json, prometheus;
};

static int run_status(const struct invocation *call) {
    const struct status_options *options = call->options;
    if (options->json && options->prometheus) return usage_error(call, "choose one of --json and --prometheus");
    const struct kmoe_status *summary;
    const Kmoe__Status *status;
    enum kmoe_result result =
        options->json ? kmoe_status(call->client, &summary) : connection_status(call->client, &status);
    if (result) return exit_status(call, result);
    if (options->json) {
        puts(summary->json);
    } else if (options->prometheus) {
        metrics_print(status, stdout);
    } else {
        status_print_summary(status);
        status_print_totals(status);
        status_print_elsewhere(status, NULL);
        status_print_memory(status);
    }
    return EXIT_SUCCESS;
}

const struct command status_command = {
    .name = "status",
    .synopsis = "[--json | --prometheus]",
    .summary = "Show the model, its placement, the queue, the KV cache and the rates",
    .options = (const struct option_spec[]){{"json", OPTION_FLAG, offsetof(struct status_options, json),
                                             .help = "Print one JSON object"},
                                            {"prometheus", OPTION_FLAG, offsetof(struct status_options, prometheus),
                                             .help = "Print metrics in Prometheus' text format"},
                                            {0}},
    .options_size = sizeof(struct status_options),
    .run = run_status,
};

struct wait_options {
    double timeout;
};

static int run_wait(const struct invocation *call) {
    const struct wait_options *options = call->options;
    const Kmoe__Status *status;
    if (kmoe_wait(call->client, options->timeout) || connection_status(call->client, &status))
        error_set(call->error, "%s", kmoe_message(call->client));
    else if (*status->fault)
        error_set(call->error, "the daemon cannot compute: %s", status->fault);
    else
        return EXIT_SUCCESS;
    return EXIT_FAILURE;
}

const struct command wait_command = {
    .name = "wait",
    .synopsis = "[--timeout SECONDS]",
    .summary = "Return once the daemon is ready, even if it has not started yet",
    .options = (const struct option_spec[]){{"timeout", OPTION_REAL, offsetof(struct wait_options, timeout), "SECONDS",
                                             .help = "Fail after this long; -1 waits for ever", .fallback = "-1",
                                             .min = -1, .max = 1e9},
                                            {0}},
    .options_size = sizeof(struct wait_options),
    .run = run_wait,
};
