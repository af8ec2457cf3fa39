/* The sampler against a plain one that sorts every logit, over seeded rows and each table of kernels. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/engine/sampler.h"
#include "daemon/engine/top_k.h"

enum { LARGE = 151936 };

static float logits[LARGE];
static double expected[LARGE];
static struct token_candidate sorted[LARGE];

static const struct token_history no_history;

/* A bell of this width; with `steps`, on a grid, so that there are many ties. */
static void fill_row(int count, double width, bool steps) {
    for (int i = 0; i < count; i++) {
        double value = (drand48() + drand48() + drand48() + drand48() - 2) * width;
        logits[i] = (float)(steps ? round(value) : value);
    }
}

static void sort_row(int count) {
    for (int i = 0; i < count; i++) sorted[i] = (struct token_candidate){logits[i], 0, i};
    candidates_sort(sorted, count);
}

/* Fills `expected` with each token's probability, as the protocol defines it. */
static void expect_distribution(int count, const struct sampling *sampling) {
    sort_row(count);
    memset(expected, 0, count * sizeof *expected);
    int limit = sampling->top_k && sampling->top_k < count ? sampling->top_k : count;
    double total = 0, kept = 0;
    for (int i = 0; i < limit; i++) total += exp(((double)sorted[i].logit - sorted[0].logit) / sampling->temperature);
    for (int i = 0; i < limit; i++) {
        double weight = exp(((double)sorted[i].logit - sorted[0].logit) / sampling->temperature);
        if (weight < sampling->min_p || (sampling->top_p > 0 && kept >= sampling->top_p * total)) break;
        expected[sorted[i].id] = weight;
        kept += weight;
    }
    for (int i = 0; i < count; i++) expected[i] /= kept;
}

static int32_t choose(struct sampler *sampler, const struct sampling *sampling, const struct token_history *history) {
    struct sampled_token token;
    assert_int_equal(sampler_choose(sampler, sampling, history, logits, &token), SAMPLE_OK);
    return token.id;
}

static struct sampling random_sampling(int count) {
    static const float temperatures[] = {0.05F, 0.7F, 1, 3};
    return (struct sampling){
        .temperature = temperatures[lrand48() % 4],
        .top_k = lrand48() % 2 ? 1 + (int)(lrand48() % (lrand48() % 2 ? 4 : count + 2)) : 0,
        .top_p = lrand48() % 2 ? (float)drand48() : 0,
        .min_p = lrand48() % 3 ? 0 : (float)(drand48() * drand48()),
    };
}

static void top_k_and_top_p_agree_with_sorting(void **state) {
    (void)state;
    srand48(1);
    for (int round = 0; round < 2000; round++) {
        struct token_candidate kept[100];
        int count = 1 + (int)(lrand48() % 100);
        for (int i = 0; i < count; i++)
            kept[i] = sorted[i] = (struct token_candidate){(float)(lrand48() % 20), (float)(lrand48() % 4), i};
        double target = (double)(lrand48() % 200), sum = 0;
        candidates_sort(sorted, count);
        for (int i = 1; i < count; i++) assert_true(sorted[i - 1].logit >= sorted[i].logit);
        int wanted = 0;
        do sum += sorted[wanted++].weight;
        while (wanted < count && sum < target);
        assert_int_equal(candidates_keep(kept, count, target), wanted);
        candidates_sort(kept, wanted);
        assert_memory_equal(kept, sorted, wanted * sizeof *kept);
    }
}

static void greedy_takes_the_lowest_id_of_the_best(void **state) {
    static const int sizes[] = {1, 2, 255, 256, 257, 1000, LARGE};
    srand48(2);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        struct sampler *sampler = sampler_create(sizes[i], *state);
        fill_row(sizes[i], 2, true);
        int best = 0;
        for (int id = 0; id < sizes[i]; id++) best = logits[id] > logits[best] ? id : best;
        assert_int_equal(choose(sampler, &(struct sampling){0}, &no_history), best);
        assert_int_equal(choose(sampler, &(struct sampling){.temperature = 1e-44F}, &no_history), best);
        assert_int_equal(choose(sampler, &(struct sampling){.temperature = 5, .top_k = 1}, &no_history), best);
        assert_int_equal(choose(sampler, &(struct sampling){.temperature = 5, .top_p = 1e-9F}, &no_history), best);
        logits[sizes[i] - 1] = 50;
        assert_int_equal(choose(sampler, &(struct sampling){.temperature = 5, .min_p = 1}, &no_history), sizes[i] - 1);
        sampler_destroy(sampler);
    }
}

/* No draw is outside the kept set, and the draws' distribution over ranks is within the Kolmogorov-Smirnov bound. */
static void check_draws(const struct cpu_kernels *kernels, int count, struct sampling sampling, int draws) {
    static int drawn[LARGE];
    memset(drawn, 0, count * sizeof *drawn);
    expect_distribution(count, &sampling);
    struct sampler *sampler = sampler_create(count, kernels);
    for (int i = 0; i < draws; i++) {
        sampling.seed = (uint64_t)lrand48();
        int32_t id = choose(sampler, &sampling, &no_history);
        assert_true(expected[id] > 0);
        drawn[id]++;
    }
    sampler_destroy(sampler);
    double gap = 0;
    for (int rank = 0; rank < count; rank++) {
        gap += (double)drawn[sorted[rank].id] / draws - expected[sorted[rank].id];
        assert_true(fabs(gap) < 2.5 / sqrt(draws));
    }
}

static void draws_follow_the_definition(void **state) {
    srand48(3);
    for (int round = 0; round < 40; round++) {
        int count = 2 + (int)(lrand48() % (round % 4 ? 30 : 1100));
        fill_row(count, 1 + round % 5, round % 3 == 0);
        logits[lrand48() % count] = -INFINITY;
        check_draws(*state, count, random_sampling(count), 1000);
    }
}

static void draws_from_a_real_vocabulary(void **state) {
    static const struct sampling settings[] = {
        {.temperature = 1},
        {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F},
        {.temperature = 0.6F, .top_p = 0.95F},
        {.temperature = 1, .min_p = 0.05F},
    };
    srand48(4);
    fill_row(LARGE, 8, false);
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) check_draws(*state, LARGE, settings[i], 16);
}

static void a_seed_and_a_position_fix_the_draw(void **state) {
    enum { COUNT = 1000, STEPS = 50 };
    static const int32_t tokens[STEPS + 7];
    memset(logits, 0, COUNT * sizeof *logits);
    struct sampler *sampler = sampler_create(COUNT, *state);
    int repeats = 0, same_for_next_seed = 0, previous = -1;
    for (int step = 0; step < STEPS; step++) {
        struct sampling sampling = {.temperature = 1, .seed = 7}, next = {.temperature = 1, .seed = 8};
        int32_t id = choose(sampler, &sampling, &(struct token_history){tokens, 0, step});
        assert_int_equal(choose(sampler, &sampling, &(struct token_history){tokens, 7, 7 + step}), id);
        same_for_next_seed += choose(sampler, &next, &(struct token_history){tokens, 0, step}) == id;
        repeats += id == previous;
        previous = id;
    }
    assert_in_range(repeats, 0, 2);
    assert_in_range(same_for_next_seed, 0, 2);
    sampler_destroy(sampler);
}

/* Gumbel-max agrees with a chance of at least (1 - d) / (1 + d), where d is the total variation distance. */
static void close_distributions_mostly_draw_the_same_token(void **state) {
    enum { COUNT = 1100, DRAWS = 200 };
    static const struct sampling settings[] = {{.temperature = 1}, {.temperature = 1, .top_k = 40, .top_p = 0.95F}};
    struct sampler *sampler = sampler_create(COUNT, *state);
    srand48(5);
    int same = 0;
    for (int draw = 0; draw < DRAWS; draw++) {
        struct sampling sampling = settings[draw % 2];
        sampling.seed = draw;
        fill_row(COUNT, 3, false);
        int32_t id = choose(sampler, &sampling, &no_history);
        for (int i = 0; i < COUNT; i++) logits[i] += (float)(drand48() - 0.5) / 2;
        same += choose(sampler, &sampling, &no_history) == id;
    }
    assert_in_range(same, DRAWS * 3 / 4, DRAWS - 1);
    sampler_destroy(sampler);
}

static void bias_comes_before_the_penalties(void **state) {
    static const float before[] = {4, -4, 4, 4, 4, 1};
    static const int32_t tokens[] = {0, 1, 0, 2, 2, 3, 2}; /* the prompt is the first four */
    static const float after[] = {2, -8, 2 - 0.5F - 0.5F, 5 - 0.5F - 0.25F, 4, -INFINITY};
    struct logit_bias biases[] = {{3, 6}, {5, -INFINITY}};
    struct sampling sampling = {
        .repetition_penalty = 2, .presence_penalty = 0.5F, .frequency_penalty = 0.25F, .bias_count = 2};
    sampling.biases = biases;
    struct sampler *sampler = sampler_create(6, *state);
    for (int again = 0; again < 2; again++) {
        memcpy(logits, before, sizeof before);
        assert_int_equal(choose(sampler, &sampling, &(struct token_history){tokens, 4, 7}), 3);
        assert_memory_equal(logits, after, sizeof after);
    }

    /* Log-probabilities stay the model's own. */
    memcpy(logits, before, sizeof before);
    sampling.logprobs = true;
    struct sampled_token token;
    assert_int_equal(sampler_choose(sampler, &sampling, &(struct token_history){tokens, 4, 7}, logits, &token),
                     SAMPLE_OK);
    assert_int_equal(token.id, 3);
    assert_true(fabs(token.logprob - (4 - log(4 * exp(4) + exp(-4) + exp(1)))) < 1e-5);
    sampler_destroy(sampler);
}

static void scores_are_the_log_softmax(void **state) {
    static const int sizes[] = {3, 300, 20000};
    srand48(5);
    for (int round = 0; round < 6; round++) {
        int count = sizes[round % 3];
        fill_row(count, 6, round >= 3);
        sort_row(count);
        double total = 0;
        for (int i = 0; i < count; i++) total += exp((double)logits[i]);
        struct sampler *sampler = sampler_create(count, *state);
        struct sampled_token token;
        assert_int_equal(sampler_score(sampler, logits, 2, MAX_ALTERNATIVES, &token), SAMPLE_OK);
        assert_true(fabs(token.logprob - (logits[2] - log(total))) < 1e-4);
        assert_int_equal(token.alternative_count, count < MAX_ALTERNATIVES ? count : MAX_ALTERNATIVES);
        for (int i = 0; i < token.alternative_count; i++) {
            assert_int_equal(token.alternatives[i].id, sorted[i].id);
            assert_true(fabs(token.alternatives[i].logprob - (sorted[i].logit - log(total))) < 1e-4);
        }
        sampler_destroy(sampler);
    }
}

static void faults_are_told_apart(void **state) {
    enum { COUNT = 515 };
    struct sampler *sampler = sampler_create(COUNT, *state);
    struct sampled_token token;
    struct logit_bias biases[COUNT];
    for (int place = 0; place < COUNT; place++) {
        memset(logits, 0, COUNT * sizeof *logits);
        logits[place] = place % 5 ? NAN : INFINITY;
        struct sampling sampling = {.temperature = (float)(place % 2)};
        assert_int_equal(sampler_choose(sampler, &sampling, &no_history, logits, &token), SAMPLE_NOT_FINITE);
        assert_int_equal(sampler_score(sampler, logits, 0, 1, &token), SAMPLE_NOT_FINITE);
        biases[place] = (struct logit_bias){place, -INFINITY};
    }
    memset(logits, 0, COUNT * sizeof *logits);
    struct sampling banning = {.temperature = 1, .top_k = 40, .bias_count = COUNT - 1, .biases = biases};
    assert_int_equal(choose(sampler, &banning, &no_history), COUNT - 1);
    banning.bias_count = COUNT;
    assert_int_equal(sampler_choose(sampler, &banning, &no_history, logits, &token), SAMPLE_ALL_BANNED);
    sampler_destroy(sampler);
}

int main(void) {
    const struct CMUnitTest selection[] = {cmocka_unit_test(top_k_and_top_p_agree_with_sorting)};
    int failed = cmocka_run_group_tests(selection, NULL, NULL);
    for (int i = 0; cpu_kernels_at(i); i++) {
        void *kernels = (void *)cpu_kernels_at(i);
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(greedy_takes_the_lowest_id_of_the_best, kernels),
            cmocka_unit_test_prestate(draws_follow_the_definition, kernels),
            cmocka_unit_test_prestate(draws_from_a_real_vocabulary, kernels),
            cmocka_unit_test_prestate(a_seed_and_a_position_fix_the_draw, kernels),
            cmocka_unit_test_prestate(close_distributions_mostly_draw_the_same_token, kernels),
            cmocka_unit_test_prestate(bias_comes_before_the_penalties, kernels),
            cmocka_unit_test_prestate(scores_are_the_log_softmax, kernels),
            cmocka_unit_test_prestate(faults_are_told_apart, kernels),
        };
        failed += cmocka_run_group_tests_name(cpu_kernels_at(i)->name, tests, NULL, NULL);
    }
    return failed > 0;
}
