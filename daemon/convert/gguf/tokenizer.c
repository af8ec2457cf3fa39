/* A folder's tokenizer, chat templates and sampling defaults as GGUF's keys. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/checkpoint/files.h"
#include "daemon/convert/gguf/model.h"
#include "daemon/convert/gguf/pre_tokenizer.h"
#include "proto/support/log.h"

#define KEY(name) "tokenizer.ggml." name
#define STEP(name) KMOE__TEXT_STEP_KIND__TEXT_STEP_KIND_##name

enum { LONGEST_RANKED = 8192 };

struct export {
    struct gguf_keys *keys;
    const struct vocabulary_builder *builder;
    int64_t count; /* of the model's ids, which GGUF must list all, and no more */
};

static enum gguf_token_type type_of(const struct export *export, int id) {
    const struct vocabulary_builder *builder = export->builder;
    if (id >= builder->token_count) return GGUF_TOKEN_UNUSED;
    switch (builder->tokens[id].kind) {
    case KMOE__TOKEN_KIND__TOKEN_KIND_UNUSED:
        return GGUF_TOKEN_UNUSED;
    case KMOE__TOKEN_KIND__TOKEN_KIND_CONTROL:
        return id == builder->message.unknown_id ? GGUF_TOKEN_UNKNOWN : GGUF_TOKEN_CONTROL;
    case KMOE__TOKEN_KIND__TOKEN_KIND_BYTE:
        return GGUF_TOKEN_BYTE;
    default:
        return builder->tokens[id].added ? GGUF_TOKEN_USER_DEFINED : GGUF_TOKEN_NORMAL;
    }
}

static void put_tokens(const struct export *export) {
    gguf_put_array(export->keys, KEY("tokens"), METADATA_STRING, export->count);
    for (int id = 0; id < export->count; id++) {
        char padding[32];
        snprintf(padding, sizeof padding, "[PAD%d]", id);
        bool unused = type_of(export, id) == GGUF_TOKEN_UNUSED;
        gguf_add_string(&export->keys->bytes, unused ? text_of(padding) : export->builder->tokens[id].spelling);
    }
    gguf_put_array(export->keys, KEY("token_type"), METADATA_I32, export->count);
    for (int id = 0; id < export->count; id++) bytes_add_number(&export->keys->bytes, type_of(export, id), 4);
}

static void add_merge(struct bytes *merges, struct metadata_text left, struct metadata_text right) {
    bytes_add_number(merges, left.length + 1 + right.length, 8);
    bytes_add(merges, left.bytes, left.length);
    bytes_add(merges, " ", 1);
    bytes_add(merges, right.bytes, right.length);
}

/* tiktoken has ranks and no merges. A token's merge is of the two parts that the earlier tokens leave of it: this
 * returns the length of the first, or 0. */
static int64_t last_merge(const struct vocabulary_builder *builder, int id) {
    struct metadata_text spelling = builder->tokens[id].spelling;
    int starts[LONGEST_RANKED + 1], parts = 0;
    if (spelling.length > LONGEST_RANKED) return 0;
    for (int at = 0; at < spelling.length; at++)
        if ((spelling.bytes[at] & 0xC0) != 0x80) starts[parts++] = at;
    starts[parts] = (int)spelling.length;
    for (; parts > 2; parts--) {
        int best = id, place = -1;
        for (int i = 0; i + 1 < parts; i++) {
            int rank =
                builder_find(builder, (struct metadata_text){spelling.bytes + starts[i], starts[i + 2] - starts[i]});
            if (rank >= 0 && rank < best) best = rank, place = i;
        }
        if (place < 0) return 0;
        memmove(starts + place + 1, starts + place + 2, (parts - place - 1) * sizeof *starts);
    }
    return parts == 2 ? starts[1] : 0;
}

static void put_merges(const struct export *export) {
    const struct vocabulary_builder *builder = export->builder;
    const uint32_t *ids = builder->message.merges;
    struct bytes merges = {0};
    int64_t count = 0;
    for (size_t i = 0; i < builder->message.n_merges; i += 3) {
        if (ids[i + 2] >= export->count) continue;
        add_merge(&merges, builder->tokens[ids[i]].spelling, builder->tokens[ids[i + 1]].spelling);
        count++;
    }
    for (int id = 0; builder->message.n_scores && id < export->count; id++) {
        int64_t cut = type_of(export, id) == GGUF_TOKEN_NORMAL ? last_merge(builder, id) : 0;
        if (!cut) continue;
        struct metadata_text whole = builder->tokens[id].spelling;
        add_merge(&merges, (struct metadata_text){whole.bytes, cut},
                  (struct metadata_text){whole.bytes + cut, whole.length - cut});
        count++;
    }
    gguf_put_array(export->keys, KEY("merges"), METADATA_STRING, count);
    bytes_take(&export->keys->bytes, &merges);
}

static bool put_byte_level(const struct export *export, const char *given, struct error *error) {
    const Kmoe__Tokenizer *message = &export->builder->message;
    char found[64];
    for (size_t i = 0; !given && i < message->n_normalizers; i++)
        if (message->normalizers[i]->kind != STEP(NFC))
            return fail(error, "GGUF has no keys for the tokenizer's normalizer; to leave it out, name the "
                               "pre-tokenizer with --tokenizer-pre");
    if (!given && !pre_tokenizer_name(message, found, sizeof found))
        return fail(error,
                    "GGUF holds a pre-tokenizer by its name, and none that kmoe knows splits text as this one does; "
                    "give llama.cpp's name for it with --tokenizer-pre");
    if (given && !pre_tokenizer_find(text_of(given), error))
        log_warning("kmoed will refuse this file: %s", error->message);
    log_debug("the pre-tokenizer is %s", given ? given : found);
    gguf_put_text(export->keys, KEY("model"), "gpt2");
    gguf_put_text(export->keys, KEY("pre"), given ? given : found);
    gguf_put_integer(export->keys, KEY("normalizer.nfc"), METADATA_BOOL, message->n_normalizers > 0);
    put_tokens(export);
    put_merges(export);
    return true;
}

/* Whether these steps only mark spaces, and perhaps put one first. No token spans a cut before a marker. */
static bool only_marks_spaces(Kmoe__TextStep *const *steps, size_t count, bool *marks, bool *prefixes) {
    for (size_t i = 0; i < count; i++) {
        Kmoe__TextStepKind kind = steps[i]->kind;
        if (strcmp(kind == STEP(SPLIT) ? steps[i]->pattern : steps[i]->text, SPACE_MARKER) != 0) return false;
        *marks |= kind == STEP(REPLACE);
        *prefixes |= kind == STEP(PREPEND) || kind == STEP(ENSURE_PREFIX) || kind == STEP(ENSURE_FIRST_PREFIX);
    }
    return true;
}

/* SentencePiece joins by scores. An earlier merge gives a higher one. */
static bool put_sentencepiece(const struct export *export, struct error *error) {
    const Kmoe__Tokenizer *message = &export->builder->message;
    bool marks = false, prefixes = false;
    if (!only_marks_spaces(message->normalizers, message->n_normalizers, &marks, &prefixes) ||
        !only_marks_spaces(message->pre_tokenizers, message->n_pre_tokenizers, &marks, &prefixes) || !marks)
        return fail(error,
                    "GGUF holds only byte-level and SentencePiece tokenizers, and this is neither; run the folder "
                    "with \"kmoed --quant\" instead");
    float *scores = calloc(export->count, sizeof *scores);
    if (!scores) return fail_memory(error);
    for (int64_t id = 0; id < export->count; id++) scores[id] = -1e9F;
    for (int64_t rank = (int64_t)message->n_merges / 3 - 1; rank >= 0; rank--)
        if (message->merges[3 * rank + 2] < export->count) scores[message->merges[3 * rank + 2]] = (float)-rank;
    gguf_put_text(export->keys, KEY("model"), "llama");
    gguf_put_text(export->keys, KEY("pre"), "default");
    gguf_put_integer(export->keys, KEY("add_space_prefix"), METADATA_BOOL, prefixes);
    put_tokens(export);
    gguf_put_array(export->keys, KEY("scores"), METADATA_F32, export->count);
    bytes_add(&export->keys->bytes, scores, export->count * (int64_t)sizeof *scores);
    free(scores);
    return true;
}

static bool put_id(const struct export *export, const char *key, int64_t id) {
    if (id < 0 || id >= export->count) return false;
    gguf_put_integer(export->keys, key, METADATA_U32, id);
    return true;
}

/* GGUF has three keys for the ids that end a reply. */
static void put_ends(const struct export *export) {
    static const char *const keys[] = {KEY("eos_token_id"), KEY("eot_token_id"), KEY("eom_token_id")};
    const struct vocabulary_builder *builder = export->builder;
    const Kmoe__Tokenizer *message = &builder->message;
    int64_t bos = -1, eos = -1;
    if (builder->token_count) {
        bos = message->n_prefix_ids == 1 ? (int64_t)*message->prefix_ids
                                         : builder_find(builder, text_of(message->bos_token));
        eos = message->n_suffix_ids == 1 ? (int64_t)*message->suffix_ids
                                         : builder_find(builder, text_of(message->eos_token));
    }
    put_id(export, KEY("bos_token_id"), bos);
    put_id(export, KEY("unknown_token_id"), message->unknown_id);
    int used = put_id(export, keys[0], eos);
    for (int i = 0; i < builder->eos_count; i++) {
        if (builder->eos_ids[i] == eos) continue;
        if (used < 3)
            used += put_id(export, keys[used], builder->eos_ids[i]);
        else
            log_warning("llama.cpp reads three EOS ids, so %d will end a reply only in kmoe", builder->eos_ids[i]);
    }
    if (builder->eos_count > 3) { /* Ollama's key */
        gguf_put_array(export->keys, KEY("eos_token_ids"), METADATA_I32, builder->eos_count);
        for (int i = 0; i < builder->eos_count; i++) bytes_add_number(&export->keys->bytes, builder->eos_ids[i], 4);
    }
    if (message->n_prefix_ids > 1 || message->n_suffix_ids > 1)
        log_warning("the tokenizer puts several tokens around a text, which GGUF cannot say; only a chat template will "
                    "add them");
    gguf_put_integer(export->keys, KEY("add_bos_token"), METADATA_BOOL, message->n_prefix_ids == 1);
    gguf_put_integer(export->keys, KEY("add_eos_token"), METADATA_BOOL, message->n_suffix_ids == 1);
}

static void put_templates(const struct export *export) {
    const Kmoe__Tokenizer *message = &export->builder->message;
    struct bytes names = {0};
    int64_t named = 0;
    for (size_t i = 0; i < message->n_chat_templates; i++) {
        const Kmoe__ChatTemplate *template = message->chat_templates[i];
        bool usual = strcmp(template->name, "default") == 0;
        struct bytes key = {0};
        bytes_print(&key, "tokenizer.chat_template%s%s", usual ? "" : ".", usual ? "" : template->name);
        if (!key.failed) gguf_put_text(export->keys, (char *)key.data, template->source);
        names.failed |= key.failed;
        bytes_free(&key);
        if (!usual) gguf_add_string(&names, text_of(template->name));
        named += !usual;
    }
    if (named) gguf_put_array(export->keys, "tokenizer.chat_templates", METADATA_STRING, named);
    bytes_take(&export->keys->bytes, &names);
}

static void put_sampling(struct gguf_keys *keys, const struct sampling_defaults *advice) {
    for (const struct advice_key *key = advice_keys; advice->given && key < advice_keys + ADVICE_KEYS; key++) {
        const float *value = (const float *)((const char *)advice + key->offset);
        if (value == &advice->top_k && *value > 0)
            gguf_put_integer(keys, key->gguf, METADATA_I32, (int64_t)*value);
        else if (*value > 0 || value == &advice->temperature)
            gguf_put_float(keys, key->gguf, *value);
    }
}

bool gguf_put_tokenizer(struct gguf_keys *keys, const char *folder, int64_t vocabulary, const char *pre_tokenizer,
                        struct error *error) {
    struct vocabulary_builder builder;
    struct export export = {keys, &builder, vocabulary};
    builder_init(&builder, error);
    bool ok = vocabulary_from_folder(&builder, folder);
    put_sampling(keys, &builder.advice);
    if (ok && !builder.token_count) {
        log_warning("%s has no tokenizer, so the output will serve token ids only", folder);
        gguf_put_text(keys, KEY("model"), "no_vocab");
    } else if (ok) {
        ok = builder.message.byte_level ? put_byte_level(&export, pre_tokenizer, error)
                                        : put_sentencepiece(&export, error);
    }
    if (ok && builder.token_count > vocabulary)
        log_warning("the tokenizer has %d ids, and the model only %" PRId64 "; the others are left out",
                    builder.token_count, vocabulary);
    if (ok) put_ends(&export), put_templates(&export);
    builder_free(&builder);
    return ok;
}
