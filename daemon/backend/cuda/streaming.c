/* Computes experts from RAM on a GPU, for one pass of a long prompt. They come in rounds, each as large as half of the
 * staging memory, and one round is on the bus while the one before is computed. */
#include "daemon/backend/cuda/cuda.h"

/* The pass reaches another layer only after this one's experts are done, so the pinned table is free by then. */
static void assign_rounds(struct cuda *cuda, const struct streamed_experts *job) {
    int64_t bytes = expert_gpu_bytes(cuda->d, job->operands.layer, EXPERT_WEIGHTS), used = 0, pairs = 0;
    for (int e = 0; e < cuda->d->routing.experts; e++) cuda->pinned_experts[e] = (struct gpu_expert){.round = -1};
    for (int i = 0, round = 0; i < job->count; i++) {
        int expert = job->experts[i];
        if (used + bytes > cuda->staging_bytes || pairs + job->token_counts[expert] > cuda->scratch.round_rows) {
            round++;
            used = pairs = 0;
        }
        pairs += job->token_counts[expert];
        cuda->pinned_experts[expert] =
            cuda_expert_in(cuda, job->operands.layer, cuda->staging[round % 2].memory + used, round);
        used += bytes;
    }
}

void cuda_stream_experts(struct backend *backend, const struct streamed_experts *job) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_queue *queue = &cuda->queue;
    int64_t experts = cuda->d->routing.experts;
    struct gpu_expert *table = cuda->scratch.experts + description_all_layers(cuda->d) * experts;
    assign_rounds(cuda, job);
    gpu_note(queue, cudaMemcpyAsync(table, cuda->pinned_experts, experts * sizeof *table, cudaMemcpyHostToDevice,
                                    queue->stream));

    struct feed_forward share = job->operands;
    share.add = true;
    for (int i = 0, number = 0; i < job->count; number++) {
        const struct staging *half = &cuda->staging[number % 2];
        struct expert_round round = {.job = &share, .table = table, .round = number, .tokens = share.tokens};
        gpu_note(queue, cudaStreamWaitEvent(cuda->copies, half->emptied, 0));
        for (; i < job->count && cuda->pinned_experts[job->experts[i]].round == number; i++, round.experts++) {
            int expert = job->experts[i];
            round.pairs += job->token_counts[expert];
            cuda_copy_expert(cuda, job->operands.layer, expert, (char *)cuda->pinned_experts[expert].weights[GPU_GATE]);
        }
        gpu_note(queue, cudaEventRecord(half->filled, cuda->copies));
        gpu_note(queue, cudaStreamWaitEvent(queue->stream, half->filled, 0));
        cuda_run_experts(cuda, &round);
        gpu_note(queue, cudaEventRecord(half->emptied, queue->stream));
    }
}
