/* kmoe bench: its options, and what clients wait for by the length of their prompts and their number. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/bench/replay.h"
#include "client/cli/text.h"
#include "client/lib/message_json.h"

#define DEFAULT_PROMPTS "64,512"
#define DEFAULT_CLIENTS "1,8"
enum { DEFAULT_TURNS = 8, DEFAULT_SYSTEM_TOKENS = 2000, DEFAULT_READ_TOKENS = 1000, MAX_TOKENS = 1 << 24 };

/* Those that only one kind of run takes are NULL or 0 unless they were given. */
struct bench_options {
    char *prompts, *clients, *file;
    int agents, turns, system_tokens, read_tokens;
    int max_tokens;
    bool json;
};

enum { FIGURES = 6 };
static const char *const figure_names[FIGURES] = {"first_token_seconds",    "slowest_first_token_seconds",
                                                  "between_tokens_seconds", "between_tokens_p99_seconds",
                                                  "prefill_rate",           "decode_rate"};

/* Decode's rate is that of all clients together, from when the last has its first token. `gaps` is scratch. */
static void summarise(const struct bench_turn *turns, const struct bench_script *script, double *gaps,
                      double figures[FIGURES]) {
    int count = script->clients;
    double firsts[MAX_CLIENTS], start = INFINITY, all_replying = 0, end = 0, prompt_tokens = 0, later_tokens = 0;
    size_t gap_count = 0;
    for (const struct bench_turn *t = turns; t < turns + count; t++) {
        prompt_tokens += t->prompt_tokens;
        firsts[t - turns] = t->times[0] - t->sent;
        start = fmin(start, t->sent), all_replying = fmax(all_replying, t->times[0]),
        end = fmax(end, t->times[script->reply_tokens - 1]);
    }
    for (const struct bench_turn *t = turns; t < turns + count; t++)
        for (int i = 1; i < script->reply_tokens; i++) {
            gaps[gap_count++] = t->times[i] - t->times[i - 1];
            later_tokens += t->times[i - 1] >= all_replying ||
                            (t->times[i] > all_replying && 2 * all_replying < t->times[i - 1] + t->times[i]);
        }
    const double found[FIGURES] = {bench_quantile(firsts, count, 0.5),     bench_quantile(firsts, count, 1),
                                   bench_quantile(gaps, gap_count, 0.5),   bench_quantile(gaps, gap_count, 0.99),
                                   prompt_tokens / (all_replying - start), later_tokens / (end - all_replying)};
    memcpy(figures, found, sizeof found);
}

static bool measure(const struct invocation *call, const struct bench_script *script, double figures[FIGURES]) {
    double *gaps = calloc(script->clients, script->reply_tokens * sizeof *gaps);
    if (!gaps) return fail_memory(call->error);
    struct bench_turn *turns = bench_replay(call, script);
    bool ok = turns != NULL;
    if (ok) summarise(turns, script, gaps, figures);
    free(turns);
    free(gaps);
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

static int run_table(const struct invocation *call, struct bench_script script, uint32_t context) {
    const struct bench_options *options = call->options;
    struct id_list prompts = {0}, clients = {0};
    int status = read_counts(call, "--prompt, beside --max-tokens in this context",
                             options->prompts ? options->prompts : DEFAULT_PROMPTS,
                             (int64_t)context - options->max_tokens, &prompts);
    if (!status)
        status = read_counts(call, "--clients", options->clients ? options->clients : DEFAULT_CLIENTS, MAX_CLIENTS,
                             &clients);
    if (!status && !options->json)
        puts("                    first token, ms    between tokens, ms              tokens/s\n"
             " prompt clients     median    slowest     median   99th pct    prefill     decode");
    for (size_t i = 0; !status && i < prompts.count * clients.count; i++) {
        script.turn_tokens = prompts.ids[i / clients.count];
        script.clients = clients.ids[i % clients.count];
        double figures[FIGURES];
        bool ok = measure(call, &script, figures);
        if (ok) print_row(script.turn_tokens, script.clients, figures, options->json);
        status = ok && flush_output(call->error) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    free(prompts.ids);
    free(clients.ids);
    return status;
}

static int run_agents(const struct invocation *call, struct bench_script script, uint32_t context) {
    const struct bench_options *options = call->options;
    script.clients = options->agents;
    script.turns = options->turns ? options->turns : DEFAULT_TURNS;
    script.shared_tokens = options->system_tokens ? options->system_tokens : DEFAULT_SYSTEM_TOKENS;
    script.turn_tokens = options->read_tokens ? options->read_tokens : DEFAULT_READ_TOKENS;
    long long length = script.shared_tokens + (long long)script.turns * (script.turn_tokens + script.reply_tokens);
    if (length > context)
        return usage_error(call,
                           "each agent would reach %lld tokens, and the context length is %u; lower --turns, --system, "
                           "--read or --max-tokens",
                           length, context);
    return bench_agents(call, &script, options->json) ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int read_text(const struct invocation *call, const char *path, struct id_list *text) {
    struct kmoe_tokenizer *tokenizer;
    int status = exit_status(call, kmoe_tokenizer_open(call->client, &tokenizer));
    if (!status) status = text_tokenize(call, tokenizer, (struct text_source){.path = path}, 0, text);
    kmoe_tokenizer_close(tokenizer);
    return status || text->count ? status : usage_error(call, "%s is empty; give a text", input_name(path));
}

static int run_bench(const struct invocation *call) {
    const struct bench_options *options = call->options;
    if (options->agents && (options->prompts || options->clients))
        return usage_error(call, "--prompt and --clients do not go with --agents; give --read for a turn's tokens");
    if (!options->agents && (options->turns || options->system_tokens || options->read_tokens || options->file))
        return usage_error(call, "--turns, --system, --read and --file are for agents; give --agents N too");
    const struct kmoe_status *daemon;
    int status = exit_status(call, kmoe_status(call->client, &daemon));
    if (status) return status;
    if (daemon->state != KMOE_READY || !daemon->context)
        return !fail(call->error, "the daemon has no model ready; \"kmoe wait\" waits for one");
    uint32_t context = daemon->context;
    struct bench_script script = {.turns = 1, .reply_tokens = options->max_tokens, .vocabulary = daemon->vocabulary};
    if (options->file) status = read_text(call, options->file, &script.text);
    if (!status) status = (options->agents ? run_agents : run_table)(call, script, context);
    free(script.text.ids);
    return status;
}

#define OPTION(member) offsetof(struct bench_options, member)
static const struct option_spec table[] = {
    {"prompt", OPTION_TEXT, OPTION(prompts), "N,N...", .help = "Tokens in each prompt (default: " DEFAULT_PROMPTS ")"},
    {"clients", OPTION_TEXT, OPTION(clients), "N,N...",
     .help = "Clients that send one at once (default: " DEFAULT_CLIENTS ")"},
    {"agents", OPTION_INT, OPTION(agents), "N",
     .help = "Replay so many agents at once, whose contexts grow turn by turn", .min = 1, .max = MAX_CLIENTS},
    {"turns", OPTION_INT, OPTION(turns), "N", .help = "Turns of each agent (default: 8)", .min = 1, .max = MAX_TOKENS},
    {"system", OPTION_INT, OPTION(system_tokens), "N",
     .help = "Tokens in the system prompt that they share (default: 2000)", .min = 1, .max = MAX_TOKENS},
    {"read", OPTION_INT, OPTION(read_tokens), "N",
     .help = "New tokens that an agent reads in each turn (default: 1000)", .min = 1, .max = MAX_TOKENS},
    {"file", OPTION_PATH, OPTION(file), "FILE", .help = "Agents read excerpts of this text, and not random tokens"},
    {"max-tokens", OPTION_INT, OPTION(max_tokens), "N", .help = "Tokens in each reply", .fallback = "64", .min = 2,
     .max = 1 << 20, .letter = 'n'},
    {"json", OPTION_FLAG, OPTION(json), .help = "Print a JSON object on a line for each row"},
    {0},
};

const struct command bench_command = {
    .name = "bench",
    .synopsis = "[--prompt N,N...] [--clients N,N...] [--agents N] [OPTION]...",
    .summary = "Time tokens by prompt length and number of clients, or a whole job of agents",
    .options = table,
    .options_size = sizeof(struct bench_options),
    .run = run_bench,
};
