/* What drafts for a model, from files apart from its own. An MTP layer's tensors join the model's index. Any other
 * drafter is described by itself, and then joins the model's description. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/checkpoint/description.h"

/* search.c. Both set *draft, which the caller closes, to something that passes draft_fits. */

/* What --draft-model names. */
bool draft_find_named(const struct checkpoint *model, const char *path, struct checkpoint **draft, struct error *error);

/* The best drafter beside a GGUF model that has no MTP layer, if its metadata or its repository shows that it is this
 * model's; otherwise NULL. Others get a warning. */
struct checkpoint *draft_find_nearby(const struct checkpoint *model);

/* The drafter that a Hugging Face folder has of its own, or NULL: DeepSeek's stages, which then leave the model's
 * index, or in a model without an MTP layer a folder such as dspark/, if that is from the same repository. */
struct checkpoint *draft_find_within(struct checkpoint *model);

/* file.c */

/* A GGUF file, a safetensors file, or a folder of those. NULL on failure. */
struct checkpoint *draft_open(const char *path, struct error *error);

/* Moves the tensors mtp.* of a folder to a checkpoint of their own. NULL on failure. */
struct checkpoint *draft_take_stages(struct checkpoint *model, struct error *error);

/* Whether the tensors of an MTP layer are among these. */
bool checkpoint_has_mtp(const struct checkpoint *checkpoint);

/* Whether a GGUF file has any MTP layer, and whether it has nothing else. */
bool gguf_has_mtp(const struct checkpoint *checkpoint);
bool gguf_is_mtp_only(const struct checkpoint *checkpoint);

/* Whether it is to serve as this model's MTP layer. */
bool draft_is_mtp(const struct checkpoint *model, const struct checkpoint *draft);

/* Whether it is of a kind that kmoe runs. An MTP layer must be for a model of this architecture, depth, width and
 * vocabulary. drafter_join checks any other. */
bool draft_fits(const struct checkpoint *model, const struct checkpoint *draft, struct error *error);

/* Whether the two GGUF files' metadata give the same name or source. */
bool draft_names_model(const struct checkpoint *model, const struct checkpoint *draft);

/* Before the model is described, in place of any MTP layer of its own. The file's embedding, output norm and head are
 * left out, as the model has them, but for a head that covers only some tokens. */
bool draft_join_mtp(struct checkpoint *model, const struct checkpoint *draft, struct error *error);

/* drafter.c. After the model is described, without MTP layers. The drafter's files become the model's last. */
bool drafter_join(struct checkpoint *model, struct description *description, const struct checkpoint *draft,
                  struct error *error);
