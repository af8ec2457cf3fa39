/* A checkpoint's tokenizer and chat template, as the protocol's Tokenizer message. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "proto/support/error.h"

struct checkpoint;

struct vocabulary {
    uint8_t *tokenizer; /* a serialized Tokenizer; NULL if the checkpoint has none, and serves token ids only */
    size_t tokenizer_size;
    uint8_t hash[16]; /* of those bytes: XXH3-128, in its canonical (big-endian) form */

    int eos_count; /* a checkpoint with no tokenizer may still have these */
    int32_t *eos_ids;
};

/* Reads no weights. A tokenizer with a part that kmoe does not implement is an error that names the part.
 * After a failure there is nothing to free. */
bool vocabulary_load(const struct checkpoint *checkpoint, struct vocabulary *vocabulary, struct error *error);

void vocabulary_free(struct vocabulary *vocabulary);
