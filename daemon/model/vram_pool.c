/* Divides each GPU's pool between KV pages, a loan and cached experts. */
#include "daemon/model/vram_pool.h"

#include <stdlib.h>

#include "daemon/model/expert_streaming.h"
#include "daemon/model/kv_records.h"
#include "daemon/model/moe.h"
#include "daemon/model/vram_cache.h"

/* Frames that stay free before a loan, for the replies that go on while it lasts. Further pages stay in RAM. */
enum { FRAMES_BEFORE_LOAN = 4 };
/* The staging for drafts is kept for so many passes without any, which costs about as much as making it again. */
enum { DRAFT_STAGING_PASSES = 4 };

static bool has_frames(const struct model *model, int gpu) {
    return model->plan->device[gpu].frame_bytes;
}

bool vram_pool_create(struct model *model, struct error *error) {
    const struct plan *plan = model->plan;
    bool ok = true;
    for (int gpu = 1; ok && gpu < plan->devices; gpu++) {
        model->pool[gpu] = (struct vram_pool){.first_slot = plan->device[gpu].pool, .due = plan->device[gpu].pool};
        ok = !has_frames(model, gpu) || model->gpu->kv->create(model->backend[gpu], model->setup.kv_slots[gpu], error);
    }
    return ok && vram_cache_create(model, error) && misses_take_memory(model, error);
}

void vram_pool_destroy(struct model *model) {
    vram_cache_destroy(model);
    free(model->miss_shares);
}

static void choose_experts(struct model *model, int gpu, int64_t first_slot) {
    struct vram_pool *pool = &model->pool[gpu];
    if (model->vram_cache)
        vram_cache_resize(model, gpu, first_slot);
    else if (first_slot > pool->first_slot)
        experts_drop_before(model, gpu, pool_offset(&model->plan->device[gpu]) + first_slot);
    else if (first_slot < pool->first_slot)
        experts_fill_as_planned(model, gpu, first_slot);
    pool->first_slot = first_slot;
}

bool vram_pool_start(struct model *model, struct error *error) {
    if (!model->gpu) return true;
    if (model->vram_cache) {
        for (int gpu = 1; gpu < model->plan->devices; gpu++) experts_fill_as_planned(model, gpu, 0);
        experts_sync(model);
        vram_cache_start(model);
    }
    misses_plan(model);
    return vram_pool_settle(model, error);
}

/* A pass that streams needs the link. And a change of the table would make a long pass copy its next rounds again. */
static bool link_is_free(const struct model *model, int tokens) {
    return !model->streaming || (tokens < MIN_STREAMING_TOKENS && !streaming_has_loan(model));
}

static bool may_be_reply(const struct batch_sequence *sequence) {
    return sequence->count <= (sequence->outputs == sequence->count ? GRAPH_TOKENS : GPU_FEW_TOKENS);
}

/* Experts that move must have left the pages' frames before those are filled. */
void vram_pool_prepare(struct model *model, const struct batch_sequence *sequences, int count) {
    int tokens = 0;
    model->prefills = false;
    model->decodes = true;
    for (int i = 0; i < count; i++) {
        model->prefills |= sequences[i].count > GPU_FEW_TOKENS, tokens += sequences[i].count;
        model->decodes &= may_be_reply(&sequences[i]);
    }
    if (model->vram_cache) vram_cache_commit(model);
    for (int gpu = 1; gpu < model->plan->devices; gpu++) {
        const struct device_plan *device = &model->plan->device[gpu];
        struct vram_pool *pool = &model->pool[gpu];
        int64_t pages = 0;
        for (const struct batch_sequence *s = sequences; has_frames(model, gpu) && s < sequences + count; s++)
            pages = model->gpu->kv->use(model->backend[gpu], s->pages,
                                        (int)ceil_div(s->position + s->count, PAGE_TOKENS), s->position / PAGE_TOKENS);
        pool->due = device->pool;
        pool->draft_passes = model->prefills  ? 0
                             : tokens > count ? 1 + DRAFT_STAGING_PASSES
                                              : (int)max64(pool->draft_passes - 1, 0);
        if (pool->due && !pool->loan_bytes && (tokens > GPU_FEW_TOKENS || model->vram_cache))
            choose_experts(model, gpu, min64(pages * device->frame_bytes, device->pool));
    }
    if (model->vram_cache) vram_cache_advance(model, link_is_free(model, tokens));
    if (model->gpu) misses_open_store(model);
}

void vram_pool_resume_prefill(struct model *model) {
    if (model->vram_cache) vram_cache_commit(model);
    for (int gpu = 1; gpu < model->plan->devices; gpu++)
        model->pool[gpu].due |= has_frames(model, gpu) && !model->prefills;
    model->prefills = true;
    model->decodes = false;
}

void model_release_page(struct model *model, int32_t page, bool kept) {
    for (int gpu = 1; gpu < model->plan->devices; gpu++)
        if (has_frames(model, gpu)) model->gpu->kv->release(model->backend[gpu], page, kept);
}

void model_expect_page(struct model *model, int32_t page) {
    for (int gpu = 1; gpu < model->plan->devices; gpu++)
        if (has_frames(model, gpu)) model->gpu->kv->expect(model->backend[gpu], page);
}

static bool place_pages(struct model *model, int gpu, int64_t limit, int64_t *used, struct error *error) {
    struct kv_room room = {limit, model->prefills || model->pool[gpu].loan_bytes, model->pool[gpu].draft_passes > 0};
    *used = 0;
    return !has_frames(model, gpu) || model->gpu->kv->place(model->backend[gpu], room, used, error);
}

static void place_experts(struct model *model, int gpu, int64_t first_slot) {
    model->pool[gpu].due = false;
    choose_experts(model, gpu, first_slot);
}

bool vram_pool_settle(struct model *model, struct error *error) {
    if (model->vram_cache) vram_cache_commit(model);
    for (int gpu = 1; gpu < model->plan->devices; gpu++) {
        const struct vram_pool *pool = &model->pool[gpu];
        if (!pool->due) continue;
        int64_t used, limit = pool->loan_bytes ? pool->loan_start : model->plan->device[gpu].pool;
        if (!place_pages(model, gpu, limit, &used, error)) return false;
        place_experts(model, gpu, pool->loan_bytes ? limit + pool->loan_bytes : used);
    }
    experts_sync(model);
    return true;
}

bool vram_pool_borrow(struct model *model, int gpu, int64_t wanted, struct vram_loan *loan, struct error *error) {
    const struct device_plan *device = &model->plan->device[gpu];
    struct vram_pool *pool = &model->pool[gpu];
    int64_t bytes = min64(wanted, plan_lendable_bytes(model->plan, gpu)), used;
    int64_t limit = (device->pool - bytes) / POOL_ALIGNMENT * POOL_ALIGNMENT;
    pool->loan_bytes = bytes;
    if (!place_pages(model, gpu, limit, &used, error)) return false;
    /* Not earlier: an upload's slot may have been the frame of a page that has only now gone to RAM. */
    if (model->vram_cache) vram_cache_finish_uploads(model, gpu);
    pool->loan_start = min64(used + FRAMES_BEFORE_LOAN * device->frame_bytes, limit);
    *loan = (struct vram_loan){model->gpu->pool_memory(model->backend[gpu]) + pool->loan_start, bytes};
    place_experts(model, gpu, bytes ? pool->loan_start + bytes : used);
    return model->gpu->finish(model->backend[gpu], error); /* other streams fill the loan */
}

void vram_pool_give_back(struct model *model, int gpu) {
    model->pool[gpu].loan_bytes = 0;
}
