/* The router's top-k of the experts, on cases small enough to work out by hand. */
#include "kernels/cpu/route.h"
#include "tests/unit/close.h"

enum { EXPERTS = 6, TOP_K = 2 };

/* The logits are those that give `scores`, or for softmax their multiples. */
static void check(struct routing routing, const float *scores, const float *bias, const int32_t *chosen,
                  const float *mix) {
    float logits[EXPERTS], scratch[2 * EXPERTS], got_mix[TOP_K];
    int32_t got[TOP_K];
    for (int e = 0; e < EXPERTS; e++)
        logits[e] = logf(routing.scoring == SCORING_SIGMOID ? scores[e] / (1 - scores[e]) : scores[e]);
    cpu_route(cpu_kernels_choose(NULL), &routing, logits, bias, scratch, got, got_mix);
    assert_memory_equal(got, chosen, sizeof got);
    assert_close(got_mix, mix, TOP_K, 1e-5);
}

static void softmax_takes_the_best_and_the_first_of_equals(void **state) {
    (void)state;
    static const float scores[] = {1, 2, 1, 3, 2, 1};
    struct routing routing = {EXPERTS, TOP_K, 1, 1, SCORING_SOFTMAX, GROUP_BY_BEST, false, 2};
    check(routing, scores, NULL, (int32_t[]){3, 1}, (float[]){0.6F, 0.4F});
    routing.normalize = true;
    check(routing, scores, NULL, (int32_t[]){3, 1}, (float[]){1.2F, 0.8F});
}

static void groups_win_by_their_best_or_their_best_two(void **state) {
    (void)state;
    static const float scores[] = {0.9F, 0.1F, 0.2F, 0.6F, 0.7F, 0.1F};
    struct routing routing = {EXPERTS, TOP_K, 2, 1, SCORING_SIGMOID, GROUP_BY_BEST, false, 1};
    check(routing, scores, NULL, (int32_t[]){0, 2}, (float[]){0.9F, 0.2F});
    routing.group_scoring = GROUP_BY_BEST_TWO;
    check(routing, scores, NULL, (int32_t[]){4, 3}, (float[]){0.7F, 0.6F});
}

/* It is negative here, so a losing group's experts must rank below 0. */
static void the_bias_chooses_but_does_not_weigh(void **state) {
    (void)state;
    struct routing routing = {EXPERTS, TOP_K, 2, 1, SCORING_SIGMOID, GROUP_BY_BEST_TWO, false, 1};
    check(routing, (float[]){0.9F, 0.1F, 0.2F, 0.6F, 0.7F, 0.1F}, (float[]){-2, -1, -2, -2, -2, -2}, (int32_t[]){1, 0},
          (float[]){0.1F, 0.9F});
}

static void nan_gives_real_experts_and_shows_in_the_weights(void **state) {
    (void)state;
    struct routing routing = {EXPERTS, TOP_K, 2, 1, SCORING_SOFTMAX, GROUP_BY_BEST_TWO, true, 1};
    float logits[EXPERTS] = {[4] = NAN}, scratch[2 * EXPERTS], mix[TOP_K];
    int32_t chosen[TOP_K];
    cpu_route(cpu_kernels_choose(NULL), &routing, logits, NULL, scratch, chosen, mix);
    assert_memory_equal(chosen, ((int32_t[]){0, 1}), sizeof chosen);
    assert_true(isnan(mix[0]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(softmax_takes_the_best_and_the_first_of_equals),
        cmocka_unit_test(groups_win_by_their_best_or_their_best_two),
        cmocka_unit_test(the_bias_chooses_but_does_not_weigh),
        cmocka_unit_test(nan_gives_real_experts_and_shows_in_the_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
