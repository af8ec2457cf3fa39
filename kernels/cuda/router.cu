/* The router's choice of experts. A block is a token. Each expert finds its own place by counting its betters: first in
 * its heat of 32, and then among the best of all heats. */
#include <float.h>

#include "kernels/cuda/launch.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int MAX_THREADS = 512;

struct Choosing {
    struct routing routing;
    const float *logits, *bias;
    int parts;
    gpu_choices choices;
    unsigned long long *counts;
    int entrants, kept; /* the experts, padded to whole heats; and the finalists from each heat */
};

template <typename Function>
DEVICE_FUNCTION void share_out(int count, Function function) {
#pragma unroll 1
    for (int i = thread_index(); i < count; i += block_threads()) function(i);
}

/* `count` is a multiple of 4. Of two equal merits, the first is the better. */
DEVICE_FUNCTION int place_of(const float *ranked_scores, int count, int index) {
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
DEVICE_FUNCTION void score(const Choosing &job, float *scores) {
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

DEVICE_FUNCTION void strike_out_losing_groups(const routing &routing, float *ranked_scores, float *of_group) {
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
        if (place_of(of_group, padded_groups(routing), e / size) >= routing.top_groups) ranked_scores[e] = -INFINITY;
    });
    __syncthreads();
}

/* The expert's place in the token's row of the table, or top_k. */
DEVICE_FUNCTION int table_rank(const gpu_choices &choices, int expert) {
    int64_t token = choices.token[choices.kept_row ? choices.kept_row[blockIdx.x] : blockIdx.x];
    int place = 0;
    while (place < choices.top_k && static_cast<int>(choices.table[token * choices.top_k + place]) != expert) place++;
    return place;
}

__global__ void __launch_bounds__(MAX_THREADS) choose(const __grid_constant__ Choosing job) {
    const routing &routing = job.routing;
    int top_k_candidates = job.entrants / WARP * job.kept;
    float *ranked_scores = &as<float>(dynamic_shared), *scores = ranked_scores + job.entrants,
          *top_k_scores = scores + job.entrants;
    int *final_experts = &as<int>(top_k_scores + top_k_candidates);
    float *of_group = top_k_scores + 2 * int64_t{top_k_candidates}, *winners = of_group + padded_groups(routing);
    share_out(job.entrants, [&](int e) {
        ranked_scores[e] = e >= routing.experts ? -INFINITY : job.bias ? job.bias[e] : 0;
    });
    await_earlier_kernels();
    score(job, scores);
    share_out(routing.experts,
              [&](int e) { ranked_scores[e] = max(scores[e] + ranked_scores[e], -FLT_MAX); }); /* NaN too */
    __syncthreads();
    if (routing.groups > 1) strike_out_losing_groups(routing, ranked_scores, of_group);

    int64_t start = blockIdx.x * job.choices.stride;
    auto award = [&](int place, int e) {
        if (place >= routing.top_k) return;
        job.choices.chosen[start + place] = e;
        winners[place] = scores[e];
        atomicAdd(job.counts + e, 1ULL);
    };
    if (job.choices.table) {
        share_out(routing.experts, [&](int e) { award(table_rank(job.choices, e), e); });
    } else {
        share_out(job.entrants, [&](int e) {
            int place = place_of(ranked_scores + (e & -WARP), WARP, e % WARP);
            if (place >= job.kept) return;
            top_k_scores[e / WARP * job.kept + place] = ranked_scores[e];
            final_experts[e / WARP * job.kept + place] = e;
        });
        __syncthreads();
        share_out(top_k_candidates,
                  [&](int i) { award(place_of(top_k_scores, top_k_candidates, i), final_experts[i]); });
    }
    __syncthreads();
    share_out(routing.top_k, [&](int place) {
        float sum = 1e-20F;
        for (int other = 0; other < routing.top_k; other++) sum += winners[other];
        float mix = winners[place] / (routing.normalize ? sum : 1) * routing.scale;
        if (job.choices.expert_scales) mix *= job.choices.expert_scales[job.choices.chosen[start + place]];
        job.choices.mix[start + place] = mix;
    });
}
} // namespace

void gpu_router_top_k(gpu_queue *queue, const routing *routing, const float *logits, int parts, const float *bias,
                      const gpu_choices *choices,
                      unsigned long long *counts) { // NOLINT(readability-non-const-parameter)
    int64_t entrants = round_up(routing->experts, WARP), kept = min64(round_up(routing->top_k, 4), WARP);
    int64_t floats = 2 * (entrants + entrants / WARP * kept) + round_up(routing->groups, 4) + routing->top_k;
    launch(
        queue, choose, dim3(choices->tokens), min64(entrants, MAX_THREADS), 4 * floats,
        Choosing{*routing, logits, bias, parts, *choices, counts, static_cast<int>(entrants), static_cast<int>(kept)});
}
