/* A Tokenizer message under construction, and the readers of each kind of file that fill it. */
#pragma once

#include <json.h>
#include <string.h>

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/checkpoint/vocabulary/vocabulary.h"
#include "proto/kmoe.pb-c.h"
#include "proto/support/json.h"

/* Past these, a tokenizer is refused. */
enum { MAX_TOKENS = 1 << 22, MAX_TEXT_STEPS = 64, MAX_EOS_IDS = 256, MAX_CHAT_TEMPLATES = 64 };

#define SPACE_MARKER "\xe2\x96\x81" /* U+2581, SentencePiece's space */
/* Matches what DeepSeek's "\s+$" does, without trying again from each space of a long run. */
#define TRAILING_SPACE "(?<!\\s)\\s+$"
#define TEXT_OF(string) ((struct metadata_text){string, (int64_t)strlen(string)})
/* The arguments of "%.*s" for a text in an error. */
#define TEXT_SHOWN(text) (int)((text).length < 100 ? (text).length : 100), (text).bytes

struct builder_token {
    struct metadata_text spelling; /* as in the file: "Ġa" for " a" if byte-level, and "<0x0A>" for a byte */
    Kmoe__TokenKind kind;
    Kmoe__AddedToken *added; /* NULL unless it is found in the text as a whole */
};

/* Texts that are handed to a builder must outlast builder_pack, unless they came from builder_keep. */
struct vocabulary_builder {
    Kmoe__Tokenizer message;
    int token_count; /* 0 if the checkpoint has no tokenizer */
    struct builder_token *tokens;
    struct lh_table *index; /* spelling -> token */
    Kmoe__TextStep *normalizers[MAX_TEXT_STEPS], *pre_tokenizers[MAX_TEXT_STEPS];
    Kmoe__ChatTemplate *templates[MAX_CHAT_TEMPLATES];
    int eos_count;
    int32_t eos_ids[MAX_EOS_IDS];
    struct sampling_defaults advice;
    struct unused unused;
    struct builder_block *blocks;
    struct error *error;
};

void builder_init(struct vocabulary_builder *builder, struct error *error);
void builder_free(struct vocabulary_builder *builder);

/* Zeroed memory, and a copy with a NUL after it, both of which last until builder_free. NULL sets the error. */
void *builder_allocate(struct vocabulary_builder *builder, size_t count, size_t size);
char *builder_keep(struct vocabulary_builder *builder, struct metadata_text text);

/* Makes room for this many tokens, all unused at first, and merges. */
bool builder_reserve(struct vocabulary_builder *builder, int64_t token_count, int64_t merge_count);
bool builder_set_token(struct vocabulary_builder *builder, int id, struct metadata_text spelling, Kmoe__TokenKind kind);
/* The token is found in the text by its spelling. The caller may set the flags of the result; NULL on failure. */
Kmoe__AddedToken *builder_mark_added(struct vocabulary_builder *builder, int id);
/* -1 if no token is spelled so. */
int builder_find(const struct vocabulary_builder *builder, struct metadata_text spelling);
/* The byte-level spelling of these bytes; its `bytes` are NULL on failure. */
struct metadata_text builder_spell_bytes(struct vocabulary_builder *builder, const uint8_t *bytes, int64_t length);
/* The byte that "<0x0A>" stands for, or -1. */
int spelled_byte(struct metadata_text spelling);

/* Parts "left right" at its space. */
bool merge_split(struct metadata_text merge, struct metadata_text *left, struct metadata_text *right);
/* A merge of tokens that do not exist is an error if `strict`, and otherwise skipped. */
bool builder_add_merge(struct vocabulary_builder *builder, struct metadata_text left, struct metadata_text right,
                       bool strict);

/* In place of merges. With NULL, an earlier token joins first. */
bool builder_set_scores(struct vocabulary_builder *builder, const struct metadata_value *scores);

enum text_stage { STAGE_NORMALIZER, STAGE_PRE_TOKENIZER };
/* `pattern` and `text` may be NULL. NULL on failure. */
Kmoe__TextStep *builder_add_step(struct vocabulary_builder *builder, enum text_stage stage, Kmoe__TextStepKind kind,
                                 const char *pattern, const char *text);

/* Makes `id` the whole of the prefix or of the suffix. */
bool builder_set_end(struct vocabulary_builder *builder, bool suffix, int id);
bool builder_add_eos(struct vocabulary_builder *builder, int64_t id);
/* Replaces one of the same name. */
bool builder_add_template(struct vocabulary_builder *builder, struct metadata_text name, struct metadata_text source);

/* The serialized message, for the caller to free. NULL on failure. */
uint8_t *builder_pack(struct vocabulary_builder *builder, size_t *size);

/* advice.c. `config` is generation_config.json, or NULL. */
bool advice_from_json(struct vocabulary_builder *builder, struct json_object *config, const char *folder);
bool advice_from_gguf(struct vocabulary_builder *builder, const struct metadata *metadata);

/* gguf.c */
enum gguf_token_type {
    GGUF_TOKEN_NORMAL = 1,
    GGUF_TOKEN_UNKNOWN,
    GGUF_TOKEN_CONTROL,
    GGUF_TOKEN_USER_DEFINED,
    GGUF_TOKEN_UNUSED,
    GGUF_TOKEN_BYTE
};
bool vocabulary_from_gguf(struct vocabulary_builder *builder, const struct metadata *metadata);

/* patterns.c: what GGUF's name of a pre-tokenizer stands for. */
struct pre_tokenizer {
    const char *names; /* parted by spaces */
    const char *const *patterns;
    bool whole_words, adds_bos, nfc;
};
extern const char gpt2_pattern[];
const struct pre_tokenizer *pre_tokenizer_find(struct metadata_text name, struct error *error);
/* NULL past the last. */
const struct pre_tokenizer *pre_tokenizer_at(size_t index);
bool builder_use_pre_tokenizer(struct vocabulary_builder *builder, const struct pre_tokenizer *pre);

/* tiktoken.c. It cuts up `text`, which has a NUL after it. */
bool vocabulary_from_tiktoken(struct vocabulary_builder *builder, char *text, int64_t length,
                              const struct json_object *config);

/* folder.c */
bool vocabulary_from_folder(struct vocabulary_builder *builder, const char *path);

/* json.c: tokenizer.json, and the tokens that tokenizer_config.json adds to it. */
struct json_object *tokenizer_json_parse(char *text, int64_t length, const char *path, struct error *error);
bool vocabulary_from_json(struct vocabulary_builder *builder, struct json_object *tokenizer,
                          struct json_object *config);
/* Some models do not call the markers of their turns special. llama.cpp's converter knows them by their shape too. */
bool looks_like_marker(const char *text);

/* steps.c: tokenizer.json's steps before and after the model. `has_ends` tells whether they say which
 * tokens go around a text. */
bool steps_from_json(struct vocabulary_builder *builder, const struct json_object *tokenizer, bool *has_ends);
