/* Experts that are streamed from RAM, a round at a time. The copy stream fills one half of the staging memory while the
 * kernels read the other. */
#include "daemon/backend/cuda/cuda.h"

static int64_t slot_bytes(const struct cuda *cuda, const struct streamed_round *round) {
    return expert_gpu_bytes(cuda->d, round->layer, EXPERT_WEIGHTS);
}

static void count_pairs(struct backend *backend, const struct routed_rows *routed, int tokens, float *pairs) {
    struct gpu_choices choices = {.chosen = routed_choices(routed, 0),
                                  .stride = routed->stride,
                                  .tokens = tokens,
                                  .top_k = routed->routing->top_k,
                                  .expert_count = routed->routing->experts};
    gpu_count_pairs(&cuda_of(backend)->queue, &choices, pairs);
}

static void copy_round(struct backend *backend, const struct streamed_round *round, int first, int end) {
    struct cuda *cuda = cuda_of(backend);
    const struct staging *half = &cuda->staging[round->half];
    if (first == 0) gpu_note(&cuda->queue, cudaStreamWaitEvent(cuda->copies, half->emptied, 0));
    for (int i = first; i < end; i++)
        cuda_copy_expert(cuda, round->layer, round->experts[i], round->slots + i * slot_bytes(cuda, round));
    if (end == round->count) gpu_note(&cuda->queue, cudaEventRecord(half->filled, cuda->copies));
}

/* Each grouped GEMM takes as many of the round's experts as the scratch has rows for. */
static void run_round(struct backend *backend, const struct streamed_round *round, const struct feed_forward *job,
                      const float *pairs) {
    struct cuda *cuda = cuda_of(backend);
    int experts = cuda->d->routing.experts;
    struct gpu_expert *table = cuda_round_table(cuda);
    gpu_note(&cuda->queue, cudaStreamWaitEvent(cuda->queue.stream, cuda->staging[round->half].filled, 0));
    for (int i = 0; i < round->count;) {
        struct gpu_expert_list list = {.slot_bytes = slot_bytes(cuda, round)};
        struct expert_round group = {.job = job, .table = table, .tokens = job->tokens};
        list.first = cuda_expert_in(cuda, round->layer, round->slots + i * list.slot_bytes, 0);
        for (; i < round->count && list.count < GPU_LISTED_EXPERTS; i++) {
            int64_t more = (int64_t)pairs[round->experts[i]];
            if (group.pairs + more > cuda->scratch.round_rows) break;
            list.experts[list.count++] = (int16_t)round->experts[i];
            group.pairs += more;
            group.experts += more > 0;
        }
        if (!group.pairs) continue;
        if (job->tokens <= GPU_FEW_TOKENS) group.pairs = (int64_t)job->tokens * cuda->d->routing.top_k;
        gpu_list_experts(&cuda->queue, &list, table, experts);
        cuda_run_experts(cuda, &group);
    }
}

static void release_round(struct backend *backend, const struct streamed_round *round) {
    struct cuda *cuda = cuda_of(backend);
    gpu_note(&cuda->queue, cudaEventRecord(cuda->staging[round->half].emptied, cuda->queue.stream));
}

static void finish_copies(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    gpu_note(&cuda->queue, cudaStreamSynchronize(cuda->copies));
}

static void repeat_rows(struct backend *backend, const float *from, float *to, int rows, int64_t width, int copies) {
    struct cuda *cuda = cuda_of(backend);
    size_t bytes = width * sizeof *from;
    for (int copy = 0; copy < copies; copy++)
        gpu_note(&cuda->queue, cudaMemcpy2DAsync(to + copy * width, copies * bytes, from, bytes, bytes, rows,
                                                 cudaMemcpyDeviceToDevice, cuda->queue.stream));
}

static void clear(struct backend *backend, void *memory, int64_t bytes) {
    struct cuda *cuda = cuda_of(backend);
    gpu_note(&cuda->queue, cudaMemsetAsync(memory, 0, bytes, cuda->queue.stream));
}

const struct gpu_streaming cuda_streaming = {.begin_kept = cuda_begin_kept,
                                             .count_pairs = count_pairs,
                                             .copy_round = copy_round,
                                             .run_round = run_round,
                                             .release_round = release_round,
                                             .finish_copies = finish_copies,
                                             .repeat_rows = repeat_rows,
                                             .clear = clear};
