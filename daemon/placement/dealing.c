/* Where the GPUs hold every expert, each has one run of layers, and a prompt's chunks follow each other through them.
 *
 * Streamed experts must meet all chunks at once, so a GPU ends one layer before it begins the next. There the GPUs take
 * turns at the layers, each as often as its link and its arithmetic allow. Every turn takes the residual stream over
 * the bus, so a GPU on a slow link gets no more turns than leave every prompt as fast as without it. */
#include "daemon/placement/dealing.h"

#include <math.h>
#include <string.h>

#include "daemon/placement/expert_split.h"
#include "daemon/placement/long_pass.h"

/* Measured rates that are this close count as equal, so that equal GPUs alternate. */
#define ALIKE 0.8
/* A slow link must be expected to gain this much, since the times are estimates. */
#define MARGIN 0.98
/* Dense weights and the KV cache leave this much of a GPU for experts, where the others can take its layers. */
#define POOL_FRACTION 0.5

enum { DEEP_TURN = 32768, SHORT_TURN = 512, REFINEMENTS = 3 };

struct deal {
    struct candidate *candidate;
    const struct description *d;
    int gpus, head;
    int64_t room[MAX_DEVICES];
    int64_t dense, experts;    /* bytes of all layers */
    int64_t all;               /* those, with the whole KV cache where `dense` has a part */
    int sample;                /* a layer with experts, which stands for all */
    double share[MAX_DEVICES]; /* of the layers */
    int turn[MAX_DEVICES];     /* on a slow link, the layers that a GPU takes in a row; otherwise 0 */
};

static int64_t expert_bytes(const struct deal *deal, int layer) {
    return layer_experts(deal->d, layer) * deal->candidate->bytes[layer].expert;
}

static void give(const struct deal *deal, int layer, int gpu) {
    struct layer_plan *place = &deal->candidate->plan.layer[layer];
    place->attention = place->feed_forward = gpu;
}

/* Shares in proportion to the speeds, but within the limits, which add up to at least 1. */
static void share_out(struct deal *deal, const double *speed, const double *limit) {
    double fastest = 0, even[MAX_DEVICES];
    for (int gpu = 1; gpu <= deal->gpus; gpu++) fastest = fmax(fastest, speed[gpu]);
    for (int gpu = 1; gpu <= deal->gpus; gpu++) even[gpu] = speed[gpu] >= ALIKE * fastest ? 1 : speed[gpu] / fastest;
    memset(deal->share, 0, sizeof deal->share);
    for (int round = 0; round < deal->gpus; round++) {
        double left = 1, open = 0;
        for (int gpu = 1; gpu <= deal->gpus; gpu++) {
            left -= deal->share[gpu];
            open += deal->share[gpu] < limit[gpu] ? even[gpu] : 0;
        }
        for (int gpu = 1; open > 0 && gpu <= deal->gpus; gpu++)
            deal->share[gpu] = fmin(deal->share[gpu] + fmax(left, 0) * even[gpu] / open, limit[gpu]);
    }
}

/* From the last GPU to the first, each takes up to `extra` layers beyond its share, if it has room for them with all
 * but `spilled` bytes of their experts. */
static bool cut_runs(const struct deal *deal, int extra, int64_t spilled) {
    int layer = description_all_layers(deal->d);
    double before = 1;
    for (int gpu = deal->gpus; gpu > 0; gpu--) {
        before -= deal->share[gpu];
        int64_t first = max64(llround(before * deal->d->layers) - extra, 0), dense = 0, experts = 0;
        for (; layer > first; layer--) {
            dense += candidate_dense_bytes(deal->candidate, layer - 1);
            experts += expert_bytes(deal, layer - 1);
            if (dense + max64(experts - spilled, 0) > deal->room[gpu]) break;
            give(deal, layer - 1, gpu);
        }
    }
    return !layer;
}

static bool place_runs(struct deal *deal) {
    double speed[MAX_DEVICES], limit[MAX_DEVICES];
    for (int gpu = 1; gpu <= deal->gpus; gpu++) {
        speed[gpu] = deal->candidate->plan.rates.gpu[gpu].gemm;
        limit[gpu] = (double)deal->room[gpu] / (double)(deal->dense + deal->experts);
    }
    share_out(deal, speed, limit);
    for (int halves = 0; halves <= 2; halves++)
        for (int extra = 0; extra <= deal->d->layers; extra++)
            if (cut_runs(deal, extra, halves * expert_bytes(deal, deal->sample) / 2)) return true;
    return false;
}

static double hop_seconds(const struct deal *deal, int gpu, int tokens) {
    int64_t row = residual_streams(deal->d, deal->d->layer[deal->sample].residual) * deal->d->hidden;
    return 4.0 * tokens * (double)row / deal->candidate->plan.rates.gpu[gpu].link;
}

/* Of one layer, on a GPU that has this share of them. A pass borrows room for two layers' experts, and the cached ones
 * that were there cross the bus in it and again after it. */
static double layer_seconds(const struct deal *deal, int gpu, double share, int tokens, int depth) {
    const struct plan *plan = &deal->candidate->plan;
    int experts = deal->d->routing.experts;
    double pool = fmax((double)deal->room[gpu] - share * (double)deal->dense, 0), all = share * (double)deal->experts;
    double loan = fmin(2 * (double)expert_bytes(deal, deal->sample), pool);
    int resident = (int)(experts * fmin(fmax(pool - 2 * loan * fmin(2 * (1 - pool / all), 1), 0) / all, 1));
    give(deal, deal->sample, gpu);
    struct split_problem problem = {.d = deal->d,
                                    .plan = plan,
                                    .layer = deal->sample,
                                    .gpu = gpu,
                                    .tokens = tokens,
                                    .chunks = (int)ceil_div(tokens, plan->capacity.chunk),
                                    .depth = depth + tokens / 2.0,
                                    .candidates = experts - resident,
                                    .resident = resident,
                                    .slots = (int)fmax(loan / (double)deal->candidate->bytes[deal->sample].expert, 2),
                                    .turn = (int)lround(1 / share)};
    return expert_split_plan(&problem).seconds;
}

/* Whether a prompt takes longer than if the head's GPU had those layers too. In one chunk, the two cannot work at once.
 */
static bool slows_prompt(const struct deal *deal, int gpu, double share, int tokens, int depth) {
    double both = deal->share[deal->head] + deal->share[gpu], hop = hop_seconds(deal, gpu, tokens) / deal->turn[gpu];
    double slow = share * (layer_seconds(deal, gpu, share, tokens, depth) + hop);
    double fast = (both - share) * layer_seconds(deal, deal->head, both - share, tokens, depth);
    double hops = share * (hop + 2 * hop_seconds(deal, deal->head, tokens) / deal->turn[gpu]);
    double with = tokens <= deal->candidate->plan.capacity.chunk ? slow + fast + hops : fmax(slow, fast) + hops;
    return with > MARGIN * both * layer_seconds(deal, deal->head, both, tokens, depth);
}

/* Links bound a prompt of two chunks most, and attention hides the fast link's copies best at depth. */
static bool slows_a_prompt(const struct deal *deal, int gpu, double share) {
    int chunk = deal->candidate->plan.capacity.chunk;
    return slows_prompt(deal, gpu, share, chunk, DEEP_TURN) || slows_prompt(deal, gpu, share, chunk, 0) ||
           slows_prompt(deal, gpu, share, chunk + 1, 0) ||
           slows_prompt(deal, gpu, share, (int)min64(SHORT_TURN, chunk), 0);
}

static void share_turns(struct deal *deal) {
    double speed[MAX_DEVICES], limit[MAX_DEVICES], room = 0;
    for (int gpu = 1; gpu <= deal->gpus; gpu++) room += (double)deal->room[gpu];
    for (int gpu = 1; gpu <= deal->gpus; gpu++) {
        limit[gpu] = (double)deal->room[gpu] * fmax((1 - POOL_FRACTION) / (double)deal->dense, 1 / room);
        deal->share[gpu] = 1.0 / deal->gpus;
    }
    for (int i = 0; i < REFINEMENTS; i++) {
        for (int gpu = 1; gpu <= deal->gpus; gpu++)
            speed[gpu] = 1 / (layer_seconds(deal, gpu, fmax(deal->share[gpu], 0.01), MAX_LONG_PASS_TOKENS, 0) +
                              hop_seconds(deal, gpu, MAX_LONG_PASS_TOKENS));
        share_out(deal, speed, limit);
    }
}

/* Hands the head's GPU the layers that would slow a prompt. A slow link keeps those that its GPU holds with all of
 * their experts, and takes more of them in a turn instead. */
static void limit_slow_link(struct deal *deal, int gpu) {
    int64_t rows = min64(deal->room[gpu] / 4, MAX_STAGING);
    double layers = deal->d->layers, whole = (double)(deal->room[gpu] - rows) / (double)deal->all;
    int count = (int)(deal->share[gpu] * layers), min = (int)min64(count, (int)(whole * layers));
    deal->turn[gpu] = 1;
    while (count > min && slows_a_prompt(deal, gpu, count / layers)) count = (int)max64((int)(count * ALIKE), min);
    while (count == min && count > deal->turn[gpu] && slows_a_prompt(deal, gpu, count / layers)) deal->turn[gpu]++;
    deal->share[deal->head] += deal->share[gpu] - count / layers;
    deal->share[gpu] = count / layers;
}

static bool has_layers_left(const struct deal *deal, const int *dealt, int gpu) {
    return dealt[gpu] < lround(deal->share[gpu] * deal->d->layers);
}

/* Of the GPUs with room, the one that is most behind its share. `dealt` counts the layers of each, and at 0 of all. */
static int max_behind(const struct deal *deal, const int *dealt, int64_t bytes) {
    int next = DEVICE_HOST;
    double max = -INFINITY;
    for (int gpu = deal->gpus; gpu > 0; gpu--) {
        double behind = deal->share[gpu] * (dealt[0] + 1) - dealt[gpu];
        bool full = deal->turn[gpu] && !has_layers_left(deal, dealt, gpu);
        if (full || bytes > deal->room[gpu] || behind < max + 1e-9) continue;
        max = behind;
        next = gpu;
    }
    return next;
}

/* Then single turns would give one GPU every layer with full attention. */
static bool windows_alternate(const struct description *d) {
    for (int layer = 1; layer < d->layers; layer++)
        if (!layer_mixer(d, layer)->window == !layer_mixer(d, layer - 1)->window) return false;
    return true;
}

/* From the last layer, which is on the head's GPU as an MTP layer is. */
static bool place_turns(struct deal *deal) {
    const struct gpu_rates *rates = deal->candidate->plan.rates.gpu;
    share_turns(deal);
    for (int gpu = 1; gpu <= deal->gpus; gpu++)
        if (rates[gpu].link < ALIKE * rates[deal->head].link) limit_slow_link(deal, gpu);
    int dealt[MAX_DEVICES] = {0}, min_turn = windows_alternate(deal->d) && deal->d->layers >= 2 * deal->gpus ? 2 : 1;
    for (int layer = description_all_layers(deal->d) - 1, gpu = deal->head; layer >= 0; layer--) {
        int64_t bytes = candidate_dense_bytes(deal->candidate, layer);
        bool in_turn =
            dealt[gpu] % max64(deal->turn[gpu], min_turn) && (!deal->turn[gpu] || has_layers_left(deal, dealt, gpu));
        if (!(in_turn || layer + 1 >= deal->d->layers) || bytes > deal->room[gpu]) gpu = max_behind(deal, dealt, bytes);
        if (gpu == DEVICE_HOST) return false;
        give(deal, layer, gpu);
        deal->room[gpu] -= bytes;
        if (layer < deal->d->layers) dealt[0]++, dealt[gpu]++;
    }
    return true;
}

/* The last of those with the fastest links. */
static int best_linked(const struct deal *deal, int64_t head_bytes) {
    const struct gpu_rates *rates = deal->candidate->plan.rates.gpu;
    int best = DEVICE_HOST;
    double fastest = 0;
    for (int gpu = 1; gpu <= deal->gpus; gpu++) {
        if (deal->room[gpu] <= head_bytes || rates[gpu].link < ALIKE * fastest) continue;
        fastest = fmax(fastest, rates[gpu].link);
        best = gpu;
    }
    return best;
}

int dealing_place_layers(struct candidate *candidate, const int64_t *room, int64_t head_bytes) {
    const struct problem *problem = candidate->problem;
    struct deal deal = {.candidate = candidate, .d = problem->description, .gpus = problem->gpus};
    int64_t spare = -head_bytes;
    for (int gpu = 1; gpu <= deal.gpus; gpu++) spare += deal.room[gpu] = max64(room[gpu], 0);
    for (int layer = 0; layer < description_all_layers(deal.d); layer++) {
        deal.dense += candidate_dense_bytes(candidate, layer);
        deal.experts += expert_bytes(&deal, layer);
        const struct capacity *capacity = &candidate->plan.capacity;
        deal.all += workspace_cache_bytes(deal.d, capacity, layer, false, capacity->pages) -
                    candidate_cache_bytes(candidate, layer, false);
        if (layer < deal.d->layers && expert_bytes(&deal, layer)) deal.sample = layer;
    }
    deal.all += deal.dense + deal.experts;
    if (deal.dense > spare) return DEVICE_HOST;
    bool streams = expert_bytes(&deal, deal.sample) &&
                   (deal.all > spare || memchr(problem->pins->expert, DEVICE_HOST, expert_slots(deal.d)));
    deal.head = streams ? best_linked(&deal, head_bytes) : deal.gpus;
    if (deal.head == DEVICE_HOST || (deal.room[deal.head] -= head_bytes) < 0) return DEVICE_HOST;
    return (streams ? place_turns(&deal) : place_runs(&deal)) ? deal.head : DEVICE_HOST;
}
