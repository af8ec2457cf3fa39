/* Lays out a long pass's rows, and chooses its length. On a GPU they are borrowed from the pool while it runs. */
#include "daemon/placement/long_pass.h"

#include "daemon/placement/expert_split.h"
#include "daemon/placement/layout.h"
#include "daemon/placement/planner.h"
#include "kernels/cuda/types.h"

/* Rounds of streamed experts keep at least this part of what a GPU can lend, up to two layers' worth. */
enum { STAGING_PARTS = 4 };

/* For a device that owns layers, or helps with another's streamed experts, or both. Only where experts are streamed
 * are a chunk's routed rows read after the next chunk has begun: by those experts, or by the side stream that sends
 * them. */
static void take_rows(struct arena *arena, const struct description *d, const struct capacity *capacity, bool owns,
                      bool helps, bool streams, int64_t tokens, struct activations *a) {
    struct extents x = workspace_extents(d, capacity);
    if (streams && (owns || helps)) a->moe.routed = take_words(arena, tokens * x.routed_stride);
    if (owns || helps) a->hidden = take_words(arena, tokens * d->hidden);
    if (!owns) return;
    if (LARGEST(d, l->of[W_POST_FFN_NORM] != NULL)) a->moe.partial = take_words(arena, tokens * d->hidden);
    if (LARGEST(d, l->of[W_POST_MLP_NORM] != NULL)) a->moe.mlp_output = take_words(arena, tokens * d->hidden);
    workspace_take_streams(arena, d, tokens, a);
    if (x.handoff[HANDOFF_SELECTION]) a->mixer.selected = take_words(arena, tokens * x.handoff[HANDOFF_SELECTION]);
    a->features = take_words(arena, tokens * x.handoff[HANDOFF_FEATURES]);
    a->tap_squares = take_words(arena, tokens * x.handoff[HANDOFF_TAP_SQUARES]);
    a->mixer.candidates = take_words(arena, tokens * x.handoff[HANDOFF_CANDIDATES]);
    a->mixer.new_entries = take_words(arena, tokens * x.handoff[HANDOFF_ENTRIES]);
}

static void take_step(struct arena *arena, const struct description *d, const struct capacity *capacity, int64_t tokens,
                      struct activations *a) {
    struct extents x = workspace_extents(d, capacity);
    a->step = arena_take(arena, workspace_step_bytes(d, &x, tokens));
}

void long_pass_take_rows(struct arena *arena, const struct description *d, const struct plan *plan, int device,
                         int64_t tokens, struct activations *a) {
    bool owns = false, helps = false, streams = device == DEVICE_HOST;
    for (const struct layer_plan *place = plan->layer; place < plan->layer + d->layers; place++) {
        owns |= place->attention == device || place->feed_forward == device;
        streams |= place->prefill == device || (place->prefill != DEVICE_HOST && place->feed_forward == device);
        helps |= device != DEVICE_HOST && place->prefill == device && place->feed_forward != device;
    }
    take_rows(arena, d, &plan->capacity, owns, helps, streams, tokens, a);
    if (owns && device != DEVICE_HOST) take_step(arena, d, &plan->capacity, tokens, a);
}

static int64_t max_chunks(const struct capacity *capacity) {
    return min64(ceil_div(min64(capacity->context, MAX_LONG_PASS_TOKENS), capacity->chunk), MAX_LONG_PASS_CHUNKS);
}

int64_t long_pass_max_rows_bytes(const struct description *d, const struct capacity *capacity) {
    struct arena arena = {0};
    take_rows(&arena, d, capacity, true, true, true, capacity->chunk, &(struct activations){0});
    take_step(&arena, d, capacity, capacity->chunk, &(struct activations){0});
    return max_chunks(capacity) * arena.used;
}

int64_t long_pass_rows_bytes(const struct description *d, const struct plan *plan, int device, int64_t tokens) {
    struct arena arena = {0};
    long_pass_take_rows(&arena, d, plan, device, tokens, &(struct activations){0});
    return arena.used;
}

/* A chunk's mailboxes, its step and any rows. */
static int64_t chunk_host_bytes(const struct description *d, const struct plan *plan) {
    const struct capacity *capacity = &plan->capacity;
    struct extents x = workspace_extents(d, capacity);
    int64_t ngram_words = d->ngram ? d->ngram->layer_count * ngram_width(d->ngram) : 0;
    int64_t mailboxes = workspace_mailbox_bytes(d, capacity, plan->devices - 1) + 4 * ngram_words * capacity->chunk;
    return (plan->devices > 1 ? mailboxes : 0) + workspace_step_bytes(d, &x, capacity->chunk) +
           long_pass_rows_bytes(d, plan, DEVICE_HOST, capacity->chunk);
}

static int64_t chunks_on_gpu(const struct description *d, const struct plan *plan, int gpu) {
    int64_t rows = long_pass_rows_bytes(d, plan, gpu, plan->capacity.chunk), room = plan_lendable_bytes(plan, gpu);
    int64_t staging = 0;
    for (int layer = 0; layer < d->layers; layer++) {
        int64_t two = plan->layer[layer].prefill == gpu ? 2 * layout_part_bytes(d, layer, PART_EXPERTS) : 0;
        staging = max64(staging, max64(two, min64(room / STAGING_PARTS, two * d->routing.experts)));
    }
    return rows ? (room - staging) / rows : INT64_MAX;
}

static int64_t chunks_on_gpus(const struct description *d, const struct plan *plan) {
    int64_t chunks = max_chunks(&plan->capacity);
    for (int gpu = 1; gpu < plan->devices && plan_streams(plan); gpu++)
        chunks = min64(chunks, chunks_on_gpu(d, plan, gpu));
    return chunks;
}

int long_pass_tokens_in_vram(const struct description *d, const struct plan *plan) {
    return (int)max64(chunks_on_gpus(d, plan), 0) * plan->capacity.chunk;
}

/* Whether several GPUs have layers, and none of them waits for experts on the host. */
static bool is_pipeline(const struct description *d, const struct plan *plan) {
    for (int holder = 0; holder < HOLDERS; holder++)
        if (plan->holder[holder].experts) return false;
    unsigned gpus = 0;
    for (int layer = 0; layer < d->layers; layer++) {
        if (plan->layer[layer].attention == DEVICE_HOST || plan->layer[layer].feed_forward == DEVICE_HOST) return false;
        gpus |= 1U << plan->layer[layer].attention;
    }
    return gpus & (gpus - 1);
}

/* Whether several GPUs take turns at streaming, each about as often as the others. */
static bool take_equal_turns(const struct description *d, const struct plan *plan) {
    int first = plan->layer[d->layers - 1].prefill, turn = first ? expert_split_turn(d, plan, first) : 1;
    for (int gpu = 1; gpu < plan->devices; gpu++)
        if (plan->device[gpu].staging && expert_split_turn(d, plan, gpu) != turn) return false;
    return turn > 1;
}

/* It takes at most half of the RAM that is spare. Smaller chunks would run on the kernels for decode. */
void long_pass_plan(const struct description *d, int64_t host_memory, int64_t max_pinned, struct plan *plan) {
    struct capacity *capacity = &plan->capacity;
    struct device_plan *host = &plan->device[DEVICE_HOST];
    bool alone = plan->devices == 1;
    if (!(alone || plan_streams(plan) || is_pipeline(d, plan)) || capacity->chunk < 2 * GPU_FEW_TOKENS) return;
    int64_t tokens = min64(capacity->context, MAX_LONG_PASS_TOKENS), each = chunk_host_bytes(d, plan);
    int64_t chunks = min64(alone ? 1 : chunks_on_gpus(d, plan), (host_memory - device_total(host)) / 2 / each);
    if (max_pinned) chunks = min64(chunks, (max_pinned - plan_pinned_kv_bytes(plan)) / each);
    if (chunks <= 0) return;
    capacity->long_pass = (int)min64(tokens, chunks * capacity->chunk);
    capacity->min_chunks = take_equal_turns(d, plan) ? (int)ceil_div(capacity->long_pass, capacity->chunk) : 0;
    host->workspace += chunks * each;
    host->supply += min64(chunks * each, host_memory - host->supply);
}
