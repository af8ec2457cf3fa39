/* The slots of each GPU, and the uploads and copies that bring experts to them. */
#include "daemon/model/vram_cache.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/model/cache_policy.h"
#include "daemon/model/moe.h"
#include "daemon/placement/miss_costs.h"
#include "daemon/placement/roles.h"

/* A slot is of no use from its eviction until its batch has ended, so a batch should take about one pass. */
#define MIN_BATCH_SECONDS 0.002
/* Of a token's time with the plan's experts. */
#define BATCH_SHARE 0.5

/* A GPU's slots of one size. Layers differ in size where they differ in type. */
struct slot_set {
    struct slot_group group;
    int gpu;
    int64_t bytes;
    int64_t *offset; /* [group.count], in the pool and falling, so the last are the first to make way */
    /* [layers][experts]: what the table has yet to gain. They are uploads or, during a loan, streamed experts. */
    struct slot_move *moves;
    int uploads, kept;
};

enum upload_state { UPLOADS_NONE, UPLOADS_CHOSEN, UPLOADS_QUEUED };

struct vram_cache {
    struct cache_policy policy;
    struct slot_set *sets;
    int set_count;
    enum upload_state state[MAX_DEVICES];
    double batch_seconds;
    atomic_bool ranked; /* all sets are, by the latest scores and for their open slots */
    float *pairs;       /* [experts], the host's scratch */
};

#define FOR_EACH_SET(set, cache, of_gpu)                                                                               \
    for (struct slot_set * (set) = (cache)->sets; (set) < (cache)->sets + (cache)->set_count; (set)++)                 \
        if ((set)->gpu == (of_gpu))

static int64_t slot_bytes(const struct description *d, int layer) {
    return expert_gpu_bytes(d, layer, EXPERT_WEIGHTS);
}

static struct slot_set *find_set(const struct vram_cache *cache, int gpu, int64_t bytes) {
    FOR_EACH_SET(set, cache, gpu) {
        if (set->bytes == bytes) return set;
    }
    return NULL;
}

static int by_falling_offset(const void *a, const void *b) {
    int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first < second) - (first > second);
}

/* Returns their number, and writes their offsets if it is given room. */
static int planned_slots(const struct model *model, int gpu, int64_t bytes, int64_t *offsets) {
    int count = 0;
    for (int layer = 0; layer < description_all_layers(model->d); layer++) {
        if (slot_bytes(model->d, layer) != bytes) continue;
        for (int e = 0; e < layer_experts(model->d, layer); e++) {
            struct cached_expert slot = plan_cached_expert(model->plan, model->d, layer, e);
            if (slot.gpu == gpu && offsets) offsets[count] = slot.offset;
            count += slot.gpu == gpu;
        }
    }
    return count;
}

/* Adds the set for experts like this layer's. It may have no slots. */
static bool add_set(struct model *model, int gpu, int layer) {
    struct vram_cache *cache = model->vram_cache;
    int64_t bytes = slot_bytes(model->d, layer);
    int count = planned_slots(model, gpu, bytes, NULL);
    struct slot_set *set = &cache->sets[cache->set_count++];
    *set = (struct slot_set){.gpu = gpu,
                             .bytes = bytes,
                             .offset = calloc(count + 1, sizeof *set->offset),
                             .moves = calloc(expert_slots(model->d), sizeof *set->moves)};
    if (!slot_group_init(&set->group, &cache->policy, count) || !set->offset || !set->moves) return false;
    planned_slots(model, gpu, bytes, set->offset);
    qsort(set->offset, count, sizeof *set->offset, by_falling_offset);
    set->group.upload_cost = (float)miss_upload_cost(model->d, model->plan, layer, gpu);
    return true;
}

static bool add_sets(struct model *model) {
    struct vram_cache *cache = model->vram_cache;
    for (int layer = 0; layer < description_all_layers(model->d); layer++) {
        for (int e = 0; e < layer_experts(model->d, layer); e++)
            cache->policy.may_enter[expert_slot(model->d, layer, e)] =
                plan_cached_expert(model->plan, model->d, layer, e).may_be_cached;
        for (int gpu = 1; gpu < model->plan->devices; gpu++) {
            if (!layer_experts(model->d, layer) || !model->plan->device[gpu].expert_cache ||
                !expert_layer_uses(model->setup.experts, layer, gpu))
                continue;
            int64_t bytes = slot_bytes(model->d, layer);
            if (!find_set(cache, gpu, bytes) && !add_set(model, gpu, layer)) return false;
            find_set(cache, gpu, bytes)->group.takes_layer[layer] = true;
        }
    }
    return true;
}

bool vram_cache_create(struct model *model, struct error *error) {
    const struct plan *plan = model->plan;
    const struct routing *routing = &model->d->routing;
    int64_t bytes = 0;
    for (int gpu = 1; gpu < plan->devices; gpu++) bytes += plan->device[gpu].expert_cache;
    if (!model->setup.moves_experts || !bytes) return true;
    struct vram_cache *cache = model->vram_cache = calloc(1, sizeof *cache);
    if (!cache) return fail_memory(error);
    int layers = description_all_layers(model->d);
    cache->sets = calloc((size_t)layers * plan->devices, sizeof *cache->sets);
    cache->pairs = calloc(routing->experts, sizeof *cache->pairs);
    cache->batch_seconds =
        fmax(BATCH_SHARE * (double)plan->device[DEVICE_HOST].read_per_token / plan->rates.ram, MIN_BATCH_SECONDS);
    return (cache_policy_init(&cache->policy, layers, routing->experts, routing->top_k, model->setup.expert_counts) &&
            cache->sets && cache->pairs && add_sets(model)) ||
           fail_memory(error);
}

void vram_cache_destroy(struct model *model) {
    struct vram_cache *cache = model->vram_cache;
    if (!cache) return;
    for (struct slot_set *set = cache->sets; set < cache->sets + cache->set_count; set++) {
        slot_group_free(&set->group);
        free(set->offset);
        free(set->moves);
    }
    cache_policy_free(&cache->policy);
    free(cache->sets);
    free(cache->pairs);
    free(cache);
}

void vram_cache_start(struct model *model) {
    struct vram_cache *cache = model->vram_cache;
    for (int layer = 0; layer < description_all_layers(model->d); layer++)
        for (int e = 0; e < layer_experts(model->d, layer); e++) {
            struct cached_expert planned = plan_cached_expert(model->plan, model->d, layer, e);
            if (planned.gpu == DEVICE_HOST || expert_lookup(model->setup.experts, layer, e)->gpu != planned.gpu)
                continue;
            struct slot_set *set = find_set(cache, planned.gpu, slot_bytes(model->d, layer));
            const int64_t *slot =
                bsearch(&planned.offset, set->offset, set->group.count, sizeof *slot, by_falling_offset);
            cache_policy_put(&cache->policy, &set->group, (int)(slot - set->offset),
                             (int32_t)expert_slot(model->d, layer, e));
        }
}

static int64_t weight_offset(const struct model *model, const struct slot_set *set, int slot) {
    return pool_offset(&model->plan->device[set->gpu]) + set->offset[slot];
}

static void drop(struct model *model, int32_t expert) {
    if (expert != UNCACHED) expert_table_drop_gpu_copy(model->setup.experts, expert);
}

static void enter(struct model *model, const struct slot_set *set, const struct slot_move *move) {
    expert_table_add_gpu_copy(model->setup.experts, move->expert, set->gpu, weight_offset(model, set, move->slot),
                              false);
}

static char *slot_address(const struct model *model, const struct slot_set *set, int slot) {
    return model->gpu->pool_memory(model->backend[set->gpu]) + set->offset[slot];
}

static void copy_to_slot(const struct model *model, const struct slot_set *set, const char *from, int slot) {
    struct backend *backend = model->backend[set->gpu];
    backend->operations->copy_bytes(backend, from, slot_address(model, set, slot), set->bytes);
}

void vram_cache_queue_uploads(struct model *model, int gpu) {
    struct vram_cache *cache = model->vram_cache;
    if (cache->state[gpu] != UPLOADS_CHOSEN) return;
    int experts = cache->policy.experts;
    FOR_EACH_SET(set, cache, gpu) {
        for (const struct slot_move *move = set->moves; move < set->moves + set->uploads; move++)
            model->gpu->slots->upload(model->backend[gpu], move->expert / experts, move->expert % experts,
                                      weight_offset(model, set, move->slot));
        model->setup.experts->statistics.uploads += set->uploads;
    }
    model->gpu->slots->end_uploads(model->backend[gpu]);
    cache->state[gpu] = UPLOADS_QUEUED;
}

static void enter_uploads(struct model *model, int gpu) {
    FOR_EACH_SET(set, model->vram_cache, gpu) {
        for (int i = 0; i < set->uploads; i++) enter(model, set, &set->moves[i]);
        set->uploads = 0;
    }
    model->vram_cache->state[gpu] = UPLOADS_NONE;
}

void vram_cache_finish_uploads(struct model *model, int gpu) {
    if (model->vram_cache->state[gpu] == UPLOADS_NONE) return;
    vram_cache_queue_uploads(model, gpu);
    model->gpu->slots->await_uploads(model->backend[gpu]);
    enter_uploads(model, gpu);
}

/* Each set has a part of the batch by its size. */
static void choose_uploads(struct model *model, int gpu) {
    struct vram_cache *cache = model->vram_cache;
    double part =
        cache->batch_seconds * model->plan->rates.gpu[gpu].link / (double)model->plan->device[gpu].expert_cache;
    FOR_EACH_SET(set, cache, gpu) {
        int max_moves = (int)ceil(fmin(part, 1) * set->group.count);
        set->uploads = cache_policy_admit(&cache->policy, &set->group, max_moves, set->moves);
        for (int i = 0; i < set->uploads; i++) drop(model, set->moves[i].evicted);
        if (set->uploads) cache->state[gpu] = UPLOADS_CHOSEN;
    }
}

void vram_cache_rank(struct model *model) {
    struct vram_cache *cache = model->vram_cache;
    if (atomic_exchange(&cache->ranked, true)) return;
    for (struct slot_set *set = cache->sets; set < cache->sets + cache->set_count; set++)
        cache_policy_rank(&cache->policy, &set->group);
}

void vram_cache_advance(struct model *model, bool may_upload) {
    const enum upload_state *state = model->vram_cache->state;
    for (int gpu = 1; gpu < model->plan->devices; gpu++) {
        if (state[gpu] == UPLOADS_QUEUED && model->gpu->slots->uploads_are_done(model->backend[gpu]))
            enter_uploads(model, gpu);
        if (state[gpu] != UPLOADS_NONE || !may_upload) continue;
        vram_cache_rank(model);
        choose_uploads(model, gpu);
    }
    model->vram_cache->ranked = false;
}

/* The experts worth keeping move within VRAM, which is some 30 times as fast as the link. */
static void close_slots(struct model *model, struct slot_set *set, int open) {
    struct cache_policy *policy = &model->vram_cache->policy;
    int before = set->group.open;
    vram_cache_finish_uploads(model, set->gpu);
    int count = cache_policy_resize(policy, &set->group, open, set->moves);
    for (const struct slot_move *move = set->moves; move < set->moves + count; move++) {
        copy_to_slot(model, set, slot_address(model, set, move->from), move->slot);
        drop(model, move->evicted);
        drop(model, move->expert);
        enter(model, set, move);
    }
    for (int slot = open; slot < before; slot++) drop(model, cache_policy_put(policy, &set->group, slot, UNCACHED));
}

void vram_cache_resize(struct model *model, int gpu, int64_t first_slot) {
    FOR_EACH_SET(set, model->vram_cache, gpu) {
        int open = set->group.open;
        while (open && set->offset[open - 1] < first_slot) open--;
        while (open < set->group.count && set->offset[open] >= first_slot) open++;
        if (open != set->group.open) model->vram_cache->ranked = false;
        if (open < set->group.open) close_slots(model, set, open);
        set->group.open = open;
    }
}

void vram_cache_note_pairs(const struct pass *pass, int layer, const float *pairs) {
    cache_policy_note(&pass->model->vram_cache->policy, layer, pairs, pass->rows);
    pass->model->vram_cache->ranked = false;
}

void vram_cache_note_rows(const struct pass *pass, int layer) {
    const struct routing *routing = &pass->d->routing;
    float *pairs = memset(pass->model->vram_cache->pairs, 0, routing->experts * sizeof *pairs);
    for (int pair = 0; pair < pass->rows * routing->top_k; pair++) pairs[pair_expert(pass, pair)]++;
    vram_cache_note_pairs(pass, layer, pairs);
}

/* The layer's cached experts have run for every chunk, and no other layer's slot is touched, so the pass goes on with
 * the table as it is. A slot may change hands again in the layer's next round. */
void vram_cache_keep_streamed(const struct pass *pass, const struct streamed_round *round) {
    struct vram_cache *cache = pass->model->vram_cache;
    struct slot_set *set = find_set(cache, pass->self, slot_bytes(pass->d, round->layer));
    if (!set) return;
    struct slot_move *moves = set->moves + set->kept;
    int count = cache_policy_offer(&cache->policy, &set->group, round->layer, round->experts, round->count, moves);
    for (int i = 0; i < count; i++)
        copy_to_slot(pass->model, set, round->slots + moves[i].from * set->bytes, moves[i].slot);
    set->kept += count;
}

void vram_cache_commit(struct model *model) {
    struct vram_cache *cache = model->vram_cache;
    for (struct slot_set *set = cache->sets; set < cache->sets + cache->set_count; set++) {
        for (int i = 0; i < set->kept; i++) {
            drop(model, set->moves[i].evicted);
            enter(model, set, &set->moves[i]);
        }
        model->setup.experts->statistics.kept += set->kept;
        set->kept = 0;
    }
}
