/* Who gets the machine when: replies' share of the time, backfill, and prompts with a common start. All times are the
 * fake model's. */
#include "daemon/engine/state.h"
#include "proto/support/clock.h"
#include "tests/unit/fake_clock.h"

enum { CHUNK = 256, PROMPT = 3000 };

/* A token takes 20 ms, and a chunk of a prompt about a second. */
static void start_timed(int long_pass) {
    srand48(1);
    start_with(
        (struct capacity){
            .context = LONG_CONTEXT, .pages = LONG_PAGES, .chunk = CHUNK, .sequences = 4, .long_pass = long_pass},
        (struct engine_setup){0});
    fake.tick = 0.02;
    fake.row_cost = 0.2;
}

/* As the daemon does, so that the engine knows when nothing has happened. Masks come at once. */
static double seconds_until_end(struct client *client, struct client *guided) {
    double began = clock_seconds();
    while (client->job) {
        assert_true(engine_wait(engine));
        step(1);
        if (!guided || !guided->job->awaits_mask) continue;
        guided->job->awaits_mask = false;
        engine_wake(engine);
    }
    assert_int_equal(client->ending, ENDING_LENGTH);
    return clock_seconds() - began;
}

struct shared_run {
    double kept;  /* of the reply's rate alone */
    double waste; /* the part of the time that the two would not have needed, one after the other */
    double longest_pause;
};

static struct shared_run read_beside_a_reply(bool guided) {
    struct client talker, reader;
    submit(&reader, JOB_GENERATE, PROMPT, PROMPT + 1);
    double alone = seconds_until_end(&reader, NULL);
    struct job *job = submit(&talker, JOB_GENERATE, 4, LONG_CONTEXT);
    if (guided) job->sampling.mask = memset(malloc(VOCABULARY), 0xFF, VOCABULARY);
    step(1);
    job->awaits_mask = false;
    submit(&reader, JOB_GENERATE, PROMPT, PROMPT + 1);
    int before = talker.position;
    double together = seconds_until_end(&reader, &talker), replying = 0;
    for (int position = before; position < talker.position; position++)
        replying += fake.tick * (1 + fake.row_cost * fake.depth_cost * position);
    finish(NULL);
    return (struct shared_run){replying / together, 1 - (alone + replying) / together, talker.longest_pause};
}

/* With no long passes, with those of the CPU, and with those of GPUs. */
static void a_reply_keeps_its_share_during_a_long_prompt(void **state) {
    (void)state;
    static const int long_passes[] = {0, CHUNK, 2048};
    for (int variant = 0; variant < 6; variant++) {
        start_timed(long_passes[variant / 2]);
        struct shared_run run = read_beside_a_reply(variant % 2);
        assert_in_range(lround(100 * run.kept), 47, 53);
        assert_true(run.waste < (variant < 2 ? 0.1 : 0.02));
        assert_true(run.longest_pause < 1);
    }
}

/* At the prompt's end, a layer of a whole chunk would take 1.4 seconds. */
static void passes_get_shorter_as_the_prompt_gets_deeper(void **state) {
    (void)state;
    for (int long_pass = 0; long_pass <= CHUNK; long_pass += CHUNK) {
        start_timed(long_pass);
        fake.depth_cost = 0.002;
        struct shared_run run = read_beside_a_reply(false);
        assert_true(run.kept > 0.4 && run.waste < 0.1 && run.longest_pause < 1);
    }
}

/* Reading the weights takes nearly all of the time here, as over a slow link. */
static void a_long_pass_is_not_cut_where_that_would_waste_time(void **state) {
    (void)state;
    start_timed(2048);
    fake.tick = 5;
    fake.row_cost = 1e-4;
    struct time_share *share = &engine->scheduler.time_share;
    time_share_calibrate(share, 1, 0, fake.tick);
    assert_true(time_share_predict(share, 2048, 0).turn_seconds > 1);
    assert_int_equal(time_share_fit_long_pass(share, 2048, 0), 2048);
}

static void a_prompt_alone_keeps_whole_passes(void **state) {
    (void)state;
    start_timed(CHUNK);
    fake.depth_cost = 0.002;
    struct client reader;
    submit(&reader, JOB_GENERATE, 10 * CHUNK, 10 * CHUNK + 1);
    seconds_until_end(&reader, NULL);
    assert_int_equal(engine_statistics(engine).passes, 10);
    assert_int_equal(fake.long_passes, 0);
}

static void a_turn_that_fits_a_chunk_does_not_pause_a_reply_either(void **state) {
    for (int long_pass = 0; long_pass <= CHUNK; long_pass += CHUNK, finish(state)) {
        start_timed(long_pass);
        fake.row_cost = 0.5;
        struct client talker, reader;
        submit(&talker, JOB_GENERATE, 4, LONG_CONTEXT);
        step(2);
        submit(&reader, JOB_GENERATE, 200, 201);
        assert_true(seconds_until_end(&reader, NULL) > 2);
        assert_true(talker.longest_pause < 1);
        assert_int_equal(fake.long_passes, long_pass > 0);
        talker.job->cancelled = true;
        run_out(&talker, ENDING_CANCELLED);
    }
}

static void clients_take_turns_at_long_passes(void **state) {
    start_timed(CHUNK);
    struct client talker, first, second;
    submit(&talker, JOB_GENERATE, 4, LONG_CONTEXT);
    step(1);
    struct job *longer = submit(&first, JOB_GENERATE, PROMPT, PROMPT + 1);
    submit(&second, JOB_GENERATE, 4 * CHUNK, 4 * CHUNK + 1)->client = 1;
    seconds_until_end(&second, NULL);
    assert_in_range(longer->computed, 3 * CHUNK, 5 * CHUNK);
    finish(state);
}

/* The seconds from the end of the first prompt to its reply's start. Each prompt takes a second for 250 tokens. */
static double start_after_first(struct client *clients, const int *prompts, bool one_client) {
    start_timed(CHUNK);
    for (int i = 0; i < 4; i++)
        submit(&clients[i], JOB_GENERATE, prompts[i], prompts[i] + 40)->client = one_client ? 0 : i;
    while (clients->job->computed < prompts[0] - 1) step(1);
    double began = clock_seconds();
    while (clients->position == prompts[0]) step(1);
    return clock_seconds() - began;
}

static void replies_to_prompts_that_come_together_share_their_passes(void **state) {
    struct client clients[4];
    for (int one_client = 0; one_client < 2; one_client++, finish(state)) {
        start_after_first(clients, (int[]){600, 500, 700, 600}, one_client);
        uint64_t passes = engine_statistics(engine).passes;
        for (int i = 0; i < 4; i++) run_out(&clients[i], ENDING_LENGTH);
        assert_true(engine_statistics(engine).passes - passes <= 40);
    }
    double waited = start_after_first(clients, (int[]){700, 700, 700, 700}, true);
    assert_true(waited > 4 && waited < 10);
    finish(state);
    assert_true(start_after_first(clients, (int[]){1500, 1500, 1500, 1500}, true) == 0);
    finish(state);
    assert_true(start_after_first(clients, (int[]){300, 1000, 300, 300}, true) == 0);
    finish(state);
}

static void a_reply_starts_when_the_prompt_that_it_waits_for_stops(void **state) {
    struct client first, second;
    for (int cancelled = 0; cancelled < 2; cancelled++, finish(state)) {
        start_timed(CHUNK);
        submit(&first, JOB_GENERATE, 600, 640);
        struct job *job = submit(&second, JOB_GENERATE, 1000, 1040);
        step(4);
        assert_int_equal(first.job->computed, 599);
        *(cancelled ? &job->cancelled : &job->paused) = true;
        step(1);
        assert_int_equal(first.position, 601);
    }
}

/* The pool has 16 pages. A reply has 2 of them for 40 passes, and a prompt that waits for it needs 15. */
static void block_the_queue(struct client *talker, struct client *large) {
    start_with((struct capacity){.context = 1024, .pages = 16, .chunk = CHUNK, .sequences = 8},
               (struct engine_setup){0});
    submit(talker, JOB_GENERATE, 70, 110);
    submit(large, JOB_GENERATE, 15 * PAGE_TOKENS, 15 * PAGE_TOKENS + 1);
    step(1);
}

static int steps_until_running(const struct client *client) {
    int steps = 0;
    for (; !client->job->running; steps++) step(1);
    return steps;
}

static void small_requests_pass_a_waiting_one_and_give_way_when_it_fits(void **state) {
    struct client talker, large, brief, lengthy[3];
    block_the_queue(&talker, &large);
    int undisturbed = steps_until_running(&large);
    finish(state);

    block_the_queue(&talker, &large);
    submit(&brief, JOB_GENERATE, 2, 5);
    for (int i = 0; i < 3; i++) submit(&lengthy[i], JOB_GENERATE, 10, 200);
    assert_int_equal(steps_until_running(&large), undisturbed);
    assert_int_equal(brief.ending, ENDING_LENGTH);
    assert_true(lengthy[2].position > 40);
    assert_int_equal(engine_statistics(engine).preemptions, 2); /* the page that is left serves the oldest */
    run_out(&large, ENDING_LENGTH);
    for (int i = 0; i < 3; i++) run_out(&lengthy[i], ENDING_LENGTH);
}

static void those_that_pass_compute_an_eighth_of_its_tokens_at_most(void **state) {
    struct client talker, large, medium, small[3];
    block_the_queue(&talker, &large);
    submit(&medium, JOB_GENERATE, 121, 122);
    for (int i = 0; i < 3; i++) submit(&small[i], JOB_GENERATE, 50, 51);
    step(10);
    assert_true(medium.job && !small[0].job && !small[1].job && small[2].job);
    finish(state);
}

/* For GQA, a window, states and both; in chunks, and in long passes. */
static void start_kind(int variant, int pages) {
    srand48(variant);
    start_with((struct capacity){.context = 2048,
                                 .pages = pages,
                                 .chunk = CHUNK,
                                 .sequences = 4,
                                 .window = variant & 1 ? 70 : 0,
                                 .states = variant & 2 ? 8 : 0,
                                 .long_pass = variant & 4 ? 2048 : 0},
               (struct engine_setup){.prefix_caching = true});
}

enum { AGENTS = 4, COMMON = 13 * PAGE_TOKENS, OWN = 300 };

static struct job *submit_agent(struct client *agents, int index) {
    return submit_after(&agents[index], JOB_GENERATE, COMMON + OWN, COMMON + OWN + 10, agents, index ? COMMON + 20 : 0);
}

static void sub_agents_compute_their_common_start_once(void **state) {
    for (int variant = 0; variant < 8; variant++, finish(state)) {
        start_kind(variant, 40); /* their prompts take 72 pages apart, and 33 together */
        struct client agents[AGENTS];
        for (int i = 0; i < AGENTS; i++) submit_agent(agents, i);
        step(1);
        assert_true(engine_statistics(engine).used_pages <= 18);
        for (int i = 0; i < AGENTS; i++) run_out(&agents[i], ENDING_LENGTH);
        assert_int_equal(engine_statistics(engine).prefill_tokens, COMMON + AGENTS * OWN);
    }
}

/* The first has passed the branch point with no checkpoint there. */
static void of_those_that_come_late_only_one_computes_it_again(void **state) {
    (void)state;
    start_kind(2, LONG_PAGES);
    struct client agents[AGENTS];
    submit_agent(agents, 0);
    step(4);
    for (int i = 1; i < AGENTS; i++) submit_agent(agents, i);
    for (int i = 0; i < AGENTS; i++) run_out(&agents[i], ENDING_LENGTH);
    assert_true(agents[1].usage.cached_tokens < COMMON);
    for (int i = 2; i < AGENTS; i++) assert_int_equal(agents[i].usage.cached_tokens, COMMON);
}

static void a_follower_goes_on_when_its_leader_does_not(void **state) {
    for (int cancelled = 0; cancelled < 2; cancelled++) {
        start_kind(0, LONG_PAGES);
        struct client agents[3];
        struct job *leader = submit_agent(agents, 0);
        for (int i = 1; i < 3; i++) submit_agent(agents, i);
        step(1);
        *(cancelled ? &leader->cancelled : &leader->paused) = true;
        for (int i = 1; i < 3; i++) run_out(&agents[i], ENDING_LENGTH);
        assert_int_equal(engine_statistics(engine).prefill_tokens, COMMON + 2 * OWN);
        finish(state);
    }
}

/* The leader is in a long pass, or behind another prompt of its client. */
static void a_short_request_does_not_wait_long_for_one_common_page(void **state) {
    struct client first, leader, brief;
    for (int queued = 0; queued < 2; queued++, finish(state)) {
        start_kind(queued ? 0 : 4, LONG_PAGES);
        submit(queued ? &first : &leader, JOB_GENERATE, 2000, 2001);
        if (queued) submit(&leader, JOB_GENERATE, 100, 101);
        submit_after(&brief, JOB_GENERATE, 80, 81, &leader, PAGE_TOKENS)->client = 1;
        run_out(&brief, ENDING_LENGTH);
        assert_true(leader.job && leader.job->computed < leader.prompt);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reply_keeps_its_share_during_a_long_prompt),
        cmocka_unit_test(passes_get_shorter_as_the_prompt_gets_deeper),
        cmocka_unit_test_teardown(a_long_pass_is_not_cut_where_that_would_waste_time, finish),
        cmocka_unit_test_teardown(a_prompt_alone_keeps_whole_passes, finish),
        cmocka_unit_test(a_turn_that_fits_a_chunk_does_not_pause_a_reply_either),
        cmocka_unit_test(clients_take_turns_at_long_passes),
        cmocka_unit_test(replies_to_prompts_that_come_together_share_their_passes),
        cmocka_unit_test(a_reply_starts_when_the_prompt_that_it_waits_for_stops),
        cmocka_unit_test_teardown(small_requests_pass_a_waiting_one_and_give_way_when_it_fits, finish),
        cmocka_unit_test(those_that_pass_compute_an_eighth_of_its_tokens_at_most),
        cmocka_unit_test(sub_agents_compute_their_common_start_once),
        cmocka_unit_test_teardown(of_those_that_come_late_only_one_computes_it_again, finish),
        cmocka_unit_test(a_follower_goes_on_when_its_leader_does_not),
        cmocka_unit_test(a_short_request_does_not_wait_long_for_one_common_page),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
