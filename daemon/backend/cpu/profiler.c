/* Wraps the CPU backend's operations, to time them and to count the work that they cannot avoid. */
#include "daemon/backend/cpu/profiler.h"

#include <math.h>

#include "daemon/backend/cpu/state.h"
#include "proto/support/clock.h"

static void stop_counting(struct cpu_profiler *const *profiler) {
    (*profiler)->counting_seconds += clock_seconds();
}

/* The rest of the caller's time, in which it counts, is the profiler's own. */
#define PROFILED(cpu, part, operation, ...)                                                                            \
    __attribute__((cleanup(stop_counting))) struct cpu_profiler *const profiler = (cpu)->profiler;                     \
    struct reading *reading = &profiler->parts[part];                                                                  \
    pool_time((cpu)->pool, &reading->pool);                                                                            \
    const double began = clock_seconds();                                                                              \
    (cpu)->unprofiled->operation(&(cpu)->backend, __VA_ARGS__);                                                        \
    const double ended = clock_seconds();                                                                              \
    reading->seconds += ended - began;                                                                                 \
    profiler->counting_seconds -= ended;                                                                               \
    pool_time((cpu)->pool, NULL)

static void count(const struct cpu *cpu, enum profile_part part, int64_t bytes, int64_t multiplies,
                  enum input_form form) {
    const struct cpu_limits *limits = &cpu->profiler->limits;
    struct reading *reading = &cpu->profiler->parts[part];
    reading->bytes += (double)bytes;
    reading->multiplies += (double)multiplies;
    reading->min_seconds +=
        fmax(limits->read > 0 ? (double)bytes / limits->read : 0, (double)multiplies / limits->matmul[form]);
}

static void count_matrix(const struct cpu *cpu, enum profile_part part, struct matrix m, int tokens) {
    count(cpu, part, matrix_bytes(m.type, m.rows, m.cols), m.rows * m.cols * tokens,
          cpu_input_form(cpu->kernels, m.type, tokens));
}

static void count_weight(const struct cpu *cpu, enum profile_part part, const struct weight *w, int tokens) {
    if (w) count_matrix(cpu, part, (struct matrix){NULL, w->type, w->count * w->rows, w->cols, 0}, tokens);
}

static void embed(struct backend *backend, const struct embed_operands *o) {
    PROFILED(cpu_of(backend), PART_EMBEDDING, embed, o);
}

static void project(struct backend *backend, const struct projection *p) {
    struct cpu *cpu = cpu_of(backend);
    const struct weight *first = p->target[0].weight;
    enum profile_part part = first->layer < 0 ? PART_HEAD : first->role == W_O ? PART_OUTPUT : PART_PROJECTIONS;
    PROFILED(cpu, part, project, p);
    for (int i = 0; i < p->count; i++) count_weight(cpu, part, p->target[i].weight, p->tokens);
}

static void project_heads(struct backend *backend, const struct weight *weight, struct head_rows in,
                          struct head_rows out, int tokens) {
    enum profile_part part = weight->role == W_O_GROUPS ? PART_OUTPUT : PART_HEADS;
    PROFILED(cpu_of(backend), part, project_heads, weight, in, out, tokens);
    count_weight(cpu_of(backend), part, weight, tokens);
}

static void store_kv(struct backend *backend, const struct store_kv_operands *o) {
    PROFILED(cpu_of(backend), PART_STORE, store_kv, o);
}

static void store_compressed_kv(struct backend *backend, const struct compressed_kv_operands *o) {
    PROFILED(cpu_of(backend), PART_STORE, store_compressed_kv, o);
}

static void finish_heads(struct backend *backend, const struct finish_heads_operands *o) {
    PROFILED(cpu_of(backend), PART_OUTPUT, finish_heads, o);
}

/* A token reads the state with its query and its key, and adds to it. */
static void gated_delta_net(struct backend *backend, const struct gated_delta_net_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    int64_t cells = (int64_t)o->shape.value_heads * o->shape.key_dim * o->shape.value_dim;
    PROFILED(cpu, PART_DELTA, gated_delta_net, o);
    count(cpu, PART_DELTA, 4 * cells, 3 * cells * o->slice.count, INPUT_F32);
}

static void select_entries(struct backend *backend, const struct select_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    int64_t scores = 0, keys = 0;
    PROFILED(cpu, PART_SCAN, select, o);
    for (const int32_t *p = cpu->step->position + o->range.first, *end = p + o->range.count; p < end; p++)
        scores += keys = indexer_scan_count(&o->shape, o->ratio, *p);
    count(cpu, PART_SCAN, 2 * keys * o->shape.dim, scores * o->shape.heads * o->shape.dim, INPUT_F32);
}

static void hyper_connections_pre(struct backend *backend, const struct hyper_connection_operands *o) {
    PROFILED(cpu_of(backend), PART_STREAMS, hyper_connections_pre, o);
    count_weight(cpu_of(backend), PART_STREAMS, o->matrix, o->rows);
}

static void hyper_connections_post(struct backend *backend, const struct hyper_connection_operands *o) {
    PROFILED(cpu_of(backend), PART_STREAMS, hyper_connections_post, o);
}

static void gated_residual_read(struct backend *backend, const struct gated_residual_operands *o) {
    PROFILED(cpu_of(backend), PART_STREAMS, gated_residual_read, o);
    count_weight(cpu_of(backend), PART_STREAMS, o->down, o->rows);
    count_weight(cpu_of(backend), PART_STREAMS, o->up, o->rows);
}

static void gated_residual_write(struct backend *backend, const struct gated_residual_operands *o) {
    PROFILED(cpu_of(backend), PART_STREAMS, gated_residual_write, o);
}

/* The range is of one sequence. A score and its value take `width` multiply-adds. Returns the keys that are read. */
static int64_t count_attention(const struct cpu *cpu, const struct attention_operands *o, int64_t width) {
    int64_t scores = 0, keys = 0, window = o->cache->window ? o->cache->window : INT32_MAX;
    for (const int32_t *p = cpu->step->position + o->range.first, *end = p + o->range.count; p < end; p++)
        scores += keys = o->lists ? list_max_length(o->lists, *p) : min64(*p + 1, window);
    int min = cpu->kernels->bf16_attention_rows;
    count(cpu, PART_ATTENTION, keys * o->cache->page.page / PAGE_TOKENS, scores * o->heads * width,
          min && o->range.count * o->heads / o->cache->kv_heads >= min ? INPUT_BF16 : INPUT_F32);
    return keys;
}

static void attend(struct backend *backend, const struct attention_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    PROFILED(cpu, PART_ATTENTION, attend, o);
    count_attention(cpu, o, o->cache->key_dim + o->cache->value_dim);
}

static void attend_expanded(struct backend *backend, const struct expanded_attention_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    PROFILED(cpu, PART_ATTENTION, attend_expanded, o);
    int keys = (int)count_attention(cpu, &o->attention, o->attention.query_width + o->value_up->rows);
    count_weight(cpu, PART_ATTENTION, o->key_up, keys);
    count_weight(cpu, PART_ATTENTION, o->value_up, keys);
}

static void route(struct backend *backend, const struct route_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    PROFILED(cpu, o->router ? PART_ROUTER : PART_DENSE, route, o);
    count_weight(cpu, PART_ROUTER, o->router, o->tokens);
}

static void feed_forward(struct backend *backend, const struct feed_forward *job) {
    struct cpu *cpu = cpu_of(backend);
    enum profile_part part = job->experts.of[0] ? PART_EXPERTS : PART_DENSE;
    PROFILED(cpu, part, feed_forward, job);
    for (int shard = 0; shard < cpu->shards; shard++)
        for (int i = 0; i < cpu->slice_counts[shard]; i++) {
            const struct mlp_slice *slice = shard_slices(cpu, shard) + i;
            count_matrix(cpu, part, slice->gate, slice->tokens);
            count_matrix(cpu, part, slice->up, slice->tokens);
            count_matrix(cpu, part, slice->down, slice->tokens);
        }
}

void cpu_profiler_start(struct backend *backend, struct cpu_profiler *profiler) {
    static struct backend_operations profiled;
    struct cpu *cpu = cpu_of(backend);
    if (!cpu->profiler) cpu->unprofiled = backend->operations;
    cpu->profiler = profiler;
    profiled = *cpu->unprofiled;
    profiled.embed = embed;
    profiled.project = project;
    profiled.project_heads = project_heads;
    profiled.store_kv = store_kv;
    profiled.attend = attend;
    profiled.attend_expanded = attend_expanded;
    profiled.store_compressed_kv = store_compressed_kv;
    profiled.select = select_entries;
    profiled.finish_heads = finish_heads;
    profiled.gated_delta_net = gated_delta_net;
    profiled.hyper_connections_pre = hyper_connections_pre;
    profiled.hyper_connections_post = hyper_connections_post;
    profiled.gated_residual_read = gated_residual_read;
    profiled.gated_residual_write = gated_residual_write;
    profiled.route = route;
    profiled.feed_forward = feed_forward;
    backend->operations = &profiled;
}
