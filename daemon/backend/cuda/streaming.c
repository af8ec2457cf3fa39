/* Host experts on a GPU for one pass of a long prompt. They come in rounds, each as large as half of the staging room,
 * and one round is on the bus while the last is computed. The host's slices join into whole matrices on the way. */
#include "daemon/backend/cuda/cuda.h"

static const struct weight *const *expert_weights(const struct cuda *cuda, int layer) {
    return &cuda->d->layer[layer].of[W_EXPERT_GATE];
}

static int64_t staged_bytes(const struct weight *weight) {
    return round_up(weight->vector ? 4 * weight->cols : matrix_bytes(weight->type, weight->rows, weight->cols),
                    PANEL_ALIGNMENT);
}

/* The pass reaches another layer only after this one's experts are done, so the pinned table is free by then. */
static void assign_rounds(struct cuda *cuda, const struct streamed_experts *job) {
    const struct weight *const *weights = expert_weights(cuda, job->layer);
    int64_t bytes = 0, used = 0, pairs = 0;
    for (int m = 0; m < EXPERT_WEIGHTS && weights[m]; m++) bytes += staged_bytes(weights[m]);
    for (int e = 0; e < cuda->d->routing.experts; e++) cuda->pinned_experts[e] = (struct gpu_expert){.round = -1};
    for (int i = 0, round = 0; i < job->count; i++) {
        int expert = job->experts[i];
        if (used + bytes > cuda->staging_bytes || pairs + job->token_counts[expert] > cuda->scratch.round_rows) {
            round++;
            used = pairs = 0;
        }
        pairs += job->token_counts[expert];
        cuda->pinned_experts[expert].round = round;
        for (int m = 0; m < EXPERT_WEIGHTS && weights[m]; used += staged_bytes(weights[m++]))
            cuda->pinned_experts[expert].weights[m] = cuda->staging[round % 2].memory + used;
    }
}

static int64_t left_in_range(const struct cuda *cuda, int64_t offset) {
    int64_t range = pinned_range_bytes(cuda->plan);
    return range - offset % range;
}

static void copy_bytes(struct cuda *cuda, int64_t offset, int64_t bytes, char *to) {
    for (int64_t done = 0, part; done < bytes; done += part) {
        part = min64(bytes - done, left_in_range(cuda, offset + done));
        gpu_note(&cuda->queue, cudaMemcpyAsync(to + done, cuda->host_weights + offset + done, part,
                                               cudaMemcpyHostToDevice, cuda->copies));
    }
}

/* Panels of `width` bytes, which lie side by side in the store, to places `pitch` apart. */
static void spread_panels(struct cuda *cuda, int64_t offset, int64_t width, int64_t panels, char *to, int64_t pitch) {
    for (int64_t done = 0, whole; done < panels; done += max64(whole, 1)) {
        int64_t from = offset + done * width;
        whole = min64(panels - done, left_in_range(cuda, from) / width);
        if (whole)
            gpu_note(&cuda->queue, cudaMemcpy2DAsync(to + done * pitch, pitch, cuda->host_weights + from, width, width,
                                                     whole, cudaMemcpyHostToDevice, cuda->copies));
        else
            copy_bytes(cuda, from, width, to + done * pitch);
    }
}

static void copy_matrix(struct cuda *cuda, const struct weight *weight, int expert, char *to) {
    const struct piece *piece = plan_pieces(cuda->plan, weight, expert);
    if (weight->vector) {
        copy_bytes(cuda, piece->offset, 4 * weight->cols, to);
        return;
    }
    int64_t pitch = panel_bytes(weight->type, weight->cols);
    for (const struct piece *end = piece + cuda->plan->shards; piece < end; piece++) {
        if (!piece->rows || !piece->cols) continue;
        char *place = to + piece->first_row / PANEL_ROWS * pitch + panel_bytes(weight->type, piece->first_col);
        int64_t width = panel_bytes(weight->type, piece->cols), panels = ceil_div(piece->rows, PANEL_ROWS);
        if (width == pitch)
            copy_bytes(cuda, piece->offset, width * panels, place);
        else
            spread_panels(cuda, piece->offset, width, panels, place, pitch);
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

    struct feed_forward share = {.layer = job->layer, .tokens = job->tokens, .out = job->out, .add = true};
    for (int i = 0, number = 0; i < job->count; number++) {
        const struct staging *half = &cuda->staging[number % 2];
        struct expert_round round = {.job = &share, .table = table, .round = number, .tokens = job->tokens};
        gpu_note(queue, cudaStreamWaitEvent(cuda->copies, half->emptied, 0));
        for (; i < job->count && cuda->pinned_experts[job->experts[i]].round == number; i++, round.experts++) {
            int expert = job->experts[i];
            round.pairs += job->token_counts[expert];
            for (int m = 0; m < EXPERT_WEIGHTS && expert_weights(cuda, job->layer)[m]; m++)
                copy_matrix(cuda, expert_weights(cuda, job->layer)[m], expert,
                            (char *)cuda->pinned_experts[expert].weights[m]);
        }
        gpu_note(queue, cudaEventRecord(half->filled, cuda->copies));
        gpu_note(queue, cudaStreamWaitEvent(queue->stream, half->filled, 0));
        cuda_run_round(cuda, &round);
        gpu_note(queue, cudaEventRecord(half->emptied, queue->stream));
    }
}
