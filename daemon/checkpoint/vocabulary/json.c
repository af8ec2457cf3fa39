/* The BPE model and the added tokens of a tokenizer.json. */
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/vocabulary/builder.h"

/* json-c cuts a key at NUL, and a token may hold one. So U+10FFFF, which is no character, stands in for it while the
 * file is parsed. With the rest of the six bytes of "\u0000", that is: */
#define NUL_STAND_IN "\xf4\x8f\xbf\xbf~0"
enum { NUL_ESCAPE_BYTES = 6 };

struct json_object *tokenizer_json_parse(char *text, int64_t length, const char *path, struct error *error) {
    for (char *at = strchr(text, '\\'); at && at[1]; at = strchr(at + 2, '\\'))
        if (!strncmp(at, "\\u0000", NUL_ESCAPE_BYTES)) memcpy(at, (const char[]){NUL_STAND_IN}, NUL_ESCAPE_BYTES);
    return json_parse_object(text, length, path, error);
}

/* A copy that the builder owns, with its NULs back. `bytes` is NULL on failure. */
static struct metadata_text keep_spelling(struct vocabulary_builder *builder, const char *string) {
    char *copy = builder_keep(builder, TEXT_OF(string)), *out = copy;
    for (const char *in = string; copy && *in; out++) {
        bool nul = !strncmp(in, NUL_STAND_IN, NUL_ESCAPE_BYTES);
        *out = nul ? '\0' : *in;
        in += nul ? NUL_ESCAPE_BYTES : 1;
    }
    return (struct metadata_text){copy, out - copy};
}

/* For a text that is only looked up. */
static struct metadata_text view_spelling(struct vocabulary_builder *builder, const char *string) {
    return strstr(string, NUL_STAND_IN) ? keep_spelling(builder, string) : TEXT_OF(string);
}

/* Raises *count to cover `id`. */
static bool count_id(struct vocabulary_builder *builder, const char *token, int64_t id, int64_t *count) {
    if (id < 0 || id >= MAX_TOKENS)
        return fail(builder->error, "the id of the token \"%.100s\" is not a number from 0 to %d", token ? token : "",
                    MAX_TOKENS - 1);
    if (id >= *count) *count = id + 1;
    return true;
}

static int64_t id_of(const struct json_object *number) {
    return json_object_is_type(number, json_type_int) ? json_object_get_int64(number) : -1;
}

static const char *content_of(const struct json_object *token) {
    return json_object_get_string(json_typed(token, "content", json_type_string));
}

/* tokenizer.json's added tokens, and then those that only tokenizer_config.json has, in the same form. */
static struct json_object *gather_added(struct json_object *tokenizer, struct json_object *config) {
    struct json_object *all = json_object_new_array(), *list = json_typed(tokenizer, "added_tokens", json_type_array);
    for (size_t i = 0; all && list && i < json_object_array_length(list); i++)
        json_object_array_add(all, json_object_get(json_object_array_get_idx(list, i)));
    struct json_object *by_id = json_typed(config, "added_tokens_decoder", json_type_object);
    if (!all || !by_id) return all;
    json_object_object_foreach(by_id, key, token) {
        char *end;
        long long id = strtoll(key, &end, 10);
        if (!content_of(token)) continue;
        json_object_object_add(token, "id", json_object_new_int64(*end || end == key ? -1 : id));
        json_object_array_add(all, json_object_get(token));
    }
    return all;
}

bool looks_like_marker(const char *text) {
    size_t length = strlen(text);
    return (length > 4 && !strncmp(text, "<|", 2) && !strcmp(text + length - 2, "|>")) ||
           (length > 8 && !strncmp(text, "<｜", 4) && !strcmp(text + length - 4, "｜>"));
}

static bool read_added_token(struct vocabulary_builder *builder, const struct json_object *token) {
    const char *content = content_of(token);
    if (!content) return fail(builder->error, "an added token has no content");
    struct metadata_text spelling = keep_spelling(builder, content);
    if (!spelling.bytes) return false;
    bool special = json_flag(token, "special", false);
    int id = builder_find(builder, spelling);
    if (id < 0) {
        id = (int)id_of(json_object_object_get(token, "id"));
        if (!builder_set_token(builder, id, spelling, KMOE__TOKEN_KIND__TOKEN_KIND_LITERAL)) return false;
    }
    if (spelling.length && (special || looks_like_marker(content)))
        builder->tokens[id].kind = KMOE__TOKEN_KIND__TOKEN_KIND_CONTROL;
    Kmoe__AddedToken *added = builder_mark_added(builder, id);
    if (!added) return false;
    added->normalized = json_flag(token, "normalized", !special);
    added->strip_left = json_flag(token, "lstrip", false);
    added->strip_right = json_flag(token, "rstrip", false);
    added->single_word = json_flag(token, "single_word", false);
    return true;
}

static bool read_vocab(struct vocabulary_builder *builder, struct json_object *vocab, bool byte_fallback) {
    json_object_object_foreach(vocab, token, number) {
        struct metadata_text spelling = keep_spelling(builder, token);
        int id = (int)id_of(number);
        if (!spelling.bytes) return false;
        if (builder->tokens[id].spelling.length)
            return fail(builder->error, "the tokens \"%.*s\" and \"%.100s\" both have the id %d",
                        TEXT_SHOWN(builder->tokens[id].spelling), token, id);
        bool byte = byte_fallback && spelled_byte(spelling) >= 0;
        if (!builder_set_token(builder, id, spelling,
                               byte ? KMOE__TOKEN_KIND__TOKEN_KIND_BYTE : KMOE__TOKEN_KIND__TOKEN_KIND_NORMAL))
            return false;
    }
    return true;
}

/* "left right", or ["left", "right"]. */
static bool read_merge(struct vocabulary_builder *builder, struct json_object *merge, size_t index) {
    struct metadata_text parts[2] = {{0}};
    if (json_object_is_type(merge, json_type_string)) {
        const char *text = json_object_get_string(merge);
        if (!strncmp(text, "#version", 8)) return true;
        merge_split(view_spelling(builder, text), &parts[0], &parts[1]);
    } else if (json_object_is_type(merge, json_type_array) && json_object_array_length(merge) == 2) {
        for (size_t i = 0; i < 2; i++) {
            struct json_object *part = json_object_array_get_idx(merge, i);
            if (json_object_is_type(part, json_type_string))
                parts[i] = view_spelling(builder, json_object_get_string(part));
        }
    }
    if (!parts[0].bytes || !parts[1].bytes) return fail(builder->error, "merge %zu is not a pair of tokens", index + 1);
    return builder_add_merge(builder, parts[0], parts[1], true);
}

static bool check_model(struct vocabulary_builder *builder, const struct json_object *model) {
    const char *type = json_object_get_string(json_typed(model, "type", json_type_string));
    if (type && strcmp(type, "BPE") != 0)
        return fail(builder->error, "the tokenizer is of the kind \"%.100s\", and kmoe has only BPE", type);
    if (!json_typed(model, "vocab", json_type_object) || !json_typed(model, "merges", json_type_array))
        return fail(builder->error, "there is no BPE model with a \"vocab\" and \"merges\"");
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < sizeof affixes / sizeof *affixes; i++)
        if (json_object_get_string_len(json_typed(model, affixes[i], json_type_string)))
            return fail(builder->error, "kmoe does not implement BPE's \"%s\"", affixes[i]);
    if (json_object_get_double(json_object_object_get(model, "dropout")) > 0)
        return fail(builder->error, "BPE's \"dropout\" is for training; set it to null");
    return true;
}

static bool read_model(struct vocabulary_builder *builder, const struct json_object *model,
                       const struct json_object *added) {
    struct json_object *vocab = json_object_object_get(model, "vocab"),
                       *merges = json_object_object_get(model, "merges");
    int64_t count = 0;
    json_object_object_foreach(vocab, spelling, number) {
        if (!count_id(builder, spelling, id_of(number), &count)) return false;
    }
    for (size_t i = 0; i < json_object_array_length(added); i++) {
        const struct json_object *token = json_object_array_get_idx(added, i);
        if (!count_id(builder, content_of(token), id_of(json_object_object_get(token, "id")), &count)) return false;
    }
    if (!builder_reserve(builder, count, (int64_t)json_object_array_length(merges)) ||
        !read_vocab(builder, vocab, json_flag(model, "byte_fallback", false)))
        return false;
    for (size_t i = 0; i < json_object_array_length(merges); i++)
        if (!read_merge(builder, json_object_array_get_idx(merges, i), i)) return false;

    const char *unknown = json_object_get_string(json_typed(model, "unk_token", json_type_string));
    builder->message.unknown_id = unknown ? builder_find(builder, TEXT_OF(unknown)) : -1;
    builder->message.fuse_unknown = json_flag(model, "fuse_unk", false);
    builder->message.whole_words = json_flag(model, "ignore_merges", false);
    for (size_t i = 0; i < json_object_array_length(added); i++)
        if (!read_added_token(builder, json_object_array_get_idx(added, i))) return false;
    return true;
}

bool vocabulary_from_json(struct vocabulary_builder *builder, struct json_object *tokenizer,
                          struct json_object *config) {
    const struct json_object *model = json_object_object_get(tokenizer, "model");
    if (!check_model(builder, model)) return false;
    struct json_object *added = gather_added(tokenizer, config);
    bool ok = added ? read_model(builder, model, added) : fail_memory(builder->error);
    json_object_put(added);
    return ok;
}
