/* The drafter's view of the batch.
 *
 * Its KV cache lies in the model's pages, and has gaps where it was suspended. It resumes at the start of a page, and
 * sees the text with the incomplete pages cut out. A page's rows were rotated for one position, so it counts only where
 * it has that position again. A shared page's last row may come from another next token, which can cost a draft and
 * nothing else. Where it has lost a page of its sliding window, it sees only the text before that window. */
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/state.h"

static int64_t table_pages(const struct engine *engine) {
    return ceil_div(engine->setup.capacity->context, PAGE_TOKENS);
}

bool drafting_init(struct engine *engine) {
    const struct capacity *capacity = engine->setup.capacity;
    struct drafting *drafting = &engine->drafting;
    drafting->drafter = model_drafter(engine->setup.model);
    if (!drafting->drafter.kind) return true;
    drafting->of_batch = calloc(capacity->sequences, sizeof *drafting->of_batch);
    drafting->sequences = calloc(capacity->sequences, sizeof *drafting->sequences);
    drafting->members = calloc(capacity->sequences, sizeof *drafting->members);
    drafting->tokens = calloc(capacity->chunk + capacity->sequences, sizeof *drafting->tokens);
    drafting->pages = calloc(2L * capacity->sequences * table_pages(engine), sizeof *drafting->pages);
    drafting->logits = calloc(engine->setup.vocabulary, sizeof *drafting->logits);
    return drafting->of_batch && drafting->sequences && drafting->members && drafting->tokens && drafting->pages &&
           drafting->logits;
}

void drafting_free(struct drafting *drafting) {
    free(drafting->of_batch);
    free(drafting->sequences);
    free(drafting->members);
    free(drafting->tokens);
    free(drafting->pages);
    free(drafting->logits);
}

static void append_pages(struct engine *engine, struct drafted_sequence *own, const int32_t *pages, int positions) {
    for (; own->page_count * PAGE_TOKENS + own->shift < positions; own->page_count++) {
        int32_t page = own->pages[own->page_count] = pages[own->page_count + own->shift / PAGE_TOKENS];
        own->window_pages[own->page_count] = drafter_windows_use(&engine->scheduler.cache.drafter_windows, page);
    }
}

/* The first page of the drafter's table that the rows of this one see through its window. */
static int window_start(const struct engine *engine, int page) {
    int window = engine->setup.capacity->drafter_window;
    return window ? (int)max64(page - ceil_div(window - 1, PAGE_TOKENS), 0) : 0;
}

/* Fills the table up to the model's page `last`, with the latest pages before it that have the positions due. False if
 * one is missing, or lacks its window page. */
static bool fill_table_to(const struct engine *engine, struct drafted_sequence *own, int last) {
    const struct kv_cache *cache = &engine->scheduler.cache;
    int end = cache->drafter_ends[own->main.pages[last]];
    own->page_count = (int)ceil_div(end, PAGE_TOKENS);
    int visible = window_start(engine, own->page_count - (last == own->main.position / PAGE_TOKENS));
    for (int i = last; end && i >= 0; i--) {
        int32_t page = own->main.pages[i], index = (end - 1) / PAGE_TOKENS;
        if (cache->drafter_ends[page] != end) continue;
        if (index >= visible && !drafter_windows_has(&cache->drafter_windows, page)) return false;
        own->pages[index] = page;
        end = index * PAGE_TOKENS;
    }
    return own->page_count && !end;
}

/* The drafter goes on within the model's page if it has the rows there, and otherwise from its last full page. */
static void fill_table(const struct engine *engine, struct drafted_sequence *own) {
    const struct batch_sequence *main = &own->main;
    const int32_t *ends = engine->scheduler.cache.drafter_ends;
    int current = main->position / PAGE_TOKENS, offset = main->position % PAGE_TOKENS, last = current;
    if (!offset || (ends[main->pages[current]] - 1) % PAGE_TOKENS + 1 < offset || !fill_table_to(engine, own, current))
        for (last--; last >= 0 && (ends[main->pages[last]] % PAGE_TOKENS || !fill_table_to(engine, own, last));) last--;
    if (last < 0) own->page_count = 0;
    int next = (int)ceil_div(main->position, PAGE_TOKENS);
    own->first = last == current ? main->position : next * PAGE_TOKENS;
    own->shift = (next - own->page_count) * PAGE_TOKENS;
}

static int first_window_page(const struct engine *engine, const struct drafted_sequence *own) {
    return window_start(engine, (own->first - own->shift) / PAGE_TOKENS);
}

/* The pages that the window has left are evicted first, but for those at the prompt's end, where the next turn often
 * branches. */
static void age_window_pages(struct engine *engine, const struct drafted_sequence *own, const struct job *job) {
    int turn = (job->prompt_count - own->shift) / PAGE_TOKENS, end = first_window_page(engine, own);
    for (int i = (int)max64(end - engine->setup.capacity->chunk / PAGE_TOKENS - 1, 0); i < end; i++)
        if (i > turn || i < window_start(engine, turn - 1))
            drafter_windows_set_fate(&engine->scheduler.cache.drafter_windows, own->pages[i], PAGE_EVICT_FIRST);
}

/* The pages that the sequences have are all used before any new one is taken, and the sequences together want no more
 * than the pool has. So none loses a page during the drafter's passes. Drafts take at most one more page. */
static void take_window_pages(struct engine *engine) {
    struct drafter_windows *windows = &engine->scheduler.cache.drafter_windows;
    const struct capacity *capacity = engine->setup.capacity;
    struct drafted_sequence *batch = engine->drafting.of_batch, *end = batch + engine->scheduler.batch_count;
    int64_t room = windows->pool.count && windows->pool.count < capacity->pages ? windows->pool.count : INT64_MAX;
    for (struct drafted_sequence *own = batch; own < end; own++) {
        int first = first_window_page(engine, own);
        int64_t wanted = ceil_div(own->main.position + own->main.count - own->shift, PAGE_TOKENS) + 1 - first;
        if (wanted > room) {
            own->first = capacity->context + 1;
            continue;
        }
        room -= wanted;
        for (int i = 0; i < own->page_count; i++)
            own->window_pages[i] = i < first ? 0 : drafter_windows_use(windows, own->pages[i]);
    }
    for (struct drafted_sequence *own = batch; own < end; own++)
        if (own->first <= capacity->context)
            append_pages(engine, own, own->main.pages, own->main.position + own->main.count);
}

/* Where the token that follows a row is not known, the row's own stands in. */
void drafting_prepare(struct engine *engine) {
    const struct scheduler *scheduler = &engine->scheduler;
    struct drafting *drafting = &engine->drafting;
    for (int i = 0, row = 0; drafting->active && i < scheduler->batch_count; row += scheduler->batch[i++].count) {
        const struct batch_sequence *main = &scheduler->batch[i];
        const struct job *job = scheduler->batch_jobs[i];
        struct drafted_sequence *own = &drafting->of_batch[i];
        *own = (struct drafted_sequence){.main = *main,
                                         .tokens = drafting->tokens + row + i,
                                         .source = row,
                                         .kept = main->count - (job->kind == JOB_GENERATE ? main->outputs : 0),
                                         .known_until = job->speculation.model.known_until,
                                         .pages = drafting->pages + 2L * i * table_pages(engine),
                                         .window_pages = drafting->pages + (2L * i + 1) * table_pages(engine),
                                         .output = -1};
        bool followed = main->position + main->count < job->count;
        memcpy(own->tokens, main->tokens, main->count * sizeof *own->tokens);
        own->tokens[main->count] = main->tokens[main->count - !followed];
        for (int save = 0; save < main->save_count; save++) own->saves[save] = main->saves[save];
        own->main.saves = own->saves;
        fill_table(engine, own);
        age_window_pages(engine, own, job);
    }
    if (drafting->active) take_window_pages(engine);
}

bool drafting_reserve(struct engine *engine, int index, int positions) {
    struct job *job = engine->scheduler.batch_jobs[index];
    if (positions > engine->setup.capacity->context ||
        kv_cache_extend(&engine->scheduler.cache, job, positions) < positions)
        return false;
    append_pages(engine, &engine->drafting.of_batch[index], job->kv.pages, positions);
    return true;
}

void drafting_mark_rows(struct engine *engine, const struct drafted_sequence *own, int from, int end) {
    for (int page = (from - own->shift) / PAGE_TOKENS; from < end && page * PAGE_TOKENS < end - own->shift; page++)
        engine->scheduler.cache.drafter_ends[own->pages[page]] =
            (int)min64(end - own->shift, (page + 1L) * PAGE_TOKENS);
}
