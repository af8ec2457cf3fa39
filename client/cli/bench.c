/* kmoe bench: what clients wait for, by the length of their prompts and their number. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/command.h"
#include "client/cli/input.h"
#include "client/lib/connection.h"
#include "client/lib/message_json.h"
#include "proto/support/clock.h"

enum { MAX_CLIENTS = 256 };

struct bench_options {
    char *prompts, *clients;
    int max_tokens;
    bool json;
};

struct runner {
    struct kmoe *client;
    pthread_t thread;
    int prompt_count, max_tokens;
    uint32_t vocabulary;
    enum kmoe_result result;
    double sent;
    int count;
    double *times; /* [max_tokens]: when each token came */
};

static bool note_token(void *context, const struct kmoe_token *token) {
    struct runner *runner = context;
    (void)token;
    if (runner->count < runner->max_tokens) runner->times[runner->count++] = clock_seconds();
    return true;
}

/* A random prompt is in no cache, and a reply at temperature 1 seldom repeats itself. */
static void *run_client(void *argument) {
    struct runner *runner = argument;
    struct kmoe_generate_options options = {sizeof options, (uint32_t)runner->max_tokens, .temperature = 1,
                                            .ignore_eos = true};
    int32_t *prompt = calloc(runner->prompt_count, sizeof *prompt);
    for (int i = 0; prompt && i < runner->prompt_count; i++)
        prompt[i] = (int32_t)arc4random_uniform(runner->vocabulary);
    runner->sent = clock_seconds();
    runner->result =
        prompt ? kmoe_generate(runner->client, prompt, runner->prompt_count, &options, note_token, runner, NULL)
               : connection_fail(runner->client, KMOE_FAILED, "out of memory");
    free(prompt);
    return NULL;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double quantile(double *values, size_t count, double share) {
    qsort(values, count, sizeof *values, compare_times);
    return values[(size_t)(share * (double)(count - 1) + 0.5)];
}

enum { FIGURES = 6 };
static const char *const figure_names[FIGURES] = {"first_token_seconds",    "slowest_first_token_seconds",
                                                  "between_tokens_seconds", "between_tokens_p99_seconds",
                                                  "prefill_rate",           "decode_rate"};

/* Decode's rate is that of all clients together, from when the last has its first token. `gaps` is scratch. */
static void summarise(const struct runner *runners, int count, double *gaps, double figures[FIGURES]) {
    double firsts[MAX_CLIENTS], start = INFINITY, all_replying = 0, end = 0, prompt_tokens = 0, later_tokens = 0;
    size_t gap_count = 0;
    for (const struct runner *r = runners; r < runners + count; r++) {
        prompt_tokens += r->prompt_count;
        firsts[r - runners] = r->times[0] - r->sent;
        start = fmin(start, r->sent), all_replying = fmax(all_replying, r->times[0]),
        end = fmax(end, r->times[r->count - 1]);
    }
    for (const struct runner *r = runners; r < runners + count; r++)
        for (int i = 1; i < r->count; i++) {
            gaps[gap_count++] = r->times[i] - r->times[i - 1];
            later_tokens += r->times[i - 1] >= all_replying ||
                            (r->times[i] > all_replying && 2 * all_replying < r->times[i - 1] + r->times[i]);
        }
    const double found[FIGURES] = {quantile(firsts, count, 0.5),           quantile(firsts, count, 1),
                                   quantile(gaps, gap_count, 0.5),         quantile(gaps, gap_count, 0.99),
                                   prompt_tokens / (all_replying - start), later_tokens / (end - all_replying)};
    memcpy(figures, found, sizeof found);
}

static bool measure(const struct invocation *call, struct runner like, int count, double figures[FIGURES]) {
    struct runner runners[MAX_CLIENTS];
    double *times = calloc(2 * (size_t)count, like.max_tokens * sizeof *times);
    int started = 0;
    bool ok = times || fail_memory(call->error);
    for (; ok && started < count; started += ok) {
        struct runner *runner = &runners[started];
        *runner = like;
        runner->times = times + (size_t)started * like.max_tokens;
        ok = (runner->client = connection_clone(call->client)) &&
             pthread_create(&runner->thread, NULL, run_client, runner) == 0;
        if (!ok)
            kmoe_close(runner->client),
                error_set(call->error, "cannot start client %d; raise \"ulimit -n\"", started + 1);
    }
    for (int i = 0; i < started; i++) {
        pthread_join(runners[i].thread, NULL);
        if (ok && runners[i].result) ok = fail(call->error, "%s", kmoe_message(runners[i].client));
        kmoe_close(runners[i].client);
    }
    if (ok) summarise(runners, count, times + (size_t)count * like.max_tokens, figures);
    free(times);
    return ok;
}

static void print_row(int prompt, int clients, const double figures[FIGURES], bool json) {
    if (!json) {
        printf("%7d %7d %10.1f %10.1f %10.2f %10.2f %10.1f %10.1f\n", prompt, clients, 1e3 * figures[0],
               1e3 * figures[1], 1e3 * figures[2], 1e3 * figures[3], figures[4], figures[5]);
        return;
    }
    struct json_object *row = json_object_new_object();
    json_object_object_add(row, "prompt", json_object_new_int(prompt));
    json_object_object_add(row, "clients", json_object_new_int(clients));
    for (int i = 0; i < FIGURES; i++) json_object_object_add(row, figure_names[i], real_json(figures[i]));
    puts(json_object_to_json_string_ext(row, JSON_STYLE));
    json_object_put(row);
}

static int read_counts(const struct invocation *call, const char *flag, const char *text, int64_t max,
                       struct id_list *list) {
    int status = ids_read(text, list, call->error);
    for (size_t i = 0; !status && i < list->count; i++)
        if (list->ids[i] < 1 || list->ids[i] > max)
            status = usage_error(call, "%d is not from 1 to %lld", list->ids[i], (long long)max);
    if (status) error_prefix(call->error, "%s", flag);
    return status;
}

static int run_bench(const struct invocation *call) {
    const struct bench_options *options = call->options;
    const struct kmoe_status *daemon;
    int status = exit_status(call, kmoe_status(call->client, &daemon));
    if (status) return status;
    if (daemon->state != KMOE_READY || !daemon->context)
        return !fail(call->error, "the daemon has no model ready; \"kmoe wait\" waits for one");
    struct id_list prompts = {0}, clients = {0};
    status = read_counts(call, "--prompt, beside --max-tokens in this context", options->prompts,
                         (int64_t)daemon->context - options->max_tokens, &prompts);
    if (!status) status = read_counts(call, "--clients", options->clients, MAX_CLIENTS, &clients);
    if (!status && !options->json)
        puts("                    first token, ms    between tokens, ms              tokens/s\n"
             " prompt clients     median    slowest     median   99th pct    prefill     decode");
    for (size_t i = 0; !status && i < prompts.count * clients.count; i++) {
        struct runner like = {.prompt_count = prompts.ids[i / clients.count],
                              .max_tokens = options->max_tokens,
                              .vocabulary = daemon->vocabulary};
        double figures[FIGURES];
        bool ok = measure(call, like, clients.ids[i % clients.count], figures);
        if (ok) print_row(like.prompt_count, clients.ids[i % clients.count], figures, options->json);
        status = ok && flush_output(call->error) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    free(prompts.ids);
    free(clients.ids);
    return status;
}

#define OPTION(member) offsetof(struct bench_options, member)
static const struct option_spec table[] = {
    {"prompt", OPTION_TEXT, OPTION(prompts), "N,N...", .help = "Tokens in each prompt", .fallback = "64,512"},
    {"clients", OPTION_TEXT, OPTION(clients), "N,N...", .help = "Clients that send one at once", .fallback = "1,8"},
    {"max-tokens", OPTION_INT, OPTION(max_tokens), "N", .help = "Tokens in each reply", .fallback = "64", .min = 2,
     .max = 1 << 20, .letter = 'n'},
    {"json", OPTION_FLAG, OPTION(json), .help = "Print a JSON object on a line for each row"},
    {0},
};

const struct command bench_command = {
    .name = "bench",
    .synopsis = "[--prompt N,N...] [--clients N,N...] [--max-tokens N] [--json]",
    .summary = "Time the first token and the later ones, by prompt length and number of clients",
    .options = table,
    .options_size = sizeof(struct bench_options),
    .run = run_bench,
};
