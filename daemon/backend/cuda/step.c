/* A step's way to the GPU, and the graphs of decode steps.
 *
 * The step is packed in pinned memory, at places that depend on its numbers of tokens and sequences alone, and a pass's
 * first kernel fetches it. So a graph serves every step of its size. */
#include <stdlib.h>
#include <string.h>

#include "daemon/backend/cuda/cuda.h"

struct step_packer {
    char *pinned; /* NULL where the GPU has the step already */
    const char *on_gpu;
    int64_t used;
};

static const void *pack(struct step_packer *packing, const void *words, int64_t count, int64_t room) {
    const void *on_gpu = packing->on_gpu + packing->used;
    if (packing->pinned) memcpy(packing->pinned + packing->used, words, 4 * count);
    packing->used += 4 * room;
    return on_gpu;
}

_Static_assert((int)GRAPH_TOKENS <= (int)GPU_RAGGED_RUNS, "each token may be a run");

static const int32_t *pack_run_starts(struct step_packer *packing, const struct step *step) {
    int32_t start[GRAPH_TOKENS + 1] = {0};
    for (int run = 0; run < step->sequences; run++)
        start[run + 1] = start[run] + step_run(step, start[run], step->tokens);
    return pack(packing, start, step->sequences + 1, step->sequences + 1);
}

/* Returns its bytes. */
static int64_t pack_step(struct cuda *cuda, const struct step *step, struct step_packer p, bool for_graph) {
    int64_t tokens = step->tokens, cos_sin = tokens * description_cos_sin_floats(cuda->d);
    int64_t pages =
        for_graph ? step->sequences * ceil_div(cuda->plan->capacity.context, PAGE_TOKENS) : step->page_count;
    cuda->step = step;
    cuda->step_ticket = step->ticket;
    cuda->on_gpu.ticket = pack(&p, &step->ticket, 2, 2);
    cuda->on_gpu.token = pack(&p, step->token, tokens, tokens);
    cuda->on_gpu.position = pack(&p, step->position, tokens, tokens);
    cuda->on_gpu.first_page = pack(&p, step->first_page, tokens, tokens);
    cuda->on_gpu.output_row = pack(&p, step->output_row, step->outputs, tokens);
    cuda->on_gpu.cos_sin = pack(&p, step->cos_sin, cos_sin, cos_sin);
    if (description_has_state(cuda->d)) {
        cuda->on_gpu.state_from = pack(&p, step->state_from, tokens, tokens);
        cuda->on_gpu.state_to = pack(&p, step->state_to, tokens, tokens);
    }
    if (step->graph_sized) cuda->run_start = pack_run_starts(&p, step);
    cuda->on_gpu.pages = pack(&p, step->pages, step->page_count, pages);
    if (description_has_windows(cuda->d))
        cuda->on_gpu.window_pages = pack(&p, step->window_pages, step->page_count, pages);
    cuda->whole = cuda->on_gpu;
    return p.used;
}

/* The GPU has the whole already. */
static void begin_part(struct cuda *cuda, const struct step *part) {
    cuda->step = part;
    cuda->on_gpu = cuda->whole;
    cuda->on_gpu = cuda_step_from(cuda, part->first_token);
}

/* A pass over several slices begins a step for each, while the GPU may not have fetched the one before. */
static void fetch_step(struct cuda *cuda, const struct step *step, void *to) {
    if (!cuda->recording) gpu_note(&cuda->queue, cudaEventSynchronize(cuda->step_fetched));
    int64_t bytes = pack_step(cuda, step, (struct step_packer){cuda->pinned_step, to, 0}, cuda->recording);
    gpu_import(&cuda->queue, cuda->pinned_step, to, bytes / 4, false);
    if (!cuda->recording) gpu_note(&cuda->queue, cudaEventRecord(cuda->step_fetched, cuda->queue.stream));
}

void cuda_begin(struct backend *backend, const struct step *step) {
    struct cuda *cuda = cuda_of(backend);
    if (step->is_part) return begin_part(cuda, step);
    fetch_step(cuda, step, cuda->scratch.step);
}

void cuda_begin_kept(struct backend *backend, const struct step *step, void *kept, bool is_there) {
    if (is_there)
        pack_step(cuda_of(backend), step, (struct step_packer){.on_gpu = kept}, false);
    else
        fetch_step(cuda_of(backend), step, kept);
}

void cuda_start_recording(struct backend *backend, int graph) {
    struct cuda *cuda = cuda_of(backend);
    cuda->recorded_graph = graph;
    cuda->recording =
        gpu_note(&cuda->queue, cudaSuccess) &&
        gpu_note(&cuda->queue, cudaStreamBeginCapture(cuda->queue.stream, cudaStreamCaptureModeThreadLocal));
}

/* How much VRAM a graph takes depends on the driver, and other programs may have taken what the plan left. */
static cudaError_t instantiate(struct graph_part *part, cudaGraph_t graph) {
    cudaError_t result = cudaGraphInstantiate(&part->graph, graph, 0);
    if (result != cudaErrorMemoryAllocation) return result;
    part->graph = NULL;
    cudaGetLastError();
    return cudaSuccess;
}

static void end_part(struct cuda *cuda, struct graph_part part) {
    if (!cuda->recording) return;
    cuda->recording = false;
    struct step_graph *whole = &cuda->graph[cuda->recorded_graph];
    struct graph_part *parts = realloc(whole->parts, (whole->count + 1) * sizeof *parts);
    if (parts) whole->parts = parts;
    cudaGraph_t graph = NULL;
    if (gpu_note(&cuda->queue, cudaStreamEndCapture(cuda->queue.stream, &graph)) &&
        gpu_note(&cuda->queue, parts ? instantiate(&part, graph) : cudaErrorMemoryAllocation) && parts)
        parts[whole->count++] = part;
    if (graph) cudaGraphDestroy(graph);
}

void cuda_break_recording(struct cuda *cuda, struct mailbox *awaited, int number) {
    end_part(cuda, (struct graph_part){.awaited = awaited, .number = number});
    cuda_start_recording(&cuda->backend, cuda->recorded_graph);
}

void cuda_end_recording(struct backend *backend) {
    end_part(cuda_of(backend), (struct graph_part){0});
    cuda_forget_staged_kv(cuda_of(backend)); /* nothing has run */
}

bool cuda_has_graph(struct backend *backend, int graph) {
    const struct step_graph *whole = &((const struct cuda *)backend)->graph[graph];
    for (int part = 0; part < whole->count; part++)
        if (!whole->parts[part].graph) return false;
    return true;
}

struct message cuda_replay(struct backend *backend, int graph, const struct step *step, int part) {
    struct cuda *cuda = cuda_of(backend);
    if (cuda->queue.error != cudaSuccess) return (struct message){0};
    cuda_forget_staged_kv(cuda);
    if (!part) pack_step(cuda, step, (struct step_packer){cuda->pinned_step, cuda->scratch.step, 0}, true);
    const struct graph_part *due = &cuda->graph[graph].parts[part];
    gpu_note(&cuda->queue, cudaGraphLaunch(due->graph, cuda->queue.stream));
    return (struct message){.mailbox = due->awaited, .ticket = step->ticket + due->number};
}

void cuda_drop_graph(struct backend *backend, int graph) {
    struct step_graph *whole = &cuda_of(backend)->graph[graph];
    for (int part = 0; part < whole->count; part++)
        if (whole->parts[part].graph) cudaGraphExecDestroy(whole->parts[part].graph);
    free(whole->parts);
    *whole = (struct step_graph){0};
}
