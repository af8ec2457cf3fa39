/* The engine and its scheduler: who runs when, and that no mix of jobs changes a reply. */
/* Marker: threads */
#include "daemon/engine/state.h"
#include "tests/unit/fake_clock.h"

static void disturb(struct client *client) {
    if (!client->job) return;
    long event = lrand48() % 100;
    if (event == 0) client->leaves = true;
    if (event < 30 && event >= 20) stall(client->job);
    if (event >= 30) client->job->paused = event < 45;
}

static void start_at_random(int seed) {
    static const int chunks[] = {1, 5, 64, MAX_CHUNK};
    srand48(seed);
    struct engine_setup features = {.prefix_caching = seed % 5, .ngram = seed & 4};
    features.on_gpus = seed % 3 == 0;
    enum fake_kind kind = seed & 8 ? 1 + seed / 16 % (FAKE_KINDS - 1) : NO_DRAFTER;
    features.draft_tokens = (int)(lrand48() % (MAX_DRAFTS + 1));
    struct capacity capacity = {.context = CONTEXT, .chunk = chunks[seed % 4]};
    capacity.pages = CONTEXT / PAGE_TOKENS + (int)(lrand48() % 8);
    capacity.sequences = 1 + (int)(lrand48() % (seed % 7 == 1 ? 2 : 8));
    capacity.window = (int)(lrand48() % 3 == 0 ? 0 : 1 + lrand48() % 100);
    capacity.states =
        lrand48() % 2 || kind == FAKE_RECURRENT_MODEL ? 2 * capacity.sequences + (int)(lrand48() % 3 * 6) : 0;
    capacity.drafter_window = kind && seed % 3 ? 1 + seed % 90 : 0;
    if (seed % 7 < 3 && capacity.chunk < MAX_CHUNK) capacity.long_pass = seed % 7 ? CONTEXT : 100;
    start_with_drafter(capacity, features, fake_drafter(kind));
    fake.drafter_misses = 4;
    fake.period = seed % 3 * 4;
    if (seed % 11 < 4) fake.tick = 0.03, fake.row_cost = 0.25; /* so that time cuts passes short */
}

static void submit_at_random(struct client *clients, int index) {
    enum job_kind kind = lrand48() % 2 ? JOB_GENERATE : (enum job_kind)(lrand48() % 3);
    const struct client *earlier = &clients[lrand48() % max64(index, 1)];
    bool repeats = index && lrand48() % 3 == 0;
    int prompt = repeats ? earlier->prompt : 2 + (int)(lrand48() % 200);
    int limit = kind == JOB_GENERATE ? prompt + 1 + (int)(lrand48() % (CONTEXT - prompt)) : prompt;
    int shared = repeats ? prompt : index && lrand48() % 4 ? (int)(lrand48() % CONTEXT) : 0;
    struct job *job = submit_after(&clients[index], kind, prompt, limit, earlier, shared);
    job->sampling.seeded = lrand48() % 4;
    job->client = lrand48() % 3;
    if (kind == JOB_GENERATE && index % 2) job->system_tokens = prompt / 2, job->lasting_tokens = prompt * 3 / 4;
    if (kind != JOB_GENERATE || lrand48() % 2) return;
    job->sampling.mask = memset(calloc(1 + MAX_DRAFTS, VOCABULARY), 0xFF, VOCABULARY);
    job->guide.sends_drafts = lrand48() % 2;
}

/* Masks come late at times. An engine that is not busy sleeps, so then some job must wait for its owner. */
static void step_and_guide(struct client *clients, int count) {
    step(1);
    bool any = false, held = false;
    for (const struct client *client = clients; client < clients + count; client++)
        if (client->job) any = true, held |= client->job->paused || client->job->awaits_mask || client->job->cancelled;
    assert_true(engine->busy || held || !any);
    for (int i = 0; i < count; i++) {
        if (!clients[i].job || !clients[i].job->awaits_mask || lrand48() % 2) continue;
        if (clients[i].job->guide.sends_drafts) answer_question(&clients[i]);
        clients[i].job->awaits_mask = false;
    }
}

static void any_mix_of_jobs_gives_what_each_would_alone(void **state) {
    enum { CLIENTS = 10 };
    const char *seeds = getenv("KMOE_SEEDS");
    struct engine_statistics all = {0};
    int between_layers = 0, repeated_windows = 0;
    for (int seed = 0; seed < (seeds ? strtol(seeds, NULL, 10) : 160); seed++) {
        start_at_random(seed);
        struct client clients[CLIENTS] = {0};
        for (int i = 0; i < CLIENTS; i++) {
            submit_at_random(clients, i);
            for (int turn = (int)(lrand48() % 30); turn; turn--, step_and_guide(clients, i + 1))
                disturb(&clients[lrand48() % (i + 1)]);
        }
        for (int i = 0; i < CLIENTS; i++)
            if (clients[i].job) clients[i].job->paused = false;
        for (int i = 0; i < CLIENTS; i++) {
            for (int steps = 0; clients[i].job && steps < 100000; steps++) step_and_guide(clients, CLIENTS);
            assert_true(clients[i].ending == ENDING_LENGTH || clients[i].leaves);
        }
        struct engine_statistics statistics = engine_statistics(engine);
        assert_int_equal(statistics.finished, CLIENTS);
        assert_int_equal(statistics.running + statistics.waiting + statistics.used_pages, 0);
        for (int page = 0; page < MAX_PAGES; page++) assert_false(fake.used[page]);
        assert_int_equal(page_pool_available(&engine->scheduler.cache.states.pool), fake.capacity.states);
        assert_int_equal(page_pool_available(&engine->scheduler.cache.window_pool),
                         capacity_window_pages(&fake.capacity));
        between_layers += fake.passes_between;
        repeated_windows += fake.repeated_windows;
        all.running += fake.widest_batch > 2;
        all.cached_tokens += statistics.cached_tokens;
        all.accepted_tokens += statistics.accepted_tokens;
        all.preemptions += statistics.preemptions;
        finish(state);
    }
    assert_true(all.running && all.cached_tokens && all.accepted_tokens && all.preemptions);
    assert_true(between_layers);
    assert_true(repeated_windows);
}

static void a_client_with_many_requests_does_not_shut_out_another(void **state) {
    (void)state;
    start(16, 64, 4);
    struct client greedy[8], modest;
    for (int i = 0; i < 8; i++) submit(&greedy[i], JOB_GENERATE, 4, 200);
    step(3);
    submit(&modest, JOB_GENERATE, 4, 14)->client = 1;
    step(10);
    assert_int_equal(modest.ending, ENDING_LENGTH);
    for (int i = 0; i < 8; i++) run_out(&greedy[i], ENDING_LENGTH);
}

static void a_short_prompt_does_not_wait_for_a_long_one(void **state) {
    (void)state;
    start(8, 16, 4);
    struct client lengthy, brief;
    submit(&lengthy, JOB_GENERATE, 200, 201);
    submit(&brief, JOB_GENERATE, 16, 17)->client = 1;
    step(2);
    assert_int_equal(brief.ending, ENDING_LENGTH);
    run_out(&lengthy, ENDING_LENGTH);
}

static void a_request_waits_rather_than_pass_the_running_pages(void **state) {
    (void)state;
    start_with(
        (struct capacity){.context = CONTEXT, .pages = MAX_PAGES, .chunk = 64, .sequences = 4, .running_pages = 5},
        (struct engine_setup){0});
    struct client clients[3];
    for (int i = 0; i < 3; i++) submit(&clients[i], JOB_GENERATE, 70, 100);
    step(1);
    assert_int_equal(engine_statistics(engine).running, 2);
    for (int i = 0; i < 3; i++) run_out(&clients[i], ENDING_LENGTH);
}

static void replies_that_outgrow_the_kv_pool_take_turns(void **state) {
    (void)state;
    start(4, 64, 4);
    struct client clients[3];
    for (int i = 0; i < 3; i++) submit(&clients[i], JOB_GENERATE, 10, CONTEXT);
    for (int i = 0; i < 3; i++) run_out(&clients[i], ENDING_LENGTH);
    assert_int_equal(fake.widest_batch, 3);
    /* The two younger ones gave up their pages: one once, with 128 tokens, and one with 64 and then with 128. */
    assert_in_range(engine_statistics(engine).prefill_tokens, 30 + 128 + 64, 30 + 129 + 65 + 129);
}

static void a_reply_goes_on_during_a_long_prompt(void **state) {
    (void)state;
    start(8, 16, 4);
    struct client talker, reader;
    submit(&talker, JOB_GENERATE, 4, 100);
    step(2);
    submit(&reader, JOB_GENERATE, 150, 151);
    step(10);
    assert_int_equal(talker.position, 4 + 12);
    assert_int_equal(reader.ending, ENDING_LENGTH);
    assert_int_equal(reader.progress_reports, 9);
    assert_int_equal(engine_statistics(engine).decode_tokens, 11);
    finish(state);
    assert_int_equal(talker.ending, ENDING_CANCELLED);
}

static void a_client_that_has_gone_costs_one_chunk_at_most(void **state) {
    (void)state;
    start(8, 16, 1);
    struct client in_prefill, queued;
    submit(&in_prefill, JOB_GENERATE, 200, 210);
    submit(&queued, JOB_GENERATE, 200, 210);
    in_prefill.leaves = queued.leaves = true;
    run_out(&in_prefill, ENDING_CANCELLED);
    run_out(&queued, ENDING_CANCELLED);
    assert_int_equal(engine_statistics(engine).prefill_tokens, 16);
    assert_int_equal(engine_statistics(engine).used_pages, 0);
}

static void a_stalled_reader_gives_way_and_loses_nothing(void **state) {
    (void)state;
    start(4, 64, 4);
    struct client slow, next;
    struct job *job = submit(&slow, JOB_LOGITS, 200, 200);
    step(1);
    job->paused = true;
    submit(&next, JOB_GENERATE, 10, 20);
    step(5);
    assert_int_equal(slow.position, 64);
    stall(job);
    run_out(&next, ENDING_LENGTH);
    job->paused = false;
    run_out(&slow, ENDING_LENGTH);
}

static void a_pass_hands_out_a_bounded_number_of_rows(void **state) {
    (void)state;
    struct scheduler scheduler;
    assert_true(scheduler_init(
        &scheduler, (struct model *)&fake,
        &(struct capacity){.context = CONTEXT, .pages = 8, .chunk = MAX_CHUNK, .sequences = 4, .cache_type = CACHE_F16},
        30, false));
    static const int32_t prompt[100];
    struct job *jobs[3];
    for (int i = 0; i < 3; i++) {
        jobs[i] = job_create(i < 2 ? JOB_LOGITS : JOB_SCORE, prompt, 100, 100, 0, 0);
        jobs[i]->next_output = 0;
        TAILQ_INSERT_TAIL(&scheduler.jobs, jobs[i], link);
    }
    scheduler_assign_pages(&scheduler, 1);
    scheduler_fill_batch(&scheduler, 1);
    assert_int_equal(scheduler.batch_count, 2);
    assert_int_equal(scheduler.batch[0].outputs, 30);
    assert_int_equal(scheduler.batch[1].outputs, 99);
    for (int i = 0; i < 3; i++) job_destroy(jobs[i]);
    scheduler_free(&scheduler);
}

static void a_nan_fails_its_own_job_alone(void **state) {
    (void)state;
    start(8, 64, 4);
    struct client poisoned[3], sound;
    for (int kind = 0; kind < 3; kind++)
        submit(&poisoned[kind], (enum job_kind)kind, 10, kind == JOB_GENERATE ? 20 : 10)->tokens[5] = POISON;
    submit(&sound, JOB_GENERATE, 10, 20);
    run_out(&sound, ENDING_LENGTH);
    for (int kind = 0; kind < 3; kind++) assert_int_equal(poisoned[kind].ending, ENDING_NOT_FINITE);
}

static void a_failed_pass_is_an_error_unless_it_was_stopped(void **state) {
    (void)state;
    start(4, 64, 4);
    struct client client;
    submit(&client, JOB_GENERATE, 10, 20);
    assert_true(engine_wait(engine));
    struct error error;
    fake.interrupted = true;
    assert_false(engine_step(engine, &error));
    engine_stop(engine);
    assert_true(engine_step(engine, &error));
    assert_false(engine_wait(engine));
    finish(state);
    assert_int_equal(client.ending, ENDING_CANCELLED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_mix_of_jobs_gives_what_each_would_alone),
        cmocka_unit_test_teardown(a_client_with_many_requests_does_not_shut_out_another, finish),
        cmocka_unit_test_teardown(a_short_prompt_does_not_wait_for_a_long_one, finish),
        cmocka_unit_test_teardown(a_request_waits_rather_than_pass_the_running_pages, finish),
        cmocka_unit_test_teardown(replies_that_outgrow_the_kv_pool_take_turns, finish),
        cmocka_unit_test(a_reply_goes_on_during_a_long_prompt),
        cmocka_unit_test_teardown(a_client_that_has_gone_costs_one_chunk_at_most, finish),
        cmocka_unit_test_teardown(a_stalled_reader_gives_way_and_loses_nothing, finish),
        cmocka_unit_test(a_pass_hands_out_a_bounded_number_of_rows),
        cmocka_unit_test_teardown(a_nan_fails_its_own_job_alone, finish),
        cmocka_unit_test(a_failed_pass_is_an_error_unless_it_was_stopped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
