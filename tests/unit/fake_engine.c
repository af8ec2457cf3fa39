/* This file's model_* functions take the place of the real ones. */
#include "tests/unit/fake_engine.h"

#include <math.h>

#include "daemon/model/kv_records.h"

#include "proto/support/clock.h"

struct fake_model fake;
struct engine *engine;

static double rows_cost(int count, int position) {
    return fake.row_cost * count * (1 + fake.depth_cost * (position + count / 2.0));
}

static double pass_cost(int count, int position) {
    return 1 - fake.row_cost + rows_cost(count, position);
}

/* As a plan's rates may be, it is far too low. */
struct pass_estimate model_estimate_pass(const struct model *model, int tokens, int position) {
    (void)model;
    double seconds = pass_cost(tokens, position) * fake.tick / 5;
    return (struct pass_estimate){seconds, seconds / LONG_LAYERS};
}

uint32_t hash_of(const int32_t *tokens, int count) {
    uint32_t hash = 0;
    for (int i = 0; i < count; i++) hash = (hash + (uint32_t)tokens[i] + 1) * 2654435761U;
    return hash;
}

int32_t next_token(const int32_t *tokens, int count) {
    uint32_t hash = hash_of(tokens, count);
    for (int i = 0; i < count; i++)
        if (tokens[i] == POISON) return POISON;
    if (fake.period && count >= fake.period && (hash >> 20) % 16) return tokens[count - fake.period];
    return (int32_t)((hash >> 8) % POISON);
}

/* A page that was given away too early holds another's tokens. */
static void check_window(const struct batch_sequence *sequence, const int32_t *seen, bool writing) {
    int first = writing ? sequence->position : (int)max64(0, sequence->position + 1 - fake.capacity.window);
    for (int position = first; fake.capacity.window && position < sequence->position + sequence->count; position++) {
        int page = sequence->window_pages[position / PAGE_TOKENS];
        assert_in_range(page, 0, capacity_window_pages(&fake.capacity) - 1);
        int32_t *slot = &fake.window_cache[page][position % PAGE_TOKENS];
        if (writing)
            *slot = sequence->tokens[position - sequence->position];
        else
            assert_int_equal(*slot, seen[position]);
    }
}

/* Backends take sequences in any order, so no slot may be written by one and used by another. */
static void check_states(const struct batch_sequence *own, const int32_t *seen, const struct batch_sequence *sequences,
                         int count) {
    if (!fake.capacity.states) return;
    if (own->position) assert_int_equal(fake.states[own->state], hash_of(seen, own->position));
    assert_int_equal(own->saves[own->save_count - 1].end, own->position + own->count);
    for (const struct state_save *save = own->saves; save < own->saves + own->save_count; save++) {
        assert_in_range(save->slot, 0, fake.capacity.states - 1);
        assert_true(save->end > (save == own->saves ? own->position : save[-1].end));
        fake.states[save->slot] = hash_of(seen, save->end);
        for (const struct batch_sequence *other = sequences; other < sequences + count; other++) {
            bool in_place = other == own && save->end == own->position + own->count;
            if (other->position && !in_place) assert_int_not_equal(other->state, save->slot);
            for (int i = 0; i < other->save_count; i++)
                assert_true(other->saves + i == save || other->saves[i].slot != save->slot);
        }
    }
}

static bool forward(const struct batch_sequence *sequences, int count, struct error *error) {
    if (fake.interrupted) return (error_set(error, "interrupted"), false);
    assert_in_range(count, 1, fake.capacity.sequences);
    if (count > fake.widest_batch) fake.widest_batch = count;
    fake.outputs = fake.rows = 0;
    fake.seconds += 1 - fake.row_cost;
    fake.last_asked = -1;
    int total = 0;
    for (int i = 0; i < count; i++) check_window(&sequences[i], NULL, true);
    for (const struct batch_sequence *sequence = sequences; sequence < sequences + count; sequence++) {
        int end = sequence->position + sequence->count;
        total += sequence->count;
        fake.seconds += rows_cost(sequence->count, sequence->position);
        assert_in_range(total, 1, fake.capacity.chunk);
        assert_in_range(end, sequence->position + 1, fake.capacity.context);
        assert_in_range(sequence->outputs, 0, sequence->count);
        int32_t seen[LONG_CONTEXT];
        for (int position = 0; position < end; position++) {
            int page = sequence->pages[position / PAGE_TOKENS];
            assert_in_range(page, 0, fake.capacity.pages - 1);
            if (fake.lost[page]) memset(fake.cache[page], 0xFF, sizeof *fake.cache);
            fake.lost[page] = false;
            fake.used[page] = true;
            int32_t *slot = &fake.cache[page][position % PAGE_TOKENS];
            if (position >= sequence->position) *slot = sequence->tokens[position - sequence->position];
            seen[position] = *slot;
            if (position >= sequence->position) fake.hidden[fake.rows++] = (struct fake_row){seen[position], position};
            if (position >= end - sequence->outputs) fake.next[fake.outputs++] = next_token(seen, position + 1);
        }
        check_window(sequence, seen, false);
        check_states(sequence, seen, sequences, count);
    }
    return true;
}

bool model_forward(struct model *model, const struct batch_sequence *sequences, int count, struct error *error) {
    (void)model;
    fake.passes_between += fake.long_pass.count > 0;
    double began = fake.seconds;
    bool done = forward(sequences, count, error);
    double upkeep = sequences->skips_drafter ? 0 : fake.tap_cost * (fake.seconds - began);
    fake.seconds += upkeep;
    fake.upkeep_seconds += upkeep;
    return done;
}

bool model_begin_long_pass(struct model *model, const struct batch_sequence *sequence, struct long_pass_size *size,
                           struct error *error) {
    (void)model, (void)error;
    assert_int_equal(fake.long_pass.count, 0);
    assert_in_range(sequence->count, 1, fake.capacity.long_pass);
    fake.long_pass = *sequence;
    fake.long_layers = 0;
    fake.long_passes++;
    int chunks = (int)ceil_div(sequence->count, capacity_chunk_tokens(&fake.capacity, sequence->count));
    *size = (struct long_pass_size){chunks, LONG_LAYERS, 1, 1};
    int last = (sequence->position + sequence->count - 1) / PAGE_TOKENS;
    for (int page = sequence->position / PAGE_TOKENS; fake.capacity.window && page < last; page++)
        fake.repeated_windows += sequence->window_pages[page] == sequence->window_pages[last];
    return true;
}

/* Each layer leaves all that the pass writes half done, so nothing else may use it. */
static void spoil_long_pass(void) {
    const struct batch_sequence *s = &fake.long_pass;
    for (int position = s->position; position < s->position + s->count; position++) {
        fake.cache[s->pages[position / PAGE_TOKENS]][position % PAGE_TOKENS] = POISON;
        if (fake.capacity.window)
            fake.window_cache[s->window_pages[position / PAGE_TOKENS]][position % PAGE_TOKENS] = POISON;
    }
    for (int i = 0; i < s->save_count; i++)
        if (!s->position || s->saves[i].slot != s->state) fake.states[s->saves[i].slot] = 0;
}

bool model_run_long_pass(struct model *model, long_pass_callback goes_on, void *context, int *layers_done,
                         struct error *error) {
    (void)model;
    if (fake.interrupted) return (error_set(error, "interrupted"), false);
    assert_in_range(fake.long_layers, 0, LONG_LAYERS - 1);
    spoil_long_pass();
    do fake.seconds += pass_cost(fake.long_pass.count, fake.long_pass.position) / LONG_LAYERS;
    while (++fake.long_layers < LONG_LAYERS && goes_on(context, fake.long_layers));
    *layers_done = fake.long_layers;
    return true;
}

bool model_finish_chunk(struct model *model, int chunk, struct error *error) {
    (void)model;
    assert_int_equal(fake.long_layers, LONG_LAYERS);
    struct state_save saves[MAX_STATE_SAVES + 1];
    struct batch_sequence part = long_pass_chunk(&fake.capacity, &fake.long_pass, chunk, saves);
    double seconds = fake.seconds;
    bool done = forward(&part, 1, error);
    fake.seconds = seconds; /* the layers have taken its time */
    return done;
}

void model_end_long_pass(struct model *model) {
    (void)model;
    assert_int_not_equal(fake.long_pass.count, 0);
    fake.long_pass.count = 0;
}

void model_expect(struct model *model, const int32_t *tokens, int position, int count, uint64_t salt) {
    (void)model, (void)salt;
    assert_non_null(tokens);
    assert_true(position >= 0 && count > 0);
}

void model_copy_page(struct model *model, struct kv_page from, struct kv_page to) {
    (void)model;
    fake.lost[to.page] = false;
    memmove(fake.cache[to.page], fake.cache[from.page], sizeof *fake.cache);
    memmove(fake.draft_sources[to.page], fake.draft_sources[from.page], sizeof *fake.cache);
    if (fake.capacity.drafter_window)
        memmove(fake.draft_windows[to.drafter_window_page], fake.draft_windows[from.drafter_window_page],
                sizeof *fake.cache);
    if (fake.capacity.window)
        memmove(fake.window_cache[to.window_page], fake.window_cache[from.window_page], sizeof *fake.cache);
}

void model_expect_page(struct model *model, int32_t page) {
    (void)model;
    fake.lost[page] = false;
}

void model_release_page(struct model *model, int32_t page, bool kept) {
    (void)model;
    fake.used[page] = false;
    fake.lost[page] |= !kept;
}

bool model_take_expert_counts(struct model *model, uint64_t *counts, struct error *error) {
    (void)model, (void)error;
    counts[0]++;
    return true;
}

float *model_logits(struct model *model, int output, struct error *error) {
    (void)model;
    (void)error;
    assert_in_range(output, fake.last_asked + 1, fake.outputs - 1);
    fake.last_asked = output;
    memset(fake.logits, 0, sizeof fake.logits);
    fake.logits[fake.next[output]] = fake.next[output] == POISON ? NAN : 1;
    return fake.logits;
}

bool model_recovers(const struct model *model) {
    (void)model;
    return false;
}

void model_interrupt(struct model *model) {
    (void)model;
    fake.interrupted = true;
}

void model_await_gpus(struct model *model) {
    (void)model;
}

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
    if (report->token_count) {
        if (client->last_token > 0)
            client->longest_pause = fmax(client->longest_pause, clock_seconds() - client->last_token);
        client->last_token = clock_seconds();
    }
    if (report->question) client->proposal = *report->question->proposal;
    client->progress_reports += !report->token_count && !report->rows && report->ending == ENDING_NONE;
    if (client->leaves) job->cancelled = true;
    if (report->ending == ENDING_NONE) return;
    if (report->ending == ENDING_LENGTH) assert_int_equal(client->position, job->limit);
    client->ending = report->ending;
    client->usage = report->usage;
    client->job = NULL;
    job_destroy(job);
}

void start_with(struct capacity capacity, struct engine_setup features) {
    start_with_drafter(capacity, features, fake_drafter(NO_DRAFTER));
}

void start_with_drafter(struct capacity capacity, struct engine_setup features, struct drafter drafter) {
    struct error error;
    fake = (struct fake_model){.capacity = capacity, .drafter = drafter, .tick = 1e-3};
    features.model = (struct model *)&fake;
    features.capacity = &fake.capacity;
    features.vocabulary = VOCABULARY;
    features.expert_slots = 1;
    features.kernels = cpu_kernels_at(0);
    engine = engine_create(&features, &error);
    assert_non_null(engine);
}

void start(int pages, int chunk, int sequences) {
    int window = (int)(lrand48() % 3 ? 1 + lrand48() % 100 : 0);
    start_with((struct capacity){.context = CONTEXT,
                                 .pages = pages,
                                 .chunk = chunk,
                                 .sequences = sequences,
                                 .window = window,
                                 .cache_type = CACHE_F16},
               (struct engine_setup){0});
}

int finish(void **state) {
    (void)state;
    engine_destroy(engine);
    engine = NULL;
    return 0;
}

struct job *submit_after(struct client *client, enum job_kind kind, int prompt, int limit, const struct client *earlier,
                         int shared) {
    *client = (struct client){.prompt = prompt, .position = kind == JOB_GENERATE ? prompt : kind == JOB_SCORE};
    for (int i = 0; i < prompt; i++)
        client->tokens[i] = i < shared ? earlier->tokens[i] : (int32_t)(lrand48() % POISON);
    struct job *job = client->job = job_create(kind, client->tokens, prompt, limit, 0, 0);
    if (kind != JOB_GENERATE) job->next_output = 0;
    job->sampling.alternatives = 1;
    job->sampling.temperature = 0.001F; /* greedy in effect, but repeatable only where a test gives it a seed */
    job->report = check_report;
    job->owner = client;
    engine_submit(engine, job);
    return job;
}

struct job *submit(struct client *client, enum job_kind kind, int prompt, int limit) {
    return submit_after(client, kind, prompt, limit, NULL, 0);
}

void step(int count) {
    struct error error;
    while (count--) assert_true(engine_step(engine, &error));
}

void run_out(struct client *client, enum ending ending) {
    for (int steps = 0; client->job && steps < 100000; steps++) step(1);
    assert_int_equal(client->ending, ending);
}

void stall(struct job *job) {
    job->paused = true;
    job->scheduling.paused_since = 1e-9;
}
