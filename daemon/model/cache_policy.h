/* Which experts the slots in VRAM should hold. It only keeps books, so a recorded trace can be replayed through it.
 *
 * An expert's score is the chance that the next token chooses it, estimated from decayed counts. It takes another's
 * slot only if its lead is more than noise, and enough to pay for the upload. An expert is named by its index,
 * `layer * experts + expert`. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { UNCACHED = -1 };

/* A binary heap with the greatest key on top. */
struct item_heap {
    struct scored_item *items;
    int count;
};

/* Slots of one size on one GPU. One thread at a time may use a group. */
struct slot_group {
    int count, open;                    /* only the first `open` may hold experts */
    int32_t *expert;                    /* [count]; UNCACHED for an empty slot */
    bool *takes_layer;                  /* [layers]; the owner sets it */
    float upload_cost;                  /* the time that an upload takes from the passes, in misses; likewise */
    struct item_heap entrants, victims; /* of cache_policy_rank; the other calls use their room */
};

struct cache_policy {
    int layers, experts;
    float *recent, *lasting; /* [layers][experts]: uses for each token, over a short and a long past */
    float *score;            /* likewise: a blend of the two */
    bool *may_enter;         /* likewise: it may be cached, and is in no slot. The owner sets it at first */
    /* [layers]: the regression of uses on `recent - lasting`, whose slope is the weight of `recent` in the blend. It is
     * 0 where the last few tokens say nothing of the next, so even routing causes no uploads. */
    struct recency_fit {
        float covariance, variance;
    } * fit;
};

/* `expert` now has `slot`, which `evicted` had. */
struct slot_move {
    int32_t slot, expert, evicted;
    int32_t from; /* where it was: a slot that has closed, or a place in the list of those offered */
};

/* `counts` [layers][experts] are those of earlier runs, or NULL. False if memory is short; free them either way. */
bool cache_policy_init(struct cache_policy *policy, int layers, int experts, int top_k, const uint64_t *counts);
void cache_policy_free(struct cache_policy *policy);
/* Its slots start empty and open. */
bool slot_group_init(struct slot_group *group, const struct cache_policy *policy, int slots);
void slot_group_free(struct slot_group *group);

/* Gives a slot to an expert, or with UNCACHED empties it. Returns the expert that had it. */
int32_t cache_policy_put(struct cache_policy *policy, struct slot_group *group, int slot, int32_t expert);

/* Of a layer's latest tokens, `pairs` [experts] chose each expert. Threads may note different layers at once. */
void cache_policy_note(struct cache_policy *policy, int layer, const float *pairs, int tokens);

/* Orders the group's experts for cache_policy_admit. It reads every score, so it takes far longer than that. */
void cache_policy_rank(const struct cache_policy *policy, struct slot_group *group);

/* These three make moves, list them in `moves` [group->count] with the most useful first, and return their number. */

/* Uploads from RAM. Each call needs a new cache_policy_rank, with no change to this group's slots since. */
int cache_policy_admit(struct cache_policy *policy, struct slot_group *group, int max_moves, struct slot_move *moves);
/* Sets the number of open slots. The best experts of those that close replace the worst of the rest, and the others
 * stay where they are, for the caller to empty. */
int cache_policy_resize(struct cache_policy *policy, struct slot_group *group, int open, struct slot_move *moves);
/* These experts of one layer are in VRAM anyway. They replace only experts of that layer, and no other is touched. */
int cache_policy_offer(struct cache_policy *policy, struct slot_group *group, int layer, const int32_t *experts,
                       int count, struct slot_move *moves);
