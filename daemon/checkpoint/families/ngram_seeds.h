/* The constants of an n-gram hash, as the publishers derive them from a model's settings. */
#pragma once

#include "daemon/checkpoint/ngram_tables.h"

/* Gives the heads of all layers, in order, the primes from `min` on as their rows, each head after the last. */
void ngram_seed_heads(struct ngram_tables *tables, int64_t min);

/* The multipliers are odd, and small enough that no product with an id passes 63 bits. */
void ngram_seed_ple(struct ngram_tables *tables, int64_t vocabulary, uint64_t seed);
void ngram_seed_engram(struct ngram_tables *tables);
