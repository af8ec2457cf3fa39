/* What the families of block drafters share. */
#pragma once

#include "daemon/checkpoint/families/drafter_parts.h"

/* The settings that have a key of config.json: dflash_config, those of the layers, or the top. It counts as read in all
 * of them. */
struct settings block_settings_with(const struct settings *s, const struct blueprint *b, const char *key);

/* Whether it is in the format of vLLM's speculators, which has defaults of its own. */
bool drafter_is_speculators(const struct blueprint *b);

/* The rank of the checkpoint's Markov head; 0 without one. */
int64_t markov_rank(const struct checkpoint *checkpoint);

/* Reads the block's size, its mask token and the taps. `shift` is 1 if config.json names layers by their outputs. */
void configure_blocks(const struct settings *s, struct blueprint *b, int shift);

/* Adds `fc` and its norm. */
void add_context_weights(struct search *search);
/* Adds any Markov head and confidence head. */
void add_markov_heads(struct search *search);
/* Refuses a sequential head whose rows would not fit beside the hidden state in activations.joined. */
bool check_head_rank(struct search *search, int64_t rank);

/* dflash.c. All weights of a block drafter with GQA. */
void add_dflash_weights(struct search *search);
