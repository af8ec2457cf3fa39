/* Wraps the CPU backend's operations, to time them and to count the work that they cannot avoid. */
#include "daemon/backend/cpu/meter.h"

#include <math.h>

#include "daemon/backend/cpu/state.h"
#include "proto/support/clock.h"

#define METERED(cpu, part, operation, ...)                                                                             \
    do {                                                                                                               \
        struct reading *reading = &(cpu)->meter->parts[part];                                                          \
        pool_time((cpu)->pool, &reading->pool);                                                                        \
        reading->seconds -= clock_seconds();                                                                           \
        (cpu)->unmetered->operation(&(cpu)->backend, __VA_ARGS__);                                                     \
        reading->seconds += clock_seconds();                                                                           \
        pool_time((cpu)->pool, NULL);                                                                                  \
    } while (0)

static void count(const struct cpu *cpu, enum meter_part part, int64_t bytes, int64_t multiplies,
                  enum input_form form) {
    const struct cpu_limits *limits = &cpu->meter->limits;
    struct reading *reading = &cpu->meter->parts[part];
    reading->bytes += (double)bytes;
    reading->multiplies += (double)multiplies;
    reading->least_seconds +=
        fmax(limits->read > 0 ? (double)bytes / limits->read : 0, (double)multiplies / limits->multiply[form]);
}

static void count_matrix(const struct cpu *cpu, enum meter_part part, struct matrix m, int tokens) {
    count(cpu, part, matrix_bytes(m.type, m.rows, m.cols), m.rows * m.cols * tokens,
          cpu_input_form(cpu->kernels, m.type, tokens));
}

static void count_weight(const struct cpu *cpu, enum meter_part part, const struct weight *w, int tokens) {
    if (w) count_matrix(cpu, part, (struct matrix){NULL, w->type, w->count * w->rows, w->cols}, tokens);
}

static void project(struct backend *backend, const struct projection *p) {
    struct cpu *cpu = cpu_of(backend);
    const struct weight *first = p->target[0].weight;
    enum meter_part part = first->layer < 0 ? PART_HEAD : first->role == W_O ? PART_OUTPUT : PART_PROJECTIONS;
    METERED(cpu, part, project, p);
    for (int i = 0; i < p->count; i++) count_weight(cpu, part, p->target[i].weight, p->tokens);
}

static void project_heads(struct backend *backend, const struct weight *weight, struct head_rows in,
                          struct head_rows out, int tokens) {
    METERED(cpu_of(backend), PART_HEADS, project_heads, weight, in, out, tokens);
    count_weight(cpu_of(backend), PART_HEADS, weight, tokens);
}

static void store_keys(struct backend *backend, int layer, struct token_range range) {
    METERED(cpu_of(backend), PART_STORE, store_keys, layer, range);
}

/* The range is of one sequence. A score and its value take `width` multiply-adds. Returns the keys that are read. */
static int64_t count_attention(const struct cpu *cpu, int layer, struct token_range range, int64_t width) {
    const struct description *d = cpu->d;
    int64_t scores = 0, keys = 0, window = d->layer[layer].windowed ? d->window : INT32_MAX;
    for (int t = range.first; t < range.first + range.count; t++)
        scores += keys = min64(cpu->step->position[t] + 1, window);
    int least = cpu->kernels->bf16_attention_rows;
    count(cpu, PART_ATTENTION, keys * cpu->page.page / PAGE_TOKENS, scores * d->heads * width,
          least && range.count * d->heads / d->kv_heads >= least ? INPUT_BF16 : INPUT_F32);
    return keys;
}

static void attend(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    METERED(cpu, PART_ATTENTION, attend, layer, range);
    count_attention(cpu, layer, range, cpu->extents.head_key + cpu->extents.head_output);
}

static void attend_expanded(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    METERED(cpu, PART_ATTENTION, attend_expanded, layer, range);
    int keys = (int)count_attention(cpu, layer, range, cpu->d->key_dim + cpu->d->value_dim);
    count_weight(cpu, PART_ATTENTION, cpu->d->layer[layer].of[W_K_EXPAND], keys);
    count_weight(cpu, PART_ATTENTION, cpu->d->layer[layer].of[W_V_EXPAND], keys);
}

static void route(struct backend *backend, int layer, int tokens) {
    struct cpu *cpu = cpu_of(backend);
    const struct weight *router = cpu->d->layer[layer].of[W_ROUTER];
    METERED(cpu, router ? PART_ROUTER : PART_DENSE, route, layer, tokens);
    count_weight(cpu, PART_ROUTER, router, tokens);
}

static void feed_forward(struct backend *backend, const struct feed_forward *job) {
    struct cpu *cpu = cpu_of(backend);
    enum meter_part part = cpu->d->layer[job->layer].of[W_ROUTER] ? PART_EXPERTS : PART_DENSE;
    METERED(cpu, part, feed_forward, job);
    for (int shard = 0; shard < cpu->shards; shard++)
        for (int i = 0; i < cpu->slice_counts[shard]; i++) {
            const struct network_slice *slice = shard_slices(cpu, shard) + i;
            count_matrix(cpu, part, slice->gate, slice->tokens);
            count_matrix(cpu, part, slice->up, slice->tokens);
            count_matrix(cpu, part, slice->down, slice->tokens);
        }
}

void cpu_meter_start(struct backend *backend, struct cpu_meter *meter) {
    static struct backend_operations metered;
    struct cpu *cpu = cpu_of(backend);
    if (!cpu->meter) cpu->unmetered = backend->operations;
    cpu->meter = meter;
    metered = *cpu->unmetered;
    metered.project = project;
    metered.project_heads = project_heads;
    metered.store_keys = store_keys;
    metered.attend = attend;
    metered.attend_expanded = attend_expanded;
    metered.route = route;
    metered.feed_forward = feed_forward;
    backend->operations = &metered;
}
