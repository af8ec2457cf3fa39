/* Stages one layer's part of the KV pages in RAM, for a step that would read their rows several times. What the layer
 * writes goes back at once, so RAM is always up to date. All of it is in order with the layer's kernels. */
#include "daemon/backend/cuda/kv_frames.h"

#include <string.h>

void cuda_forget_staged_kv(struct cuda *cuda) {
    if (!cuda->kv) return;
    cuda->kv->staged_layer = NO_LAYER;
    cuda->kv->staged.round = 0;
}

static bool has_pages_in_ram(const struct kv_frames *kv, const struct step *step) {
    for (const int32_t *page = step->pages; page < step->pages + step->page_count; page++)
        if (kv->place[*page] < 0) return true;
    return false;
}

/* A few tokens of one sequence read dense attention's keys together. With key lists, each reads its own. */
static bool stages(const struct kv_frames *kv, const struct step *step, const struct mixer_config *m) {
    bool rereads = mixer_has_key_lists(m) ? step->tokens > step->sequences : step_has_long_runs(step);
    return kv->staging && rereads && (step->graph_sized || has_pages_in_ram(kv, step));
}

static void describe_parts(const struct cuda *cuda, int layer, struct staged_part *part) {
    const struct layer_cache *cache = &cuda->layer[layer].cache;
    const struct mixer_needs *needs = &cuda->d->layer[layer].needs;
    const uint8_t *start = (const uint8_t *)cuda->pool + cuda->layer[layer].frame_offset;
    int ratio = layer_mixer(cuda->d, layer)->ratio;
    struct page_shape page = cache->page;
    if (needs->entry_dim) {
        part[PART_KEYS] = (struct staged_part){cache->entries - start, page.key, 0, 1, ratio};
    } else {
        part[PART_KEYS] = (struct staged_part){cache->keys - start, page.key, page.head, cache->kv_heads, 1};
        part[PART_VALUES] = (struct staged_part){cache->keys - start + PAGE_TOKENS * page.key, page.value, page.head,
                                                 page.value ? cache->kv_heads : 0, 1};
    }
    if (needs->index_dim)
        part[PART_INDEX] =
            (struct staged_part){cache->index - start, cache_row_bytes(CACHE_F16, needs->index_dim), 0, 1, ratio};
    if (needs->index_inputs)
        part[PART_INPUTS] =
            (struct staged_part){(const uint8_t *)cache->index_inputs - start, 4L * needs->index_inputs, 0, 1, 1};
}

/* A round lasts while one layer's pages stay staged: for a long pass's chunks, and for layers that share entries. A
 * drafter's passes write their rows again, with no main pass between. */
static uint32_t round_for(struct cuda *cuda, int owner) {
    struct kv_frames *kv = cuda->kv;
    if (owner >= cuda->d->layers) cuda_forget_staged_kv(cuda);
    if (!kv->staged.round) {
        memset(kv->copied, 0, kv->slots * sizeof *kv->copied);
        gpu_note(&cuda->queue, cudaMemsetAsync(cuda->staging_marks, 0, 4L * kv->slots * staging_mark_words(cuda->d),
                                               cuda->queue.stream));
    }
    return kv->staged.round + (owner != kv->staged_layer);
}

/* Copies a range of bytes of each slot that is due for this level. Neighbours go in one call. */
static void copy_due(struct cuda *cuda, enum staged_level level, int64_t offset, int64_t bytes) {
    struct kv_frames *kv = cuda->kv;
    const struct gpu_kv_staging *job = &kv->staged;
    for (int first = 0, end; first < kv->slots; first = end + 1) {
        for (end = first; end < kv->slots && kv->copied[end].due == level; end++) kv->copied[end].due = STAGED_NOTHING;
        if (end == first) continue;
        gpu_note(&cuda->queue, cudaMemcpy2DAsync(job->staged + first * job->staged_pitch + offset, job->staged_pitch,
                                                 job->ram + first * job->ram_pitch + offset, job->ram_pitch, bytes,
                                                 end - first, cudaMemcpyHostToDevice, cuda->queue.stream));
    }
}

/* What gpu_stage_pages would copy, by the copy engine. Returns whether any page is left in part. */
static bool copy_pages(struct cuda *cuda, const struct step *step, int64_t page_bytes) {
    struct kv_frames *kv = cuda->kv;
    struct gpu_kv_staging job = kv->staged;
    job.step = (struct gpu_step){
        .position = step->position, .first_page = step->first_page, .pages = step->pages, .page_map.places = kv->place};
    bool in_part = false;
    for (int entry = 0; entry < step->page_count; entry++) {
        struct staged_span span;
        enum staged_level level = staged_page_wanted(&job, entry, &span);
        in_part |= level == STAGED_MARKS || level == STAGED_INDEX;
        if (level < STAGED_INDEX || kv->copied[span.slot].stamp >= staged_stamp(&job, level)) continue;
        kv->copied[span.slot] =
            (struct copied_slot){staged_stamp(&job, level), span.end > span.first ? level : STAGED_NOTHING};
    }
    const struct staged_part *index = &job.part[PART_INDEX];
    copy_due(cuda, STAGED_INDEX, index->offset, index->heads ? entries_in_page(index->ratio) * index->row_bytes : 0);
    copy_due(cuda, STAGED_WHOLE, 0, page_bytes);
    return in_part;
}

/* A kernel has to share the link with streamed experts, where a copy takes its turn. But no graph can hold copies. */
static void stage_pages(struct cuda *cuda, const struct step *step, int64_t page_bytes) {
    struct kv_frames *kv = cuda->kv;
    struct gpu_kv_staging job = kv->staged;
    kv->stages_selected = step->graph_sized ? job.index.top_k : copy_pages(cuda, step, page_bytes);
    if (step->graph_sized)
        return gpu_stage_pages(&cuda->queue, &job,
                               step->sequences * ceil_div(cuda->plan->capacity.context, PAGE_TOKENS));
    memset(job.part, 0, sizeof job.part); /* it then only sets the marks */
    if (job.index.top_k) gpu_stage_pages(&cuda->queue, &job, step->page_count);
}

void cuda_begin_kv_layer(struct backend *backend, const struct step *step, int layer, int attending) {
    struct cuda *cuda = cuda_of(backend);
    struct kv_frames *kv = cuda->kv;
    const struct mixer_config *m = layer_mixer(cuda->d, layer);
    int owner = entries_layer(cuda->d, cuda->plan->layer, layer);
    if (!cuda->layer[owner].frame_bytes) return;
    if (!stages(kv, step, m)) {
        kv->staged_layer = NO_LAYER;
        return;
    }
    uint32_t round = round_for(cuda, owner);
    kv->staged_layer = owner;
    kv->staged = (struct gpu_kv_staging){.step = cuda_step_from(cuda, 0),
                                         .tokens = step->tokens,
                                         .ram = (uint8_t *)kv->ram + cuda->layer[owner].frame_offset,
                                         .staged = (uint8_t *)kv->staging,
                                         .ram_pitch = kv->plan->frame_bytes,
                                         .staged_pitch = kv->plan->layer_page_bytes,
                                         .marks = cuda->staging_marks,
                                         .round = round,
                                         .mark_words = staging_mark_words(cuda->d),
                                         .writes = owner == layer,
                                         .attending = attending,
                                         .scans = cuda->d->layer[layer].of[W_INDEX_Q],
                                         .index = m->selects ? m->index : (struct indexer_shape){0},
                                         .ratio = m->ratio};
    describe_parts(cuda, owner, kv->staged.part);
    stage_pages(cuda, step, cuda->layer[owner].frame_bytes);
    cuda->page_map.slot_offset = kv->staging - kv->vram - cuda->layer[owner].frame_offset;
    cuda->page_map.slot_bytes = kv->plan->layer_page_bytes;
    kv->writes_back = kv->staged.writes;
}

void cuda_stage_selected_kv(struct cuda *cuda, const struct gpu_attention *attention) {
    if (cuda->kv && cuda->kv->stages_selected) gpu_stage_selected(&cuda->queue, &cuda->kv->staged, attention);
}

void cuda_end_kv_layer(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    struct kv_frames *kv = cuda->kv;
    if (kv->writes_back) gpu_write_back_rows(&cuda->queue, &kv->staged);
    kv->stages_selected = kv->writes_back = false;
    kv_map_ram(cuda);
}
