/* The tokens of texts that were tokenized lately. An agent sends its whole history with each turn. */
#pragma once

#include <pthread.h>

#include "client/text/tokenizer.h"

/* A request finds only what was stored with its own salt, so its speed tells nothing of another's text. */
struct cache_salt {
    uint8_t size, bytes[64];
};

/* Two halves. When the newer is full, the older is emptied and takes its turn. Any number of threads may share it. */
struct token_cache {
    const struct kmoe_tokenizer *tokenizer;
    uint64_t seed; /* of the hashes */
    size_t half_bytes;
    pthread_mutex_t lock; /* guards the members below */
    char *halves[2];      /* the newer first; NULL until it is needed */
    size_t used;          /* bytes of the newer */
};

/* It never holds more than `bytes`, which may be 0. */
void token_cache_init(struct token_cache *cache, const struct kmoe_tokenizer *tokenizer, size_t bytes);
void token_cache_free(struct token_cache *cache);

/* As tokenizer_encode, whose flags may be 0 or TEXT_LATER_PART. */
bool token_cache_encode(struct token_cache *cache, const struct cache_salt *salt, struct span text, unsigned flags,
                        struct array *ids, struct error *error);
