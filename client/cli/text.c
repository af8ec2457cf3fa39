/* kmoe tokenize and kmoe detokenize, and reading a text as tokens for the other commands. */
#include "client/cli/text.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/output.h"

static void unify_line_ends(struct input *input) {
    size_t kept = 0;
    for (const char *at = input->bytes; at < input->bytes + input->length; at++)
        if (at[0] != '\r' || at[1] != '\n') input->bytes[kept++] = *at == '\r' ? '\n' : *at;
    input->length = kept;
}

static bool tokenize_into(struct kmoe_tokenizer *tokenizer, const char *text, size_t length, unsigned flags,
                          struct id_list *list, struct error *error) {
    const int32_t *ids;
    size_t count;
    if (kmoe_tokenize(tokenizer, text, length, flags, &ids, &count))
        return fail(error, "%s", kmoe_tokenizer_message(tokenizer));
    free(list->ids);
    *list = (struct id_list){calloc(count + 1, sizeof *ids), count};
    if (!list->ids) return fail_memory(error);
    memcpy(list->ids, ids, count * sizeof *ids);
    return true;
}

int text_tokenize(const struct invocation *call, struct kmoe_tokenizer *tokenizer, struct text_source source,
                  unsigned flags, struct id_list *list) {
    if (source.text)
        return tokenize_into(tokenizer, source.text, strlen(source.text), flags, list, call->error) ? EXIT_SUCCESS
                                                                                                    : EXIT_FAILURE;
    const char *path = source.path ? source.path : "-";
    struct input input;
    bool ok = input_read(path, &input, call->error);
    if (ok && source.unix_lines) unify_line_ends(&input);
    if (ok && !tokenize_into(tokenizer, input.bytes, input.length, flags, list, call->error)) {
        error_prefix(call->error, "%s", input_name(path));
        ok = false;
    }
    free(input.bytes);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

struct tokenize_options {
    char *file;
    bool no_special, literal;
};

static int run_tokenize(const struct invocation *call) {
    const struct tokenize_options *options = call->options;
    struct text_source source = {call->operand_count ? call->operands[0] : NULL, options->file, false};
    if (source.text && source.path) return usage_error(call, "choose one of TEXT and --file");
    unsigned flags =
        (options->no_special ? 0 : KMOE_TEXT_PREFIX | KMOE_TEXT_SUFFIX) | (options->literal ? 0 : KMOE_TEXT_CONTROL);
    struct kmoe_tokenizer *tokenizer;
    struct id_list tokens = {0};
    int status = exit_status(call, kmoe_tokenizer_open(call->client, &tokenizer));
    if (!status) status = text_tokenize(call, tokenizer, source, flags, &tokens);
    if (!status) {
        putchar('[');
        for (size_t i = 0; i < tokens.count; i++) printf(i ? ", %d" : "%d", tokens.ids[i]);
        puts("]");
    }
    free(tokens.ids);
    kmoe_tokenizer_close(tokenizer);
    return status;
}

#define OPTION(member) offsetof(struct tokenize_options, member)
static const struct option_spec tokenize_table[] = {
    {"file", OPTION_PATH, OPTION(file), "FILE", .help = "Read the text from this file", .letter = 'f'},
    {"no-special", OPTION_FLAG, OPTION(no_special), .help = "Add no BOS or EOS"},
    LITERAL_OPTION(OPTION(literal)),
    {0},
};

const struct command tokenize_command = {
    .name = "tokenize",
    .synopsis = "[TEXT | --file FILE] [OPTION]...",
    .summary = "Print the token ids of a text, or of standard input, as a JSON array",
    .options = tokenize_table,
    .options_size = sizeof(struct tokenize_options),
    .max_operands = 1,
    .run = run_tokenize,
};

static int print_text(const struct invocation *call, const struct kmoe_tokenizer *tokenizer,
                      const struct id_list *tokens) {
    const bool *no_special = call->options;
    struct text_output output;
    bool ok =
        output_open(&output, tokenizer, KMOE_TEXT_PREFIX | (*no_special ? 0 : KMOE_TEXT_CONTROL), stdout, call->error);
    for (size_t i = 0; ok && i < tokens->count; i++) output_token(&output, tokens->ids[i]);
    output_close(&output);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run_detokenize(const struct invocation *call) {
    struct kmoe_tokenizer *tokenizer = NULL;
    struct id_list tokens = {0};
    int status = EXIT_SUCCESS;
    for (int i = 0; !status && i < call->operand_count; i++) status = ids_read(call->operands[i], &tokens, call->error);
    if (!status) status = exit_status(call, kmoe_tokenizer_open(call->client, &tokenizer));
    if (!status && !call->operand_count) status = ids_read("@-", &tokens, call->error);
    if (!status) status = print_text(call, tokenizer, &tokens);
    free(tokens.ids);
    kmoe_tokenizer_close(tokenizer);
    return status;
}

const struct command detokenize_command = {
    .name = "detokenize",
    .synopsis = "[IDS | @FILE]... [--no-special]",
    .summary = "Print the text of token ids, or of those on standard input",
    .options = (const struct option_spec[]){{"no-special", OPTION_FLAG, .help = "Leave out control tokens"}, {0}},
    .options_size = sizeof(bool),
    .max_operands = INT32_MAX,
    .run = run_detokenize,
};
