/* A layer takes as long as the busiest of the CPU, the link, the GPU, and the RAM that the first two share. This tries
 * every split, so streaming nothing is among the choices. */
#include "daemon/placement/expert_split.h"

#include <math.h>

#include "daemon/placement/layer_costs.h"
#include "daemon/placement/layout.h"
#include "daemon/placement/rates.h"
#include "daemon/placement/roles.h"

/* With so many tokens for the mean expert, 19 in 20 are wanted, and copies need not wait for the router. */
#define MIN_EARLY_PAIRS 3
/* Of splits that are equally fast, the one that streams most leaves the CPU's cores the least to do. */
#define TIE 1.0001

enum { BUS_VALUE_BYTES = 2 };
/* A router is sparse if it chooses one in so many experts. Denser ones spread tokens more evenly. */
enum { SPARSE_ROUTER = 16 };

/* Seconds in one layer, but for `bytes`. */
struct split_costs {
    double bytes, copy; /* of one expert */
    double attention;   /* all that comes before the router */
    double resident;    /* the GPU's shared and cached experts */
    double host_mlp;    /* the router and shared experts, where the CPU has them */
    double rows;        /* the tokens' rows on the link, in one direction */
};

/* The work that a split gives each side. */
struct split_shares {
    int streamed;
    double cpu, cpu_bytes, gpu;
};

static double mean_pairs(const struct split_problem *p) {
    return (double)p->tokens * p->d->routing.top_k / p->d->routing.experts;
}

int expert_split_turn(const struct description *d, const struct plan *plan, int gpu) {
    int all = 0, own = 0, changes = 0;
    for (int layer = 0, last = gpu; layer < d->layers; layer++) {
        int prefill = plan->layer[layer].prefill;
        if (prefill == DEVICE_HOST) continue;
        all++, own += prefill == gpu, changes += all > 1 && prefill != last;
        last = prefill;
    }
    return !own || changes < plan->devices - 1 ? 1 : (all + own / 2) / own; /* runs of layers take no turns */
}

/* A copy's fixed cost is capped, so that a tiny model is split as a published one is. */
static struct split_costs costs_of(const struct split_problem *p) {
    const struct gpu_rates *gpu = &p->plan->rates.gpu[p->gpu];
    const struct layer_plan *place = &p->plan->layer[p->layer];
    struct split_costs c = {.bytes = (double)layout_part_bytes(p->d, p->layer, PART_EXPERTS)};
    c.copy = c.bytes / gpu->link + fmin(EXPERT_MATRICES * p->plan->shards * COPY_SECONDS, c.bytes / gpu->link);
    struct layer_span span = {p->tokens, p->chunks, p->depth};
    c.attention = layer_dense_seconds(p->plan, p->d, p->layer, PART_ATTENTION, span) +
                  layer_mixing_seconds(p->plan, p->d, p->layer, span);
    c.resident = p->resident * p->chunks * rates_gpu_expert_seconds(gpu, p->d, p->layer, mean_pairs(p) / p->chunks);
    double mlp = layer_dense_seconds(p->plan, p->d, p->layer, PART_FEED_FORWARD, span);
    if (place->feed_forward == p->gpu) c.resident += mlp;
    if (place->feed_forward == DEVICE_HOST) c.host_mlp = mlp;
    c.rows = (double)p->tokens * (double)p->d->hidden * BUS_VALUE_BYTES / gpu->link;
    return c;
}

/* Where the CPU and the links together ask for more than RAM gives, both are slower for as long as they overlap. */
static double ram_delay(const struct split_problem *p, double cpu, double cpu_bytes, double link, double link_bytes) {
    if (cpu <= 0 || link <= 0) return 0;
    return fmin(cpu, link) * fmax((cpu_bytes / cpu + link_bytes / link) / p->plan->rates.ram - 1, 0);
}

/* The CPU starts after the router, so only early copies overlap with attention. While a GPU waits for its turn, its
 * link goes on copying early experts. They delay the results of the layer before, with which they share the link. */
static double one_chunk_seconds(const struct split_problem *p, const struct split_costs *c,
                                const struct split_shares *s, int max_early) {
    int early = (int)min64(s->streamed, max_early), late = s->streamed - early;
    double hidden = fmin(early, c->attention * p->turn / c->copy);
    double last_round = late ? s->gpu * fmin(late, p->slots / 2.0) / s->streamed : 0;
    double link = fmax((s->streamed - hidden) * c->copy / p->turn, late * c->copy);
    double delay = ram_delay(p, s->cpu, s->cpu_bytes, link, (s->streamed - hidden) * c->bytes);
    double rows = p->candidates || p->uses_host ? 2 * c->rows + fmin(early * c->copy, c->rows) : 0;
    return c->attention + rows + fmax(fmax(s->cpu, link + last_round) + delay, c->resident + s->gpu);
}

/* The CPU's experts are chosen before the router, and under a sparse router an expert's tokens vary by about their
 * mean. This allows for two standard deviations of their sum, so that a small gain is not bought with a long wait. */
static double skew_factor(const struct split_problem *p, int streamed) {
    int on_cpu = p->candidates - streamed;
    double variation = fmin((double)p->d->routing.experts / p->d->routing.top_k / SPARSE_ROUTER, 1);
    return on_cpu ? 1 + 2 * variation * sqrt((double)streamed / p->candidates / on_cpu) : 1;
}

/* All work at once, and the GPUs that take turns share the CPU and RAM. Experts for which there are no slots are copied
 * only after attention. The CPU's last chunk has only the GPU's last experts beside it. */
static double chunks_seconds(const struct split_problem *p, const struct split_costs *c, const struct split_shares *s) {
    double rows = p->uses_host || s->streamed < p->candidates ? c->rows : 0, cpu = s->cpu * skew_factor(p, s->streamed);
    double beside = s->streamed > p->slots / 2 ? s->gpu : (2 * s->gpu + c->resident) / p->chunks;
    double gpu = c->attention + c->resident + s->gpu + 2 * rows + fmax(cpu / p->chunks - beside, 0);
    double link = fmax(s->streamed * c->copy, c->attention + (s->streamed - p->slots) * c->copy) + rows;
    double delay = ram_delay(p, p->turn * s->cpu, p->turn * s->cpu_bytes, link, p->turn * s->streamed * c->bytes);
    return fmax(gpu, fmax(link, c->attention / p->chunks + p->turn * cpu) + delay);
}

/* Likewise for a layer on the CPU, whose share then waits for its own attention. Several rounds begin only once it has
 * routed the last chunk, and one round follows it a chunk behind. */
static double host_layer_seconds(const struct split_problem *p, const struct split_costs *c,
                                 const struct split_shares *s) {
    double cpu = c->attention + c->host_mlp + s->cpu * skew_factor(p, s->streamed);
    double gpu = s->streamed ? c->resident + s->gpu + 2 * c->rows : 0;
    if (s->streamed > p->slots / 2) return cpu + fmax(s->gpu, (s->streamed - p->slots) * c->copy) + c->rows;
    return fmax(fmax(cpu, s->streamed * c->copy) + gpu / p->chunks, gpu);
}

static double split_seconds(const struct split_problem *p, const struct split_costs *c, const struct split_shares *s,
                            int max_early) {
    if (p->chunks == 1) return one_chunk_seconds(p, c, s, max_early);
    return (p->plan->layer[p->layer].attention == DEVICE_HOST ? host_layer_seconds : chunks_seconds)(p, c, s);
}

/* Moves an expert to the CPU's share, or with a `sign` of -1 away from it. */
static void add_to_cpu(const struct split_problem *p, const struct split_costs *c, double pairs, int sign,
                       struct split_shares *s) {
    s->cpu += sign * p->chunks * rates_cpu_expert_seconds(&p->plan->rates, p->d, p->layer, pairs / p->chunks);
    s->cpu_bytes += sign * fmin(pairs, p->chunks) * c->bytes;
}

/* Streams at least `min_count` of the candidates, in their order. Without `pairs`, each has the mean. */
static struct expert_split best_split(const struct split_problem *p, const struct split_costs *c, const float *pairs,
                                      int min_count, int max_early) {
    struct split_shares s = {0};
    struct expert_split best = {.seconds = INFINITY};
    double fastest = INFINITY;
    for (int i = 0; i < p->candidates; i++) add_to_cpu(p, c, pairs ? pairs[i] : mean_pairs(p), 1, &s);
    for (;; s.streamed++) {
        double seconds = split_seconds(p, c, &s, max_early);
        if (s.streamed >= min_count && seconds <= fastest * TIE) {
            best = (struct expert_split){s.streamed, (int)min64(s.streamed, max_early), seconds};
            fastest = fmin(fastest, seconds);
        }
        if (s.streamed == p->candidates) return best;
        double next = pairs ? pairs[s.streamed] : mean_pairs(p);
        if (next == 0 && s.streamed >= min_count) return best;
        add_to_cpu(p, c, next, -1, &s);
        s.gpu += p->chunks * rates_gpu_expert_seconds(&p->plan->rates.gpu[p->gpu], p->d, p->layer, next / p->chunks);
    }
}

/* In one chunk the router shows which experts are the busiest, so no more are early than the link can copy until then:
 * during the last round and the rows' transfers, attention, and the other GPUs' layers. */
struct expert_split expert_split_plan(const struct split_problem *p) {
    struct split_costs c = costs_of(p);
    if (p->chunks > 1) return best_split(p, &c, NULL, 0, p->candidates);
    struct expert_split split = best_split(p, &c, NULL, 0, mean_pairs(p) >= MIN_EARLY_PAIRS ? p->slots : 0);
    double last_round = fmin(split.count, p->slots / 2.0) *
                        rates_gpu_expert_seconds(&p->plan->rates.gpu[p->gpu], p->d, p->layer, mean_pairs(p));
    double until_router = last_round + 2 * c.rows + c.attention + (p->turn - 1) * split.seconds;
    struct expert_split with_early = best_split(p, &c, NULL, 0, (int)fmin(split.early, ceil(until_router / c.copy)));
    struct expert_split without = best_split(p, &c, NULL, 0, 0);
    return with_early.seconds < without.seconds ? with_early : without;
}

struct expert_split expert_split_settle(const struct split_problem *p, const float *pairs, int early) {
    struct split_costs c = costs_of(p);
    return best_split(p, &c, pairs, early, early);
}
