/* Moonshot's tiktoken.model: a line for each token, with its bytes in base64 and its rank. The rest is in the code that
 * comes with Kimi and Moonlight: their pre-tokenizer, and 256 special tokens that tokenizer_config.json may name. */
#include <resolv.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/checkpoint/vocabulary/builder.h"

enum { SPECIAL_TOKENS = 256, MAX_TOKEN_BYTES = 4096 };

#define BLANKS " \t\r"

static bool read_line(struct vocabulary_builder *builder, char *line, int64_t number, int count) {
    char *rest, *end;
    const char *encoded = strtok_r(line, BLANKS, &rest), *digits = strtok_r(NULL, BLANKS, &rest);
    if (!encoded) return true;
    uint8_t bytes[MAX_TOKEN_BYTES];
    int length = b64_pton(encoded, bytes, sizeof bytes);
    long rank = digits ? strtol(digits, &end, 10) : -1;
    if (length <= 0 || rank < 0 || *end || strtok_r(NULL, BLANKS, &rest))
        return fail(builder->error, "line %lld is not a token in base64 and its rank; download the file again",
                    (long long)number);
    if (rank >= count || builder->tokens[rank].spelling.length)
        return fail(builder->error,
                    "line %lld has the rank %ld, but the %d tokens must have one each, from 0; download the file again",
                    (long long)number, rank, count);
    struct metadata_text spelling = builder_spell_bytes(builder, bytes, length);
    return spelling.bytes && builder_set_token(builder, (int)rank, spelling, KMOE__TOKEN_KIND__TOKEN_KIND_NORMAL);
}

static int64_t count_tokens(const char *text) {
    int64_t count = 0;
    for (text += strspn(text, BLANKS "\n"); *text; text += strspn(text, BLANKS "\n"), count++)
        text += strcspn(text, "\n");
    return count;
}

/* A token that is not marked special, such as <think>, is text to a reader. */
static bool add_special_token(struct vocabulary_builder *builder, int id, const struct json_object *named) {
    char key[16], reserved[32];
    snprintf(key, sizeof key, "%d", id);
    snprintf(reserved, sizeof reserved, "<|reserved_token_%d|>", id);
    const struct json_object *entry = json_object_object_get(named, key);
    const char *content = json_object_get_string(json_typed(entry, "content", json_type_string));
    if (!content) content = reserved;
    const char *kept = builder_keep(builder, TEXT_OF(content));
    bool control = json_flag(entry, "special", true) || looks_like_marker(content);
    return kept &&
           builder_set_token(builder, id, TEXT_OF(kept),
                             control ? KMOE__TOKEN_KIND__TOKEN_KIND_CONTROL : KMOE__TOKEN_KIND__TOKEN_KIND_LITERAL) &&
           builder_mark_added(builder, id);
}

bool vocabulary_from_tiktoken(struct vocabulary_builder *builder, char *text, int64_t length,
                              const struct json_object *config) {
    int64_t count = count_tokens(text);
    if (!count || memchr(text, 0, length)) return fail(builder->error, "it is not a list of tokens; download it again");
    builder->message.byte_level = true;
    if (!builder_reserve(builder, count + SPECIAL_TOKENS, 0)) return false;
    for (int64_t number = 1; text; number++)
        if (!read_line(builder, strsep(&text, "\n"), number, (int)count)) return false;
    const struct json_object *named = json_typed(config, "added_tokens_decoder", json_type_object);
    for (int id = (int)count; id < builder->token_count; id++)
        if (!add_special_token(builder, id, named)) return false;
    return builder_set_scores(builder, NULL) &&
           builder_use_pre_tokenizer(builder, pre_tokenizer_find(TEXT_OF("kimi-k2"), builder->error));
}
