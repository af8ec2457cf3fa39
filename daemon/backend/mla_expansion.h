/* When MLA expands its cached latents to each head's keys and values, in place of attending in the latent space. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "kernels/cuda/types.h"

/* With fewer new tokens, expanding a sequence's cache costs more than it saves. */
enum { MIN_EXPANDED_TOKENS = 64 };

/* A GPU goes by the operations for a run of `tokens` from `position` on. Both ways project each new token once. A
 * sparse layer has too few dense tokens to be worth the scratch. */
static inline bool gpu_expands_latents(const struct mixer_config *m, int64_t tokens, int64_t position) {
    if (m->kind != MIXER_MLA || m->selects || tokens < MIN_EXPANDED_TOKENS) return false;
    if (m->key_dim > GPU_ENTRY_VALUES || m->value_dim > GPU_ENTRY_VALUES) return false;
    int64_t expanded = m->key_dim - m->rope->dims + m->value_dim, pairs = tokens * (position + tokens / 2);
    return position * m->kv_rank * expanded < pairs * (2L * m->kv_rank - expanded);
}
