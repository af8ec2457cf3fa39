/* kmoe generate: streams a continuation as text, ids or JSON. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/output.h"
#include "client/cli/text.h"
#include "client/lib/message_json.h"

struct generate_options {
    char *file, *tokens, *temperature, *seed;
    int max_tokens, top_k, top_logprobs;
    double top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    struct option_list logit_bias, stop_ids;
    bool literal, special, ignore_eos, logprobs, json, ids, stats;
};

/* All that one request owns. */
struct generate_request {
    const struct invocation *call;
    struct kmoe_generate_options request;
    struct id_list prompt, stop_ids;
    int32_t *bias_ids;
    float *biases;
    struct kmoe_tokenizer *tokenizer; /* NULL if ids go in and out */
    struct text_output output;

    /* With --json: */
    struct json_object *tokens, *logprobs;
    FILE *text_stream;
    char *text;
    size_t text_length;
};

/* "ID=BIAS", where the bias may be -inf. */
static bool parse_bias(const char *text, int32_t *id, float *bias) {
    char *equals, *end;
    long long number = strtoll(text, &equals, 10);
    if (equals == text || *equals != '=' || number < 0 || number > INT32_MAX) return false;
    *id = (int32_t)number;
    *bias = strtof(equals + 1, &end);
    return end != equals + 1 && !*end && *bias < INFINITY;
}

static int read_lists(struct generate_request *generation) {
    const struct invocation *call = generation->call;
    const struct generate_options *options = call->options;
    size_t count = (size_t)options->logit_bias.count;
    generation->bias_ids = calloc(count + 1, sizeof *generation->bias_ids);
    generation->biases = calloc(count + 1, sizeof *generation->biases);
    if (!generation->bias_ids || !generation->biases) return !fail_memory(call->error);
    for (size_t i = 0; i < count; i++)
        if (!parse_bias(options->logit_bias.items[i], &generation->bias_ids[i], &generation->biases[i]))
            return usage_error(call, "--logit-bias: \"%s\" is not ID=BIAS, as in 42=-1.5 or 42=-inf",
                               options->logit_bias.items[i]);
    int status = EXIT_SUCCESS;
    for (int i = 0; !status && i < options->stop_ids.count; i++)
        status = ids_read(options->stop_ids.items[i], &generation->stop_ids, call->error);
    if (status) error_prefix(call->error, "--stop-ids");
    return status;
}

/* For an option whose absence matters, so that the table keeps it as text. */
static bool read_given(const struct option_spec *option, const char *text, void *value, struct error *error) {
    if (!text || option_set(option, value, text, error)) return true;
    error_prefix(error, "--%s", option->name);
    return false;
}

static int build_request(struct generate_request *generation) {
    const struct invocation *call = generation->call;
    const struct generate_options *options = call->options;
    uint64_t seed = 0;
    /* These mean nothing to a greedy sampler. */
    double temperature = options->seed || options->top_k || options->top_p < 1 || options->min_p > 0 ? 1 : 0;
    if (!read_given(&(struct option_spec){.name = "seed", .kind = OPTION_UINT64}, options->seed, &seed, call->error) ||
        !read_given(&(struct option_spec){.name = "temperature", .kind = OPTION_REAL, .max = 1000},
                    options->temperature, &temperature, call->error))
        return EXIT_USAGE;
    int status = read_lists(generation);
    generation->request = (struct kmoe_generate_options){
        .size = sizeof generation->request,
        .max_tokens = (uint32_t)options->max_tokens,
        .temperature = (float)temperature,
        /* The protocol reads a top-p of 0 as "off"; to a user it means the likeliest token. */
        .top_k = options->top_p == 0 ? 1 : (uint32_t)options->top_k,
        .top_p = (float)options->top_p,
        .min_p = (float)options->min_p,
        .repetition_penalty = (float)options->repetition_penalty,
        .presence_penalty = (float)options->presence_penalty,
        .frequency_penalty = (float)options->frequency_penalty,
        .seeded = options->seed != NULL,
        .seed = seed,
        .ignore_eos = options->ignore_eos,
        .logprobs = options->logprobs || options->top_logprobs,
        .top_logprobs = (uint32_t)options->top_logprobs,
        .bias_count = (size_t)options->logit_bias.count,
        .bias_ids = generation->bias_ids,
        .biases = generation->biases,
        .stop_count = generation->stop_ids.count,
        .stop_ids = generation->stop_ids.ids,
    };
    return status;
}

static int read_prompt_text(struct generate_request *generation) {
    const struct invocation *call = generation->call;
    const struct generate_options *options = call->options;
    struct text_source source = {call->operand_count ? call->operands[0] : NULL, options->file, true};
    unsigned flags = KMOE_TEXT_PREFIX | (options->literal ? 0 : KMOE_TEXT_CONTROL);
    int status = exit_status(call, kmoe_tokenizer_open(call->client, &generation->tokenizer));
    if (!status) status = text_tokenize(call, generation->tokenizer, source, flags, &generation->prompt);
    if (status || generation->prompt.count) return status;
    return usage_error(call, "the prompt is empty, and this model has no BOS to start from; give it some text");
}

static int read_prompt_ids(struct generate_request *generation) {
    const struct invocation *call = generation->call;
    const struct generate_options *options = call->options;
    int status = ids_read(options->tokens, &generation->prompt, call->error);
    if (!status && !generation->prompt.count) status = usage_error(call, "the list is empty; give at least one id");
    if (status) error_prefix(call->error, "--tokens");
    if (status || options->ids) return status;
    /* Without a tokenizer, the reply comes as ids. */
    enum kmoe_result result = kmoe_tokenizer_open(call->client, &generation->tokenizer);
    return result == KMOE_UNSUPPORTED ? EXIT_SUCCESS : exit_status(call, result);
}

static bool open_output(struct generate_request *generation) {
    const struct generate_options *options = generation->call->options;
    struct error *error = generation->call->error;
    if (generation->request.logprobs) generation->logprobs = json_object_new_array();
    if (options->json) {
        generation->tokens = json_object_new_array();
        generation->text_stream = open_memstream(&generation->text, &generation->text_length);
        if (!generation->tokens || !generation->text_stream) return fail_memory(error);
    }
    return options->ids || !generation->tokenizer ||
           output_open(&generation->output, generation->tokenizer, options->special ? KMOE_TEXT_CONTROL : 0,
                       options->json ? generation->text_stream : stdout, error);
}

static struct json_object *logprob_json(int32_t id, float logprob) {
    struct json_object *object = json_object_new_object();
    json_object_object_add(object, "id", json_object_new_int(id));
    json_object_object_add(object, "logprob", real_json(logprob));
    return object;
}

static void collect_token(struct generate_request *generation, const struct kmoe_token *token) {
    json_object_array_add(generation->tokens, json_object_new_int(token->id));
    if (!generation->logprobs) return;
    struct json_object *entry = logprob_json(token->id, token->logprob), *top = json_object_new_array();
    for (size_t i = 0; i < token->top_count; i++)
        json_object_array_add(top, logprob_json(token->top_ids[i], token->top_logprobs[i]));
    json_object_object_add(entry, "top", top);
    json_object_array_add(generation->logprobs, entry);
}

static bool on_token(void *context, const struct kmoe_token *token) {
    struct generate_request *generation = context;
    if (generation->tokens) collect_token(generation, token);
    if (generation->output.decoder)
        output_token(&generation->output, token->id);
    else if (!generation->tokens)
        printf("%d\n", token->id);
    return flush_output(generation->call->error);
}

static void print_json(const struct generate_request *generation, const struct kmoe_outcome *outcome) {
    struct json_object *object = json_object_new_object();
    json_object_object_add(object, "tokens", json_object_get(generation->tokens));
    json_object_object_add(object, "text", json_object_new_string_len(generation->text, (int)generation->text_length));
    json_object_object_add(object, "finish_reason",
                           json_object_new_string(outcome->finish == KMOE_FINISH_LENGTH ? "length" : "stop"));
    json_object_object_add(object, "prompt_tokens", json_object_new_uint64(outcome->prompt_tokens));
    json_object_object_add(object, "cached_tokens", json_object_new_uint64(outcome->cached_tokens));
    json_object_object_add(object, "drafted_tokens", json_object_new_uint64(outcome->drafted_tokens));
    json_object_object_add(object, "accepted_tokens", json_object_new_uint64(outcome->accepted_tokens));
    json_object_object_add(object, "prefill_seconds", real_json(outcome->prefill_seconds));
    json_object_object_add(object, "decode_seconds", real_json(outcome->decode_seconds));
    if (generation->logprobs) json_object_object_add(object, "logprobs", json_object_get(generation->logprobs));
    puts(json_object_to_json_string_ext(object, JSON_STYLE));
    json_object_put(object);
}

static void print_stats(const struct kmoe_outcome *outcome) {
    /* The first new token ends the prefill, and the token that stops a reply is decoded like the others. */
    double prefilled = outcome->prompt_tokens - outcome->cached_tokens;
    double decoded = (double)outcome->generated_tokens - (outcome->finish != KMOE_FINISH_STOP);
    fflush(stdout);
    fprintf(stderr, "prompt: %u tokens (%u cached), %.1f tokens/s; reply: %u tokens", outcome->prompt_tokens,
            outcome->cached_tokens, prefilled / fmax(outcome->prefill_seconds, 1e-9), outcome->generated_tokens);
    if (decoded > 0) fprintf(stderr, ", %.1f tokens/s", decoded / fmax(outcome->decode_seconds, 1e-9));
    if (outcome->drafted_tokens)
        fprintf(stderr, "; %u of %u drafts accepted", outcome->accepted_tokens, outcome->drafted_tokens);
    fputc('\n', stderr);
}

static int stream_reply(struct generate_request *generation) {
    const struct invocation *call = generation->call;
    const struct generate_options *options = call->options;
    if (!open_output(generation)) return EXIT_FAILURE;
    const struct kmoe_outcome *outcome;
    cancel_on_signals(call->client);
    enum kmoe_result result = kmoe_generate(call->client, generation->prompt.ids, generation->prompt.count,
                                            &generation->request, on_token, generation, &outcome);
    output_close(&generation->output);
    if (options->json && fflush(generation->text_stream)) return !fail_memory(call->error);
    if (!result && options->json) print_json(generation, outcome);
    if (!result && options->stats) print_stats(outcome);
    return exit_status(call, result);
}

static int run_generate(const struct invocation *call) {
    const struct generate_options *options = call->options;
    int prompts = call->operand_count + (options->file != NULL) + (options->tokens != NULL);
    if (prompts != 1)
        return usage_error(
            call, "generate needs %s prompt: a TEXT in quotes, --file FILE (- is standard input) or --tokens 1,2,3",
            prompts ? "just one" : "a");
    if (options->json && options->ids) return usage_error(call, "choose one of --json and --ids");
    if ((options->logprobs || options->top_logprobs) && !options->json)
        return usage_error(call, "log-probabilities are shown only with --json");
    struct generate_request generation = {.call = call};
    int status = build_request(&generation);
    if (!status) status = options->tokens ? read_prompt_ids(&generation) : read_prompt_text(&generation);
    if (!status) status = stream_reply(&generation);
    json_object_put(generation.tokens);
    json_object_put(generation.logprobs);
    if (generation.text_stream) fclose(generation.text_stream);
    free(generation.text);
    kmoe_tokenizer_close(generation.tokenizer);
    free(generation.prompt.ids);
    free(generation.stop_ids.ids);
    free(generation.bias_ids);
    free(generation.biases);
    return status;
}

#define OPTION(member) offsetof(struct generate_options, member)
static const struct option_spec table[] = {
    {"file", OPTION_PATH, OPTION(file), "FILE", .help = "Read the prompt from this file; - is standard input",
     .letter = 'f'},
    LITERAL_OPTION(OPTION(literal)),
    {"tokens", OPTION_TEXT, OPTION(tokens), "IDS",
     .help = "The prompt as token ids, as in 1,2,3, or @FILE. No token is added"},
    {"max-tokens", OPTION_INT, OPTION(max_tokens), "N",
     .help = "Maximum new tokens (default: until the context is full)", .min = 1, .max = INT32_MAX, .letter = 'n'},
    {"temperature", OPTION_TEXT, OPTION(temperature), "T",
     .help = "0 is greedy (default: 1 with --seed, --top-k, --top-p or --min-p, and otherwise 0)"},
    {"seed", OPTION_TEXT, OPTION(seed), "S",
     .help = "Repeats a reply on an idle daemon; GPUs need --hot-experts frozen (default: random)"},
    {"top-k", OPTION_INT, OPTION(top_k), "N", .help = "Keep the N likeliest tokens; 0 keeps all", .max = INT32_MAX},
    {"top-p", OPTION_REAL, OPTION(top_p), "P", .help = "Keep the fewest tokens whose probabilities reach P",
     .fallback = "1", .max = 1},
    {"min-p", OPTION_REAL, OPTION(min_p), "P", .help = "Keep the tokens at least P times as likely as the likeliest",
     .fallback = "0", .max = 1},
    {"repetition-penalty", OPTION_REAL, OPTION(repetition_penalty), "R",
     .help = "Above 1, tokens of the prompt and the reply become less likely", .fallback = "1", .min = 0.001,
     .max = 1000},
    {"presence-penalty", OPTION_REAL, OPTION(presence_penalty), "X",
     .help = "Taken from the logit of each token that is in the reply", .fallback = "0", .min = -1000, .max = 1000},
    {"frequency-penalty", OPTION_REAL, OPTION(frequency_penalty), "X",
     .help = "Likewise, for each time that it is there", .fallback = "0", .min = -1000, .max = 1000},
    {"logit-bias", OPTION_LIST, OPTION(logit_bias), "ID=BIAS",
     .help = "Add to a token's logit; -inf bans it. May be repeated"},
    {"stop-ids", OPTION_LIST, OPTION(stop_ids), "IDS", .help = "These tokens end the reply too"},
    {"ignore-eos", OPTION_FLAG, OPTION(ignore_eos), .help = "Go on past the model's end-of-text tokens"},
    {"special", OPTION_FLAG, OPTION(special), .help = "Show the reply's control tokens by name"},
    {"ids", OPTION_FLAG, OPTION(ids), .help = "Print each new token's id on a line"},
    {"json", OPTION_FLAG, OPTION(json), .help = "Print one JSON object at the end"},
    {"logprobs", OPTION_FLAG, OPTION(logprobs), .help = "With --json: each token's log-probability"},
    {"top-logprobs", OPTION_INT, OPTION(top_logprobs), "N",
     .help = "With --json: also the N likeliest at each position", .max = 64},
    {"stats", OPTION_FLAG, OPTION(stats), .help = "Print token counts and rates on standard error"},
    {0},
};

const struct command generate_command = {
    .name = "generate",
    .synopsis = "(TEXT | --file FILE | --tokens IDS) [OPTION]...",
    .summary = "Stream the continuation of a prompt",
    .options = table,
    .options_size = sizeof(struct generate_options),
    .max_operands = 1,
    .run = run_generate,
};
