/* The engine and its scheduler, on a model whose next token is a hash of what the sequence's pages hold. So a page
 * that is shared, lost or stale changes the reply. This file's model_* functions take the place of the real ones. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/engine.h"
#include "daemon/engine/scheduler.h"

#undef fail
#include <cmocka.h>

enum { VOCABULARY = 50, POISON = VOCABULARY - 1, CONTEXT = 256, MOST_PAGES = 16, MOST_CHUNK = 300 };

struct model {
    struct capacity capacity;
    int32_t cache[MOST_PAGES][PAGE_TOKENS];
    int32_t window_cache[MOST_PAGES][PAGE_TOKENS];
    int outputs, last_asked, widest_batch;
    int32_t next[MOST_CHUNK];
    float logits[VOCABULARY];
    bool interrupted;
};

/* POISON, which gives NaN, if the tokens hold it. */
static int32_t next_token(const int32_t *tokens, int count) {
    uint32_t hash = 0;
    for (int i = 0; i < count; i++) {
        if (tokens[i] == POISON) return POISON;
        hash = (hash + (uint32_t)tokens[i] + 1) * 2654435761U;
    }
    return (int32_t)((hash >> 8) % POISON);
}

/* A page that was given away too early holds another's tokens. */
static void check_window(struct model *model, const struct batch_sequence *sequence, const int32_t *seen,
                         bool writing) {
    int first = writing ? sequence->position : (int)max64(0, sequence->position + 1 - model->capacity.window);
    for (int position = first; model->capacity.window && position < sequence->position + sequence->count; position++) {
        int page = sequence->window_pages[position / PAGE_TOKENS];
        assert_in_range(page, 0, capacity_window_pages(&model->capacity) - 1);
        int32_t *slot = &model->window_cache[page][position % PAGE_TOKENS];
        if (writing)
            *slot = sequence->tokens[position - sequence->position];
        else
            assert_int_equal(*slot, seen[position]);
    }
}

bool model_forward(struct model *model, const struct batch_sequence *sequences, int count, struct error *error) {
    if (model->interrupted) return (error_set(error, "interrupted"), false);
    assert_in_range(count, 1, model->capacity.sequences);
    if (count > model->widest_batch) model->widest_batch = count;
    model->outputs = 0;
    model->last_asked = -1;
    int total = 0;
    for (int i = 0; i < count; i++) check_window(model, &sequences[i], NULL, true);
    for (const struct batch_sequence *sequence = sequences; sequence < sequences + count; sequence++) {
        int end = sequence->position + sequence->count;
        total += sequence->count;
        assert_in_range(total, 1, model->capacity.chunk);
        assert_in_range(end, sequence->position + 1, model->capacity.context);
        assert_in_range(sequence->outputs, 0, sequence->count);
        int32_t seen[CONTEXT];
        for (int position = 0; position < end; position++) {
            int page = sequence->pages[position / PAGE_TOKENS];
            assert_in_range(page, 0, model->capacity.pages - 1);
            int32_t *slot = &model->cache[page][position % PAGE_TOKENS];
            if (position >= sequence->position) *slot = sequence->tokens[position - sequence->position];
            seen[position] = *slot;
            if (position >= end - sequence->outputs) model->next[model->outputs++] = next_token(seen, position + 1);
        }
        check_window(model, sequence, seen, false);
    }
    return true;
}

float *model_logits(struct model *model, int output, struct error *error) {
    (void)error;
    assert_in_range(output, model->last_asked + 1, model->outputs - 1);
    model->last_asked = output;
    memset(model->logits, 0, sizeof model->logits);
    model->logits[model->next[output]] = model->next[output] == POISON ? NAN : 1;
    return model->logits;
}

void model_interrupt(struct model *model) {
    model->interrupted = true;
}

/* A job's owner, who checks each report as it comes. */
struct client {
    struct job *job; /* NULL once it has ended */
    int32_t tokens[CONTEXT];
    int position; /* at which the next token or row is due */
    int progress_reports;
    bool leaves; /* is found to be gone at its next report */
    enum ending ending;
};

static void check_report(struct job *job, const struct report *report) {
    struct client *client = job->owner;
    if (report->token_count || report->rows) assert_int_equal(report->position, client->position);
    for (int i = 0; i < report->token_count; i++, client->position++) {
        int32_t best = next_token(client->tokens, client->position);
        if (job->kind == JOB_GENERATE) client->tokens[client->position] = best;
        assert_int_equal(report->tokens[i].id, client->tokens[client->position]);
        if (job->kind == JOB_SCORE) assert_int_equal(report->tokens[i].alternatives[0].id, best);
    }
    for (int64_t row = 0; row < report->rows; row++)
        assert_true(report->logits[row * VOCABULARY + next_token(client->tokens, ++client->position)] == 1);
    client->progress_reports += !report->token_count && !report->rows && report->ending == ENDING_NONE;
    if (client->leaves) job->cancelled = true;
    if (report->ending == ENDING_NONE) return;
    if (report->ending == ENDING_LENGTH) assert_int_equal(client->position, job->limit);
    client->ending = report->ending;
    client->job = NULL;
    job_destroy(job);
}

static struct model fake;
static struct engine *engine;

static void start(int pages, int chunk, int sequences) {
    struct error error;
    fake = (struct model){
        .capacity = {CONTEXT, pages, chunk, sequences, (int)(lrand48() % 3 ? 1 + lrand48() % 100 : 0), CACHE_F16}};
    engine = engine_create(&fake, &fake.capacity, VOCABULARY, cpu_kernels_at(0), &error);
    assert_non_null(engine);
}

static int finish(void **state) {
    (void)state;
    engine_destroy(engine);
    engine = NULL;
    return 0;
}

static struct job *submit(struct client *client, enum job_kind kind, int prompt, int limit) {
    *client = (struct client){.position = kind == JOB_GENERATE ? prompt : kind == JOB_SCORE};
    for (int i = 0; i < prompt; i++) client->tokens[i] = (int32_t)(lrand48() % POISON);
    struct job *job = client->job = job_create(kind, client->tokens, prompt, limit, 0, 0);
    if (kind != JOB_GENERATE) job->next_output = 0;
    job->sampling.alternatives = 1;
    job->report = check_report;
    job->owner = client;
    engine_submit(engine, job);
    return job;
}

static void step(int count) {
    struct error error;
    while (count--) assert_true(engine_step(engine, &error));
}

static void run_out(struct client *client, enum ending ending) {
    for (int steps = 0; client->job && steps < 100000; steps++) step(1);
    assert_int_equal(client->ending, ending);
}

/* Makes a paused job look as if it had been so for long. */
static void stall(struct job *job) {
    job->paused = true;
    job->paused_since = 1e-9;
}

static void disturb(struct client *client) {
    if (!client->job) return;
    long event = lrand48() % 100;
    if (event == 0) client->leaves = true;
    if (event < 30 && event >= 20) stall(client->job);
    if (event >= 30) client->job->paused = event < 45;
}

static void any_mix_of_jobs_gives_what_each_would_alone(void **state) {
    enum { CLIENTS = 10 };
    static const int chunks[] = {1, 5, 64, MOST_CHUNK};
    int widest = 0;
    for (int seed = 0; seed < 24; seed++) {
        srand48(seed);
        start(CONTEXT / PAGE_TOKENS + (int)(lrand48() % 8), chunks[seed % 4], 1 + (int)(lrand48() % 8));
        struct client clients[CLIENTS];
        for (int i = 0; i < CLIENTS; i++) {
            enum job_kind kind = lrand48() % 2 ? JOB_GENERATE : (enum job_kind)(lrand48() % 3);
            int prompt = 2 + (int)(lrand48() % 130);
            submit(&clients[i], kind, prompt, kind == JOB_GENERATE ? prompt + 1 + (int)(lrand48() % 120) : prompt);
            for (int turn = 0; turn < 20; turn++, step(1)) disturb(&clients[lrand48() % (i + 1)]);
        }
        for (int i = 0; i < CLIENTS; i++)
            if (clients[i].job) clients[i].job->paused = false;
        for (int i = 0; i < CLIENTS; i++) {
            while (clients[i].job) step(1);
            assert_true(clients[i].ending == ENDING_LENGTH || clients[i].leaves);
        }
        struct engine_statistics statistics = engine_statistics(engine);
        assert_int_equal(statistics.finished, CLIENTS);
        assert_int_equal(statistics.running + statistics.waiting + statistics.used_pages, 0);
        if (fake.widest_batch > widest) widest = fake.widest_batch;
        finish(state);
    }
    assert_true(widest > 2);
}

static void replies_that_outgrow_the_pool_take_turns(void **state) {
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
    step(1);
    submit(&reader, JOB_GENERATE, 150, 151);
    step(10);
    assert_int_equal(talker.position, 4 + 11);
    assert_int_equal(reader.ending, ENDING_LENGTH);
    assert_int_equal(reader.progress_reports, 9);
    assert_int_equal(engine_statistics(engine).decode_tokens, 10);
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
    assert_true(scheduler_init(&scheduler, &(struct capacity){CONTEXT, 8, MOST_CHUNK, 4, 0, CACHE_F16}, 30));
    static const int32_t prompt[100];
    struct job *jobs[3];
    for (int i = 0; i < 3; i++) {
        jobs[i] = job_create(i < 2 ? JOB_LOGITS : JOB_SCORE, prompt, 100, 100, 0, 0);
        jobs[i]->next_output = 0;
        TAILQ_INSERT_TAIL(&scheduler.jobs, jobs[i], link);
    }
    scheduler_assign_pages(&scheduler, 1);
    scheduler_fill_batch(&scheduler);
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
        cmocka_unit_test_teardown(replies_that_outgrow_the_pool_take_turns, finish),
        cmocka_unit_test(a_reply_goes_on_during_a_long_prompt),
        cmocka_unit_test_teardown(a_client_that_has_gone_costs_one_chunk_at_most, finish),
        cmocka_unit_test_teardown(a_stalled_reader_gives_way_and_loses_nothing, finish),
        cmocka_unit_test(a_pass_hands_out_a_bounded_number_of_rows),
        cmocka_unit_test_teardown(a_nan_fails_its_own_job_alone, finish),
        cmocka_unit_test(a_failed_pass_is_an_error_unless_it_was_stopped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
