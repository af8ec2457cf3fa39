/* The router's choice of experts. A block is a token, and each expert finds its own place by counting its betters. */
#include <float.h>

#include "kernels/cuda/launch.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
struct Choosing {
    struct routing routing;
    const float *logits, *bias;
    int parts;
    gpu_choices choices;
    unsigned long long *counts;
};

DEVICE_FUNCTION int place_of(const float *merits, int count, int index) {
    int ahead = 0;
    float own = merits[index];
#pragma unroll 16
    for (int other = 0; other < count; other++) ahead += merits[other] > own || (merits[other] == own && other < index);
    return ahead;
}

/* Each thread writes the scores of its own experts. */
DEVICE_FUNCTION void score(const Choosing &job, float *scores) {
    __shared__ float warp_peaks[WARP], warp_sums[WARP];
    int experts = job.routing.experts;
    const float *logits = job.logits + int64_t{blockIdx.x} * job.parts * experts;
    float peak = -INFINITY, sum = 0;
    for (int e = thread_index(); e < experts; e += block_threads()) {
        float logit = 0;
#pragma unroll 8
        for (int part = 0; part < job.parts; part++) logit += logits[part * experts + e];
        scores[e] = job.routing.scoring == SCORING_SOFTMAX ? logit : routing_own_score(&job.routing, logit);
        peak = max(peak, logit);
    }
    if (job.routing.scoring != SCORING_SOFTMAX) return;
    peak = over_block(peak, warp_peaks, -INFINITY, Maximum());
    for (int e = thread_index(); e < experts; e += block_threads()) sum += scores[e] = expf(scores[e] - peak);
    sum = over_block(sum, warp_sums, 0.0F, Sum());
    for (int e = thread_index(); e < experts; e += block_threads()) scores[e] /= sum;
}

DEVICE_FUNCTION void strike_out_losing_groups(const routing &routing, float *merits, float *of_group) {
    int size = routing.experts / routing.groups;
    for (int g = thread_index(); g < routing.groups; g += block_threads()) {
        float best = -INFINITY, second = -INFINITY;
        for (int e = g * size; e < (g + 1) * size; e++) {
            second = max(second, min(best, merits[e]));
            best = max(best, merits[e]);
        }
        of_group[g] = routing.group_scoring == GROUP_BY_BEST_TWO && size > 1 ? best + second : best;
    }
    __syncthreads();
    for (int e = thread_index(); e < routing.experts; e += block_threads())
        if (place_of(of_group, routing.groups, e / size) >= routing.top_groups) merits[e] = -INFINITY;
    __syncthreads();
}

/* The expert's place in the token's row of the table, or top_k. */
DEVICE_FUNCTION int listed_place(const gpu_choices &choices, int expert) {
    int64_t token = choices.token[choices.kept_row ? choices.kept_row[blockIdx.x] : blockIdx.x];
    int place = 0;
    while (place < choices.top_k && static_cast<int>(choices.table[token * choices.top_k + place]) != expert) place++;
    return place;
}

__global__ void choose(const __grid_constant__ Choosing job) {
    await_earlier_kernels();
    const routing &routing = job.routing;
    float *merits = &as<float>(dynamic_shared), *scores = merits + routing.experts;
    float *winners = scores + routing.experts, *of_group = winners + routing.top_k;
    score(job, scores);
    for (int e = thread_index(); e < routing.experts; e += block_threads())
        merits[e] = max(scores[e] + (job.bias ? job.bias[e] : 0), -FLT_MAX); /* which NaN becomes too */
    __syncthreads();
    if (routing.groups > 1) strike_out_losing_groups(routing, merits, of_group);

    int64_t start = blockIdx.x * job.choices.stride;
    for (int e = thread_index(); e < routing.experts; e += block_threads()) {
        int place = job.choices.table ? listed_place(job.choices, e) : place_of(merits, routing.experts, e);
        if (place >= routing.top_k) continue;
        job.choices.chosen[start + place] = e;
        winners[place] = scores[e];
        atomicAdd(job.counts + e, 1ULL);
    }
    __syncthreads();
    for (int place = thread_index(); place < routing.top_k; place += block_threads()) {
        float sum = 1e-20F;
        for (int other = 0; other < routing.top_k; other++) sum += winners[other];
        job.choices.mix[start + place] = winners[place] / (routing.normalize ? sum : 1) * routing.scale;
    }
}
} // namespace

void gpu_choose(gpu_queue *queue, const routing *routing, const float *logits, int parts, const float *bias,
                const gpu_choices *choices, unsigned long long *counts) { // NOLINT(readability-non-const-parameter)
    int64_t floats = int64_t{2} * routing->experts + routing->top_k + routing->groups;
    launch(queue, choose, dim3(choices->tokens), min64(round_up(routing->experts, WARP), 512), 4 * floats,
           Choosing{*routing, logits, bias, parts, *choices, counts});
}
