/* The kernels behind the expert cache: changes to a GPU's expert table, and misses that it reads over its link. */
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/miss_share.h"

#ifdef __cplusplus
extern "C" {
#endif

/* gpu_expert.round of an expert that the GPU lacks. With the second, gpu_fetch_misses may read it. */
enum { GPU_EXPERT_ABSENT = -1, GPU_EXPERT_IN_RAM = -2 };

/* So many fit in a kernel's 4 KiB of parameters. */
enum { GPU_MAX_PATCHES = 64 };

struct gpu_table_patch {
    int count;
    int32_t index[GPU_MAX_PATCHES];
    struct gpu_expert entry[GPU_MAX_PATCHES];
};

void gpu_patch_experts(struct gpu_queue *queue, const struct gpu_table_patch *patch, struct gpu_expert *table);

/* A part of an expert that is in one piece in pinned RAM. All counts are of GPU_SPAN_UNIT bytes. */
struct gpu_expert_span {
    const void *from;
    int32_t end;              /* the length of this span and those before it */
    int32_t to, width, pitch; /* each `width` of it goes to the slot, `pitch` apart from `to` on */
};

enum { GPU_SPAN_UNIT = 16, GPU_MAX_SPANS = 256 };

struct gpu_miss_fetch {
    struct gpu_choices choices; /* with the layer's table, and at most GPU_MAX_FETCH_PAIRS pairs */
    struct miss_share share;
    const struct gpu_expert_span *spans; /* [expert_count][span_count], pinned. An expert's last may be empty */
    int span_count;
    char *slots;                           /* [share.max_count] */
    int64_t offsets[2 * GPU_MATRICES + 1]; /* of each weight in a slot, and then a slot's size; multiples of 16 */
    struct gpu_expert *table;              /* [expert_count]: only the chosen experts' entries are written */
};

enum { GPU_MAX_FETCH_PAIRS = 256 };

/* Copies the GPU's share of the misses to the slots. In the new table they join the experts of `choices.round`. */
void gpu_fetch_misses(struct gpu_queue *queue, const struct gpu_miss_fetch *job);

#ifdef __cplusplus
}
#endif
