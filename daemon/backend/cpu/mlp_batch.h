/* A layer's MLP and experts in the CPU's two steps: gate/up, and then down. */
#pragma once

#include "daemon/backend/cpu/state.h"

struct mlp_batch {
    struct cpu *cpu;
    const struct feed_forward *job;
    int group_shards; /* see layout_group_shards */
    struct inputs inputs;
    int mlp_count;
    bool from_disk, permuted; /* some of the layer's experts are; some gate or up has act-order */
    int first, end;           /* the experts of the running down projection; the MLP counts as -1 */
    int last_round;           /* with act-order, and the rows that it has so far: */
    int64_t permuted_rows;
};

static inline const struct expert_copies *mlp_batch_expert(const struct mlp_batch *f, int expert) {
    static const struct expert_copies with_its_layer = {0};
    if (f->cpu->d->layer[f->job->layer].drafts) return &with_its_layer;
    return expert_lookup(f->cpu->setup.experts, f->job->layer, expert);
}

/* Whether all slices take gate/up in one job. */
static inline bool mlp_batch_runs_at_once(const struct mlp_batch *f) {
    return !f->from_disk && !f->permuted;
}

/* mlp_slices.c. Fills cpu.slices. If they run at once, it chooses them too. */
void mlp_batch_list_slices(struct mlp_batch *f);
/* Points an expert's slice at its copy in RAM, if it has one yet. */
void mlp_batch_locate(const struct mlp_batch *f, struct mlp_slice *slice, int shard);

typedef bool slice_test(struct mlp_batch *f, struct mlp_slice *slice, int shard);

/* Gives units to the shard's slices that run next. */
void mlp_batch_choose(struct mlp_batch *f, int shard, int round, slice_test *is_ready);

/* Runs gate/up, in any order, for the slices that have not had it and for which `is_ready` holds. That is optional, is
 * asked for each shard's slices in turn, and may set their panels. */
void mlp_batch_gate_up(struct mlp_batch *f, slice_test *is_ready);

/* Runs down for the experts after the last call's, up to `end`. The call that ends with the layer's last
 * expert writes the output. No bit of it depends on how the experts are split among calls. */
void mlp_batch_down(struct mlp_batch *f, int end);

/* act_order.c. Gives a slice a round, and room for the inputs of its gate and up. The `first` slice of an MLP or an
 * expert takes the room, and the next ones share it. */
void mlp_batch_reserve_permuted(struct mlp_batch *f, const struct weight *const *weights, struct mlp_slice *slice,
                                bool first);
/* Encodes those for the slices that have units. */
void mlp_batch_permute(struct mlp_batch *f);

/* disk_experts.c. Both steps, for a layer with experts on disk. False if that did not get to its end. */
bool mlp_batch_run_from_disk(struct mlp_batch *f);
