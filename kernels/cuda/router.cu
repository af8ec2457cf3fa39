/* The MoE router's top-k. A block is a token. Each expert finds its rank by counting the experts with a higher score:
 * first within its warp of 32, and then among the top-k of all warps. */
#include <float.h>

#include "kernels/cuda/contracts.h"
#include "kernels/cuda/launch.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int MAX_THREADS = 512;

struct RouterJob {
    struct routing routing;
    const float *logits, *bias;
    int parts;
    gpu_choices choices;
    unsigned long long *counts; /* optional */
    int padded_experts, kept;   /* the experts, padded to whole warps; and the candidates that each warp keeps */
};

template <typename Function>
DEVICE_FUNCTION void share_out(int count, Function function) {
#pragma unroll 1
    for (int i = thread_index(); i < count; i += block_threads()) function(i);
}

/* The number of scores that rank above that at `index`. A tie goes to the lower index. `count` is a multiple of 4. */
DEVICE_FUNCTION int rank_of(const float *ranked_scores, int count, int index) {
    int ahead = 0;
    float own = ranked_scores[index];
    auto better = [&](float score, int other) { return static_cast<int>(other < index ? score >= own : score > own); };
#pragma unroll 4
    for (int i = 0; i < count; i += 4) {
        float4 four = as<const float4>(ranked_scores + i);
        ahead += better(four.x, i) + better(four.y, i + 1) + better(four.z, i + 2) + better(four.w, i + 3);
    }
    return ahead;
}

/* Each thread writes the scores of its own experts. */
DEVICE_FUNCTION void score(const RouterJob &job, float *scores) {
    __shared__ float warp_peaks[WARP], warp_sums[WARP];
    int experts = job.routing.experts;
    const float *logits = job.logits + int64_t{blockIdx.x} * job.parts * experts;
    float peak = -INFINITY, sum = 0;
    share_out(experts, [&](int e) {
        float logit = 0;
        in_batches<GPU_ROUTER_PARTS>(
            e, job.parts * experts, experts, [&](int at) { return logits[at]; },
            [&](int /*at*/, float part) { logit += part; });
        scores[e] = job.routing.scoring == SCORING_SOFTMAX ? logit : routing_own_score(&job.routing, logit);
        peak = max(peak, logit);
    });
    if (job.routing.scoring != SCORING_SOFTMAX) return;
    peak = over_block(peak, warp_peaks, -INFINITY, Maximum());
    share_out(experts, [&](int e) { sum += scores[e] = expf(scores[e] - peak); });
    sum = over_block(sum, warp_sums, 0.0F, Sum());
    share_out(experts, [&](int e) { scores[e] /= sum; });
}

DEVICE_FUNCTION int padded_groups(const routing &routing) {
    return (routing.groups + 3) & -4;
}

DEVICE_FUNCTION void mask_unchosen_groups(const routing &routing, float *ranked_scores, float *of_group) {
    int size = routing.experts / routing.groups;
    share_out(padded_groups(routing), [&](int g) {
        float best = -INFINITY, second = -INFINITY;
        in_batches<8>(
            g * size, min((g + 1) * size, routing.experts), 1, [&](int e) { return ranked_scores[e]; },
            [&](int /*e*/, float score) {
                second = max(second, min(best, score));
                best = max(best, score);
            });
        of_group[g] = routing.group_scoring == GROUP_BY_BEST_TWO && size > 1 ? best + second : best;
    });
    __syncthreads();
    share_out(routing.experts, [&](int e) {
        if (rank_of(of_group, padded_groups(routing), e / size) >= routing.top_groups) ranked_scores[e] = -INFINITY;
    });
    __syncthreads();
}

/* The expert's rank in the token's row of the table, or top_k. */
DEVICE_FUNCTION int table_rank(const gpu_choices &choices, int expert) {
    int64_t token = choices.token[choices.kept_row ? choices.kept_row[blockIdx.x] : blockIdx.x];
    int rank = 0;
    while (rank < choices.top_k && static_cast<int>(choices.table[token * choices.top_k + rank]) != expert) rank++;
    return rank;
}

__global__ void __launch_bounds__(MAX_THREADS) router_top_k(const __grid_constant__ RouterJob job) {
    const routing &routing = job.routing;
    int top_k_candidates = job.padded_experts / WARP * job.kept;
    float *ranked_scores = &as<float>(dynamic_shared), *scores = ranked_scores + job.padded_experts,
          *top_k_scores = scores + job.padded_experts;
    int *top_k_experts = &as<int>(top_k_scores + top_k_candidates);
    float *of_group = top_k_scores + 2 * int64_t{top_k_candidates}, *chosen_scores = of_group + padded_groups(routing);
    share_out(job.padded_experts, [&](int e) {
        ranked_scores[e] = e >= routing.experts ? -INFINITY : job.bias ? job.bias[e] : 0;
    });
    await_earlier_kernels();
    score(job, scores);
    share_out(routing.experts,
              [&](int e) { ranked_scores[e] = max(scores[e] + ranked_scores[e], -FLT_MAX); }); /* NaN too */
    __syncthreads();
    if (routing.groups > 1) mask_unchosen_groups(routing, ranked_scores, of_group);

    int64_t start = blockIdx.x * job.choices.stride;
    auto emit = [&](int rank, int e) {
        if (rank >= routing.top_k) return;
        job.choices.chosen[start + rank] = e;
        chosen_scores[rank] = scores[e];
        if (job.counts) atomicAdd(job.counts + e, 1ULL);
    };
    if (job.choices.table) {
        share_out(routing.experts, [&](int e) { emit(table_rank(job.choices, e), e); });
    } else {
        share_out(job.padded_experts, [&](int e) {
            int rank = rank_of(ranked_scores + (e & -WARP), WARP, e % WARP);
            if (rank >= job.kept) return;
            top_k_scores[e / WARP * job.kept + rank] = ranked_scores[e];
            top_k_experts[e / WARP * job.kept + rank] = e;
        });
        __syncthreads();
        share_out(top_k_candidates, [&](int i) { emit(rank_of(top_k_scores, top_k_candidates, i), top_k_experts[i]); });
    }
    __syncthreads();
    share_out(routing.top_k, [&](int rank) {
        float sum = 1e-20F;
        for (int other = 0; other < routing.top_k; other++) sum += chosen_scores[other];
        float mix = chosen_scores[rank] / (routing.normalize ? sum : 1) * routing.scale;
        if (job.choices.expert_scales) mix *= job.choices.expert_scales[job.choices.chosen[start + rank]];
        job.choices.mix[start + rank] = mix;
    });
}
} // namespace

void gpu_router_top_k(gpu_queue *queue, const routing *routing, const float *logits, int parts, const float *bias,
                      const gpu_choices *choices,
                      unsigned long long *counts) { // NOLINT(readability-non-const-parameter)
    GPU_ENFORCE(gpu_router_violation(routing, parts, choices));
    int64_t padded_experts = round_up(routing->experts, WARP), kept = min64(round_up(routing->top_k, 4), WARP);
    int64_t floats =
        2 * (padded_experts + padded_experts / WARP * kept) + round_up(routing->groups, 4) + routing->top_k;
    launch(queue, router_top_k, dim3(choices->tokens), min64(padded_experts, MAX_THREADS), 4 * floats,
           RouterJob{*routing, logits, bias, parts, *choices, counts, static_cast<int>(padded_experts),
                     static_cast<int>(kept)});
}
