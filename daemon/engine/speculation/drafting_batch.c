/* The drafter's view of the batch.
 *
 * Its KV cache lies in the model's pages, and has gaps where it was suspended. It resumes at the start of a page, and
 * sees the text with the incomplete pages cut out. A page's rows were rotated for one position, so it counts only where
 * it has that position again. A shared page's last row may come from another next token, which can cost a draft and
 * nothing else. */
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
    drafting->pages = calloc(capacity->sequences * table_pages(engine), sizeof *drafting->pages);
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

static void append_pages(struct drafted_sequence *own, const int32_t *pages, int positions) {
    for (; own->page_count * PAGE_TOKENS + own->shift < positions; own->page_count++)
        own->pages[own->page_count] = pages[own->page_count + own->shift / PAGE_TOKENS];
}

static void fill_table(const struct kv_cache *cache, struct drafted_sequence *own) {
    const struct batch_sequence *main = &own->main;
    int current = main->position / PAGE_TOKENS, offset = main->position % PAGE_TOKENS;
    for (int i = 0; i < current; i++)
        if (cache->drafter_ends[main->pages[i]] == (own->page_count + 1) * PAGE_TOKENS)
            own->pages[own->page_count++] = main->pages[i];
    int rows = cache->drafter_ends[main->pages[current]] - own->page_count * PAGE_TOKENS;
    if (offset && (rows < offset || rows > PAGE_TOKENS)) current++;
    own->first = (int)max64(main->position, (int64_t)current * PAGE_TOKENS);
    own->shift = (current - own->page_count) * PAGE_TOKENS;
    append_pages(own, main->pages, main->position + main->count);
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
                                         .pages = drafting->pages + i * table_pages(engine),
                                         .output = -1};
        bool followed = main->position + main->count < job->count;
        memcpy(own->tokens, main->tokens, main->count * sizeof *own->tokens);
        own->tokens[main->count] = main->tokens[main->count - !followed];
        for (int save = 0; save < main->save_count; save++) own->saves[save] = main->saves[save];
        own->main.saves = own->saves;
        fill_table(&scheduler->cache, own);
    }
}

bool drafting_reserve(struct engine *engine, int index, int positions) {
    struct job *job = engine->scheduler.batch_jobs[index];
    if (positions > engine->setup.capacity->context ||
        kv_cache_extend(&engine->scheduler.cache, job, positions) < positions)
        return false;
    append_pages(&engine->drafting.of_batch[index], job->kv.pages, positions);
    return true;
}

void drafting_mark_rows(struct engine *engine, const struct drafted_sequence *own, int from, int end) {
    for (int page = (from - own->shift) / PAGE_TOKENS; from < end && page * PAGE_TOKENS < end - own->shift; page++)
        engine->scheduler.cache.drafter_ends[own->pages[page]] =
            (int)min64(end - own->shift, (page + 1L) * PAGE_TOKENS);
}
