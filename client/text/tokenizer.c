/* Text to token ids, in the order that the protocol's Tokenizer message lays down. */
#include "client/text/tokenizer.h"

#include <utf8proc.h>

#include "proto/support/size.h"

#define TEXT_LIMIT (256 * MIB)

size_t utf8_valid_length(struct span text) {
    size_t at = 0;
    while (at < text.length) {
        int32_t character;
        utf8proc_ssize_t length =
            utf8proc_iterate((const uint8_t *)text.bytes + at, (utf8proc_ssize_t)(text.length - at), &character);
        if (length <= 0) break;
        at += (size_t)length;
    }
    return at;
}

static bool is_utf8(struct span text) {
    return utf8_valid_length(text) == text.length;
}

/* Everything after the check of a caller's text counts on whole characters. */
static bool steps_are_utf8(Kmoe__TextStep *const *steps, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!is_utf8(span_of(steps[i]->pattern)) || !is_utf8(span_of(steps[i]->text))) return false;
    return true;
}

struct insertion {
    struct kmoe_tokenizer *tokenizer;
    const Kmoe__AddedToken *token;
    struct error *error;
};

static bool insert_added(void *context, struct span content, bool first) {
    (void)first;
    const struct insertion *insertion = context;
    struct kmoe_tokenizer *tokenizer = insertion->tokenizer;
    const Kmoe__AddedToken *token = insertion->token;
    return added_insert(token->normalized ? &tokenizer->normalized_tokens : &tokenizer->raw_tokens, token, content,
                        tokenizer->message->kinds.data[token->id] == TOKEN_KIND(CONTROL), insertion->error);
}

static bool index_added_tokens(struct kmoe_tokenizer *tokenizer, struct error *error) {
    for (size_t i = 0; i < tokenizer->message->n_added_tokens; i++) {
        const Kmoe__AddedToken *token = tokenizer->message->added_tokens[i];
        struct span content = {(const char *)token->content.data, token->content.len};
        if (!is_utf8(content)) continue; /* no text holds it as whole characters */
        struct insertion insertion = {tokenizer, token, error};
        struct steps_work work = steps_work_for(content.length, &insertion, error);
        bool ok = steps_run(token->normalized ? &tokenizer->normalizers : &(struct steps){0}, content, true,
                            insert_added, &work);
        steps_work_free(&work);
        if (!ok) return false;
    }
    added_sort(&tokenizer->raw_tokens);
    added_sort(&tokenizer->normalized_tokens);
    return true;
}

static bool prepare(struct kmoe_tokenizer *tokenizer, struct error *error) {
    const Kmoe__Tokenizer *message = tokenizer->message;
    if (!steps_are_utf8(message->normalizers, message->n_normalizers) ||
        !steps_are_utf8(message->pre_tokenizers, message->n_pre_tokenizers))
        return fail(error, "one of its steps is not UTF-8");
    return pieces_index(&tokenizer->pieces, message, error) &&
           steps_compile(&tokenizer->normalizers, message->normalizers, message->n_normalizers, error) &&
           steps_compile(&tokenizer->pre_tokenizers, message->pre_tokenizers, message->n_pre_tokenizers, error) &&
           index_added_tokens(tokenizer, error) && array_reserve(&tokenizer->ids, 0, sizeof(int32_t), error);
}

struct kmoe_tokenizer *tokenizer_create(Kmoe__Tokenizer *message, struct error *error) {
    struct kmoe_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) {
        kmoe__tokenizer__free_unpacked(message, NULL);
        error_set(error, "out of memory");
        return NULL;
    }
    tokenizer->message = message;
    if (prepare(tokenizer, error)) return tokenizer;
    error_prefix(error, "cannot use the model's tokenizer");
    kmoe_tokenizer_close(tokenizer);
    return NULL;
}

void kmoe_tokenizer_close(struct kmoe_tokenizer *tokenizer) {
    if (!tokenizer) return;
    array_free(&tokenizer->ids);
    steps_free(&tokenizer->normalizers);
    steps_free(&tokenizer->pre_tokenizers);
    added_free(&tokenizer->raw_tokens);
    added_free(&tokenizer->normalized_tokens);
    pieces_free(&tokenizer->pieces);
    kmoe__tokenizer__free_unpacked(tokenizer->message, NULL);
    free(tokenizer);
}

void tokenizer_make_control(struct kmoe_tokenizer *tokenizer, const Kmoe__AddedToken *token) {
    added_make_control(token->normalized ? &tokenizer->normalized_tokens : &tokenizer->raw_tokens, token);
}

const char *kmoe_tokenizer_message(const struct kmoe_tokenizer *tokenizer) {
    return tokenizer->error.message;
}

/* One text on its way to tokens. */
struct tokenization {
    const struct kmoe_tokenizer *tokenizer;
    bool with_control;
    struct bpe bpe;
    struct steps_work work;
    struct array *ids;
};

static bool append_ids(struct tokenization *state, const void *ids, size_t count) {
    return array_append(state->ids, ids, count, sizeof(int32_t), state->work.error);
}

/* Emits the tokens of `set` that are in `text`, and runs `steps` and then `handle` on what lies between them. */
static bool cut_added_tokens(struct tokenization *state, const struct added_set *set, struct span text, bool first,
                             const struct steps *steps, part_handler *handle) {
    for (size_t done = 0; done < text.length;) {
        struct added_match match = added_find(set, text, done, state->with_control, NULL);
        if (!steps_run(steps, span_slice(text, done, match.start), first && !done, handle, &state->work) ||
            !append_ids(state, &match.id, match.id >= 0))
            return false;
        done = match.end;
    }
    return true;
}

static bool encode_word(void *context, struct span word, bool first) {
    (void)first;
    struct tokenization *state = context;
    return bpe_encode(&state->bpe, word, state->ids, state->work.error);
}

static bool encode_normalized(void *context, struct span text, bool first) {
    struct tokenization *state = context;
    return cut_added_tokens(state, &state->tokenizer->normalized_tokens, text, first, &state->tokenizer->pre_tokenizers,
                            encode_word);
}

static bool check_text(struct span text, struct error *error) {
    if (text.length > TEXT_LIMIT)
        return fail(error, "the text is more than %s; split it", size_format(TEXT_LIMIT).text);
    size_t valid = utf8_valid_length(text), line = 1;
    if (valid == text.length) return true;
    for (size_t at = 0; at < valid; at++) line += text.bytes[at] == '\n';
    return fail(error, "the text is not UTF-8: line %zu has the byte 0x%02x; save it as UTF-8", line,
                (uint8_t)text.bytes[valid]);
}

static bool encode(struct tokenization *state, struct span text, unsigned flags) {
    const struct kmoe_tokenizer *tokenizer = state->tokenizer;
    const Kmoe__Tokenizer *message = tokenizer->message;
    size_t start = state->ids->count, prefix = flags & KMOE_TEXT_PREFIX ? message->n_prefix_ids : 0;
    if (!append_ids(state, message->prefix_ids, prefix) ||
        !cut_added_tokens(state, &tokenizer->raw_tokens, text, !(flags & TEXT_LATER_PART), &tokenizer->normalizers,
                          encode_normalized))
        return false;
    /* A chat template may have written the BOS already. */
    int32_t *ids = (int32_t *)state->ids->items + start;
    size_t count = state->ids->count - start;
    if (prefix && count >= 2 * prefix && !memcmp(ids, ids + prefix, prefix * sizeof *ids)) {
        memmove(ids, ids + prefix, (count - prefix) * sizeof *ids);
        state->ids->count -= prefix;
    }
    return !(flags & KMOE_TEXT_SUFFIX) || append_ids(state, message->suffix_ids, message->n_suffix_ids);
}

enum kmoe_result tokenizer_encode(const struct kmoe_tokenizer *tokenizer, struct span text, unsigned flags,
                                  struct array *ids, struct error *error) {
    if (!check_text(text, error)) return KMOE_INVALID_ARGUMENT;
    struct tokenization state = {tokenizer, flags & KMOE_TEXT_CONTROL, {.pieces = &tokenizer->pieces}, .ids = ids};
    state.work = steps_work_for(text.length, &state, error);
    bool ok = encode(&state, text, flags);
    steps_work_free(&state.work);
    bpe_free(&state.bpe);
    return ok ? KMOE_OK : KMOE_FAILED;
}

enum kmoe_result kmoe_tokenize(struct kmoe_tokenizer *tokenizer, const char *text, size_t length, unsigned flags,
                               const int32_t **ids, size_t *count) {
    tokenizer->ids.count = 0;
    enum kmoe_result result =
        tokenizer_encode(tokenizer, (struct span){text, length}, flags, &tokenizer->ids, &tokenizer->error);
    if (!result) *ids = tokenizer->ids.items, *count = tokenizer->ids.count;
    return result;
}
