/* Setting a model up on its devices, and taking it down. */
#include <stdlib.h>

#include "daemon/backend/cpu/cpu.h"
#include "daemon/model/batch_overlap.h"
#include "daemon/model/block_draft.h"
#include "daemon/model/expert_streaming.h"
#include "daemon/model/gpu_threads.h"
#include "daemon/model/kv_records.h"

static bool create_gpus(struct model *model, struct error *error) {
    const struct plan *plan = model->plan;
    if (plan->devices == 1) return true;
    model->gpu = gpu_module();
    for (int gpu = 1, used = 0; gpu < plan->devices; gpu++) {
        if (!plan_uses(plan, gpu)) continue;
        model->gpu_backends[used++] = model->backend[gpu] =
            model->gpu->create(model->d, plan, gpu, model->setup.experts, error);
        if (!model->backend[gpu]) return false;
    }
    if (!transfer_take_boxes(model, &model->boxes, plan->capacity.chunk, error)) return false;
    if (!vram_pool_create(model, error)) return false;
    if (!(model->graphs = graph_cache_create())) return fail_memory(error);
    if (!overlap_take_memory(model, error)) return false;
    if (!(model->record_staging = model->gpu->pin(RECORD_STAGING_BYTES, error))) return false;
    model->threads = gpu_threads_create(model, error);
    if (!model->threads) return false;
    if (plan->head == DEVICE_HOST) return true;
    model->exported_logits =
        model->gpu->pin(model->extents.logit_rows * workspace_bounds(model->d).vocabulary * 4, error);
    return model->exported_logits;
}

/* What the policies of dispatch note down. A model without experts gets a byte. */
static bool take_dispatch_memory(struct model *model, struct error *error) {
    int64_t pairs = (int64_t)model->plan->capacity.chunk * model->d->routing.top_k;
    model->cpu_pairs = calloc(2 * pairs + 1, 1);
    if (!model->cpu_pairs) return fail_memory(error);
    model->deferred_pairs = model->cpu_pairs + pairs;
    return !plan_streams(model->plan) || streaming_take_memory(model, error);
}

static bool create_host(struct model *model, struct error *error) {
    const struct model_setup *s = &model->setup;
    model->backend[DEVICE_HOST] =
        cpu_create(&(struct cpu_setup){s->description, s->plan, s->workers, s->kernels, s->host_weights, s->experts,
                                       &model->failed, s->disk, s->host_cache},
                   error);
    return model->backend[DEVICE_HOST];
}

struct model *model_create(const struct model_setup *setup, struct error *error) {
    struct model *model = calloc(1, sizeof *model);
    if (!model) {
        error_set(error, "out of memory");
        return NULL;
    }
    model->setup = *setup;
    model->d = setup->description;
    model->plan = setup->plan;
    model->extents = workspace_extents(model->d, &model->plan->capacity);
    /* The host comes last: it pins this thread, and the driver's threads would inherit that. */
    if (step_buffer_create(model, &model->batch, error) && take_dispatch_memory(model, error) &&
        create_gpus(model, error) && long_pass_take_memory(model, error) && ngram_take_memory(model, error) &&
        block_draft_take_memory(model, error) && create_host(model, error)) {
        model->pass = (struct pass){.model = model, .d = model->d, .plan = model->plan, .self = DEVICE_HOST};
        return model;
    }
    model_destroy(model);
    return NULL;
}

void model_destroy(struct model *model) {
    if (!model) return;
    transfer_release(model);
    gpu_threads_destroy(model->threads);
    for (int device = 0; device < model->plan->devices; device++)
        if (model->backend[device]) model->backend[device]->operations->destroy(model->backend[device]);
    transfer_free_mailboxes(model);
    if (model->exported_logits) model->gpu->unpin(model->exported_logits);
    if (model->record_staging) model->gpu->unpin(model->record_staging);
    ngram_free_memory(model);
    block_draft_free_memory(model);
    free(model->boxes.ngram);
    long_pass_free_memory(model);
    streaming_free_memory(model);
    vram_pool_destroy(model);
    overlap_free_memory(model);
    free(model->graphs);
    free(model->cpu_pairs);
    free(model->batch.memory);
    free(model);
}

bool model_upload(struct model *model, int device, int64_t offset, const void *bytes, int64_t size,
                  struct error *error) {
    return model->gpu->upload(model->backend[device], offset, bytes, size, error);
}

bool model_prepare(struct model *model, struct error *error) {
    for (struct backend **gpu_backend = model->gpu_backends; *gpu_backend; gpu_backend++)
        if (!model->gpu->finish(*gpu_backend, error)) return false;
    return vram_pool_start(model, error);
}

static void copy_page_of(struct backend *backend, uint8_t *pages, int64_t bytes, int32_t from, int32_t to) {
    if (from != to) backend->operations->copy_bytes(backend, pages + from * bytes, pages + to * bytes, bytes);
}

void model_copy_page(struct model *model, struct kv_page from, struct kv_page to) {
    const struct description *d = model->d;
    for (int gpu = 1; gpu < model->plan->devices; gpu++)
        if (model->plan->device[gpu].frame_bytes) model->gpu->kv->copy(model->backend[gpu], from.page, to.page);
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        const struct layer *set = &d->layer[layer];
        if (!set->needs.kv_heads) continue;
        struct backend *backend = model->backend[model->plan->layer[layer].attention];
        const struct layer_cache *cache = backend->operations->layer_cache(backend, layer);
        int64_t entries = set->mixer.ratio ? entries_in_page(set->mixer.ratio) : 0;
        if (cache->in_window_pool && layer >= d->layers)
            copy_page_of(backend, cache->keys, cache->page.page, from.drafter_window_page, to.drafter_window_page);
        else if (cache->in_window_pool)
            copy_page_of(backend, cache->keys, cache->page.page, from.window_page, to.window_page);
        if (model->plan->device[model->plan->layer[layer].attention].frame_bytes) continue;
        if (!cache->in_window_pool) copy_page_of(backend, cache->keys, cache->page.page, from.page, to.page);
        if (entries_layer(d, model->plan->layer, layer) != layer) continue;
        if (set->needs.entry_dim) copy_page_of(backend, cache->entries, entries * cache->page.key, from.page, to.page);
        if (set->needs.index_inputs)
            copy_page_of(backend, (uint8_t *)cache->index_inputs, 4L * PAGE_TOKENS * set->needs.index_inputs, from.page,
                         to.page);
        if (set->needs.index_dim)
            copy_page_of(backend, cache->index, entries * cache_row_bytes(CACHE_F16, set->needs.index_dim), from.page,
                         to.page);
    }
    model_await_gpus(model);
}

void model_await_gpus(struct model *model) {
    for (struct backend **gpu = model->gpu_backends; *gpu; gpu++) model->gpu->finish(*gpu, &(struct error){""});
}

struct backend *model_host(struct model *model) {
    return model->backend[DEVICE_HOST];
}

bool model_recovers(const struct model *model) {
    return !atomic_load(&model->failed);
}

void model_interrupt(struct model *model) {
    atomic_store(&model->failed, true);
}

uint64_t model_layers_begun(const struct model *model) {
    return model->layers_begun;
}

bool model_take_expert_counts(struct model *model, uint64_t *counts, struct error *error) {
    for (int device = 0; device < model->plan->devices; device++) {
        if (!model->backend[device]) continue;
        model->backend[device]->operations->take_counts(model->backend[device], counts);
        if (device != DEVICE_HOST && !model->gpu->finish(model->backend[device], error)) return false;
    }
    return true;
}
