/* A tokenizer's pieces, indexed for masks. */
#pragma once

#include "client/text/grammar/grammar.h"

/* A trie in depth-first order, so that a walk reads it front to back. */
struct trie_node {
    int32_t id;     /* of the token that ends here, or -1 */
    uint32_t after; /* the first node that is not below this one */
    uint16_t depth; /* the bytes before this one */
    uint8_t byte;
};

/* Most tokens are plain: whole characters that need no escape in JSON. In a string, their length alone decides. */
enum { MAX_PLAIN_LENGTH = 32 };

struct grammar_vocabulary {
    const struct kmoe_tokenizer *tokenizer;
    struct array plain, others; /* tries */
    size_t mask_size;
    uint8_t *plain_masks; /* [MAX_PLAIN_LENGTH + 1][mask_size]: the plain tokens of at most so many characters */
};

bool is_control_token(const struct kmoe_tokenizer *tokenizer, int32_t id);
