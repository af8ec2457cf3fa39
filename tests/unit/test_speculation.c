/* Speculative decoding saves forward passes, and the number of drafts follows the gain. */
#include "daemon/engine/state.h"
#include "tests/unit/fake_clock.h"

static const struct capacity roomy = {.context = CONTEXT, .pages = MAX_PAGES, .chunk = 64, .sequences = 2};

static void start_drafting(struct engine_setup features, enum fake_kind kind, int states) {
    srand48(1);
    struct capacity capacity = roomy;
    capacity.states = kind == FAKE_RECURRENT_MODEL ? MAX_STATES : states;
    capacity.sequences = states ? 1 : 2;
    start_with_drafter(capacity, features, fake_drafter(kind));
}

/* The passes that a reply of 200 tokens takes. */
static int passes_of_reply(bool seeded) {
    struct client client;
    submit(&client, JOB_GENERATE, 20, 220)->sampling.seeded = seeded;
    run_out(&client, ENDING_LENGTH);
    struct engine_statistics statistics = engine_statistics(engine);
    finish(NULL);
    assert_int_equal(client.usage.accepted_tokens, 200 - statistics.passes + seeded);
    assert_int_equal(client.usage.drafted_tokens, statistics.drafted_tokens);
    assert_int_equal(statistics.decode_tokens, 199);
    return (int)statistics.passes - seeded;
}

static int passes_with_ngrams(bool ngram, int states) {
    start_drafting((struct engine_setup){.ngram = ngram, .draft_tokens = 4}, NO_DRAFTER, states);
    fake.period = 7;
    return passes_of_reply(false);
}

static void ngram_drafts_save_passes(void **state) {
    (void)state;
    assert_int_equal(passes_with_ngrams(false, 0), 200);
    assert_in_range(passes_with_ngrams(true, 0), 40, 100);
    assert_in_range(passes_with_ngrams(true, 8), 40, 100);
    assert_in_range(passes_with_ngrams(true, 2), 100, 150);
}

static int passes_with_drafter(enum fake_kind kind, int draft_tokens, int misses, bool seeded) {
    start_drafting((struct engine_setup){.draft_tokens = draft_tokens}, kind, 0);
    fake.drafter_misses = misses;
    return passes_of_reply(seeded);
}

static void each_kind_of_drafter_saves_passes(void **state) {
    (void)state;
    for (enum fake_kind kind = FAKE_MTP; kind < FAKE_KINDS; kind++) {
        assert_int_equal(passes_with_drafter(kind, 3, 0, false), 1 + ceil_div(199, 4));
        assert_in_range(passes_with_drafter(kind, 1, 4, false), 100, 130);
        assert_in_range(passes_with_drafter(kind, 3, 4, false), 55, 90);
    }
}

static void a_repeatable_reply_stays_within_the_rows_that_round_alike(void **state) {
    (void)state;
    assert_int_equal(passes_with_drafter(FAKE_MTP, MAX_DRAFTS, 0, false), 1 + ceil_div(199, 1 + MAX_DRAFTS));
    assert_int_equal(passes_with_drafter(FAKE_MTP, MAX_DRAFTS, 0, true), 1 + ceil_div(199, 1 + MAX_EXACT_DRAFTS));
}

/* The first reply has room for only one draft. */
static void a_shallow_reply_does_not_cut_a_deep_one(void **state) {
    for (enum fake_kind kind = FAKE_MTP; kind < FAKE_KINDS; kind++) {
        start_drafting((struct engine_setup){.draft_tokens = 4}, kind, 0);
        struct client shallow, deep;
        submit(&shallow, JOB_GENERATE, 20, 23);
        submit(&deep, JOB_GENERATE, 20, 100);
        step(2);
        assert_int_equal(shallow.usage.accepted_tokens, 1);
        assert_int_equal(deep.position, 20 + 1 + 5);
        finish(state);
    }
}

/* The time of some replies, as a share of what they would take without drafts. */
static double relative_time(int replies, int prompt, int reply) {
    double began = fake.seconds;
    for (int i = 0; i < replies; i++) {
        struct client client;
        submit(&client, JOB_GENERATE, prompt, prompt + reply);
        run_out(&client, ENDING_LENGTH);
    }
    double prefill = (double)ceil_div(prompt, roomy.chunk) * (1 - fake.row_cost) + prompt * fake.row_cost;
    return (fake.seconds - began) / (replies * (prefill + reply - 1));
}

static void useless_drafts_cost_under_three_percent(void **state) {
    static const double row_costs[] = {0.05, 0.3, 0.7}, drafter_costs[] = {0.004, 0.03, 0.15, 0.6};
    for (int i = 0; i < 3 * 4 * FAKE_KINDS; i++) {
        start_drafting((struct engine_setup){.ngram = true}, (enum fake_kind)(i / 12), 0);
        fake.drafter_misses = 16;
        fake.row_cost = row_costs[i % 3];
        fake.drafter_cost = drafter_costs[i / 3 % 4];
        fake.tap_cost = i >= 12 && engine->drafting.drafter.reads_hidden ? 0.03 : 0;
        double time = relative_time(3, 16, 240) * 0.25 + relative_time(16, 150, 100) * 0.75;
        if (time >= 1.03) fail_msg("kind %d, costs %g and %g: %g", i / 12, fake.row_cost, fake.drafter_cost, time);
        finish(state);
    }
}

static void a_suspended_drafter_comes_back_when_it_is_right_again(void **state) {
    for (enum fake_kind kind = FAKE_MTP; kind < FAKE_KINDS; kind++) {
        start_drafting((struct engine_setup){0}, kind, 0);
        fake.drafter_misses = 16;
        fake.row_cost = fake.drafter_cost = 0.15;
        relative_time(1, 16, 100);
        assert_true(engine->account.suspended);
        int calls = fake.drafter_calls;
        relative_time(1, 16, 100);
        assert_int_equal(fake.drafter_calls, calls);
        assert_true(engine->scheduler.batch[0].skips_drafter);
        fake.drafter_misses = 1;
        relative_time(4, 16, 200);
        assert_true(relative_time(2, 16, 200) < 0.6);
        finish(state);
    }
}

static void a_drafter_resumes_at_a_page_with_its_gap_cut_out(void **state) {
    (void)state;
    start_drafting((struct engine_setup){0}, FAKE_MTP, 0);
    fake.drafter_misses = 16;
    fake.row_cost = fake.drafter_cost = 0.2;
    struct client client;
    struct job *job = submit(&client, JOB_GENERATE, 70, 250);
    while (client.position < 150) step(1);
    assert_true(engine->account.suspended);
    int calls = fake.drafter_calls;
    engine->account.balance = 1000;
    while (job->computed < 3 * PAGE_TOKENS) step(1);
    assert_int_equal(fake.drafter_calls, calls);
    step(1);
    assert_int_equal(engine->scheduler.cache.drafter_ends[job->kv.pages[3]], PAGE_TOKENS + 1);
    run_out(&client, ENDING_LENGTH);
    assert_true(fake.gaps);
}

/* Whether every draft of a reply is right, after the first `shared` tokens of `earlier`. */
static bool drafts_are_right(struct client *client, int prompt, int limit, const struct client *earlier, int shared) {
    submit_after(client, JOB_GENERATE, prompt, limit, earlier, shared)->sampling.seeded = true;
    run_out(client, ENDING_LENGTH);
    assert_true(client->usage.cached_tokens >= shared / PAGE_TOKENS * PAGE_TOKENS && client->usage.drafted_tokens);
    return client->usage.accepted_tokens == client->usage.drafted_tokens;
}

static void a_drafters_window_is_kept_where_a_conversation_goes_on(void **state) {
    struct capacity capacity = roomy;
    capacity.drafter_window = 20;
    assert_int_equal(capacity_drafter_window_pages(&capacity), 9);
    for (enum fake_kind kind = FAKE_MTP; kind <= FAKE_BLOCK; kind++) {
        srand48(1);
        start_with_drafter(capacity, (struct engine_setup){.draft_tokens = 3, .prefix_caching = true},
                           fake_drafter(kind));
        struct client first, other;
        assert_true(drafts_are_right(&first, 200, 230, NULL, 0));
        for (int i = 0; i < 2; i++) assert_true(drafts_are_right(&other, 200, 230, NULL, 0));
        assert_true(drafts_are_right(&other, 200, 230, &first, 200));
        assert_true(drafts_are_right(&other, 210, 230, &first, 195));
        /* The first page's window is gone, and the prefix cache serves all the same. */
        assert_false(drafts_are_right(&other, 100, 230, &first, 70));
        finish(state);
    }
}

static void structured_output_takes_the_drafts_that_have_masks(void **state) {
    (void)state;
    start_drafting((struct engine_setup){.draft_tokens = 5}, FAKE_MTP, 0);
    struct client client;
    struct job *job = submit(&client, JOB_GENERATE, 20, 220);
    job->sampling.mask = memset(calloc(1 + MAX_DRAFTS, VOCABULARY), 0xFF, VOCABULARY);
    job->guide.sends_drafts = true;
    for (step(1); client.job; step(1)) {
        assert_true(job->awaits_mask);
        assert_int_equal(client.proposal.count, job->guide.max_drafts);
        answer_question(&client);
        job->awaits_mask = false;
    }
    assert_in_range(client.usage.accepted_tokens, 100, 160);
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
        depth = draft_cost_best_depth(&draft_cost, 1, chances, MAX_DRAFTS, (struct drafting_price){0}).tokens;
        int drafts = draft_cost_wants_baseline(&draft_cost, 1) ? 0 : depth;
        draft_cost_record_pass(&draft_cost, 1, drafts, (1 + cost * drafts) * (1 + pass / 100.0));
    }
    return depth;
}

static void the_depth_follows_the_gain_down_to_none(void **state) {
    (void)state;
    assert_int_equal(settled_depth(0.03, 0.98F), MAX_DRAFTS);
    assert_int_equal(settled_depth(0.35, 0.7F), 2);
    assert_int_equal(settled_depth(0.9, 0.7F), 0);
    assert_int_equal(settled_depth(0.3, 0.1F), 0);
}

static void stop_at_a_report(struct job *job, const struct report *report) {
    if (report->ending == ENDING_NONE)
        engine_stop(engine);
    else
        job_destroy(job);
}

/* The page itself is whole, so the tiers keep it. */
static void a_drafter_that_is_stopped_has_no_rows_in_its_page(void **state) {
    struct client client;
    for (int stops = 0; stops < 2; stops++, finish(state)) {
        start_drafting((struct engine_setup){.draft_tokens = 2}, FAKE_MTP, 0);
        struct job *job = submit(&client, JOB_GENERATE, 100, 110);
        if (stops) job->report = stop_at_a_report;
        step(1);
        assert_int_equal(engine->scheduler.cache.drafter_ends[job->kv.pages[0]], stops ? 0 : PAGE_TOKENS);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ngram_drafts_save_passes),
        cmocka_unit_test(each_kind_of_drafter_saves_passes),
        cmocka_unit_test(a_repeatable_reply_stays_within_the_rows_that_round_alike),
        cmocka_unit_test(a_shallow_reply_does_not_cut_a_deep_one),
        cmocka_unit_test(useless_drafts_cost_under_three_percent),
        cmocka_unit_test(a_suspended_drafter_comes_back_when_it_is_right_again),
        cmocka_unit_test_teardown(a_drafter_resumes_at_a_page_with_its_gap_cut_out, finish),
        cmocka_unit_test(a_drafters_window_is_kept_where_a_conversation_goes_on),
        cmocka_unit_test_teardown(structured_output_takes_the_drafts_that_have_masks, finish),
        cmocka_unit_test(the_ngram_draft_takes_the_longest_match_and_learns_from_misses),
        cmocka_unit_test(a_drafter_that_is_stopped_has_no_rows_in_its_page),
        cmocka_unit_test(the_depth_follows_the_gain_down_to_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
