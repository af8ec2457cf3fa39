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
    enum meter_part part = weight->role == W_O_GROUPS ? PART_OUTPUT : PART_HEADS;
    METERED(cpu_of(backend), part, project_heads, weight, in, out, tokens);
    count_weight(cpu_of(backend), part, weight, tokens);
}

static void store_keys(struct backend *backend, int layer, struct token_range range) {
    METERED(cpu_of(backend), PART_STORE, store_keys, layer, range);
}

static void store_entries(struct backend *backend, int layer, struct token_range slice) {
    METERED(cpu_of(backend), PART_STORE, store_entries, layer, slice);
}

static void finish_heads(struct backend *backend, int layer, struct token_range range) {
    METERED(cpu_of(backend), PART_OUTPUT, finish_heads, layer, range);
}

/* A token reads the state with its query and its key, and adds to it. */
static void recur(struct backend *backend, int layer, struct token_range slice) {
    struct cpu *cpu = cpu_of(backend);
    const struct delta_shape *s = &cpu->d->delta;
    int64_t cells = (int64_t)s->value_heads * s->key_dim * s->value_dim;
    METERED(cpu, PART_DELTA, recur, layer, slice);
    count(cpu, PART_DELTA, 4 * cells, 3 * cells * slice.count, INPUT_F32);
}

static void select_entries(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    const struct description *d = cpu->d;
    int64_t scores = 0, keys = 0;
    METERED(cpu, PART_SCAN, select, layer, range);
    for (const int32_t *p = cpu->step->position + range.first, *end = p + range.count; p < end; p++)
        if (layer_selects_at(d, layer, *p)) scores += keys = entry_count(d->layer[layer].ratio, *p);
    count(cpu, PART_SCAN, 2 * keys * d->index.dim, scores * d->index.heads * d->index.dim, INPUT_F32);
}

static void read_streams(struct backend *backend, const struct weight *const *mix, int rows) {
    METERED(cpu_of(backend), PART_STREAMS, read_streams, mix, rows);
    count_weight(cpu_of(backend), PART_STREAMS, mix[0], rows);
}

static void write_streams(struct backend *backend, int rows) {
    METERED(cpu_of(backend), PART_STREAMS, write_streams, rows);
}

/* The range is of one sequence. A score and its value take `width` multiply-adds. Returns the keys that are read. */
static int64_t count_attention(const struct cpu *cpu, int layer, struct token_range range, int64_t width) {
    const struct description *d = cpu->d;
    int64_t scores = 0, keys = 0, window = d->layer[layer].windowed ? d->window : INT32_MAX;
    struct key_lists lists = layer_key_lists(d, layer, &cpu->cache[layer], cpu->cache_type);
    for (const int32_t *p = cpu->step->position + range.first, *end = p + range.count; p < end; p++)
        scores += keys = lists.ratio ? list_length(&lists, *p) : min64(*p + 1, window);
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

static void attend_listed(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    METERED(cpu, PART_ATTENTION, attend_listed, layer, range);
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
    metered.attend_listed = attend_listed;
    metered.store_entries = store_entries;
    metered.select = select_entries;
    metered.finish_heads = finish_heads;
    metered.recur = recur;
    metered.read_streams = read_streams;
    metered.write_streams = write_streams;
    metered.route = route;
    metered.feed_forward = feed_forward;
    backend->operations = &metered;
}
