/* A checkpoint's tokenizer and chat template, as the protocol's Tokenizer message. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "proto/support/error.h"

struct checkpoint;

/* The sampling that a model's files recommend. As in the protocol, 0 is off. */
struct sampling_defaults {
    bool given;
    float temperature, top_k, top_p, min_p, repetition_penalty;
};

/* Each member of `advice`, under its names in generation_config.json and in GGUF. */
struct advice_key {
    const char *json, *gguf;
    size_t offset;
    double max;
};
enum { ADVICE_KEYS = 5 };
extern const struct advice_key advice_keys[ADVICE_KEYS];

struct vocabulary {
    uint8_t *tokenizer; /* a serialized Tokenizer; NULL if the checkpoint has none, and serves token ids only */
    size_t tokenizer_size;
    uint8_t hash[16]; /* of those bytes: XXH3-128, in its canonical (big-endian) form */

    int eos_count; /* a checkpoint with no tokenizer may still have these */
    int32_t *eos_ids;
    struct sampling_defaults advice;
};

/* Reads no weights. A tokenizer with a part that kmoe does not implement is an error that names the part.
 * `usual_template` is for files that have none, and may be NULL. After a failure there is nothing to free. */
bool vocabulary_load(const struct checkpoint *checkpoint, const char *usual_template, struct vocabulary *vocabulary,
                     struct error *error);

/* compare.c. Whether nearly all of two checkpoints' tokens have the same numbers. Unknown if either has no tokenizer
 * that kmoe reads. */
enum token_agreement { TOKENS_UNKNOWN, TOKENS_AGREE, TOKENS_DIFFER };
enum token_agreement vocabulary_compare(const struct checkpoint *model, const struct checkpoint *other);

void vocabulary_free(struct vocabulary *vocabulary);
