/* Experts' slots on a GPU: copying an expert from RAM into one, and the GPU's copy of the expert table, which kernels
 * read as they run. The CPU's slices of a matrix join into the whole on the way. */
#include "daemon/backend/cuda/cuda.h"
#include "kernels/cuda/expert_cache.h"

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
    if (!expert_may_be_fetched(cuda->experts, layer, expert)) return (struct gpu_expert){.round = GPU_EXPERT_ABSENT};
    struct gpu_expert entry = {.round = GPU_EXPERT_IN_RAM};
    struct mlp_weights weights = routed_mlp_weights(cuda->d->layer[layer].of);
    for (int m = 0; m < EXPERT_WEIGHTS && weights.of[m]; m++)
        entry.weights[m] = copies->ram + plan_pieces(cuda->plan, weights.of[m], expert)->offset;
    return entry;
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

/* A pass of a few tokens uses only the first rows of the experts' outputs, so the misses lie in the rest. */
static int64_t few_output_bytes(const struct cuda *cuda) {
    return round_up(4L * GPU_FEW_TOKENS * cuda->d->routing.top_k * cuda->d->hidden, PANEL_ALIGNMENT);
}

static int miss_slots(struct backend *backend, int layer) {
    const struct cuda *cuda = (const struct cuda *)backend;
    int64_t spare = 4 * cuda->scratch.round_rows * cuda->d->hidden - few_output_bytes(cuda);
    if (GPU_FEW_TOKENS * cuda->d->routing.top_k > GPU_MAX_FETCH_PAIRS) return 0;
    return (int)min64(max64(spare, 0) / expert_gpu_bytes(cuda->d, layer, EXPERT_WEIGHTS), GPU_MAX_FETCH_PAIRS);
}

const struct gpu_expert *cuda_fetch_misses(struct cuda *cuda, const struct feed_forward *job,
                                           struct gpu_choices choices) {
    struct gpu_miss_fetch fetch = {.choices = choices,
                                   .share = job->miss_share,
                                   .slots = (char *)cuda->scratch.expert_outputs + few_output_bytes(cuda),
                                   .table = cuda_round_table(cuda)};
    for (int m = 0; m <= EXPERT_WEIGHTS; m++) fetch.offsets[m] = expert_gpu_bytes(cuda->d, job->layer, m);
    gpu_fetch_misses(&cuda->queue, &fetch);
    return fetch.table;
}

const struct gpu_expert_slots cuda_expert_slots = {.upload = upload,
                                                   .end_uploads = end_uploads,
                                                   .uploads_are_done = uploads_are_done,
                                                   .await_uploads = await_uploads,
                                                   .update_table = update_table,
                                                   .reads_store = reads_store,
                                                   .miss_slots = miss_slots};
