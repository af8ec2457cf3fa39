/* What the families of drafters share. In their blueprints, `target` is the model that they draft for. */
#pragma once

#include "daemon/checkpoint/families/search.h"

/* Whether its class in config.json, or its architecture in GGUF, has this word in any case. */
bool drafter_is_named(const struct checkpoint *checkpoint, const char *word);

/* The same settings at the top of config.json. In the speculators format, the usual ones are nested. */
struct settings drafter_top_settings(const struct settings *s, const struct blueprint *b);

/* Reads the tapped layers. `shift` is 1 where the list numbers layers' outputs, and 0 for their inputs. False if the
 * key is absent or its list empty. */
bool drafter_read_taps(const struct settings *s, struct blueprint *b, const char *key, const char *gguf_key, int shift);

void drafter_read_mask_token(const struct settings *s, struct blueprint *b, const char *key);

/* A tensor outside the layers, which then counts as used; NULL if it is absent. */
const struct tensor *drafter_take_tensor(const struct search *search, const char *name);

/* mask_row.c. Each sets drafting.mask_row if the drafter has it: from mask_embedding.pt, or after add_taps, from
 * P-EAGLE's mask_hidden. */
void read_mask_embedding(struct search *search);
void read_mask_features(struct search *search);

/* Adds `fc`, as one weight for each tap's columns, and the norms that drafting.tap_norm asks for. */
void add_taps(struct search *search);

/* Adds any embedding and head of its own, and reads `d2t`. The description's vocabulary becomes that of the head. */
void add_draft_vocabulary(struct search *search);

/* Adds an MTP layer's own head, if that covers only the tokens of a `d2t`. The blueprint is the model's. */
void add_short_mtp_head(struct search *search, int layer);

/* Whether two vocabularies can differ in their padding alone. */
bool vocabulary_sizes_agree(int64_t a, int64_t b);
