/* The host's work under the clock. The CPU backend's operations are charged for the bytes and multiplications that its
 * profiler counts. In a dry run no weights are read, and the workers' tasks are skipped. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/backend/cpu/measure.h"
#include "daemon/backend/cpu/mlp_batch.h"
#include "daemon/backend/cpu/profiler.h"
#include "daemon/backend/cpu/state.h"
#include "daemon/backend/cuda/cuda.h"
#include "daemon/model/cache_policy.h"
#include "daemon/placement/topology.h"
#include "daemon/store/load.h"
#include "tests/emulator/clock/clock.h"
#include "tests/emulator/clock/dry_rows.h"
#include "tests/emulator/clock/routing.h"
#include "tests/emulator/sparse.h"

enum { BULK_BYTES = 64 << 10 }; /* a smaller memcpy or memset is free */

static struct cpu_profiler profiler;
static struct backend_operations profiled, charged;

static void begin_operation(void) {
    memset(profiler.parts, 0, sizeof profiler.parts);
    clock_enter_operation();
}

/* `row_bytes` are those of activations, which the profiler does not count. */
static void end_operation(int64_t row_bytes) {
    double bytes = (double)row_bytes, seconds = bytes / profiler.limits.read;
    for (const struct reading *part = profiler.parts; part < profiler.parts + PART_COUNT; part++)
        bytes += part->bytes, seconds += part->min_seconds;
    clock_leave_operation();
    clock_charge_workers(seconds, bytes);
}

/* Each operation with the type of its operands `o`, and how many floats of activations it reads and writes. */
#define CHARGED_OPERATIONS(X)                                                                                          \
    X(embed, embed_operands, (int64_t)cpu_of(backend)->step->tokens * o->copies * o->weight->cols)                     \
    X(project, projection, o->tokens * o->target[0].weight->cols)                                                      \
    X(rms_norm, rms_norm_operands, 2L * o->rows * o->norm->cols)                                                       \
    X(attend, attention_operands, 0)                                                                                   \
    X(attend_expanded, expanded_attention_operands, 0)                                                                 \
    X(select, select_operands, 0)                                                                                      \
    X(gated_delta_net, gated_delta_net_operands, 0)                                                                    \
    X(hyper_connections_pre, hyper_connection_operands, 0)                                                             \
    X(gated_residual_read, gated_residual_operands, 0)                                                                 \
    X(feed_forward, feed_forward, 2L * o->tokens * o->routed.width)

#define DEFINE_CHARGED(name, operands, floats)                                                                         \
    static void charge_##name(struct backend *backend, const struct operands *o) {                                     \
        begin_operation();                                                                                             \
        profiled.name(backend, o);                                                                                     \
        end_operation(4L * (floats));                                                                                  \
    }
CHARGED_OPERATIONS(DEFINE_CHARGED)

static void charge_project_heads(struct backend *backend, const struct weight *weight, struct head_rows in,
                                 struct head_rows out, int tokens) {
    begin_operation();
    profiled.project_heads(backend, weight, in, out, tokens);
    end_operation(0);
}

static void charge_route(struct backend *backend, const struct route_operands *o) {
    struct route_operands real = *o;
    bool made_up = clock_is_dry() && o->router;
    if (made_up) real.router = NULL;
    begin_operation();
    profiled.route(backend, &real);
    if (made_up) {
        int64_t experts = o->routed.routing->experts;
        profiled.project(backend, &(struct projection){.input = o->input,
                                                       .input_stride = o->routed.width,
                                                       .tokens = o->tokens,
                                                       .count = 1,
                                                       .target = {{o->router, NULL, o->logits, experts}}});
        made_up_routing_choose(o->layer, o->tokens, routed_choices(&o->routed, 0), o->routed.stride,
                               cpu_of(backend)->counts + o->layer * experts);
    }
    end_operation(8L * o->tokens * o->routed.width);
}

static void charge_copy_floats(struct backend *backend, const float *from, float *to, int64_t count, bool add) {
    begin_operation();
    if (!clock_is_dry())
        profiled.copy_floats(backend, from, to, count, add);
    else if (!add)
        sparse_copy(to, 0, from, 0, 4 * count, 1);
    end_operation((add ? 12 : 8) * count);
}

static void charge_pack_rows(struct backend *backend, const struct half_rows *shape, const float *from, float *packed) {
    begin_operation();
    if (clock_is_dry())
        dry_pack_rows(*shape, from, packed);
    else
        profiled.pack_rows(backend, shape, from, packed);
    end_operation(6 * shape->width * shape->rows);
}

static void charge_unpack_rows(struct backend *backend, const struct half_rows *shape, const float *packed, float *to,
                               bool add) {
    begin_operation();
    if (clock_is_dry())
        dry_unpack_rows(*shape, packed, to);
    else
        profiled.unpack_rows(backend, shape, packed, to, add);
    end_operation((add ? 10 : 6) * shape->width * shape->rows);
}

/* One node, whose RAM holds any model. */
WRAPPED(bool, topology_discover)(struct topology *topology, struct error *error) {
    enum { CORES = 16 };
    int64_t ram = (int64_t)2 << 40;
    *topology = (struct topology){.node_count = 1,
                                  .nodes = malloc(sizeof *topology->nodes),
                                  .processor_count = CORES,
                                  .processors = calloc(CORES, sizeof *topology->processors),
                                  .processor_name = "a modelled CPU",
                                  .cores = CORES,
                                  .available = ram,
                                  .cgroup = {INT64_MAX, INT64_MAX, INFINITY}};
    if (!topology->nodes || !topology->processors) {
        topology_free(topology);
        return fail_memory(error);
    }
    topology->nodes[0] = (struct numa_node){.cores = CORES, .available = ram};
    for (int i = 0; i < CORES; i++) topology->processors[i] = (struct processor){.cpu = i, .rank = i};
    return true;
}

WRAPPED(bool, cpu_measure_rates)
(const struct host_threads *host, const struct cpu_kernels *kernels, const bool types[TYPE_ID_LIMIT],
 struct rates *rates, bool *disturbed, struct error *error) {
    (void)host, (void)kernels, (void)error;
    rates->ram = clock_host()->ram_bytes;
    for (int type = 0; type < TYPE_ID_LIMIT; type++)
        if (types[type]) rates->cpu[type] = (struct cpu_rate){clock_host()->cpu_bytes, clock_host()->operations};
    *disturbed = false;
    return true;
}

WRAPPED(struct backend *, cpu_create)(const struct cpu_setup *setup, struct error *error) {
    struct backend *backend = cpu_create(setup, error);
    if (!backend) return NULL;
    profiler.limits.read = clock_host()->cpu_bytes;
    for (int form = 0; form < INPUT_FORM_COUNT; form++) profiler.limits.matmul[form] = clock_host()->operations / 2;
    cpu_profiler_start(backend, &profiler);
    charged = profiled = *backend->operations;
#define INSTALL(name, operands, floats) charged.name = charge_##name;
    CHARGED_OPERATIONS(INSTALL)
    charged.project_heads = charge_project_heads;
    charged.route = charge_route;
    charged.copy_floats = charge_copy_floats;
    charged.pack_rows = charge_pack_rows;
    charged.unpack_rows = charge_unpack_rows;
    backend->operations = &charged;
    return backend;
}

static _Thread_local int routed_layer;

WRAPPED(void, cuda_route)(struct backend *backend, const struct route_operands *o) {
    routed_layer = o->layer;
    cuda_route(backend, o);
}

int layer_being_routed(void) {
    return routed_layer;
}

/* As measured on a Zen 5 core. */
WRAPPED(void, cache_policy_rank)(const struct cache_policy *policy, struct slot_group *group) {
    static const double EXPERT_SECONDS = 1.2e-9, SLOT_SECONDS = 5e-9;
    double seconds = SLOT_SECONDS * group->open;
    for (int layer = 0; layer < policy->layers; layer++)
        if (group->takes_layer[layer]) seconds += EXPERT_SECONDS * policy->experts;
    cache_policy_rank(policy, group);
    clock_charge_thread(seconds, 0);
}

/* The profiler counts these slices, so with many shards even a dry run needs the tasks that list them. */
static bool lists_slices;

WRAPPED(void, mlp_batch_list_slices)(struct mlp_batch *batch) {
    lists_slices = true;
    mlp_batch_list_slices(batch);
    lists_slices = false;
}

WRAPPED(void, pool_run)(struct pool *pool, int64_t units, int64_t max, task_function function, void *context) {
    if (!clock_is_dry()) pool_run(pool, units, max, function, context);
}

WRAPPED(void, pool_run_shards)
(struct pool *pool, const int64_t *units, int64_t max, task_function function, void *context) {
    if (!clock_is_dry() || lists_slices) pool_run_shards(pool, units, max, function, context);
}

WRAPPED(bool, load_weights)(const struct load *request, struct error *error) {
    return clock_is_dry() || load_weights(request, error);
}

/* Locking would make every page resident. */
WRAPPED(int, mlock)(const void *start, size_t bytes) {
    return clock_is_dry() ? 0 : mlock(start, bytes);
}

WRAPPED(void *, memcpy)(void *to, const void *from, size_t bytes) {
    if (bytes >= BULK_BYTES && clock_is_dry())
        sparse_copy(to, 0, from, 0, bytes, 1);
    else
        memcpy(to, from, bytes);
    if (bytes >= BULK_BYTES && !clock_in_operation()) clock_charge_thread(0, 2.0 * (double)bytes);
    return to;
}

WRAPPED(void *, memset)(void *memory, int value, size_t bytes) {
    if (bytes < BULK_BYTES || value || !clock_is_dry()) return memset(memory, value, bytes);
    sparse_clear(memory, bytes);
    return memory;
}
