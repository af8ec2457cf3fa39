/* How the engine schedules long passes. test_engine.c mixes them with all other jobs at random. */
/* Marker: threads */
#include "daemon/engine/state.h"
#include "tests/unit/fake_clock.h"

enum { CHUNK = 16 };

static void start_long(int long_pass, int window, int sequences, int states) {
    start_with((struct capacity){.context = CONTEXT,
                                 .pages = MAX_PAGES,
                                 .chunk = CHUNK,
                                 .sequences = sequences,
                                 .window = window,
                                 .cache_type = CACHE_F16,
                                 .states = states,
                                 .long_pass = long_pass},
               (struct engine_setup){.prefix_caching = true});
}

/* As the daemon does, so that the engine knows when nothing has happened. */
static void wait_and_step(int count) {
    while (count--) {
        assert_true(engine_wait(engine));
        step(1);
    }
}

static void alone_it_runs_through_and_reports_each_layer(void **state) {
    (void)state;
    start_long(CONTEXT, 0, 4, 0);
    struct client client;
    submit(&client, JOB_SCORE, 200, 200);
    wait_and_step(1);
    assert_int_equal(client.ending, ENDING_LENGTH);
    assert_int_equal(fake.long_passes, 1);
    assert_int_equal(client.progress_reports, LONG_LAYERS - 1);
    assert_int_equal(engine_statistics(engine).prefill_tokens, 199);
}

static void a_prompt_is_cut_into_equal_passes(void **state) {
    (void)state;
    start_long(192, 0, 4, 0);
    struct client client;
    struct job *job = submit(&client, JOB_GENERATE, 200, 210);
    wait_and_step(1);
    assert_int_equal(job->computed, 128);
    wait_and_step(1);
    assert_int_equal(fake.long_passes, 2);
    assert_int_equal(client.position, 201);
    run_out(&client, ENDING_LENGTH);
}

/* A layer takes a little longer than a token here. */
static void a_reply_gets_a_token_for_each_layer(void **state) {
    (void)state;
    start_long(CONTEXT, 0, 4, 0);
    fake.row_cost = (1.2 * LONG_LAYERS - 1) / 199;
    struct client talker, reader;
    submit(&talker, JOB_GENERATE, 4, 100);
    wait_and_step(1);
    struct job *job = submit(&reader, JOB_GENERATE, 200, 201);
    for (int layer = 1; layer < LONG_LAYERS; layer++) {
        wait_and_step(1);
        assert_int_equal(talker.position, 5 + layer);
        assert_int_equal(job->reached, 200 * layer / LONG_LAYERS);
    }
    run_out(&reader, ENDING_LENGTH);
    assert_true(talker.position <= 5 + 2 * LONG_LAYERS);
    run_out(&talker, ENDING_LENGTH);
}

static void a_client_that_has_gone_costs_one_layer(void **state) {
    (void)state;
    start_long(CONTEXT, 70, 4, 8);
    struct client gone, next;
    submit(&gone, JOB_GENERATE, 200, 210);
    gone.leaves = true;
    wait_and_step(2);
    assert_int_equal(gone.ending, ENDING_CANCELLED);
    assert_int_equal(fake.long_layers, 1);
    assert_int_equal(engine_statistics(engine).used_pages + engine_statistics(engine).kept_pages, 0);
    submit_after(&next, JOB_GENERATE, 200, 210, &gone, 200);
    run_out(&next, ENDING_LENGTH);
}

static void a_short_prompt_passes_it_and_a_long_one_waits(void **state) {
    (void)state;
    start_long(CONTEXT, 0, 4, 0);
    struct client first, second, brief;
    submit(&first, JOB_GENERATE, 250, 251);
    struct job *waiting = submit(&second, JOB_GENERATE, 200, 201);
    submit(&brief, JOB_GENERATE, 10, 11)->client = 1;
    wait_and_step(1);
    assert_int_equal(brief.ending, ENDING_LENGTH);
    assert_int_equal(first.ending, ENDING_NONE);
    run_out(&first, ENDING_LENGTH);
    assert_int_equal(waiting->computed, 0);
    run_out(&second, ENDING_LENGTH);
    assert_int_equal(fake.long_passes, 2);
}

/* The pool of window pages has room for 3, and the prompt has 4. */
static void window_pages_serve_again_and_the_next_turn_resumes(void **state) {
    (void)state;
    start_long(CONTEXT, 20, 1, 0);
    struct client first, next;
    submit(&first, JOB_GENERATE, 230, 235);
    run_out(&first, ENDING_LENGTH);
    assert_int_equal(fake.repeated_windows, 1);
    submit_after(&next, JOB_GENERATE, 250, 252, &first, 235);
    run_out(&next, ENDING_LENGTH);
    assert_int_equal(next.usage.cached_tokens, 192);
}

static void it_leaves_a_state_checkpoint_for_the_next_turn(void **state) {
    (void)state;
    start_long(CONTEXT, 0, 2, 4);
    struct client first, next;
    submit(&first, JOB_GENERATE, 150, 151);
    run_out(&first, ENDING_LENGTH);
    submit_after(&next, JOB_GENERATE, 250, 252, &first, 140);
    run_out(&next, ENDING_LENGTH);
    assert_int_equal(next.usage.cached_tokens, 128);
    assert_int_equal(fake.long_passes, 2);
}

static void a_request_that_shares_only_its_start_finds_a_checkpoint(void **state) {
    (void)state;
    start_long(CONTEXT, 0, 4, MAX_STATES);
    struct client first, other;
    submit(&first, JOB_GENERATE, 250, 251);
    run_out(&first, ENDING_LENGTH);
    submit_after(&other, JOB_GENERATE, 100, 102, &first, 70);
    run_out(&other, ENDING_LENGTH);
    assert_int_equal(other.usage.cached_tokens, 64);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(alone_it_runs_through_and_reports_each_layer, finish),
        cmocka_unit_test_teardown(a_prompt_is_cut_into_equal_passes, finish),
        cmocka_unit_test_teardown(a_reply_gets_a_token_for_each_layer, finish),
        cmocka_unit_test_teardown(a_client_that_has_gone_costs_one_layer, finish),
        cmocka_unit_test_teardown(a_short_prompt_passes_it_and_a_long_one_waits, finish),
        cmocka_unit_test_teardown(window_pages_serve_again_and_the_next_turn_resumes, finish),
        cmocka_unit_test_teardown(it_leaves_a_state_checkpoint_for_the_next_turn, finish),
        cmocka_unit_test_teardown(a_request_that_shares_only_its_start_finds_a_checkpoint, finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
