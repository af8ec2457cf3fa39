/* A tokenizer's pieces and merges, indexed for look-up. */
#pragma once

#include "client/text/span.h"
#include "proto/kmoe.pb-c.h"

#define TOKEN_KIND(name) KMOE__TOKEN_KIND__TOKEN_KIND_##name

/* Open addressing. A slot holds 0, or one more than an id or a merge's rank. */
struct slots {
    uint32_t *values;
    size_t mask;
};

struct pieces {
    const Kmoe__Tokenizer *message; /* borrowed */
    size_t count, longest;
    size_t *offsets;       /* [count + 1] */
    int32_t byte_ids[256]; /* the token that spells each byte alone, or -1 */
    struct slots by_text, by_pair;
};

/* Checks every id and length in the message. The caller frees `pieces`, even on failure. */
bool pieces_index(struct pieces *pieces, const Kmoe__Tokenizer *message, struct error *error);
void pieces_free(struct pieces *pieces);

struct span pieces_text(const struct pieces *pieces, int32_t id);

/* The normal token with this piece, or -1. */
int32_t pieces_find(const struct pieces *pieces, struct span text);

/* The rank of the earliest merge of these tokens, or -1. */
int32_t pieces_find_merge(const struct pieces *pieces, int32_t left, int32_t right);
