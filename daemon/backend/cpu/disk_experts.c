/* A layer with experts on disk. The workers compute the experts that are in RAM, a group at a time, and between two
 * groups repack those that have been read. When an expert arrives changes no bit of the result. */
#include <string.h>

#include "daemon/backend/cpu/mlp_batch.h"
#include "kernels/cpu/route.h"

/* So few that the disk has not run out of reads before the group is done. */
enum { GROUP_EXPERTS = 8 };

/* What cpu.marks say of each expert. */
enum { WAITING, IN_GATE_UP, GATE_UP_DONE };

static void unpack_task(void *context, struct task task) {
    for (int64_t part = task.first; part < task.end; part++) disk_unpack(context, (int)part, task.worker);
}

static void take_arrivals(struct cpu *cpu, bool wait) {
    int parts = disk_collect(cpu->setup.disk, wait);
    if (!parts) return;
    pool_run(cpu->pool, parts, 1, unpack_task, cpu->setup.disk);
    disk_settle(cpu->setup.disk);
}

/* Predicts the next layer's experts by running its router on this layer's input. It overwrites the gate logits. */
static void mark_likely(struct cpu *cpu, const struct route_operands *o) {
    const struct routing *routing = o->routed.routing;
    int64_t experts = routing->experts;
    cpu_project(&cpu->backend, &(struct projection){.input = o->input,
                                                    .input_stride = o->routed.width,
                                                    .tokens = o->tokens,
                                                    .norm = o->router_norm ? o->router_norm : o->norm,
                                                    .epsilon = o->epsilon,
                                                    .count = 1,
                                                    .target = {{o->router, o->logit_bias, o->logits, experts}},
                                                    .scale = o->scale});
    int32_t *chosen = cpu->scratch.expert_ends;
    float *mix = cpu->scratch.prefetched_mix;
    for (int64_t t = 0; t < o->tokens; t++) {
        cpu_route(cpu->kernels, routing, o->logits + t * experts, cpu_vector(cpu, o->choice_bias),
                  worker_scratch(cpu, (struct task){0}), chosen, mix);
        for (int i = 0; i < routing->top_k; i++) cpu->marks[chosen[i]] = true;
    }
}

/* A long prompt wants nearly every expert. Otherwise the next layer's router predicts them. */
static void prefetch_next_layer(struct cpu *cpu, const struct feed_forward *job) {
    const struct description *d = cpu->d;
    int next = job->layer + 1;
    if (next >= d->layers || !disk_serves(cpu->setup.disk, next)) return;
    bool all = job->tokens >= disk_tokens_for_all(&d->routing);
    /* The last layer runs only for the outputs. */
    if (all ? next + 1 == d->layers && cpu->step->outputs < job->tokens : !job->next_route && !job->next_pairs) return;
    for (int e = 0; e < d->routing.experts; e++) cpu->marks[e] = all || (job->next_pairs && job->next_pairs[e] > 0);
    if (job->next_route) mark_likely(cpu, job->next_route);
    disk_prefetch(cpu->setup.disk, cpu->marks);
}

static bool joins_group(struct mlp_batch *f, struct mlp_slice *slice, int shard) {
    const struct cpu *cpu = f->cpu;
    if (slice->expert < 0) return true;
    if (cpu->marks[slice->expert] != IN_GATE_UP) return false;
    mlp_batch_locate(f, slice, shard);
    return true;
}

/* Runs gate/up for a group of experts that are in RAM, and the shared expert with the first group. False if no expert
 * was ready. */
static bool gate_up_group(struct mlp_batch *f, bool first) {
    struct cpu *cpu = f->cpu;
    int experts = cpu->d->routing.experts, count = 0;
    for (int e = 0; e < experts && count < GROUP_EXPERTS; e++) {
        if (cpu->marks[e] != WAITING || !mlp_batch_expert(f, e)->ram) continue;
        cpu->marks[e] = IN_GATE_UP;
        count++;
    }
    if (count || first) mlp_batch_gate_up(f, joins_group);
    for (int e = 0; e < experts; e++) cpu->marks[e] += cpu->marks[e] == IN_GATE_UP;
    return count;
}

/* Each down projection reads and writes all the sums, so it waits for a whole group unless the workers are `idle`. */
static bool down_group(struct mlp_batch *f, bool idle) {
    struct cpu *cpu = f->cpu;
    int experts = cpu->d->routing.experts, first = (int)max64(f->end, 0), end = first, count = 0;
    for (; end < experts && cpu->marks[end] == GATE_UP_DONE && count < GROUP_EXPERTS; end++)
        count += cpu->token_counts[end] > 0;
    if (end < experts && count < (idle ? 1 : GROUP_EXPERTS)) return false;
    mlp_batch_down(f, end);
    for (int e = first; e < end; e++) disk_release(cpu->setup.disk, e);
    return true;
}

bool mlp_batch_run_from_disk(struct mlp_batch *f) {
    struct cpu *cpu = f->cpu;
    struct disk *disk = cpu->setup.disk;
    if (disk_has_failed(disk)) return false;
    disk_want(disk, f->job->layer, cpu->token_counts, f->job->tokens);
    prefetch_next_layer(cpu, f->job);
    cpu_encode_inputs(cpu, &f->inputs); /* the prediction has used their buffers */
    memset(cpu->marks, GATE_UP_DONE, cpu->d->routing.experts);
    for (int shard = 0; shard < cpu->shards; shard++)
        for (int i = 0; i < cpu->slice_counts[shard]; i++)
            if (shard_slices(cpu, shard)[i].expert >= 0) cpu->marks[shard_slices(cpu, shard)[i].expert] = WAITING;
    for (bool first = true, idle = false; f->end < cpu->d->routing.experts; first = false) {
        take_arrivals(cpu, idle);
        while (disk_has_failed(disk) && disk_is_reading(disk) && !cpu_abandoned(cpu)) take_arrivals(cpu, true);
        if (disk_has_failed(disk) || cpu_abandoned(cpu)) return false;
        bool ran = gate_up_group(f, first);
        idle = !down_group(f, !ran) && !ran;
    }
    take_arrivals(cpu, false);
    return true;
}
