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

/* Adds `fc`, as one weight for each tap's columns, and the norms that drafting.tap_norm asks for. */
void add_taps(struct search *search);

/* Adds any embedding and head of its own, and reads `d2t`. The description's vocabulary becomes that of the head. */
void add_draft_vocabulary(struct search *search);

/* Adds an MTP layer's own head, if that covers only the tokens of a `d2t`. The blueprint is the model's. */
void add_short_mtp_head(struct search *search, int layer);

/* Whether two vocabularies can differ in their padding alone. */
bool vocabulary_sizes_agree(int64_t a, int64_t b);
