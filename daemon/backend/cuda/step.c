/* A step's way to the GPU, and the graphs of decode steps.
 *
 * The step is packed in pinned memory, at places that depend on its numbers of tokens and sequences alone, and a pass's
 * first kernel fetches it. So a graph serves every step of its size. */
#include <string.h>

#include "daemon/backend/cuda/cuda.h"

struct step_packer {
    char *pinned;
    const char *on_gpu;
    int64_t used;
};

static const void *pack(struct step_packer *packing, const void *words, int64_t count, int64_t room) {
    const void *on_gpu = packing->on_gpu + packing->used;
    memcpy(packing->pinned + packing->used, words, 4 * count);
    packing->used += 4 * room;
    return on_gpu;
}

/* Returns its bytes. */
static int64_t pack_step(struct cuda *cuda, const struct step *step, bool for_graph) {
    struct step_packer p = {cuda->pinned_step, cuda->scratch.step, 0};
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
    cuda->on_gpu.pages = pack(&p, step->pages, step->page_count, pages);
    if (description_window(cuda->d)) cuda->on_gpu.window_pages = pack(&p, step->window_pages, step->page_count, pages);
    return p.used;
}

/* A pass over several slices begins a step for each, while the GPU may not have fetched the one before. */
void cuda_begin(struct backend *backend, const struct step *step) {
    struct cuda *cuda = cuda_of(backend);
    if (!cuda->recording) gpu_note(&cuda->queue, cudaEventSynchronize(cuda->step_fetched));
    gpu_import(&cuda->queue, cuda->pinned_step, cuda->scratch.step, pack_step(cuda, step, cuda->recording) / 4, false);
    if (!cuda->recording) gpu_note(&cuda->queue, cudaEventRecord(cuda->step_fetched, cuda->queue.stream));
}

void cuda_start_recording(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    cuda->recording =
        gpu_note(&cuda->queue, cudaSuccess) &&
        gpu_note(&cuda->queue, cudaStreamBeginCapture(cuda->queue.stream, cudaStreamCaptureModeThreadLocal));
}

void cuda_end_recording(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    if (!cuda->recording) return;
    cuda->recording = false;
    cudaGraph_t graph = NULL;
    if (gpu_note(&cuda->queue, cudaStreamEndCapture(cuda->queue.stream, &graph)))
        gpu_note(&cuda->queue, cudaGraphInstantiate(&cuda->graph[step_graph(cuda->step)], graph, 0));
    if (graph) cudaGraphDestroy(graph);
}

void cuda_replay(struct backend *backend, const struct step *step) {
    struct cuda *cuda = cuda_of(backend);
    pack_step(cuda, step, true);
    if (cuda->queue.error == cudaSuccess)
        gpu_note(&cuda->queue, cudaGraphLaunch(cuda->graph[step_graph(step)], cuda->queue.stream));
}
