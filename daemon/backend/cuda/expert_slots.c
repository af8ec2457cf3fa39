/* Experts' slots on a GPU: copying an expert from RAM into one, and the GPU's copy of the expert table, which kernels
 * read as they run. The CPU's slices of a matrix join into the whole on the way. */
#include "daemon/backend/cuda/cuda.h"
#include "kernels/cuda/expert_cache.h"

static void visit_matrix(struct cuda *cuda, const struct weight *weight, int expert, int64_t to, span_visitor visit,
                         void *context) {
    const struct piece *piece = plan_pieces(cuda->plan, weight, expert);
    if (weight->vector) return visit(cuda, (struct store_span){piece->offset, 4 * weight->cols, to, 0, 0}, context);
    int64_t pitch = panel_bytes(weight->type, weight->cols), trailer_bytes = weight_trailer_bytes(weight);
    int64_t trailer = piece_trailer_offset(weight, weight->rows, weight->cols);
    for (const struct piece *end = piece + cuda->plan->shards; piece < end; piece++) {
        if (!piece->rows || !piece->cols) continue;
        if (piece->rows == weight->rows && piece->cols == weight->cols && trailer)
            return visit(cuda, (struct store_span){piece->offset, trailer + trailer_bytes, to, 0, 0}, context);
        int64_t start = to + piece->first_row / PANEL_ROWS * pitch + panel_bytes(weight->type, piece->first_col);
        int64_t width = panel_bytes(weight->type, piece->cols), bytes = width * ceil_div(piece->rows, PANEL_ROWS);
        visit(cuda, (struct store_span){piece->offset, bytes, start, width == pitch ? 0 : width, pitch}, context);
        int64_t own_trailer = piece->offset + piece_trailer_offset(weight, piece->rows, piece->cols);
        if (trailer && !piece->first_row && !piece->first_col)
            visit(cuda, (struct store_span){own_trailer, trailer_bytes, to + trailer, 0, 0}, context);
    }
}

void cuda_visit_expert(struct cuda *cuda, int layer, int expert, span_visitor visit, void *context) {
    struct mlp_weights weights = routed_mlp_weights(cuda->d->layer[layer].of);
    for (int m = 0; m < EXPERT_WEIGHTS && weights.of[m]; m++)
        visit_matrix(cuda, weights.of[m], expert, expert_gpu_bytes(cuda->d, layer, m), visit, context);
}

static void copy_span(struct cuda *cuda, struct store_span span, void *slot) {
    char *to = (char *)slot + span.to;
    if (span.width)
        cuda_spread_from_store(cuda, span.offset, span.width, span.bytes / span.width, to, span.pitch);
    else
        cuda_copy_from_store(cuda, span.offset, span.bytes, to);
}

void cuda_copy_expert(struct cuda *cuda, int layer, int expert, char *slot) {
    cuda_visit_expert(cuda, layer, expert, copy_span, slot);
}

static void upload(struct backend *backend, int layer, int expert, int64_t offset) {
    struct cuda *cuda = cuda_of(backend);
    cuda_copy_expert(cuda, layer, expert, cuda->weights + offset);
}

static void end_uploads(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    gpu_note(&cuda->queue, cudaEventRecord(cuda->uploaded, cuda->copies));
}

/* After a failure they count as done, and the next pass reports it. */
static bool uploads_are_done(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    cudaError_t state = cudaEventQuery(cuda->uploaded);
    if (state != cudaErrorNotReady) gpu_note(&cuda->queue, state);
    return state != cudaErrorNotReady;
}

static void await_uploads(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    gpu_note(&cuda->queue, cudaEventSynchronize(cuda->uploaded));
}

struct gpu_expert cuda_expert_in(const struct cuda *cuda, int layer, const char *slot, int round) {
    struct gpu_expert expert = {.round = round};
    for (int m = 0; m < EXPERT_WEIGHTS && cuda->d->layer[layer].of[expert_role(m)]; m++)
        expert.weights[m] = slot + expert_gpu_bytes(cuda->d, layer, m);
    return expert;
}

/* The experts with a slot here are in round 0. */
static struct gpu_expert entry_of(const struct cuda *cuda, int layer, int expert) {
    const struct expert_copies *copies = expert_lookup(cuda->experts, layer, expert);
    if (copies->gpu == cuda->device) return cuda_expert_in(cuda, layer, cuda->weights + copies->gpu_offset, 0);
    bool fetchable = expert_may_be_fetched(cuda->experts, layer, expert);
    return (struct gpu_expert){.round = fetchable ? GPU_EXPERT_IN_RAM : GPU_EXPERT_ABSENT};
}

/* By a kernel, since a copy could wait behind the uploads. */
static void update_table(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    const struct expert_table *table = cuda->experts;
    int experts = cuda->d->routing.experts;
    struct gpu_table_patch patch = {0};
    for (int i = 0; i < table->changed_count; i++) {
        int32_t slot = patch.index[patch.count] = table->changed[i];
        patch.entry[patch.count++] = entry_of(cuda, slot / experts, slot % experts);
        if (patch.count < GPU_MAX_PATCHES && i + 1 < table->changed_count) continue;
        gpu_patch_experts(&cuda->queue, &patch, cuda->scratch.experts);
        patch.count = 0;
    }
}

static bool reads_store(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    int same_addresses = 0;
    if (cuda_store_is_pinned(cuda))
        gpu_note(&cuda->queue,
                 cudaDeviceGetAttribute(&same_addresses, cudaDevAttrCanUseHostPointerForRegisteredMem, cuda->ordinal));
    return same_addresses;
}

const struct gpu_expert_slots cuda_expert_slots = {.upload = upload,
                                                   .end_uploads = end_uploads,
                                                   .uploads_are_done = uploads_are_done,
                                                   .await_uploads = await_uploads,
                                                   .update_table = update_table,
                                                   .reads_store = reads_store,
                                                   .open_misses = cuda_open_misses};
