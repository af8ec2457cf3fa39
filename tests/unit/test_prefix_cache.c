/* Prefix caching: which tokens the engine does not compute a second time. */
#include "tests/unit/fake_engine.h"

static void start_prefix_caching(int pages, int window) {
    start_with(
        (struct capacity){
            .context = CONTEXT, .pages = pages, .chunk = 64, .sequences = 4, .window = window, .cache_type = CACHE_F16},
        (struct engine_setup){.prefix_caching = true});
}

static void start_with_states(int window, int draft_tokens) {
    start_with((struct capacity){.context = CONTEXT,
                                 .pages = 16,
                                 .chunk = MAX_CHUNK,
                                 .sequences = 4,
                                 .window = window,
                                 .cache_type = CACHE_F16,
                                 .states = 8},
               (struct engine_setup){.prefix_caching = true, .ngram = draft_tokens, .draft_tokens = draft_tokens});
    fake.period = 5;
}

/* The cached tokens of a prompt that is `earlier`'s, up to `shared`. */
static int cached(const struct client *earlier, int shared, int prompt, char salt) {
    struct client client;
    submit_after(&client, JOB_GENERATE, prompt, prompt + 1, earlier, shared)->salt = (struct salt){!!salt, {salt}};
    uint64_t before = engine_statistics(engine).prefill_tokens;
    run_out(&client, ENDING_LENGTH);
    assert_int_equal(engine_statistics(engine).prefill_tokens - before, prompt - client.usage.cached_tokens);
    return client.usage.cached_tokens;
}

static void converse(struct client *client, int prompt, int limit) {
    submit(client, JOB_GENERATE, prompt, limit);
    run_out(client, ENDING_LENGTH);
}

static void a_later_turn_computes_only_what_is_new(void **state) {
    for (int window = 0; window <= 100; window += 50, finish(state)) {
        start_prefix_caching(8, window);
        struct client talk, other;
        converse(&talk, 140, 200);
        converse(&other, 10, 20);
        assert_int_equal(cached(&talk, 200, 230, 0), 192);
        assert_int_equal(cached(&talk, 140, 230, 0), 128);
        assert_int_equal(cached(&talk, 128, 128, 0), 64);
    }
}

/* A template may rewrite the prompt's last few tokens, which moves the branch point back by a page. */
static void state_checkpoints_are_made_at_the_ends_of_prompts_and_replies(void **state) {
    for (int variant = 0; variant < 4; variant++, finish(state)) {
        start_with_states(variant % 2 * 50, variant / 2 * MAX_EXACT_DRAFTS);
        struct client talk;
        converse(&talk, 130, 250);
        assert_int_equal(cached(&talk, 250, 252, 0), 192);
        assert_int_equal(cached(&talk, 130, 140, 0), 128);
        assert_int_equal(cached(&talk, 126, 126, 0), 64);
    }
}

static void a_state_checkpoint_is_made_at_a_branch_point(void **state) {
    (void)state;
    start_with_states(0, 0);
    struct client first;
    converse(&first, 240, 241);
    assert_int_equal(cached(&first, 70, 240, 0), 0);
    assert_int_equal(cached(&first, 70, 240, 0), 64);
}

/* The cached tokens of a seeded request, whose prompt is `earlier`'s if there is one. */
static int repeat(struct client *client, const struct client *earlier, int prompt, int limit) {
    submit_after(client, JOB_GENERATE, prompt, limit, earlier, earlier ? prompt : 0)->sampling.seeded = true;
    run_out(client, ENDING_LENGTH);
    return client->usage.cached_tokens;
}

/* Any other would be computed in a shorter pass than before, and so be rounded otherwise. */
static void a_repeated_request_computes_only_its_last_token(void **state) {
    for (int variant = 0; variant < 6; variant++, finish(state)) {
        if (variant < 4)
            start_with_states(variant % 2 * 50, variant / 2 * MAX_EXACT_DRAFTS);
        else
            start_prefix_caching(CONTEXT / PAGE_TOKENS, variant % 2 * 50);
        static const int prompts[] = {65, 66, 100, 128, 193, 230};
        for (size_t i = 0; i < sizeof prompts / sizeof *prompts; i++) {
            struct client first, again;
            assert_int_equal(repeat(&first, NULL, prompts[i], CONTEXT), 0);
            for (int run = 0; run < 3; run++)
                assert_int_equal(repeat(&again, &first, prompts[i], CONTEXT), prompts[i] - 1);
        }
    }
}

static void a_tail_that_had_a_pass_of_its_own_is_not_kept(void **state) {
    (void)state;
    start_prefix_caching(16, 0);
    struct client first, again;
    converse(&first, 100, 101);
    for (int run = 0; run < 2; run++) assert_int_equal(repeat(&again, &first, 90, 91), 64);
    assert_int_equal(engine_statistics(engine).kept_pages, 1);
}

static void a_salt_keeps_prefixes_apart(void **state) {
    (void)state;
    start_prefix_caching(16, 0);
    struct client first;
    converse(&first, 129, 130);
    assert_int_equal(cached(&first, 129, 129, 'a'), 0);
    assert_int_equal(cached(&first, 129, 129, 'b'), 0);
    assert_int_equal(cached(&first, 129, 129, 'a'), 128);
    assert_int_equal(cached(&first, 129, 129, 0), 128);
}

static void the_least_recently_used_prefix_goes_first(void **state) {
    (void)state;
    start_prefix_caching(4, 0);
    struct client talks[3];
    converse(&talks[0], 100, 101);
    converse(&talks[1], 100, 101);
    assert_int_equal(cached(&talks[0], 100, 100, 0), 64);
    converse(&talks[2], 140, 141);
    assert_int_equal(cached(&talks[0], 100, 100, 0), 64);
    assert_int_equal(cached(&talks[1], 100, 100, 0), 0);
}

static void prompts_that_come_together_are_computed_once(void **state) {
    (void)state;
    start_prefix_caching(16, 0);
    struct client clients[4];
    for (int i = 0; i < 4; i++) submit_after(&clients[i], JOB_GENERATE, 200, 210, clients, i ? 192 : 0)->client = i;
    for (int i = 0; i < 4; i++) run_out(&clients[i], ENDING_LENGTH);
    assert_int_equal(engine_statistics(engine).prefill_tokens, 192 + 4 * 8);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_later_turn_computes_only_what_is_new),
        cmocka_unit_test(state_checkpoints_are_made_at_the_ends_of_prompts_and_replies),
        cmocka_unit_test_teardown(a_state_checkpoint_is_made_at_a_branch_point, finish),
        cmocka_unit_test(a_repeated_request_computes_only_its_last_token),
        cmocka_unit_test_teardown(a_tail_that_had_a_pass_of_its_own_is_not_kept, finish),
        cmocka_unit_test_teardown(a_salt_keeps_prefixes_apart, finish),
        cmocka_unit_test_teardown(the_least_recently_used_prefix_goes_first, finish),
        cmocka_unit_test_teardown(prompts_that_come_together_are_computed_once, finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
