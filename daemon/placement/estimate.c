/* Adds up the layers' times in a pass. */
#include "daemon/placement/estimate.h"

#include "daemon/placement/expert_split.h"
#include "daemon/placement/layer_costs.h"
#include "daemon/placement/layout.h"
#include "daemon/placement/long_pass.h"
#include "daemon/placement/miss_costs.h"
#include "daemon/placement/rates.h"

enum { SHORT_TURN = 512, LONG_TURN = 16384, FIRST_DEPTH = 16384, DEPTH_FACTOR = 4 };

/* These are not measured. */
static const double DISK_BYTES = 3e9, NETWORK_BYTES = 1.25e9, NETWORK_SECONDS = 100e-6;

/* Those of a layer's experts that one device, another host or the disk has. */
struct expert_group {
    int count;
    double share; /* of the layer's routing */
};

struct expert_groups {
    struct expert_group device[MAX_DEVICES], holder[HOLDERS]; /* the host's include the disk's */
    struct expert_group hits, misses; /* of the store's that may be cached; the misses are among the host's */
    bool shares_misses;
};

static struct expert_groups group_experts(const struct problem *problem, const struct plan *plan, int layer,
                                          int64_t kv_tokens) {
    const struct description *d = problem->description;
    const uint64_t *counts = problem->expert_counts ? problem->expert_counts + expert_slot(d, layer, 0) : NULL;
    struct expert_groups groups = {0};
    double total = 0;
    for (int e = 0; counts && e < layer_experts(d, layer); e++) total += (double)counts[e];
    for (int e = 0; e < layer_experts(d, layer); e++) {
        double share = counts && total > 0 ? (double)counts[e] / total : 1.0 / d->routing.experts;
        int holder = expert_holder(plan, d, layer, e);
        int device = plan_expert_device(plan, d, layer, e, kv_tokens);
        struct expert_group *of_device = &groups.device[device];
        struct expert_group *of_cache = device == DEVICE_HOST ? &groups.misses : &groups.hits;
        if (plan_cached_expert(plan, d, layer, e).may_be_cached) of_cache->count++, of_cache->share += share;
        groups.holder[holder].count++, groups.holder[holder].share += share;
        if (holder == HOLDER_STORE || holder == HOLDER_DISK) of_device->count++, of_device->share += share;
    }
    return groups;
}

/* For one token: that part of the misses is found on the layer's GPU after all. */
static void save_misses(const struct plan *plan, int layer, double part, struct expert_groups *groups) {
    int gpu = plan->layer[layer].feed_forward;
    if (part == 0 || !plan->device[gpu].expert_cache) return;
    double saved = part * groups->misses.share;
    groups->misses.share -= saved;
    groups->device[DEVICE_HOST].share -= saved;
    groups->device[gpu].share += saved;
    groups->device[gpu].count += groups->misses.count;
}

/* How many of a group some token of a chunk is expected to choose. */
static double chosen_experts(const struct description *d, struct expert_group group, double tokens) {
    return group.count ? group.count * (1 - pow(1 - fmin(d->routing.top_k * group.share / group.count, 1), tokens)) : 0;
}

static double group_seconds(const struct plan *plan, const struct description *d, int layer, int device,
                            struct expert_group group, double tokens) {
    double chosen = chosen_experts(d, group, tokens), seconds = 0;
    for (int m = 0; chosen > 0 && m < EXPERT_MATRICES; m++)
        seconds += chosen * rates_seconds(&plan->rates, device, d->layer[layer].of[expert_role(m)],
                                          tokens * d->routing.top_k * group.share / chosen);
    return seconds;
}

/* A chunk's rows, there and back in 16 bits. */
static double exchange_seconds(const struct plan *plan, const struct description *d, int from, int to, double tokens) {
    if (from == to) return 0;
    double seconds = ROUND_TRIP_SECONDS, bytes = 4 * tokens * (double)d->hidden;
    if (from != DEVICE_HOST) seconds += bytes / plan->rates.gpu[from].link;
    return to == DEVICE_HOST ? seconds : seconds + bytes / plan->rates.gpu[to].link;
}

/* The reads of experts that the expert cache lacks. It is taken to miss in proportion to its size. */
static double disk_seconds(const struct plan *plan, const struct description *d, int layer, struct expert_group group,
                           double tokens) {
    if (!group.count) return 0;
    double misses = fmax(1 - (double)plan->device[DEVICE_HOST].staging / (double)plan->holder[HOLDER_DISK].weights, 0);
    return misses * chosen_experts(d, group, tokens) * (double)layout_part_bytes(d, layer, PART_EXPERTS) / DISK_BYTES;
}

/* For one chunk, when each expert runs where it is. All devices and hosts work at once. */
static double feed_forward_seconds(const struct plan *plan, const struct description *d, int layer,
                                   const struct expert_groups *groups, struct layer_span span) {
    double tokens = (double)span.tokens / span.chunks;
    double seconds = disk_seconds(plan, d, layer, groups->holder[HOLDER_DISK], tokens);
    int own = plan->layer[layer].feed_forward;
    for (int device = 0; device < plan->devices; device++) {
        double busy = group_seconds(plan, d, layer, device, groups->device[device], tokens);
        if (device == DEVICE_HOST && groups->shares_misses)
            busy -= group_seconds(plan, d, layer, device, groups->misses, tokens) *
                    (1 - miss_shared_time(d, plan, layer, chosen_experts(d, groups->misses, tokens)));
        if (busy > 0) busy += exchange_seconds(plan, d, own, device, tokens);
        if (device == own) busy += layer_dense_seconds(plan, d, layer, PART_FEED_FORWARD, span) / span.chunks;
        seconds = fmax(seconds, busy);
    }
    double network = NETWORK_SECONDS + 8 * tokens * (double)d->hidden * plan->followers / NETWORK_BYTES;
    for (int rank = 1; rank <= plan->followers; rank++)
        if (groups->holder[rank].count)
            seconds = fmax(seconds, network + group_seconds(plan, d, layer, DEVICE_HOST, groups->holder[rank], tokens));
    return seconds;
}

/* All of a layer whose experts in RAM may be streamed. */
static double streamed_seconds(const struct plan *plan, const struct description *d, int layer,
                               const struct expert_groups *groups, struct layer_span span) {
    int gpu = plan->layer[layer].prefill, on_disk = groups->holder[HOLDER_DISK].count;
    int64_t slots = plan_lendable_bytes(plan, gpu) / layout_part_bytes(d, layer, PART_EXPERTS);
    struct split_problem problem = {.d = d,
                                    .plan = plan,
                                    .layer = layer,
                                    .gpu = gpu,
                                    .tokens = span.tokens,
                                    .chunks = span.chunks,
                                    .depth = span.depth,
                                    .candidates = groups->device[DEVICE_HOST].count - on_disk,
                                    .resident = groups->device[gpu].count,
                                    .slots = (int)min64(slots, 2L * d->routing.experts),
                                    .turn = expert_split_turn(d, plan, gpu),
                                    .uses_host = on_disk || plan->followers};
    struct expert_groups rest = *groups;
    rest.device[DEVICE_HOST] = groups->holder[HOLDER_DISK];
    return fmax(expert_split_plan(&problem).seconds, span.chunks * feed_forward_seconds(plan, d, layer, &rest, span));
}

/* The part of the KV cache that VRAM cannot hold crosses the link once in a pass, or as much of it as is selected. */
static double kv_fetch_seconds(const struct plan *plan, const struct description *d, int layer,
                               struct layer_span span) {
    int gpu = plan->layer[layer].attention;
    if (gpu == DEVICE_HOST || layer_mixer(d, layer)->window) return 0;
    double in_ram = fmax(1 - (double)plan_kv_tokens_in_vram(plan, gpu) / span.depth, 0);
    double bytes = fmin(span.tokens * layer_kv_bytes(plan, d, layer, span.depth),
                        span.depth * (double)plan->device[gpu].layer_page_bytes / PAGE_TOKENS);
    return in_ram * bytes / plan->rates.gpu[gpu].link;
}

/* Both blocks of a layer read and write each residual stream. Several streams are also normalised, gated and mixed. */
static double residual_seconds(const struct plan *plan, const struct description *d, int layer, int tokens) {
    int device = plan->layer[layer].attention, streams = residual_streams(d, d->layer[layer].residual);
    double floats = 2.0 * (streams == 1 ? 3 : 8 * streams) * (double)d->hidden * tokens;
    return floats * sizeof(float) / (device == DEVICE_HOST ? plan->rates.ram : plan->rates.gpu[device].memory);
}

/* A streamed pass of several chunks borrows room for its rows and two layers' experts. That displaces cached experts as
 * so many more tokens of KV cache would, and they are copied again afterwards. */
static int64_t loan_bytes(const struct plan *plan, const struct description *d, int gpu, struct layer_span span) {
    if (span.chunks == 1 || gpu == DEVICE_HOST || !plan->device[gpu].staging) return 0;
    int64_t layer = d->routing.experts * layout_part_bytes(d, d->layers - 1, PART_EXPERTS);
    return min64(long_pass_rows_bytes(d, plan, gpu, span.tokens) + 2 * layer, plan_lendable_bytes(plan, gpu));
}

/* In a pass of several chunks, the GPUs work at once on different chunks. But a pass that streams experts goes
 * layer by layer, so there only GPUs that take turns at the layers overlap. The CPU's layers never do. */
static double elapsed_seconds(const struct plan *plan, const struct description *d, const double *busy, double chunks) {
    double all = 0, busiest = 0;
    bool overlap = !plan_streams(plan);
    for (int gpu = 1; gpu < plan->devices; gpu++) {
        all += busy[gpu];
        busiest = fmax(busiest, busy[gpu]);
        overlap |= expert_split_turn(d, plan, gpu) > 1;
    }
    return busy[DEVICE_HOST] + (overlap ? busiest + (all - busiest) / chunks : all);
}

static struct pass_times times_of(const struct problem *problem, const struct plan *plan, struct layer_span span,
                                  double saved_misses) {
    const struct description *d = problem->description;
    double busy[MAX_DEVICES] = {0}, chunks = span.chunks, slowest = 0;
    int64_t loan_tokens[MAX_DEVICES] = {0};
    for (int gpu = 1; gpu < plan->devices; gpu++) {
        int64_t loan = loan_bytes(plan, d, gpu, span);
        loan_tokens[gpu] = loan / max64(plan->device[gpu].frame_bytes, 1) * PAGE_TOKENS;
        busy[gpu] = (double)min64(loan, plan->device[gpu].expert_cache) / plan->rates.gpu[gpu].link;
    }
    for (int layer = 0; layer < d->layers; layer++) {
        const struct layer_plan *place = &plan->layer[layer];
        struct expert_groups groups =
            group_experts(problem, plan, layer, (int64_t)span.depth + loan_tokens[place->attention]);
        save_misses(plan, layer, saved_misses, &groups);
        groups.shares_misses = problem->options->shares_misses && span.tokens == 1;
        double *seconds = &busy[place->attention], before = *seconds;
        *seconds += span.chunks * (place->attention == DEVICE_HOST ? CPU_LAYER_SECONDS : GPU_LAYER_SECONDS);
        *seconds += kv_fetch_seconds(plan, d, layer, span) + residual_seconds(plan, d, layer, span.tokens);
        if (layer)
            *seconds += span.chunks * exchange_seconds(plan, d, plan->layer[layer - 1].feed_forward, place->attention,
                                                       (double)span.tokens / span.chunks);
        /* The last layer ends only for the last token, unless a drafter takes all. */
        if (layer + 1 == d->layers && !description_keeps_rows(d)) span = (struct layer_span){1, 1, span.depth};
        if (place->prefill != DEVICE_HOST && span.tokens >= MIN_STREAMING_TOKENS)
            *seconds += streamed_seconds(plan, d, layer, &groups, span);
        else
            *seconds += layer_dense_seconds(plan, d, layer, PART_ATTENTION, span) +
                        layer_mixing_seconds(plan, d, layer, span) +
                        span.chunks * feed_forward_seconds(plan, d, layer, &groups, span);
        slowest = fmax(slowest, *seconds - before);
    }
    return (struct pass_times){elapsed_seconds(plan, d, busy, chunks), slowest};
}

struct pass_times estimate_pass(const struct description *d, const struct plan *plan, struct layer_span span) {
    return times_of(&(struct problem){.description = d, .options = &(struct placement_options){0}}, plan, span, 0);
}

/* Up to the last token's logits. */
static double token_rate(const struct problem *problem, const struct plan *plan, int depth, int tokens,
                         double saved_misses) {
    const struct description *d = problem->description;
    int chunk = plan->capacity.chunk;
    int64_t passes = ceil_div(tokens, max64(plan->capacity.long_pass, chunk)), each = ceil_div(tokens, passes);
    struct layer_span span = {(int)each, (int)ceil_div(each, chunk), depth + (tokens + 1) / 2.0};
    const struct weight *head = d->global.of[head_is_tied(d) ? W_EMBEDDING : W_HEAD];
    return tokens / ((double)passes * times_of(problem, plan, span, saved_misses).seconds +
                     rates_seconds(&plan->rates, plan->head, head, 1));
}

double estimate_long_prompt(const struct problem *problem, const struct plan *plan) {
    return token_rate(problem, plan, 0, (int)min64(plan->capacity.context, MAX_LONG_PASS_TOKENS), 0);
}

/* Even if every token chose the same experts, only those with a slot would hit. */
static double max_hit_rate(const struct problem *problem, const struct plan *plan, int depth) {
    const struct description *d = problem->description;
    double slots = 0, uses = 0;
    for (int layer = 0; layer < d->layers; layer++) {
        struct expert_groups groups = group_experts(problem, plan, layer, depth + 1);
        slots += groups.hits.count, uses += d->routing.top_k * (groups.hits.share + groups.misses.share);
    }
    return slots / uses;
}

static double planned_hit_rate(const struct problem *problem, const struct plan *plan, int depth) {
    double hits = 0, misses = 0;
    for (int layer = 0; layer < problem->description->layers; layer++) {
        struct expert_groups groups = group_experts(problem, plan, layer, depth + 1);
        hits += groups.hits.share, misses += groups.misses.share;
    }
    return hits > 0 ? hits / (hits + misses) : 0;
}

static void estimate_decode(const struct problem *problem, const struct plan *plan, struct estimate *e) {
    e->decode = token_rate(problem, plan, e->depth, 1, 0);
    e->hit_rate = planned_hit_rate(problem, plan, e->depth);
    for (int i = 0; problem->options->moves_experts && e->hit_rate > 0 && i < ESTIMATED_HIT_RATES; i++)
        if (HIT_RATES[i] > e->hit_rate && HIT_RATES[i] <= max_hit_rate(problem, plan, e->depth))
            e->decode_at[i] = token_rate(problem, plan, e->depth, 1, (HIT_RATES[i] - e->hit_rate) / (1 - e->hit_rate));
}

struct estimates estimates_of(const struct problem *problem, const struct plan *plan) {
    int context = plan->capacity.context, longest = (int)min64(LONG_TURN, ceil_div(context, 2));
    struct estimates estimates = {.prompt_tokens = {(int)min64(SHORT_TURN, ceil_div(longest, 2)), longest}};
    for (int64_t depth = 0;; depth = depth ? DEPTH_FACTOR * depth : FIRST_DEPTH) {
        bool last = depth >= context - longest || estimates.count + 1 == MAX_ESTIMATED_DEPTHS;
        struct estimate *e = &estimates.at[estimates.count++];
        e->depth = last ? context - longest : (int)depth;
        estimate_decode(problem, plan, e);
        for (int p = 0; p < ESTIMATED_PROMPTS; p++)
            e->prefill[p] = token_rate(problem, plan, e->depth, estimates.prompt_tokens[p], 0);
        if (last) return estimates;
    }
}
