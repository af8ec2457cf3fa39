/* kmoe top: the daemon's work as it goes on, redrawn in place on a terminal. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client/cli/command.h"
#include "client/cli/status_text.h"
#include "client/lib/connection.h"

struct top_options {
    double interval;
    int count;
};

struct screen {
    bool terminal;
    int columns, rows;
};

enum { LINES_ABOVE_MAP = 15, LABEL_COLUMNS = 9 };

static struct screen measure_screen(void) {
    struct winsize size = {0};
    bool terminal = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0;
    return (struct screen){terminal, size.ws_col ? size.ws_col : 128 + LABEL_COLUMNS, size.ws_row ? size.ws_row : 1000};
}

static double ratio(double part, double whole) {
    return whole > 0 ? part / whole : 0;
}

/* Since the last look, or else since the daemon's start. */
static void print_rates(const Kmoe__Status *now, const Kmoe__Status *before) {
    const Kmoe__Rates *a = before ? before->rates : &(Kmoe__Rates)KMOE__RATES__INIT, *b = now->rates;
    double seconds = now->uptime_seconds - (before ? before->uptime_seconds : 0);
    double computed = (double)(b->prefill_tokens - a->prefill_tokens),
           drafted = (double)(b->drafted_tokens - a->drafted_tokens);
    printf("rates    prefill %.1f and decode %.1f tokens/s over the last %.1f s; busy %.0f%%\n",
           ratio(computed, seconds), ratio((double)(b->decode_tokens - a->decode_tokens), seconds), seconds,
           fmin(100 * ratio(b->prefill_seconds + b->decode_seconds - a->prefill_seconds - a->decode_seconds, seconds),
                100));
    printf("drafts   %s: %.0f tried, %.0f%% accepted\n", now->kernels->speculation, drafted,
           100 * ratio((double)(b->accepted_tokens - a->accepted_tokens), drafted));
}

/* A cell may stand for several layers and experts. It shows the busiest of them, beside an even share. */
static double busiest(const Kmoe__Status *status, const double *totals, uint32_t layer, uint32_t layers,
                      uint32_t expert, uint32_t experts) {
    const Kmoe__Model *model = status->model;
    double max = 0;
    for (uint32_t l = layer; l < layer + layers && l < model->layers; l++)
        for (uint32_t e = expert; e < expert + experts && e < model->experts; e++)
            max = fmax(max, ratio((double)status->expert_counts[l * model->experts + e] * model->experts, totals[l]));
    return max;
}

static void print_cell(double load, bool coloured) {
    static const char shades[] = " .:+*#@";
    static const int colours[] = {0, 34, 36, 32, 33, 31, 35};
    int shade = load > 0 ? (int)fmin(fmax(floor(log2(load) + 3.5), 1), 6) : 0;
    if (coloured) printf("\033[%dm", colours[shade]);
    putchar(shades[shade]);
}

static void print_heat_map(const Kmoe__Status *status, struct screen screen) {
    const Kmoe__Model *model = status->model;
    if (!model->experts || status->n_expert_counts < (size_t)model->layers * model->experts) return;
    double *totals = calloc(model->layers, sizeof *totals);
    for (size_t i = 0; totals && i < (size_t)model->layers * model->experts; i++)
        totals[i / model->experts] += (double)status->expert_counts[i];
    uint32_t across = (uint32_t)ceil(model->experts / fmax(screen.columns - LABEL_COLUMNS, 8));
    int above = LINES_ABOVE_MAP + (int)(status->n_devices + status->n_hosts) + (status->disk ? 2 : 0) +
                (status->expert_cache ? 2 : 0);
    uint32_t down = (uint32_t)ceil(model->layers / fmax(screen.rows - above, 4));
    bool coloured = screen.terminal && !getenv("NO_COLOR");
    printf("\nexpert use by layer, beside an even share: . a quarter  : half  + even  * twice  # four times  @ more\n");
    for (uint32_t layer = 0; totals && layer < model->layers; layer += down) {
        printf("%*u ", LABEL_COLUMNS - 2, layer);
        for (uint32_t expert = 0; expert < model->experts; expert += across)
            print_cell(busiest(status, totals, layer, down, expert, across), coloured);
        puts(coloured ? "\033[m" : "");
    }
    free(totals);
}

static void print_frame(const Kmoe__Status *now, const Kmoe__Status *before, struct screen screen) {
    status_print_summary(now);
    if (before && (!before->rates || before->pid != now->pid)) before = NULL;
    if (now->rates && now->kernels) print_rates(now, before);
    status_print_elsewhere(now, before);
    status_print_memory(now);
    if (now->model) print_heat_map(now, screen);
}

static enum kmoe_result ask(struct kmoe *client, Kmoe__Reply **reply) {
    Kmoe__StatusRequest body = KMOE__STATUS_REQUEST__INIT;
    body.expert_counts = true;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_STATUS;
    request.status = &body;
    return connection_ask(client, &request, KMOE__REPLY__BODY_STATUS, reply);
}

/* It waits for a daemon that goes, as one that restarts does. */
static int run_top(const struct invocation *call) {
    const struct top_options *options = call->options;
    int count = options->count ? options->count : measure_screen().terminal ? INT32_MAX : 1;
    Kmoe__Reply *before = NULL;
    enum kmoe_result result = KMOE_OK;
    for (int frame = 0; frame < count && !result; frame++) {
        Kmoe__Reply *now;
        if (frame) connection_pause(call->client, (int)(options->interval * 1000));
        result = ask(call->client, &now);
        if (result && (!frame || (result != KMOE_LOST && result != KMOE_NO_DAEMON))) break;
        struct screen screen = measure_screen();
        fputs(screen.terminal && count > 1 ? "\033[H\033[J" : frame ? "\n" : "", stdout);
        if (result)
            puts(kmoe_message(call->client));
        else
            print_frame(now->status, before ? before->status : NULL, screen);
        kmoe__reply__free_unpacked(before, NULL);
        before = now;
        result = flush_output(call->error) ? KMOE_OK : KMOE_CANCELLED;
    }
    kmoe__reply__free_unpacked(before, NULL);
    return exit_status(call, result);
}

#define OPTION(member) offsetof(struct top_options, member)
static const struct option_spec table[] = {
    {"interval", OPTION_REAL, OPTION(interval), "SECONDS", .help = "Between two looks", .fallback = "1", .min = 0.05,
     .max = 3600},
    {"count", OPTION_INT, OPTION(count), "N", .help = "Looks to take (default: no end on a terminal, and otherwise 1)",
     .min = 1, .max = INT32_MAX, .letter = 'n'},
    {0},
};

const struct command top_command = {
    .name = "top",
    .synopsis = "[--interval SECONDS] [--count N]",
    .summary = "Watch the rates, the queue, the KV cache, memory and the use of experts",
    .options = table,
    .options_size = sizeof(struct top_options),
    .run = run_top,
};
