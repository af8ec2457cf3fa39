/* Chooses the context length, prefill chunk, KV cache size and recurrent states where the options leave them open, and
 * finishes the plan. */
#include "daemon/placement/planner.h"

#include <inttypes.h>
#include <math.h>
#include <sys/param.h>

#include "daemon/placement/candidate.h"
#include "daemon/placement/estimate.h"
#include "daemon/placement/long_pass.h"
#include "daemon/placement/ngram.h"
#include "daemon/placement/workspace.h"
#include "proto/support/size.h"

enum {
    BASE_CONTEXT =
        32768, /* a default context is planned first at this size, even where that pushes experts off a GPU */
    MAX_DEFAULT_CONTEXT = 262144, /* and then grows, where memory is spare */
    /* The least that a default falls to so that every dense weight is on a GPU, none is on disk, or MTP stays. */
    CONTEXT_FOR_SPEED = 8192,
    MIN_CONTEXT = 1024, /* the least that it falls to so that the model fits at all */
    DEFAULT_SEQUENCES = 64,
    /* They fall as far as this, so that their sliding windows, which never leave VRAM, take one part in so many. */
    MIN_WINDOW_SEQUENCES = 8,
    WINDOW_PARTS = 8,
    MIN_STATES = 8, /* by default; where memory allows, there are so many beyond what the sequences take */
    MIN_CHUNK = 64,
    CPU_CHUNK = 512,
    GPU_CHUNK = 2048,
    DISK_CHUNK = 2048,      /* an expert is read once for each chunk */
    STREAMING_CHUNK = 4096, /* a streamed expert crosses the bus once for each chunk */
    CACHE_CONTEXTS = 4,     /* a default KV cache grows to this many contexts, */
    CACHE_TOKENS = 65536,   /* or to this many tokens if that is more, but to no more than all sequences can fill */
    MAX_PINNED_GIB = 32,    /* nor past this much pinned RAM, which takes time at every start */
    CONTEXT_STEP = 16384,
    CACHE_PARTS = 16,    /* a larger KV cache pushes at most 1/16 of their weights off the GPUs */
    CONTEXT_PARTS = 100, /* a longer context adds at most 1/100 to the experts that decode reads from RAM */
    /* What agents need. Past this, a context leaves a quarter of what VRAM holds. Up to it, a model that is built for
       long contexts has the next two in their place. */
    LONG_CONTEXT = 131072,
    LONG_CACHE_PARTS = 2,
    LONG_CONTEXT_PARTS = 12,
    MAX_PAGES = 1 << 24,
};

/* Of a long prompt's speed. A larger workspace or KV cache can leave a small GPU too little for a long pass's rows. */
static const double MIN_PREFILL_KEPT = 0.9;

int planner_base_context(const struct description *description) {
    return (int)MIN(description->context, BASE_CONTEXT);
}

static int pages_for(int64_t tokens) {
    return (int)howmany(tokens, PAGE_TOKENS);
}

static int max_sequences(const struct problem *problem, int chunk) {
    return MIN(problem->options->sequences ? problem->options->sequences : DEFAULT_SEQUENCES, chunk);
}

static struct capacity with_states(const struct problem *problem, struct capacity capacity, int states) {
    capacity.states = states;
    capacity.sequences = MIN(max_sequences(problem, capacity.chunk), states / 2);
    return capacity;
}

static int sequences_for_windows(const struct problem *problem, struct capacity capacity) {
    const struct description *d = problem->description;
    int64_t room = 0;
    for (int g = 0; g < problem->gpus; g++) room += problem->gpu[g].supply - problem->gpu[g].overhead;
    for (; capacity.sequences >= 2 * MIN_WINDOW_SEQUENCES; capacity.sequences /= 2) {
        if (!problem->options->cache_tokens)
            capacity.pages = (int)MIN((int64_t)capacity.sequences * pages_for(capacity.context), MAX_PAGES);
        int64_t windows = 0;
        for (int layer = 0; layer < description_all_layers(d); layer++)
            windows += workspace_cache_bytes(d, &capacity, layer, false, 0);
        if (windows <= room / WINDOW_PARTS) break;
    }
    return capacity.sequences;
}

static struct capacity capacity_for(const struct problem *problem, int context, int chunk) {
    const struct placement_options *options = problem->options;
    struct capacity capacity = {
        .context = context,
        .pages = pages_for(options->cache_tokens ? options->cache_tokens : context),
        .chunk = chunk,
        .sequences = max_sequences(problem, chunk),
        .window = description_window(problem->description),
        .drafter_window = description_drafter_window(problem->description),
        .cache_type = options->cache_type,
        .has_gpus = problem->gpus > 0,
    };
    if (capacity.window && capacity.has_gpus && !options->sequences)
        capacity.sequences = sequences_for_windows(problem, capacity);
    if (!description_has_state(problem->description)) return capacity;
    int min = MAX(MIN_STATES, options->sequences ? 2 * capacity.sequences : 0);
    return with_states(problem, capacity, options->states ? options->states : min);
}

static int64_t gpu_weights(const struct plan *plan) {
    int64_t bytes = 0;
    for (int device = 1; device < plan->devices; device++)
        bytes += plan->device[device].weights + plan->device[device].expert_cache;
    return bytes;
}

/* The CPU's chunk, or less where its workspace would take over a third of the largest GPU. */
static int base_chunk(const struct problem *problem, int context) {
    if (problem->options->chunk) return problem->options->chunk;
    int64_t room = 0;
    for (int g = 0; g < problem->gpus; g++) room = MAX(room, problem->gpu[g].supply - problem->gpu[g].overhead);
    int chunk = CPU_CHUNK;
    for (; problem->gpus && chunk > MIN_CHUNK; chunk /= 2) {
        struct capacity capacity = capacity_for(problem, context, chunk);
        if (problem->backends->gpu_workspace_bytes(problem->description, &capacity) <= room / 3) break;
    }
    return chunk;
}

static bool fit_context(struct candidate *candidate, int context) {
    const struct placement_options *options = candidate->problem->options;
    int chunk = base_chunk(candidate->problem, context);
    while (!candidate_fit(candidate, capacity_for(candidate->problem, context, chunk))) {
        if (options->chunk || chunk <= 2 * MIN_CHUNK) return false;
        chunk /= 2;
    }
    return true;
}

/* Leaves the candidate filled for the context that it chose, or for the last one that it tried. */
static bool choose_context(struct candidate *candidate) {
    const struct placement_options *options = candidate->problem->options;
    if (options->context) return fit_context(candidate, options->context);
    int context = planner_base_context(candidate->problem->description);
    if (options->cache_tokens) return fit_context(candidate, (int)MIN(context, options->cache_tokens));
    bool has_fallback = candidate->problem->may_drop_mtp || (options->offload_disk && !candidate->offloading);
    int min = has_fallback ? CONTEXT_FOR_SPEED : MIN_CONTEXT;
    while (!fit_context(candidate, context)) {
        if (context <= min) return false;
        context = MAX(context / 2, min);
    }
    if (!candidate->problem->gpus || !candidate->dense_on_host) return true;
    for (int less = context / 2; less >= CONTEXT_FOR_SPEED; less /= 2)
        if (fit_context(candidate, less) && !candidate->dense_on_host) return true;
    return fit_context(candidate, context);
}

/* What a larger chunk or KV cache must not make worse. */
struct baseline {
    struct capacity capacity;
    int devices;
    bool streams;
    bool all_on_gpus; /* with the whole KV cache, so that the host takes no part in a pass */
    int64_t dense_on_host, max_experts_on_host, gpu_weights;
    int64_t host_need, host_spare, off_memory;
    double prefill; /* a long prompt's tokens a second; 0 where that is no concern */
};

/* The bytes of experts that neither the store nor the expert cache has room for. */
static int64_t off_memory(const struct plan *plan) {
    return MAX(plan->holder[HOLDER_DISK].weights - plan->device[DEVICE_HOST].staging, 0);
}

static bool has_frames(const struct plan *plan) {
    for (int gpu = 1; gpu < plan->devices; gpu++)
        if (plan->device[gpu].frame_bytes) return true;
    return false;
}

/* The most tokens whose KV cache no GPU has to read from RAM. */
static int64_t tokens_in_vram(const struct plan *plan) {
    int64_t tokens = INT64_MAX;
    for (int gpu = 1; gpu < plan->devices; gpu++) tokens = MIN(tokens, plan_kv_tokens_in_vram(plan, gpu));
    return tokens;
}

/* Without the copies that the pools could do without. */
static int64_t host_need(const struct candidate *candidate) {
    return device_total(&candidate->plan.device[DEVICE_HOST]) - candidate->optional_ram;
}

static double streamed_prefill(const struct candidate *candidate) {
    if (!plan_streams(&candidate->plan)) return 0;
    struct plan plan = candidate->plan;
    plan.homes = candidate->homes;
    plan.capacity.long_pass = long_pass_tokens_in_vram(candidate->problem->description, &plan);
    return estimate_long_prompt(candidate->problem, &plan);
}

/* Free memory changes between two daemons, and a kept KV pool is lost if the next gives it another size. So defaults
 * follow from the memory that the first one found, as far as they still fit. */
static int64_t sizing_memory(const struct candidate *candidate) {
    return candidate->problem->sizing_memory ? candidate->problem->sizing_memory : candidate_host_memory(candidate);
}

static struct baseline baseline_of(const struct candidate *candidate) {
    const struct plan *plan = &candidate->plan;
    int64_t supply = candidate->problem->options->ram ? plan->device[DEVICE_HOST].supply : sizing_memory(candidate);
    return (struct baseline){
        .capacity = plan->capacity,
        .devices = plan->devices,
        .streams = plan_streams(plan),
        .all_on_gpus = !candidate->experts_on_host && !has_frames(plan),
        .dense_on_host = candidate->dense_on_host,
        .max_experts_on_host = candidate->experts_on_host ? INT64_MAX : 0,
        .gpu_weights = gpu_weights(plan),
        .host_need = host_need(candidate),
        .host_spare = supply - host_need(candidate),
        .off_memory = off_memory(plan),
        .prefill = streamed_prefill(candidate),
    };
}

/* Whether a larger capacity fits in half of the host's spare memory, and pushes off the GPUs only routed experts, at
 * most one part in `parts` of their weights, and none if the whole model was there. With a disk, no memory is
 * spare, and it may push off as small a part of what is off already. */
static bool affordable(struct candidate *candidate, const struct baseline *base, struct capacity capacity, int parts) {
    const struct plan *plan = &candidate->plan;
    return candidate_fit(candidate, capacity) && plan->devices == base->devices &&
           plan_streams(plan) == base->streams && candidate->dense_on_host <= base->dense_on_host &&
           candidate->experts_on_host <= base->max_experts_on_host && !(base->all_on_gpus && has_frames(plan)) &&
           base->gpu_weights - gpu_weights(plan) <= base->gpu_weights / parts &&
           (base->off_memory ? off_memory(plan) - base->off_memory <= base->off_memory / parts
                             : !off_memory(plan) && host_need(candidate) - base->host_need <= base->host_spare / 2) &&
           (base->prefill == 0 || streamed_prefill(candidate) >= MIN_PREFILL_KEPT * base->prefill);
}

static void grow_chunk(struct candidate *candidate) {
    struct baseline base = baseline_of(candidate);
    bool all_on_gpus = candidate->problem->gpus && !candidate->experts_on_host && !candidate->dense_on_host;
    int max = base.streams ? STREAMING_CHUNK : base.off_memory ? DISK_CHUNK : all_on_gpus ? GPU_CHUNK : 0;
    for (int chunk = max; chunk > base.capacity.chunk; chunk /= 2) {
        if (chunk / 2 >= base.capacity.context) continue;
        struct capacity capacity = capacity_for(candidate->problem, base.capacity.context, chunk);
        if (affordable(candidate, &base, capacity, chunk > GPU_CHUNK ? 8 : 4)) return;
    }
    candidate_fit(candidate, base.capacity);
}

static void grow_cache(struct candidate *candidate, const struct baseline *base) {
    struct capacity capacity = candidate->plan.capacity;
    int64_t min = capacity.pages, one = pages_for(capacity.context),
            max = MAX(one * CACHE_CONTEXTS, pages_for(CACHE_TOKENS));
    max = MIN(MIN(max, one * MAX(capacity.sequences, CACHE_CONTEXTS)), MAX_PAGES);
    /* In whole contexts, so that small changes in free memory seldom change the plan. */
    int64_t low = min / one, high = max / one;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        capacity.pages = (int)(middle * one);
        if (affordable(candidate, base, capacity, CACHE_PARTS) &&
            plan_pinned_kv_bytes(&candidate->plan) <= MAX_PINNED_GIB * GIB)
            low = middle;
        else
            high = middle - 1;
    }
    capacity.pages = (int)MAX(low * one, min);
    candidate_fit(candidate, capacity);
}

/* With linear attention in some layers and sparse attention in the rest, a token takes hardly longer at depth. */
static bool is_built_for_long_contexts(const struct description *d) {
    bool linear = false;
    for (const struct layer *layer = d->layer; layer < d->layer + d->layers; layer++) {
        if (!layer_is_recurrent(layer) && !layer->mixer.selects) return false;
        linear |= layer_is_recurrent(layer);
    }
    return linear;
}

/* The context may take all of the KV cache, which grows further only where that costs short conversations next to
 * nothing. The steps are large, so that small changes in free memory seldom change what clients have been told. */
static void grow_context(struct candidate *candidate, struct baseline base) {
    const struct problem *problem = candidate->problem;
    struct capacity before = candidate->plan.capacity, capacity = before;
    int max = (int)MIN(problem->description->context, MAX_DEFAULT_CONTEXT);
    if (problem->options->cache_tokens) max = (int)MIN(max, problem->options->cache_tokens);
    base.max_experts_on_host = candidate->experts_on_host + candidate->experts_on_host / CONTEXT_PARTS;
    base.prefill = 0; /* a slower prompt is better than a refused one */
    struct baseline generous = base;
    generous.max_experts_on_host = candidate->experts_on_host + candidate->experts_on_host / LONG_CONTEXT_PARTS;
    for (capacity.context = max; capacity.context > before.context;
         capacity.context = (capacity.context - 1) / CONTEXT_STEP * CONTEXT_STEP) {
        capacity.pages = MAX(before.pages, pages_for(capacity.context));
        bool spends =
            capacity.context <= LONG_CONTEXT && !base.off_memory && is_built_for_long_contexts(problem->description);
        if (!affordable(candidate, spends ? &generous : &base, capacity, spends ? LONG_CACHE_PARTS : CACHE_PARTS) ||
            (capacity.context > LONG_CONTEXT && capacity.context > tokens_in_vram(&candidate->plan) / 4 * 3))
            continue;
        base.prefill = streamed_prefill(candidate);
        if (!problem->options->cache_tokens) grow_cache(candidate, &base);
        return;
    }
    candidate_fit(candidate, before);
}

static void grow_states(struct candidate *candidate) {
    struct baseline base = baseline_of(candidate);
    int states = 2 * max_sequences(candidate->problem, base.capacity.chunk) + MIN_STATES;
    for (; states > base.capacity.states; states = states * 3 / 4)
        if (affordable(candidate, &base, with_states(candidate->problem, base.capacity, states), CACHE_PARTS)) return;
    candidate_fit(candidate, base.capacity);
}

/* Reading the KV cache from RAM slows every reply. So what a default one has beyond VRAM and one context only keeps
 * conversations between their turns. */
static void limit_running_pages(struct plan *plan) {
    if (has_frames(plan)) plan->capacity.running_pages = pages_for(MAX(tokens_in_vram(plan), plan->capacity.context));
}

/* Rows from disk cost little, so the table comes last, and takes at most half of the RAM that is still spare. */
static void place_ngram_table(const struct problem *problem, struct plan *plan) {
    struct device_plan *host = &plan->device[DEVICE_HOST];
    if (!problem->description->ngram || problem->options->ngram_table != NGRAM_AUTO || problem->offloading) return;
    int64_t bytes = ngram_table_bytes(problem->description->ngram);
    if (bytes <= (host->supply - device_total(host)) / 2) host->ngram_table = bytes;
}

static void blame_ngram_table(const struct plan *plan, struct error *error) {
    struct error cause = *error;
    if (plan->device[DEVICE_HOST].ngram_table)
        error_set(error, "%s; without --ngram-table ram, the n-gram table's %s stay on disk", cause.message,
                  size_format(plan->device[DEVICE_HOST].ngram_table).text);
}

/* The weights that decoding one token reads, without drafts. Experts count by how often they are chosen. */
static void count_reads(struct candidate *candidate) {
    const struct description *description = candidate->problem->description;
    struct plan *plan = &candidate->plan;
    double bytes[MAX_DEVICES] = {0}, elsewhere[HOLDERS] = {0};
    for (int w = 0; w < description->weight_count; w++) {
        const struct weight *weight = &description->weights[w];
        if (weight->role == W_K_EXPAND || role_part(weight->role) == PART_EXPERTS || weight->drafts ||
            weight->layer >= description->layers)
            continue;
        bool looked_up = weight->role == W_ROUTER_TABLE || (weight->role == W_EMBEDDING && !head_is_tied(description));
        double part = looked_up ? 1 / (double)weight->rows : 1;
        for (int64_t matrix = 0; matrix < weight->count; matrix++)
            bytes[plan_pieces(plan, weight, matrix)->device] +=
                part * (double)layout_placed_bytes(plan, weight, matrix);
    }
    for (const struct ranked_expert *e = candidate->ranking; e < candidate->ranking + candidate->expert_count; e++) {
        int holder = expert_holder(plan, description, e->layer, e->expert);
        if (e->layer < description->layers)
            *(holder ? &elsewhere[holder] : &bytes[plan_expert_device(plan, description, e->layer, e->expert, 0)]) +=
                fmin(e->share * description->routing.top_k, 1) * (double)candidate->bytes[e->layer].expert;
    }
    /* The host reads an expert from the expert cache. That is taken to miss in proportion to its size. */
    bytes[DEVICE_HOST] += elsewhere[HOLDER_DISK];
    elsewhere[HOLDER_DISK] *= (double)off_memory(plan) / (double)MAX(plan->holder[HOLDER_DISK].weights, 1);
    for (int holder = 1; holder < HOLDERS; holder++) plan->holder[holder].read_per_token = llround(elsewhere[holder]);
    for (int device = 0; device < plan->devices; device++) plan->device[device].read_per_token = llround(bytes[device]);
}

static bool check_capacity(const struct placement_options *options, struct error *error) {
    if (MAX(options->cache_tokens, options->context) > (int64_t)MAX_PAGES * PAGE_TOKENS)
        return fail(error, "the KV cache holds at most %" PRId64 " tokens; lower --ctx or --cache-tokens",
                    (int64_t)MAX_PAGES * PAGE_TOKENS);
    if (options->cache_tokens && options->cache_tokens < options->context)
        return fail(error, "--cache-tokens %" PRId64 " cannot hold one sequence of --ctx %d; raise it, or lower --ctx",
                    options->cache_tokens, options->context);
    return true;
}

bool planner_solve(const struct problem *problem, struct plan *plan, struct error *error) {
    *plan = (struct plan){0};
    struct candidate candidate;
    if (!check_capacity(problem->options, error) || !candidate_create(&candidate, problem, error)) return false;
    bool fits = choose_context(&candidate);
    if (fits && (problem->gpus || problem->offloading) && !problem->options->chunk) grow_chunk(&candidate);
    if (fits && !off_memory(&candidate.plan)) {
        struct baseline base = baseline_of(&candidate);
        if (!problem->options->cache_tokens) grow_cache(&candidate, &base);
        if (!problem->options->context && base.capacity.context == BASE_CONTEXT) grow_context(&candidate, base);
    }
    if (fits && candidate.plan.capacity.states && !problem->options->states) grow_states(&candidate);
    if (fits && problem->gpus && problem->held_bytes) candidate_match_store(&candidate, problem->held_bytes);
    if (fits && !problem->options->cache_tokens) limit_running_pages(&candidate.plan);
    if (fits)
        long_pass_plan(problem->description, candidate_host_memory(&candidate), problem->options->max_pinned,
                       &candidate.plan);
    if (fits) place_ngram_table(problem, &candidate.plan);
    if (!fits) candidate_explain(&candidate, error);
    if (!fits) blame_ngram_table(&candidate.plan, error);

    bool laid_out = layout_allocate(problem->description, &candidate.plan, error);
    if (laid_out) {
        layout_weights(problem->description, candidate.homes, &candidate.plan);
        count_reads(&candidate);
        candidate.plan.sizing_memory = sizing_memory(&candidate);
        *plan = candidate.plan;
        candidate.plan = (struct plan){0};
    }
    candidate_free(&candidate);
    return fits && laid_out;
}
