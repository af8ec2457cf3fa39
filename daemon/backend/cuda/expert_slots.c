/* Experts' slots on a GPU: copying an expert from RAM into one, and the GPU's copy of the expert table, which kernels
 * read as they run. The CPU's slices of a matrix join into the whole on the way. */
#include "daemon/backend/cuda/cuda.h"

static void copy_matrix(struct cuda *cuda, const struct weight *weight, int expert, char *to) {
    const struct piece *piece = plan_pieces(cuda->plan, weight, expert);
    if (weight->vector) {
        cuda_copy_from_store(cuda, piece->offset, 4 * weight->cols, to);
        return;
    }
    int64_t pitch = panel_bytes(weight->type, weight->cols);
    int64_t trailer = piece_trailer_offset(weight, weight->rows, weight->cols);
    for (const struct piece *end = piece + cuda->plan->shards; piece < end; piece++) {
        if (!piece->rows || !piece->cols) continue;
        char *start = to + piece->first_row / PANEL_ROWS * pitch + panel_bytes(weight->type, piece->first_col);
        int64_t width = panel_bytes(weight->type, piece->cols), panels = ceil_div(piece->rows, PANEL_ROWS);
        if (piece->rows == weight->rows && piece->cols == weight->cols && trailer) {
            cuda_copy_from_store(cuda, piece->offset, trailer + weight_trailer_bytes(weight), to);
            return;
        }
        if (width == pitch)
            cuda_copy_from_store(cuda, piece->offset, width * panels, start);
        else
            cuda_spread_from_store(cuda, piece->offset, width, panels, start, pitch);
        if (trailer && !piece->first_row && !piece->first_col)
            cuda_copy_from_store(cuda, piece->offset + piece_trailer_offset(weight, piece->rows, piece->cols),
                                 weight_trailer_bytes(weight), to + trailer);
    }
}

void cuda_copy_expert(struct cuda *cuda, int layer, int expert, char *slot) {
    struct mlp_weights weights = routed_mlp_weights(cuda->d->layer[layer].of);
    for (int m = 0; m < EXPERT_WEIGHTS && weights.of[m]; m++)
        copy_matrix(cuda, weights.of[m], expert, slot + expert_gpu_bytes(cuda->d, layer, m));
}

void cuda_fetch_expert(struct backend *backend, int layer, int expert, int64_t offset) {
    struct cuda *cuda = cuda_of(backend);
    cuda_copy_expert(cuda, layer, expert, cuda->weights + offset);
}

struct gpu_expert cuda_expert_in(const struct cuda *cuda, int layer, const char *slot, int round) {
    struct gpu_expert expert = {.round = round};
    for (int m = 0; m < EXPERT_WEIGHTS && cuda->d->layer[layer].of[expert_role(m)]; m++)
        expert.weights[m] = slot + expert_gpu_bytes(cuda->d, layer, m);
    return expert;
}

/* The experts with a slot here are in round 0. */
bool cuda_sync_experts(struct backend *backend, int layer, struct error *error) {
    struct cuda *cuda = cuda_of(backend);
    int64_t experts = cuda->d->routing.experts;
    gpu_note(&cuda->queue, cudaStreamSynchronize(cuda->copies));
    cuda->layer[layer].experts = 0;
    for (int e = 0; e < experts; e++) {
        const struct expert_copies *copies = expert_lookup(cuda->experts, layer, e);
        bool here = copies->gpu == cuda->device;
        cuda->layer[layer].experts += here;
        cuda->pinned_experts[e] = here ? cuda_expert_in(cuda, layer, cuda->weights + copies->gpu_offset, 0)
                                       : (struct gpu_expert){.round = -1};
    }
    gpu_note(&cuda->queue,
             cudaMemcpyAsync(cuda->scratch.experts + layer * experts, cuda->pinned_experts,
                             experts * sizeof *cuda->pinned_experts, cudaMemcpyHostToDevice, cuda->queue.stream));
    return cuda_finish(backend, error);
}
