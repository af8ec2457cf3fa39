/* The host's backend. */
#pragma once

#include <stdatomic.h>

#include "daemon/backend/backend.h"
#include "daemon/placement/workers.h"
#include "daemon/store/disk.h"
#include "kernels/cpu/dispatch.h"

/* All that these point to outlives the backend. */
struct cpu_setup {
    const struct description *description;
    const struct plan *plan;
    const struct workers *workers;
    const struct cpu_kernels *kernels;
    const void *weights;
    const struct expert_table *experts;
    const atomic_bool *abandon; /* once it is set, operations skip their work */
    struct disk *disk;          /* if the plan has experts there */
    char *cache;                /* optional: cpu_cache_bytes for the KV cache and the states */
};

int64_t cpu_cache_bytes(const struct description *description, const struct plan *plan);

struct backend *cpu_create(const struct cpu_setup *setup, struct error *error);

/* to (+)= from */
void cpu_copy(struct backend *backend, const float *from, float *to, int64_t count, bool add);
void cpu_pack_rows(struct backend *backend, const struct half_rows *shape, const float *from, float *packed);
void cpu_unpack_rows(struct backend *backend, const struct half_rows *shape, const float *packed, float *to, bool add);

/* For rows of `width`: to[i] = from[index[i]], and to[index[i]] += from[i]. No index comes twice. */
void cpu_gather(struct backend *backend, const float *from, const int32_t *index, int rows, int64_t width, float *to);
void cpu_scatter_add(struct backend *backend, const float *from, const int32_t *index, int rows, int64_t width,
                     float *to);
