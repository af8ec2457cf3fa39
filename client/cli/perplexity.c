/* kmoe perplexity: how well the model predicts a text, scored a window at a time. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/text.h"
#include "client/lib/message_json.h"

struct perplexity_options {
    char *tokens;
    int window;
    bool literal, json;
};

struct measurement {
    struct id_list tokens;
    struct id_list prefix; /* the BOS, if there is one: it starts `tokens`, and every later window too */
    size_t window, windows, scored;
    double loss; /* summed, in nats */
};

static int read_tokens(const struct invocation *call, struct measurement *measurement) {
    const struct perplexity_options *options = call->options;
    if (options->tokens) {
        int status = ids_read(options->tokens, &measurement->tokens, call->error);
        if (status) error_prefix(call->error, "--tokens");
        return status;
    }
    struct text_source source = {.path = call->operand_count ? call->operands[0] : NULL, .unix_lines = true};
    unsigned flags = KMOE_TEXT_PREFIX | (options->literal ? 0 : KMOE_TEXT_CONTROL);
    struct kmoe_tokenizer *tokenizer;
    int status = exit_status(call, kmoe_tokenizer_open(call->client, &tokenizer));
    if (!status) status = text_tokenize(call, tokenizer, (struct text_source){.text = ""}, flags, &measurement->prefix);
    if (!status) status = text_tokenize(call, tokenizer, source, flags, &measurement->tokens);
    kmoe_tokenizer_close(tokenizer);
    return status;
}

static int choose_window(const struct invocation *call, struct measurement *measurement) {
    const struct perplexity_options *options = call->options;
    size_t count = measurement->tokens.count, min = measurement->prefix.count + 2;
    if (count < 2) {
        error_set(call->error, "perplexity needs at least 2 tokens, and there %s", count ? "is 1" : "are none");
        return EXIT_FAILURE;
    }
    const struct kmoe_status *status;
    enum kmoe_result result = kmoe_status(call->client, &status);
    if (result) return exit_status(call, result);
    /* A daemon with no context yet will say why when it is asked to score. */
    measurement->window = options->window ? (size_t)options->window : status->context ? status->context : min;
    if (measurement->window >= min) return EXIT_SUCCESS;
    return usage_error(call, "a window of %zu tokens has none to score; give --window %zu or more", measurement->window,
                       min);
}

static bool add_loss(void *context, const struct kmoe_token *token) {
    struct measurement *measurement = context;
    measurement->loss -= token->logprob;
    measurement->scored++;
    return true;
}

/* A later window starts with the last token of the one before, so that each token but the first is scored once. */
static int score_windows(const struct invocation *call, struct measurement *measurement) {
    const struct id_list *tokens = &measurement->tokens;
    int32_t *ids = calloc(tokens->count + measurement->prefix.count, sizeof *ids);
    if (!ids) return !fail_memory(call->error);
    bool shows_progress = isatty(STDERR_FILENO);
    enum kmoe_result result = KMOE_OK;
    cancel_on_signals(call->client);
    while (!result && measurement->scored + 1 < tokens->count) {
        size_t lead = measurement->windows++ ? measurement->prefix.count : 0;
        size_t count = tokens->count - measurement->scored;
        if (count > measurement->window - lead) count = measurement->window - lead;
        if (lead) memcpy(ids, measurement->prefix.ids, lead * sizeof *ids);
        memcpy(ids + lead, tokens->ids + measurement->scored, count * sizeof *ids);
        if (shows_progress) fprintf(stderr, "scored %zu of %zu tokens\r", measurement->scored, tokens->count - 1);
        result = kmoe_score(call->client, ids, lead + count, lead + 1, add_loss, measurement);
    }
    if (shows_progress) fputs("\033[K", stderr);
    free(ids);
    return exit_status(call, result);
}

static void print_result(const struct measurement *measurement, bool json) {
    double loss = measurement->loss / (double)measurement->scored;
    if (!json) {
        printf("perplexity %.4f over %zu tokens, in %zu window%s of at most %zu\n", exp(loss), measurement->scored,
               measurement->windows, measurement->windows == 1 ? "" : "s", measurement->window);
        return;
    }
    struct json_object *object = json_object_new_object();
    json_object_object_add(object, "perplexity", real_json(exp(loss)));
    json_object_object_add(object, "loss", real_json(loss));
    json_object_object_add(object, "scored_tokens", json_object_new_uint64(measurement->scored));
    json_object_object_add(object, "windows", json_object_new_uint64(measurement->windows));
    json_object_object_add(object, "window", json_object_new_uint64(measurement->window));
    puts(json_object_to_json_string_ext(object, JSON_STYLE));
    json_object_put(object);
}

static int run_perplexity(const struct invocation *call) {
    const struct perplexity_options *options = call->options;
    if (options->tokens && call->operand_count) return usage_error(call, "choose one of FILE and --tokens");
    struct measurement measurement = {0};
    int status = read_tokens(call, &measurement);
    if (!status) status = choose_window(call, &measurement);
    if (!status) status = score_windows(call, &measurement);
    if (!status) print_result(&measurement, options->json);
    free(measurement.tokens.ids);
    free(measurement.prefix.ids);
    return status;
}

#define OPTION(member) offsetof(struct perplexity_options, member)
static const struct option_spec table[] = {
    {"tokens", OPTION_TEXT, OPTION(tokens), "IDS", .help = "Score these ids, as in 1,2,3, or @FILE. No token is added"},
    {"window", OPTION_INT, OPTION(window), "N",
     .help = "Maximum tokens in one sequence (default: the daemon's context length)", .min = 2, .max = INT32_MAX},
    LITERAL_OPTION(OPTION(literal)),
    {"json", OPTION_FLAG, OPTION(json), .help = "Print one JSON object"},
    {0},
};

const struct command perplexity_command = {
    .name = "perplexity",
    .synopsis = "[FILE | --tokens IDS] [OPTION]...",
    .summary = "Measure how well the model predicts a text file, or standard input",
    .options = table,
    .options_size = sizeof(struct perplexity_options),
    .max_operands = 1,
    .run = run_perplexity,
};
