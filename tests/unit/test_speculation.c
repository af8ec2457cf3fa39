/* Speculative decoding saves forward passes, and the number of drafts follows the gain. */
#include "daemon/engine/speculation/draft_cost.h"
#include "tests/unit/fake_engine.h"

/* The passes that a reply of 200 tokens takes. */
static int passes_with(struct engine_setup features, int period, int states) {
    srand48(1);
    start_with(
        (struct capacity){
            .context = CONTEXT, .pages = 4, .chunk = 64, .sequences = 1, .cache_type = CACHE_F16, .states = states},
        features);
    fake.period = period;
    struct client client;
    submit(&client, JOB_GENERATE, 20, 220);
    run_out(&client, ENDING_LENGTH);
    struct engine_statistics statistics = engine_statistics(engine);
    finish(NULL);
    assert_int_equal(client.usage.accepted_tokens, 200 - statistics.passes);
    assert_int_equal(client.usage.drafted_tokens, statistics.drafted_tokens);
    assert_int_equal(statistics.decode_tokens, 199);
    return (int)statistics.passes;
}

static void drafts_save_passes(void **state) {
    (void)state;
    assert_int_equal(passes_with((struct engine_setup){0}, 7, 0), 200);
    assert_in_range(passes_with((struct engine_setup){.ngram = true, .draft_tokens = 4}, 7, 0), 40, 100);
    assert_in_range(passes_with((struct engine_setup){.ngram = true, .draft_tokens = 4}, 7, 8), 40, 100);
    assert_in_range(passes_with((struct engine_setup){.ngram = true, .draft_tokens = 4}, 7, 2), 100, 150);
    assert_in_range(passes_with((struct engine_setup){.mtp_layer = true, .draft_tokens = 1}, 0, 0), 100, 130);
    assert_in_range(passes_with((struct engine_setup){.mtp_layer = true, .draft_tokens = 3}, 0, 0), 50, 90);
}

static void the_ngram_draft_takes_the_longest_match_and_learns_from_misses(void **state) {
    (void)state;
    static const int32_t tokens[] = {1, 2, 3, 4, 5, 2, 3, 6, 1, 2, 3, 9};
    struct ngram_acceptance shared = ngram_initial_acceptance();
    struct ngram ngram = {.acceptance = shared};
    int32_t drafts[2];
    float before[2], after[2];
    assert_int_equal(ngram_propose(&ngram, tokens, 6, 2, drafts, before), 0);
    assert_int_equal(ngram_propose(&ngram, tokens, 11, 2, drafts, before), 2);
    assert_memory_equal(drafts, &tokens[3], sizeof drafts);
    ngram_observe(&ngram, &shared, tokens, 12);
    ngram_propose(&ngram, tokens, 11, 2, drafts, after);
    assert_true(after[0] < before[0]);
}

/* The depth after many passes, where a draft adds `cost` to a pass and the machine grows ever slower. */
static int settled_depth(double cost, float chance) {
    struct draft_cost draft_cost = draft_cost_initial();
    float chances[MAX_DRAFTS];
    for (int i = 0; i < MAX_DRAFTS; i++) chances[i] = chance;
    int depth = 0;
    for (int pass = 0; pass < 300; pass++) {
        depth = draft_cost_best_depth(&draft_cost, 1, chances, MAX_DRAFTS, false).tokens;
        int drafts = draft_cost_wants_baseline(&draft_cost, 1) ? 0 : depth;
        draft_cost_record_pass(&draft_cost, 1, drafts, (1 + cost * drafts) * (1 + pass / 100.0));
    }
    return depth;
}

static void the_depth_follows_the_gain_down_to_none(void **state) {
    (void)state;
    assert_int_equal(settled_depth(0.05, 0.95F), MAX_DRAFTS);
    assert_int_equal(settled_depth(0.35, 0.7F), 2);
    assert_int_equal(settled_depth(0.9, 0.7F), 0);
    assert_int_equal(settled_depth(0.3, 0.1F), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafts_save_passes),
        cmocka_unit_test(the_ngram_draft_takes_the_longest_match_and_learns_from_misses),
        cmocka_unit_test(the_depth_follows_the_gain_down_to_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
