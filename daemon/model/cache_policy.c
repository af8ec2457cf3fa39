/* Decayed counts of the experts' uses, and the moves that they justify. */
#include "daemon/model/cache_policy.h"

#include <math.h>
#include <stdlib.h>

/* Half-lives in tokens. The long one keeps what is popular in any subject. */
static const float RECENT_TOKENS = 32, LASTING_TOKENS = 512;
/* An upload must pay within so many tokens. An expert that displaces none is likely to stay longer. */
static const float PAYBACK_TOKENS = 48, EMPTY_PAYBACK_TOKENS = 1024;
/* Times the standard deviation of one token's uses, this is a lead that even routing seldom gives by chance. */
static const float NOISE = 0.12F;
/* Counts never decay below this, since arithmetic on denormal numbers is slow. */
static const float MIN_USES = 1e-9F;
static const float EMPTY_SCORE = -1;

struct scored_item {
    float key;
    int32_t expert, place;
};

bool cache_policy_init(struct cache_policy *policy, int layers, int experts, int top_k, const uint64_t *counts) {
    int64_t all = (int64_t)layers * experts;
    *policy = (struct cache_policy){.layers = layers,
                                    .experts = experts,
                                    .recent = calloc(all, sizeof *policy->recent),
                                    .lasting = calloc(all, sizeof *policy->lasting),
                                    .score = calloc(all, sizeof *policy->score),
                                    .may_enter = calloc(all, sizeof *policy->may_enter),
                                    .fit = calloc(layers, sizeof *policy->fit)};
    if (!policy->recent || !policy->lasting || !policy->score || !policy->may_enter || !policy->fit) return false;
    for (int64_t first = 0; first < all; first += experts) {
        double total = 0;
        for (int e = 0; counts && e < experts; e++) total += (double)counts[first + e];
        for (int64_t i = first; i < first + experts; i++)
            policy->score[i] = policy->recent[i] = policy->lasting[i] =
                (float)(top_k * (counts && total > 0 ? (double)counts[i] / total : 1.0 / experts));
    }
    return true;
}

void cache_policy_free(struct cache_policy *policy) {
    free(policy->recent);
    free(policy->lasting);
    free(policy->score);
    free(policy->may_enter);
    free(policy->fit);
}

bool slot_group_init(struct slot_group *group, const struct cache_policy *policy, int slots) {
    *group = (struct slot_group){
        .count = slots,
        .open = slots,
        .expert = calloc(slots + 1, sizeof *group->expert),
        .takes_layer = calloc(policy->layers, sizeof *group->takes_layer),
        .entrants.items = calloc((size_t)policy->layers * policy->experts, sizeof(struct scored_item)),
        .victims.items = calloc(slots + 1, sizeof(struct scored_item)),
    };
    if (!group->expert || !group->takes_layer || !group->entrants.items || !group->victims.items) return false;
    for (int slot = 0; slot < slots; slot++) group->expert[slot] = UNCACHED;
    return true;
}

void slot_group_free(struct slot_group *group) {
    free(group->expert);
    free(group->takes_layer);
    free(group->entrants.items);
    free(group->victims.items);
}

int32_t cache_policy_put(struct cache_policy *policy, struct slot_group *group, int slot, int32_t expert) {
    int32_t evicted = group->expert[slot];
    if (evicted != UNCACHED) policy->may_enter[evicted] = true;
    if (expert != UNCACHED) policy->may_enter[expert] = false;
    group->expert[slot] = expert;
    return evicted;
}

/* A chunk of a prompt counts for at most a half-life, so that it does not wipe out what the replies beside it use. */
static float share_kept(int tokens, float half_life) {
    return exp2f(-fminf((float)tokens / half_life, 1));
}

/* Returns the weight of `recent`. */
static float fit_recency(struct recency_fit *fit, const float *recent, const float *lasting, const float *pairs,
                         int experts, int tokens) {
    float covariance = 0, variance = 0, each = 1 / (float)tokens, kept = share_kept(1, LASTING_TOKENS);
    for (int e = 0; e < experts; e++) {
        float lead = recent[e] - lasting[e];
        covariance += lead * (each * pairs[e] - lasting[e]);
        variance += lead * lead;
    }
    fit->covariance = kept * fit->covariance + covariance;
    fit->variance = kept * fit->variance + variance;
    return fit->variance > 0 ? fminf(fmaxf(fit->covariance / fit->variance, 0), 1) : 0;
}

static void decay(float *restrict uses, const float *restrict pairs, int experts, int tokens, float half_life) {
    float kept = share_kept(tokens, half_life), weight = (1 - kept) / (float)tokens;
    for (int e = 0; e < experts; e++) uses[e] = kept * uses[e] + weight * pairs[e] + MIN_USES;
}

void cache_policy_note(struct cache_policy *policy, int layer, const float *pairs, int tokens) {
    int experts = policy->experts;
    int64_t first = (int64_t)layer * experts;
    float *recent = policy->recent + first, *lasting = policy->lasting + first, *score = policy->score + first;
    float weight = fit_recency(&policy->fit[layer], recent, lasting, pairs, experts, tokens);
    decay(recent, pairs, experts, tokens, RECENT_TOKENS);
    decay(lasting, pairs, experts, tokens, LASTING_TOKENS);
    for (int e = 0; e < experts; e++) score[e] = lasting[e] + weight * (recent[e] - lasting[e]);
}

static void sift_down(const struct item_heap *heap, int at) {
    struct scored_item *items = heap->items, item = items[at];
    for (int child; (child = 2 * at + 1) < heap->count; at = child) {
        child += child + 1 < heap->count && items[child + 1].key > items[child].key;
        if (items[child].key <= item.key) break;
        items[at] = items[child];
    }
    items[at] = item;
}

static void heapify(const struct item_heap *heap) {
    for (int at = heap->count / 2 - 1; at >= 0; at--) sift_down(heap, at);
}

static struct scored_item pop(struct item_heap *heap) {
    struct scored_item top = heap->items[0];
    heap->items[0] = heap->items[--heap->count];
    sift_down(heap, 0);
    return top;
}

static void add_entrant(const struct cache_policy *policy, struct item_heap *heap, int32_t expert, int place) {
    heap->items[heap->count++] = (struct scored_item){policy->score[expert], expert, place};
}

/* The open slots, or with a `layer` of 0 or more only that layer's. Keys are negated scores, so the worst is on top. */
static struct item_heap find_victims(const struct cache_policy *policy, const struct slot_group *group, int layer) {
    struct item_heap heap = {group->victims.items, 0};
    for (int slot = 0; slot < group->open; slot++) {
        int32_t expert = group->expert[slot];
        if (layer >= 0 && (expert == UNCACHED || expert / policy->experts != layer)) continue;
        float score = expert == UNCACHED ? EMPTY_SCORE : policy->score[expert];
        heap.items[heap.count++] = (struct scored_item){-score, expert, slot};
    }
    heapify(&heap);
    return heap;
}

struct admission_terms {
    float cost, noise;
    int max_moves;
};

/* The score that an entrant must pass. */
static float threshold(float victim, struct admission_terms terms) {
    if (victim == EMPTY_SCORE) return terms.cost / EMPTY_PAYBACK_TOKENS;
    return victim + terms.cost / PAYBACK_TOKENS + terms.noise * sqrtf(2 * victim * fmaxf(1 - victim, 0));
}

/* The best entrant takes the worst victim's slot, and so on for as long as that pays. */
static int match(struct cache_policy *policy, struct slot_group *group, struct item_heap entrants,
                 struct item_heap victims, struct admission_terms terms, struct slot_move *moves) {
    int count = 0;
    while (count < terms.max_moves && entrants.count && victims.count) {
        struct scored_item best = pop(&entrants);
        if (best.place == UNCACHED && !policy->may_enter[best.expert]) continue; /* another group has taken it */
        struct scored_item worst = pop(&victims);
        if (best.key <= threshold(-worst.key, terms)) break;
        moves[count++] = (struct slot_move){worst.place, best.expert, worst.expert, best.place};
        cache_policy_put(policy, group, worst.place, best.expert);
    }
    return count;
}

static struct admission_terms upload_terms(const struct slot_group *group, int max_moves) {
    return (struct admission_terms){group->upload_cost, NOISE, max_moves};
}

void cache_policy_rank(const struct cache_policy *policy, struct slot_group *group) {
    struct item_heap entrants = {group->entrants.items, 0}, victims = find_victims(policy, group, -1);
    float lowest = victims.count ? threshold(-victims.items[0].key, upload_terms(group, 0)) : INFINITY;
    for (int layer = 0; layer < policy->layers; layer++) {
        if (!group->takes_layer[layer]) continue;
        for (int32_t expert = layer * policy->experts; expert < (layer + 1) * policy->experts; expert++)
            if (policy->may_enter[expert] & (policy->score[expert] > lowest))
                add_entrant(policy, &entrants, expert, UNCACHED);
    }
    heapify(&entrants);
    group->entrants = entrants, group->victims = victims;
}

int cache_policy_admit(struct cache_policy *policy, struct slot_group *group, int max_moves, struct slot_move *moves) {
    int count = match(policy, group, group->entrants, group->victims, upload_terms(group, max_moves), moves);
    group->entrants.count = group->victims.count = 0;
    return count;
}

int cache_policy_resize(struct cache_policy *policy, struct slot_group *group, int open, struct slot_move *moves) {
    struct item_heap entrants = {group->entrants.items, 0};
    for (int slot = open; slot < group->open; slot++)
        if (group->expert[slot] != UNCACHED) add_entrant(policy, &entrants, group->expert[slot], slot);
    group->open = open;
    if (!entrants.count) return 0;
    heapify(&entrants);
    int count = match(policy, group, entrants, find_victims(policy, group, -1),
                      (struct admission_terms){.max_moves = open}, moves);
    for (int i = 0; i < count; i++) group->expert[moves[i].from] = UNCACHED;
    return count;
}

int cache_policy_offer(struct cache_policy *policy, struct slot_group *group, int layer, const int32_t *experts,
                       int count, struct slot_move *moves) {
    struct item_heap entrants = {group->entrants.items, 0};
    for (int i = 0; i < count; i++) {
        int32_t expert = layer * policy->experts + experts[i];
        if (policy->may_enter[expert]) add_entrant(policy, &entrants, expert, i);
    }
    heapify(&entrants);
    return match(policy, group, entrants, find_victims(policy, group, layer),
                 (struct admission_terms){.noise = NOISE, .max_moves = count}, moves);
}
