/* The CPU backend's memory, and its operations on whole rows. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/backend/cpu/state.h"
#include "kernels/cpu/route.h"

void cpu_for_rows(struct cpu *cpu, int64_t rows, int64_t width, task_function function, void *context) {
    if (cpu_rows_worth_sharing(rows, width))
        pool_run(cpu->pool, rows, rows, function, context);
    else
        function(context, (struct task){.end = rows});
}

static void begin(struct backend *backend, const struct step *step) {
    cpu_of(backend)->step = step;
}

static void embed_task(void *context, struct task task) {
    const struct cpu *cpu = job_cpu(context);
    const struct embed_operands *o = job_operands(context);
    int64_t width = o->weight->cols;
    for (int64_t t = task.first; t < task.end; t++) {
        int64_t token = cpu->step->token[t];
        const struct piece *piece = plan_pieces(cpu->setup.plan, o->weight, 0);
        while (token < piece->first_row || token >= piece->first_row + piece->rows) piece++;
        struct matrix matrix = cpu_matrix(cpu, o->weight, piece);
        float *row = o->out + t * o->copies * width;
        matrix_decode_row(&matrix, token - piece->first_row, row);
        for (int64_t i = 0; o->scale != 1 && i < width; i++) row[i] *= o->scale;
        for (int64_t s = 1; s < o->copies; s++) memcpy(row + s * width, row, width * sizeof *row);
    }
}

static void embed(struct backend *backend, const struct embed_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, cpu->step->tokens, o->weight->cols, embed_task, &(struct operation_job){cpu, o});
}

static void keep_outputs(struct backend *backend, float *rows, int64_t width) {
    const struct step *step = cpu_of(backend)->step;
    for (int64_t i = 0; i < step->outputs; i++)
        memmove(rows + i * width, rows + step->output_row[i] * width, width * sizeof *rows);
}

static void rms_norm_task(void *context, struct task task) {
    const struct cpu *cpu = job_cpu(context);
    const struct rms_norm_operands *job = job_operands(context);
    int64_t groups = max64(job->groups, 1), width = job->norm->cols / groups;
    for (int64_t t = task.first; t < task.end; t++) {
        float *out = job->out + t * job->out_stride, *normed = job->add ? worker_scratch(cpu, task) : out;
        cpu->kernels->rms_norm(job->input + t * width, cpu_vector(cpu, job->norm) + t % groups * width, job->epsilon,
                               normed, width);
        if (job->add) cpu->kernels->accumulate(normed, 1, out, width);
    }
}

static void rms_norm(struct backend *backend, const struct rms_norm_operands *job) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, job->rows, job->norm->cols, rms_norm_task, &(struct operation_job){cpu, job});
}

static void choose_task(void *context, struct task task) {
    const struct cpu *cpu = job_cpu(context);
    const struct route_operands *o = job_operands(context);
    const struct routing *routing = o->routed.routing;
    const float *table = cpu_vector(cpu, o->table);
    for (int64_t t = task.first; t < task.end; t++) {
        float *logits = o->logits + t * routing->experts, *mix = routed_mix(&o->routed, t);
        int32_t *choices = routed_choices(&o->routed, t);
        int64_t token = cpu->step->token[o->tokens < cpu->step->tokens ? cpu->step->output_row[t] : t];
        if (table)
            cpu_route_by_table(cpu->kernels, routing, logits, table + token * routing->top_k, worker_scratch(cpu, task),
                               choices, mix);
        else
            cpu_route(cpu->kernels, routing, logits, cpu_vector(cpu, o->choice_bias), worker_scratch(cpu, task),
                      choices, mix);
        cpu_scale_mix(routing, cpu_vector(cpu, o->expert_scales), choices, mix);
        if (o->shared_gate) o->shared_gates[t] = logistic(o->shared_gates[t]);
    }
}

static void route_input_task(void *context, struct task task) {
    const struct cpu *cpu = job_cpu(context);
    const struct route_operands *o = job_operands(context);
    int64_t width = o->routed.width;
    for (int64_t t = task.first; t < task.end; t++) {
        cpu_prefetch_floats(o->input + t * width, width);
        if (t == task.first) cpu_prefetch_floats(cpu_vector(cpu, o->norm), width);
        if (o->norm)
            cpu->kernels->rms_norm(o->input + t * width, cpu_vector(cpu, o->norm), o->epsilon,
                                   routed_row(&o->routed, t), width);
        else
            memcpy(routed_row(&o->routed, t), o->input + t * width, width * sizeof *o->input);
    }
}

static void route(struct backend *backend, const struct route_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    const struct routed_rows *routed = &o->routed;
    int64_t experts = routed->routing->experts;
    cpu_for_rows(cpu, o->tokens, routed->width, route_input_task, &(struct operation_job){cpu, o});
    if (!o->router) return;
    cpu_project(backend, &(struct projection){.input = o->router_norm ? o->input : routed->values,
                                              .input_stride = o->router_norm ? routed->width : routed->stride,
                                              .norm = o->router_norm,
                                              .epsilon = o->epsilon,
                                              .tokens = o->tokens,
                                              .count = o->shared_gate ? 2 : 1,
                                              .target = {{o->router, o->logit_bias, o->logits, experts},
                                                         {o->shared_gate, NULL, o->shared_gates, 1}},
                                              .scale = o->scale});
    cpu_prefetch(cpu->counts + o->layer * experts, experts * (int64_t)sizeof *cpu->counts);
    cpu_for_rows(cpu, o->tokens, 16 * experts, choose_task, &(struct operation_job){cpu, o});
    for (int64_t t = 0; t < o->tokens; t++)
        for (int i = 0; i < routed->routing->top_k; i++)
            cpu->counts[expert_row(cpu->d, o->layer) + routed_choices(routed, t)[i]]++;
}

static void take_counts(struct backend *backend, uint64_t *counts) {
    struct cpu *cpu = cpu_of(backend);
    for (int64_t i = 0; i < (int64_t)description_all_layers(cpu->d) * cpu->d->routing.experts; i++) {
        counts[i] += cpu->counts[i];
        cpu->counts[i] = 0;
    }
}

static const struct layer_cache *layer_cache(struct backend *backend, int layer) {
    return &cpu_of(backend)->cache[layer];
}

static void copy_bytes(struct backend *backend, const void *from, void *to, int64_t bytes) {
    (void)backend;
    memcpy(to, from, bytes);
}

static void destroy(struct backend *backend) {
    struct cpu *cpu = cpu_of(backend);
    pool_destroy(cpu->pool);
    if (cpu->memory) munmap(cpu->memory, cpu->memory_bytes);
    free(cpu->cache);
    free(cpu);
}

static const struct backend_operations operations = {
    .destroy = destroy,
    .begin = begin,
    .embed = embed,
    .project = cpu_project,
    .rms_norm = rms_norm,
    .scale = cpu_scale,
    .soft_cap = cpu_soft_cap,
    .convolve_block = cpu_convolve_block,
    .project_heads = cpu_project_heads,
    .store_kv = cpu_store_kv,
    .attend = cpu_attend,
    .attend_expanded = cpu_attend_expanded,
    .store_compressed_kv = cpu_store_compressed_kv,
    .select = cpu_select,
    .finish_heads = cpu_finish_heads,
    .gated_delta_net = cpu_gated_delta_net,
    .hyper_connections_pre = cpu_hyper_connections_pre,
    .hyper_connections_post = cpu_hyper_connections_post,
    .gated_residual_read = cpu_gated_residual_read,
    .gated_residual_write = cpu_gated_residual_write,
    .gather_ngrams = cpu_gather_ngrams,
    .add_ngrams = cpu_add_ngrams,
    .read_tap = cpu_read_tap,
    .keep_outputs = keep_outputs,
    .route = route,
    .feed_forward = cpu_feed_forward,
    .take_counts = take_counts,
    .layer_cache = layer_cache,
    .copy_bytes = copy_bytes,
    .copy_floats = cpu_copy,
    .pack_rows = cpu_pack_rows,
    .unpack_rows = cpu_unpack_rows,
};

/* `caches` may be NULL. */
static void take_caches(struct arena *arena, const struct description *d, const struct plan *plan,
                        struct layer_cache *caches) {
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        if (plan->layer[layer].attention != DEVICE_HOST) continue;
        struct layer_cache cache = workspace_take_cache(arena, d, plan, layer);
        if (caches) caches[layer] = cache;
    }
}

int64_t cpu_cache_bytes(const struct description *description, const struct plan *plan) {
    struct arena arena = {0};
    take_caches(&arena, description, plan, NULL);
    return arena.used;
}

static int64_t lay_out(struct cpu *cpu) {
    const struct description *d = cpu->d;
    const struct plan *plan = cpu->setup.plan;
    struct description bounds = workspace_bounds(d);
    int64_t shards = cpu->shards, experts = cpu->extents.experts;
    struct arena arena = {.base = cpu->memory};
    cpu->counts = arena_take(&arena, expert_rows_end(&bounds) * (int64_t)sizeof *cpu->counts);
    cpu->units = arena_take(&arena, shards * (int64_t)sizeof *cpu->units);
    cpu->heads = arena_take(&arena, shards * cpu->extents.heads * (int64_t)sizeof *cpu->heads);
    cpu->blocks = arena_take(&arena, cpu->extents.slice * (int64_t)sizeof *cpu->blocks);
    cpu->mlps = arena_take(&arena, (experts + 1) * (int64_t)sizeof *cpu->mlps);
    cpu->chosen_units = arena_take(&arena, shards * (int64_t)sizeof *cpu->chosen_units);
    cpu->slices = arena_take(&arena, shards * (experts + 1) * (int64_t)sizeof *cpu->slices);
    cpu->slice_counts = arena_take(&arena, shards * (int64_t)sizeof *cpu->slice_counts);
    cpu->token_counts = arena_take(&arena, experts * (int64_t)sizeof *cpu->token_counts);
    cpu->marks = arena_take(&arena, experts);
    workspace_take_activations(&arena, d, &plan->capacity, &cpu->backend.activations);
    cpu_take_scratch(&arena, d, &plan->capacity, cpu->shards, cpu->setup.workers->count, &cpu->scratch);
    take_caches(cpu->setup.cache ? &(struct arena){.base = cpu->setup.cache} : &arena, d, plan, cpu->cache);
    return arena.used;
}

/* Pages are taken as they are first used, on the node of the worker that uses them. */
static bool take_memory(struct cpu *cpu, struct error *error) {
    cpu->cache = calloc(description_all_layers(cpu->d), sizeof *cpu->cache);
    if (!cpu->cache) return fail_memory(error);
    cpu->memory_bytes = lay_out(cpu);
    void *memory =
        mmap(NULL, cpu->memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return fail(error,
                    "cannot map %lld MiB for the KV cache and the workspace: %s; lower --cache-tokens or --chunk",
                    (long long)(cpu->memory_bytes >> 20), strerror(errno));
    madvise(memory, cpu->memory_bytes, MADV_HUGEPAGE);
    cpu->memory = memory;
    lay_out(cpu);
    return true;
}

struct backend *cpu_create(const struct cpu_setup *setup, struct error *error) {
    struct cpu *cpu = malloc(sizeof *cpu);
    if (!cpu) {
        error_set(error, "out of memory");
        return NULL;
    }
    *cpu = (struct cpu){.backend.operations = &operations,
                        .setup = *setup,
                        .d = setup->description,
                        .kernels = setup->kernels,
                        .shards = setup->plan->shards,
                        .extents = workspace_extents(setup->description, &setup->plan->capacity)};
    if (take_memory(cpu, error)) cpu->pool = pool_create(setup->workers, cpu->shards, error);
    if (cpu->pool) return &cpu->backend;
    destroy(&cpu->backend);
    return NULL;
}
