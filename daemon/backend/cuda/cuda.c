/* A GPU's memory and streams, from its start to its end, and its errors. */
#include "daemon/backend/cuda/cuda.h"

#include <stdlib.h>

#include "daemon/placement/roles.h"

static bool explain(const struct cuda *cuda, cudaError_t result, struct error *error) {
    return result == cudaSuccess ||
           fail(error, "GPU %d failed: %s (%s); see nvidia-smi and the kernel's log, or run with --gpus 0",
                cuda->device - 1, cudaGetErrorString(result), cudaGetErrorName(result));
}

bool cuda_check(struct backend *backend, bool *busy, struct error *error) {
    struct cuda *cuda = cuda_of(backend);
    cudaError_t state = cudaStreamQuery(cuda->queue.stream);
    if (state == cudaErrorNotReady)
        *busy = true;
    else
        gpu_note(&cuda->queue, state);
    return explain(cuda, cuda->queue.error, error);
}

bool cuda_finish(struct backend *backend, struct error *error) {
    struct cuda *cuda = cuda_of(backend);
    gpu_note(&cuda->queue, cudaStreamSynchronize(cuda->queue.stream));
    return explain(cuda, cuda->queue.error, error);
}

/* Several threads call this at once, so it leaves the queue alone. */
static cudaError_t copy_on(const struct cuda *cuda, cudaStream_t stream, const void *from, void *to, int64_t bytes,
                           bool waits) {
    cudaError_t result = cudaSetDevice(cuda->ordinal);
    if (result == cudaSuccess) result = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
    return result == cudaSuccess && waits ? cudaStreamSynchronize(stream) : result;
}

bool cuda_upload(struct backend *backend, int64_t offset, const void *bytes, int64_t size, struct error *error) {
    const struct cuda *cuda = (const struct cuda *)backend;
    return explain(cuda, copy_on(cuda, cuda->copies, bytes, cuda->weights + offset, size, true), error);
}

bool cuda_copy_aside(struct backend *backend, const void *from, void *to, int64_t bytes, bool waits) {
    const struct cuda *cuda = (const struct cuda *)backend;
    return copy_on(cuda, cuda->kv_copies, from, to, bytes, waits) == cudaSuccess;
}

char *cuda_pool_memory(struct backend *backend) {
    const struct cuda *cuda = (const struct cuda *)backend;
    return cuda->pool;
}

/* With frames, a layer's pages are addressed from the first one, at the pool's start. */
static void take_caches(struct cuda *cuda, struct arena *arena) {
    const struct plan *plan = cuda->plan;
    bool framed = plan->device[cuda->device].frame_bytes;
    struct arena frame = {.base = cuda->pool, .used = 0};
    for (int layer = 0; layer < description_all_layers(cuda->d); layer++) {
        if (plan->layer[layer].attention != cuda->device) continue;
        struct cuda_layer *own = &cuda->layer[layer];
        own->frame_offset = frame.used;
        own->cache = framed ? workspace_take_framed_cache(arena, &frame, cuda->d, plan, layer)
                            : workspace_take_cache(arena, cuda->d, plan, layer);
        own->frame_bytes = frame.used - own->frame_offset;
    }
    int32_t *tables = framed ? arena_take(arena, page_map_bytes(cuda->d, &plan->capacity)) : NULL;
    cuda->page_map.places = tables;
    cuda->staging_marks = tables ? (uint32_t *)tables + plan->capacity.pages : NULL;
}

static int64_t lay_out(struct cuda *cuda) {
    const struct plan *plan = cuda->plan;
    const struct device_plan *share = &plan->device[cuda->device];
    struct arena arena = {.base = cuda->memory, .used = 0};
    workspace_take_activations(&arena, cuda->d, &plan->capacity, &cuda->backend.activations);
    gpu_take_scratch(&arena, cuda->d, &plan->capacity, &cuda->scratch);
    take_caches(cuda, &arena);
    if (cuda->memory) cuda->weights = cuda->memory + arena.used;
    return arena.used + (share->pool ? pool_offset(share) + share->pool : share->weights);
}

static void clear_words(struct cuda *cuda, void *words, int64_t count) {
    gpu_note(&cuda->queue, cudaMemsetAsync(words, 0, 4 * count, cuda->queue.stream));
}

/* These are read whole, with parts that nothing has written or will use: a routed row's padding, the end of a short
 * selection, and the rows of experts that live elsewhere. compute-sanitizer would report that. */
static void clear_partly_written(struct cuda *cuda) {
    const struct activations *a = &cuda->backend.activations;
    int64_t chunk = cuda->plan->capacity.chunk;
    int64_t expert_values =
        min64(chunk, GPU_FEW_TOKENS) * workspace_bounds(cuda->d).routing.top_k * cuda->extents.expert_width;
    clear_words(cuda, a->moe.routed, chunk * cuda->extents.routed_stride);
    for (int kind = 0; kind < HANDOFFS; kind++)
        clear_words(cuda, handoff_rows(a, kind), chunk * cuda->extents.handoff[kind]);
    clear_words(cuda, cuda->scratch.gates, expert_values);
    clear_words(cuda, cuda->scratch.ups, expert_values);
}

static bool take_memory(struct cuda *cuda, struct error *error) {
    int64_t bytes = lay_out(cuda), experts = cuda->d->routing.experts;
    cudaError_t result = cudaMalloc((void **)&cuda->memory, bytes);
    if (result != cudaSuccess)
        return fail(error, "cannot allocate %lld MiB on GPU %d: %s; stop other programs that use it, or lower --vram",
                    (long long)ceil_div(bytes, 1 << 20), cuda->device - 1, cudaGetErrorString(result));
    cuda->pool = cuda->memory + bytes - cuda->plan->device[cuda->device].pool;
    lay_out(cuda);
    clear_partly_written(cuda);
    int64_t step_bytes = round_up(cuda->scratch.step_bytes, 8);
    int64_t pinned_bytes = step_bytes + experts * (int64_t)sizeof *cuda->pinned_counts;
    result = cudaHostAlloc(&cuda->pinned_step, pinned_bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    if (!explain(cuda, result, error)) return false;
    cuda->pinned_counts = (uint64_t *)((char *)cuda->pinned_step + step_bytes);
    return true;
}

static bool open_streams(struct cuda *cuda, struct error *error) {
    struct gpu_queue *queue = &cuda->queue;
    gpu_note(queue, cudaSetDevice(cuda->ordinal));
    gpu_open_kernels(queue, cuda->ordinal);
    gpu_note(queue, cudaStreamCreateWithFlags(&queue->stream, cudaStreamNonBlocking));
    gpu_note(queue, cudaStreamCreateWithFlags(&cuda->copies, cudaStreamNonBlocking));
    gpu_note(queue, cudaStreamCreateWithFlags(&cuda->kv_copies, cudaStreamNonBlocking));
    gpu_note(queue, cudaEventCreateWithFlags(&cuda->uploaded, cudaEventDisableTiming));
    cuda_open_ring(cuda);
    cuda_open_side_streams(cuda);
    gpu_note(queue, cudaEventCreateWithFlags(&cuda->step_fetched, cudaEventDisableTiming | cudaEventBlockingSync));
    for (int half = 0; half < 2; half++) {
        gpu_note(queue, cudaEventCreateWithFlags(&cuda->staging[half].filled, cudaEventDisableTiming));
        gpu_note(queue, cudaEventCreateWithFlags(&cuda->staging[half].emptied, cudaEventDisableTiming));
    }
    return explain(cuda, queue->error, error);
}

/* The model's part of the expert table comes with that table's first changes. */
static bool prepare_experts(struct cuda *cuda, struct error *error) {
    int64_t experts = cuda->d->routing.experts;
    for (int layer = 0; layer < description_all_layers(cuda->d); layer++) {
        if (cuda->d->layer[layer].drafts && !cuda_list_drafter_experts(cuda, layer, error)) return false;
        if (!layer_experts(cuda->d, layer)) continue;
        clear_words(cuda, cuda->scratch.counts + layer * experts, 2 * experts);
    }
    return explain(cuda, cuda->queue.error, error);
}

struct backend *cuda_create(const struct description *description, const struct plan *plan, int device,
                            const struct expert_table *experts, struct error *error) {
    struct cuda *cuda = malloc(sizeof *cuda + description_all_layers(description) * sizeof *cuda->layer);
    if (!cuda) {
        error_set(error, "out of memory");
        return NULL;
    }
    *cuda = (struct cuda){.backend.operations = &cuda_operations,
                          .d = description,
                          .plan = plan,
                          .experts = experts,
                          .device = device,
                          .ordinal = cuda_ordinal(device),
                          .extents = workspace_extents(description, &plan->capacity),
                          .layer = (struct cuda_layer *)(cuda + 1)};
    for (int layer = 0; layer < description_all_layers(description); layer++)
        cuda->layer[layer] = (struct cuda_layer){0};
    if (open_streams(cuda, error) && take_memory(cuda, error) && prepare_experts(cuda, error)) return &cuda->backend;
    cuda_destroy(&cuda->backend);
    return NULL;
}

void cuda_destroy(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    cudaDeviceSynchronize();
    for (int graph = 0; graph < GPU_GRAPHS; graph++) cuda_drop_graph(backend, graph);
    cuda_close_side_streams(cuda);
    cuda_free_kv_frames(cuda);
    for (int half = 0; half < 2; half++) {
        if (cuda->staging[half].filled) cudaEventDestroy(cuda->staging[half].filled);
        if (cuda->staging[half].emptied) cudaEventDestroy(cuda->staging[half].emptied);
    }
    cuda_close_ring(cuda);
    cuda_close_misses(cuda);
    if (cuda->step_fetched) cudaEventDestroy(cuda->step_fetched);
    if (cuda->uploaded) cudaEventDestroy(cuda->uploaded);
    if (cuda->kv_copies) cudaStreamDestroy(cuda->kv_copies);
    if (cuda->copies) cudaStreamDestroy(cuda->copies);
    if (cuda->queue.stream) cudaStreamDestroy(cuda->queue.stream);
    if (cuda->pinned_step) cudaFreeHost(cuda->pinned_step);
    cudaFree(cuda->memory);
    free(cuda);
}
