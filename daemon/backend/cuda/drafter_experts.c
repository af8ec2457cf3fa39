/* The experts of a drafter's layer, which lie among the GPU's own weights and never move. */
#include <stdlib.h>

#include "daemon/backend/cuda/cuda.h"

bool cuda_list_drafter_experts(struct cuda *cuda, int layer, struct error *error) {
    const struct weight *const *of = cuda->d->layer[layer].of;
    if (!of[W_ROUTER] || cuda->plan->layer[layer].feed_forward != cuda->device) return true;
    int experts = cuda->d->drafter->routing.experts;
    struct gpu_expert *table = calloc(experts, sizeof *table);
    if (!table) return fail_memory(error);
    for (int e = 0; e < experts; e++)
        for (int m = 0; m < EXPERT_WEIGHTS; m++) table[e].weights[m] = cuda_matrix(cuda, of[expert_role(m)], e);
    int64_t row = expert_row(cuda->d, layer);
    struct gpu_queue *queue = &cuda->queue;
    gpu_note(queue,
             cudaMemsetAsync(cuda->scratch.counts + row, 0, experts * sizeof *cuda->scratch.counts, queue->stream));
    gpu_note(queue, cudaMemcpyAsync(cuda->scratch.experts + row, table, experts * sizeof *table, cudaMemcpyHostToDevice,
                                    queue->stream));
    bool ok = cuda_finish(&cuda->backend, error);
    free(table);
    return ok;
}
