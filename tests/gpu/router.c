/* A GPU's router (top-k of the experts) against the CPU's. */
#include "kernels/cpu/route.h"
#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { TOKENS = 6, PARTS = 2, MAX_CHOSEN = 40 };

/* Logits are eighths, so that there are many ties, and no near ones. The last token's are NaN. */
static void check(struct routing routing, bool biased) {
    NAME_CASE("%d of %d experts in %d groups", routing.top_k, routing.experts, routing.groups);
    int64_t experts = routing.experts, count = experts * TOKENS * PARTS, pairs = (int64_t)TOKENS * MAX_CHOSEN;
    float *logits = keep(aligned_bytes(4 * count)), *bias = biased ? keep(noise_floats(experts, 0.2F)) : NULL;
    for (int64_t i = 0; i < count; i++) logits[i] = i < count - experts ? (float)noise_below(24) / 8 - 2 : NAN;
    for (int64_t e = 0; bias && e < experts; e++) bias[e] -= 2;
    unsigned long long *counts = keep(aligned_bytes(8 * experts)), *counted = on_gpu(counts, 8 * experts);
    struct gpu_choices choices = {
        .chosen = on_gpu(NULL, 4 * pairs), .mix = on_gpu(NULL, 4 * pairs), .stride = MAX_CHOSEN, .tokens = TOKENS};
    float *scales = routing.experts == 128 ? keep(noise_floats(experts, 1)) : NULL;
    if (scales) choices.expert_scales = on_gpu(scales, 4 * experts);
    gpu_router_top_k(queue, &routing, on_gpu(logits, 4 * count), PARTS, bias ? on_gpu(bias, 4 * experts) : NULL,
                     &choices, counted);
    const int32_t *got = from_gpu(choices.chosen, 4 * pairs);
    const float *got_mix = from_gpu(choices.mix, 4 * pairs);

    for (int64_t t = 0; t < TOKENS; t++) {
        float *row = logits + t * PARTS * experts, mix[MAX_CHOSEN];
        int32_t chosen[MAX_CHOSEN];
        for (int64_t e = 0; e < experts; e++) row[e] += row[experts + e];
        cpu_route(cpu_kernels_at(0), &routing, row, bias, keep(aligned_bytes(8 * experts)), chosen, mix);
        cpu_scale_mix(&routing, scales, chosen, mix);
        assert_memory_equal(got + t * MAX_CHOSEN, chosen, routing.top_k * sizeof *chosen);
        if (t + 1 < TOKENS)
            assert_close(got_mix + t * MAX_CHOSEN, mix, routing.top_k, 1e-5);
        else
            assert_true(isnan(got_mix[t * MAX_CHOSEN]));
        for (int i = 0; i < routing.top_k; i++) counts[chosen[i]]++;
    }
    assert_memory_equal(from_gpu(counted, 8 * experts), counts, 8 * experts);
}

static void every_kind_of_router(void **state) {
    (void)state;
    check((struct routing){1, 1, 1, 1, SCORING_SOFTMAX, GROUP_BY_BEST, false, 1}, false);
    check((struct routing){128, 8, 1, 1, SCORING_SOFTMAX, GROUP_BY_BEST, true, 1}, false);
    check((struct routing){160, 6, 8, 3, SCORING_SOFTMAX, GROUP_BY_BEST, false, 16}, false);
    check((struct routing){256, 8, 8, 4, SCORING_SIGMOID, GROUP_BY_BEST_TWO, true, 2.5F}, true);
    check((struct routing){256, 6, 1, 1, SCORING_ROOT_OF_SOFTPLUS, GROUP_BY_BEST, true, 1.5F}, true);
    check((struct routing){72, 16, 3, 2, SCORING_SIGMOID, GROUP_BY_BEST_TWO, true, 1}, true);
    check((struct routing){100, 36, 1, 1, SCORING_SOFTMAX, GROUP_BY_BEST, true, 1}, false);
    check((struct routing){896, 16, 1, 1, SCORING_SIGMOID, GROUP_BY_BEST_TWO, true, 1}, true);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_kind_of_router)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
