/* Chooses the experts to stream, and takes each GPU through its rounds. */
#include "daemon/model/expert_streaming.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/model/moe.h"
#include "daemon/model/vram_cache.h"
#include "daemon/model/vram_pool.h"
#include "daemon/placement/roles.h"
#include "kernels/formats/panel.h"

/* Experts that are chosen after the router come in so many rounds, where a pass borrows memory for itself. */
enum { LATE_ROUNDS = 4 };

/* In a pass, only its device's thread uses it. The host's has only the choice after the router. */
struct streamer {
    char *memory; /* NULL without a loan */
    int64_t half_bytes;

    struct streamed_round round[2];
    int copied[2];              /* of each one's experts, the copies that are queued */
    int head, open;             /* the half that runs next, and how many from there on have a round of this pass */
    int next_layer, next_index; /* where the next round starts, among that layer's streamed experts */
    int computed;               /* of the current layer's streamed experts, for all chunks */

    int settled_layer, settled_count; /* the latest choice after a router */
    int32_t *settled;                 /* [experts]: that layer's candidates, with the streamed ones first */
    float *settled_pairs;             /* [experts] */
};

struct streaming {
    struct streamer device[MAX_DEVICES];
    struct layer_streaming *layer; /* [layers] */
    int end_layer;
    bool has_loan;
    bool *is_streamed; /* [experts], the host's scratch */
    void *memory;
};

static int64_t lay_out(const struct model *model, struct streaming *s) {
    struct arena arena = {.base = s->memory};
    int64_t experts = model->d->routing.experts;
    s->layer = arena_take(&arena, model->d->layers * (int64_t)sizeof *s->layer);
    s->is_streamed = arena_take(&arena, experts);
    for (int layer = 0; layer < model->d->layers; layer++) {
        int32_t *candidates = take_words(&arena, experts);
        if (s->layer) s->layer[layer].candidates = candidates;
    }
    for (struct streamer *own = s->device; own < s->device + model->plan->devices; own++) {
        for (int half = 0; half < 2; half++) own->round[half].experts = take_words(&arena, experts);
        own->settled = take_words(&arena, experts);
        own->settled_pairs = take_words(&arena, experts);
    }
    return arena.used;
}

bool streaming_take_memory(struct model *model, struct error *error) {
    struct streaming *s = model->streaming = calloc(1, sizeof *s);
    if (!s || !(s->memory = calloc(lay_out(model, s), 1))) return fail_memory(error);
    lay_out(model, s);
    return true;
}

void streaming_free_memory(struct model *model) {
    if (model->streaming) free(model->streaming->memory);
    free(model->streaming);
}

static int64_t slot_bytes(const struct description *d, int layer) {
    return expert_gpu_bytes(d, layer, EXPERT_WEIGHTS);
}

/* Without a loan, as if there were room for everything. */
static void split_layer(struct model *model, const struct streamed_pass *shape, int layer) {
    const struct streaming *s = model->streaming;
    struct layer_streaming *l = &s->layer[layer];
    struct split_problem *p = &l->problem;
    int gpu = model->plan->layer[layer].prefill, experts = layer_experts(model->d, layer);
    *p = (struct split_problem){model->d, model->plan, layer, .chunks = shape->chunks, .depth = shape->depth};
    p->tokens = layer + 1 == shape->end_layer ? shape->last_tokens : shape->tokens;
    l->split = (struct expert_split){0};
    l->devices = 0;
    if (gpu == DEVICE_HOST || !experts || p->tokens < MIN_STREAMING_TOKENS) return;
    for (int expert = 0; expert < experts; expert++) {
        const struct expert_copies *copies = expert_lookup(model->setup.experts, layer, expert);
        if (expert_runs_from_store(copies))
            l->candidates[p->candidates++] = expert;
        else
            l->devices |= 1U << copies->gpu;
        p->resident += copies->gpu == gpu;
    }
    p->slots =
        2 * (int)(s->has_loan ? min64(s->device[gpu].half_bytes / slot_bytes(model->d, layer), experts) : experts);
    if (!p->slots) return;
    p->gpu = gpu;
    p->turn = expert_split_turn(model->d, model->plan, gpu);
    p->uses_host = l->devices & 1U << DEVICE_HOST || model->plan->layer[layer].feed_forward == DEVICE_HOST;
    l->split = expert_split_plan(p);
    if (l->split.early < p->candidates) l->devices |= 1U << DEVICE_HOST;
    if (l->split.early || streaming_settles(l)) l->devices |= 1U << gpu;
}

/* A loan drops cached experts, which are then streamed too. This allows for twice the layer's share of those, and for
 * an eighth of its own more, since some layers lose more than others. */
static int64_t wanted_half(const struct layer_streaming *l, int64_t rows_bytes) {
    const struct split_problem *p = &l->problem;
    int64_t slot = slot_bytes(p->d, p->layer), cached = max64(p->plan->device[p->gpu].expert_cache, 1);
    int64_t experts = max64(l->split.early, ceil_div(l->split.count - l->split.early, LATE_ROUNDS));
    int64_t dropped = ceil_div(p->resident * (2 * (rows_bytes + 2 * experts * slot) + cached / 8), cached);
    if (p->chunks > 1) experts += min64(dropped, p->resident);
    return max64(experts, 1) * slot;
}

bool streaming_borrow(struct model *model, const struct streamed_pass *shape, const int64_t *rows_bytes, char **rows,
                      struct error *error) {
    struct streaming *s = model->streaming;
    int64_t half[MAX_DEVICES] = {0};
    for (int layer = shape->first_layer; layer < shape->end_layer; layer++) {
        split_layer(model, shape, layer);
        int gpu = s->layer[layer].problem.gpu;
        if (gpu != DEVICE_HOST)
            half[gpu] = max64(half[gpu], wanted_half(&s->layer[layer], rows_bytes ? rows_bytes[gpu] : 0));
    }
    s->has_loan = true;
    for (int gpu = 1; gpu < model->plan->devices; gpu++) {
        struct streamer *own = &s->device[gpu];
        int64_t before = rows_bytes ? rows_bytes[gpu] : 0;
        struct vram_loan loan;
        if (!before && !half[gpu]) continue;
        if (!vram_pool_borrow(model, gpu, before + 2 * half[gpu], &loan, error)) return false;
        if (rows) rows[gpu] = loan.memory;
        own->memory = loan.memory + before;
        own->half_bytes = (loan.bytes - before) / 2 / PANEL_ALIGNMENT * PANEL_ALIGNMENT;
    }
    return true;
}

bool streaming_has_loan(const struct model *model) {
    return model->streaming->has_loan;
}

void streaming_plan(struct model *model, const struct streamed_pass *shape) {
    struct streaming *s = model->streaming;
    /* The split follows the expert table, which settling may still change on a GPU that has no loan. */
    pass_settle(model);
    for (int layer = 0; layer < model->d->layers; layer++) s->layer[layer].problem.gpu = DEVICE_HOST;
    for (int layer = shape->first_layer; layer < shape->end_layer; layer++) split_layer(model, shape, layer);
    s->end_layer = shape->end_layer;
    for (struct streamer *own = s->device; own < s->device + model->plan->devices; own++) {
        own->open = own->next_index = own->computed = 0;
        own->next_layer = shape->first_layer;
        own->settled_layer = -1;
    }
}

void streaming_give_back(struct model *model) {
    struct streaming *s = model->streaming;
    for (int gpu = 1; gpu < model->plan->devices; gpu++) {
        struct streamer *own = &s->device[gpu];
        if (!own->memory) continue;
        if (own->copied[0] || own->copied[1]) model->gpu->streaming->finish_copies(model->backend[gpu]);
        vram_pool_give_back(model, gpu);
        own->memory = NULL;
        own->half_bytes = own->copied[0] = own->copied[1] = 0;
    }
    s->has_loan = false;
}

const struct layer_streaming *streaming_of(const struct pass *pass, int layer) {
    if (!pass->streams) return NULL;
    const struct layer_streaming *l = &pass->model->streaming->layer[layer];
    return l->problem.gpu == DEVICE_HOST ? NULL : l;
}

bool streaming_settles(const struct layer_streaming *l) {
    return l->problem.chunks == 1 && l->split.early < l->problem.candidates;
}

bool streaming_has_rounds(const struct layer_streaming *l) {
    return l->split.early > l->problem.slots / 2;
}

static struct streamer *own_streamer(const struct pass *pass) {
    return &pass->model->streaming->device[pass->self];
}

static bool is_settled(const struct streamer *own, const struct layer_streaming *l) {
    return !streaming_settles(l) || own->settled_layer == l->problem.layer;
}

/* The layer's experts that are known to be streamed. */
static const int32_t *streamed_experts(const struct streamer *own, const struct layer_streaming *l, int *count) {
    bool late = own->settled_layer == l->problem.layer;
    *count = late ? own->settled_count : l->split.early;
    return late ? own->settled : l->candidates;
}

/* Gives a free half the next round. False if none is known yet. */
static bool open_round(const struct pass *pass, struct streamer *own) {
    const struct streaming *s = pass->model->streaming;
    for (; own->next_layer < s->end_layer; own->next_layer++, own->next_index = 0) {
        const struct layer_streaming *l = &s->layer[own->next_layer];
        if (l->problem.gpu != pass->self) continue;
        int known, half = (own->head + own->open) % 2;
        const int32_t *experts = streamed_experts(own, l, &known) + own->next_index;
        int left = known - own->next_index;
        if (!left && is_settled(own, l)) continue;
        if (!left) return false;
        int count = (int)ceil_div(left, ceil_div(left, l->problem.slots / 2));
        struct streamed_round *round = &own->round[half];
        if (round->layer != own->next_layer || round->count != count ||
            memcmp(round->experts, experts, count * sizeof *experts) != 0)
            own->copied[half] = 0;
        *round =
            (struct streamed_round){own->next_layer, half, count, round->experts, own->memory + half * own->half_bytes};
        memcpy(round->experts, experts, count * sizeof *experts);
        own->next_index += count;
        own->open++;
        return true;
    }
    return false;
}

/* Queues up to so many of a half's copies, and returns their number. */
static int copy_experts(const struct pass *pass, struct streamer *own, int half, int max_count) {
    int first = own->copied[half], count = (int)min64(own->round[half].count - first, max_count);
    if (count) pass->model->gpu->streaming->copy_round(own_backend(pass), &own->round[half], first, first + count);
    own->copied[half] += count;
    return count;
}

void streaming_queue_copies(struct pass *pass, int parts) {
    if (!pass->streams || pass->self == DEVICE_HOST || pass->stopped) return;
    struct streamer *own = own_streamer(pass);
    while (own->open < 2 && open_round(pass, own)) continue;
    int waiting = 0;
    for (int i = 0, half = own->head; i < own->open; i++, half ^= 1)
        waiting += own->round[half].count - own->copied[half];
    int quota = (int)ceil_div(waiting, parts);
    for (int i = 0; i < own->open; i++) quota -= copy_experts(pass, own, own->head ^ i, quota);
}

static int by_falling_pairs(const void *a, const void *b, void *context) {
    const float *pairs = context;
    int32_t first = *(const int32_t *)a, second = *(const int32_t *)b;
    return pairs[first] == pairs[second] ? first - second : pairs[first] < pairs[second] ? 1 : -1;
}

void streaming_settle(struct pass *pass, int layer, const float *pairs) {
    struct streamer *own = own_streamer(pass);
    const struct layer_streaming *l = streaming_of(pass, layer);
    int count = l->problem.candidates, early = l->split.early;
    memcpy(own->settled, l->candidates, count * sizeof *own->settled);
    qsort_r(own->settled + early, count - early, sizeof *own->settled, by_falling_pairs, (void *)pairs);
    for (int i = 0; i < count; i++) own->settled_pairs[i] = pairs[own->settled[i]];
    own->settled_count = expert_split_settle(&l->problem, own->settled_pairs, early).count;
    own->settled_layer = layer;
}

void streaming_mark_pairs(struct pass *pass, int layer, bool *cpu_pairs) {
    bool *is_streamed = pass->model->streaming->is_streamed;
    int count;
    const int32_t *experts = streamed_experts(own_streamer(pass), streaming_of(pass, layer), &count);
    memset(is_streamed, 0, pass->d->routing.experts);
    for (int i = 0; i < count; i++) is_streamed[experts[i]] = true;
    for (int pair = 0; pair < pass->rows * pass->d->routing.top_k; pair++)
        cpu_pairs[pair] = !is_streamed[pair_expert(pass, pair)];
}

/* The half with the layer's next round. Where two layers go through the chunks together, each has one. */
static int half_of(const struct streamer *own, int layer) {
    return own->head ^ (own->round[own->head].layer != layer);
}

/* How many of the layer's streamed experts have yet to run. If any, the first of them are in half_of it. */
static int experts_left(const struct pass *pass, struct streamer *own, int layer) {
    int count;
    streamed_experts(own, streaming_of(pass, layer), &count);
    while (count && own->open < 2 && open_round(pass, own)) continue;
    return count - own->computed;
}

bool streaming_round_follows(struct pass *pass, int layer) {
    struct streamer *own = own_streamer(pass);
    int left = experts_left(pass, own, layer);
    return left && left > own->round[half_of(own, layer)].count;
}

void streaming_run_round(struct pass *pass, const struct feed_forward *job, const float *pairs, int chunks_left) {
    const struct gpu_streaming *gpu = pass->model->gpu->streaming;
    struct streamer *own = own_streamer(pass);
    bool caches = pass->model->vram_cache;
    if (caches && !own->computed) vram_cache_note_pairs(pass, job->layer, pairs);
    int left = experts_left(pass, own, job->layer);
    if (!left) return;
    const struct streamed_round *round = &own->round[half_of(own, job->layer)];
    copy_experts(pass, own, round->half, INT_MAX);
    gpu->run_round(own_backend(pass), round, job, pairs);
    if (chunks_left == 1 && caches) vram_cache_keep_streamed(pass, round);
    if (chunks_left == 1) gpu->release_round(own_backend(pass), round);
    streaming_queue_copies(pass, chunks_left);
    if (chunks_left > 1) return;
    own->computed = left == round->count ? 0 : own->computed + round->count;
    own->copied[own->head] = 0;
    own->head ^= 1;
    own->open--;
}
