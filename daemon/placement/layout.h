/* From each weight's device to its pieces and their offsets. */
#pragma once

#include "daemon/placement/plan.h"
#include "daemon/placement/roles.h"
#include "proto/support/error.h"

enum { SHARD_UNIT = 2 << 20 };

struct index_range {
    int64_t first, length;
};

/* An MLP's or an expert's width is cut among groups of consecutive shards, at whole blocks of its down projection. This
 * is the size of a layer's groups: the least with which all get about as many blocks. */
int layout_group_shards(const struct layer *layer, int shards);

/* The rows that a shard has of its group's columns, in each of a layer's down projections. */
struct index_range layout_down_rows(int64_t rows, int group_shards, int shard);

/* As a layer below: the weights that a drafter has outside its layers. */
enum { DRAFTER_GLOBALS = -2 };

/* The bytes that a part takes on a GPU; for PART_EXPERTS, one expert. `layer` is -1 for the embedding and the head. */
int64_t layout_part_bytes(const struct description *description, int layer, enum part part);

/* The bytes of one of a layer's experts when it is sliced for the host. */
int64_t layout_sliced_expert_bytes(const struct description *description, int layer, int shards);

/* Given the devices and holders in `plan` and each expert's home [layers][experts], sets the shards' ranges, all
 * `weights`, and the pieces too if plan.placed is there. */
void layout_weights(const struct description *description, const uint8_t *homes, struct plan *plan);

/* Makes plan.placed. */
bool layout_allocate(const struct description *description, struct plan *plan, struct error *error);

/* The bytes of all the pieces of one matrix. */
int64_t layout_placed_bytes(const struct plan *plan, const struct weight *weight, int64_t matrix);

static inline int plan_expert_home(const struct plan *plan, const struct description *description, int layer,
                                   int expert) {
    if (plan->homes) return plan->homes[expert_slot(description, layer, expert)];
    return plan_pieces(plan, description->layer[layer].of[W_EXPERT_DOWN], expert)->device;
}

/* The device that computes an expert while the running requests have so many tokens. */
static inline int plan_expert_device(const struct plan *plan, const struct description *description, int layer,
                                     int expert, int64_t kv_tokens) {
    struct cached_expert slot = plan_cached_expert(plan, description, layer, expert);
    bool cached =
        slot.gpu != DEVICE_HOST && slot.offset >= ceil_div(kv_tokens, PAGE_TOKENS) * plan->device[slot.gpu].frame_bytes;
    return cached ? slot.gpu : plan_expert_home(plan, description, layer, expert);
}
