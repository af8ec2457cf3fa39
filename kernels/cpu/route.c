/* The MoE router's top-k on the CPU, which chooses one token's experts. */
#include "kernels/cpu/route.h"

#include <float.h>
#include <math.h>

/* `scratch` holds as many floats as `logits`. */
static void score(const struct cpu_kernels *kernels, const struct routing *routing, float *logits, float *scratch) {
    const int experts = routing->experts;
    if (routing->scoring == SCORING_SOFTMAX) {
        float sum = kernels->exp_sum(logits, kernels->maximum(logits, experts), 1, logits, experts);
        for (int e = 0; e < experts; e++) logits[e] /= sum;
    } else if (routing->scoring == SCORING_SIGMOID) {
        for (int e = 0; e < experts; e++) scratch[e] = logits[e], logits[e] = 1;
        kernels->gate(logits, scratch, experts);
    } else {
        for (int e = 0; e < experts; e++) logits[e] = routing_own_score(routing, logits[e]);
    }
}

static float group_score(const float *ranked_scores, int count, enum group_scoring scoring) {
    float best = -INFINITY, second = -INFINITY;
    for (int e = 0; e < count; e++) {
        float lesser = ranked_scores[e] < best ? ranked_scores[e] : best;
        second = lesser > second ? lesser : second;
        best = ranked_scores[e] > best ? ranked_scores[e] : best;
    }
    return scoring == GROUP_BY_BEST_TWO && count > 1 ? best + second : best;
}

static void strike_out_losing_groups(const struct routing *routing, float *ranked_scores, float *of_group) {
    int size = routing->experts / routing->groups;
    for (int64_t g = 0; g < routing->groups; g++)
        of_group[g] = group_score(ranked_scores + g * size, size, routing->group_scoring);
    for (int g = 0; g < routing->groups; g++) {
        int ahead = 0;
        for (int other = 0; other < routing->groups; other++)
            ahead += other < g ? of_group[other] >= of_group[g] : of_group[other] > of_group[g];
        for (int e = 0; ahead >= routing->top_groups && e < size; e++) ranked_scores[g * size + e] = -INFINITY;
    }
}

static void weigh(const struct routing *routing, const float *scores, const int32_t *chosen, float *mix) {
    float sum = 1e-20F;
    for (int i = 0; i < routing->top_k; i++) sum += scores[chosen[i]];
    for (int i = 0; i < routing->top_k; i++)
        mix[i] = scores[chosen[i]] / (routing->normalize ? sum : 1) * routing->scale;
}

void cpu_scale_mix(const struct routing *routing, const float *scales, const int32_t *chosen, float *mix) {
    for (int i = 0; scales && i < routing->top_k; i++) mix[i] *= scales[chosen[i]];
}

void cpu_route_by_table(const struct cpu_kernels *kernels, const struct routing *routing, float *logits,
                        const float *listed, float *scratch, int32_t *chosen, float *mix) {
    score(kernels, routing, logits, scratch);
    for (int i = 0; i < routing->top_k; i++) chosen[i] = (int32_t)listed[i];
    weigh(routing, logits, chosen, mix);
}

void cpu_route(const struct cpu_kernels *kernels, const struct routing *routing, float *logits, const float *bias,
               float *scratch, int32_t *chosen, float *mix) {
    const int experts = routing->experts;
    score(kernels, routing, logits, scratch);
    float *ranked_scores = scratch;
    for (int e = 0; e < experts; e++) {
        float score = bias ? logits[e] + bias[e] : logits[e];
        ranked_scores[e] = score > -FLT_MAX ? score : -FLT_MAX;
    }
    if (routing->groups > 1) strike_out_losing_groups(routing, ranked_scores, scratch + routing->experts);
    kernels->top_k(ranked_scores, experts, routing->top_k, chosen);
    weigh(routing, logits, chosen, mix);
}
