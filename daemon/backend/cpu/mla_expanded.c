/* MLA for a long run of tokens: each head's keys and values are expanded from the latent cache, a block at a time. A
 * score and its value then cost about a third of what they do in the latent space. */
#include "daemon/backend/cpu/state.h"

struct expanding {
    const struct cpu *cpu;
    int layer;
    struct token_range range;
    int first_key;
    struct inputs latents; /* one row for each key of the block */
};

static const uint8_t *cached_key(const struct expanding *job, int64_t key) {
    const struct cpu *cpu = job->cpu;
    int64_t page = cpu->step->pages[cpu->step->first_page[job->range.first] + key / PAGE_TOKENS];
    return cpu->cache[job->layer].keys + page * cpu->cache[job->layer].page.page +
           key % PAGE_TOKENS * cpu->cache[job->layer].page.key;
}

static void widen_task(void *context, struct task task) {
    const struct expanding *job = context;
    const struct cpu *cpu = job->cpu;
    const struct mixer_config *m = layer_mixer(job->cpu->d, job->layer);
    int64_t width = mixer_head_key(m);
    for (int64_t k = task.first; k < task.end; k++)
        cpu->kernels->from_cache(cpu->cache_type, cached_key(job, job->first_key + k),
                                 cpu->scratch.expanding + k * width, width);
}

static void expand(const struct expanding *job, enum role role, int head, float *floats, uint16_t *halves,
                   int64_t stride) {
    const struct cpu *cpu = job->cpu;
    struct matrix matrix = cpu_head_matrix(cpu, cpu->d->layer[job->layer].of[role], head);
    struct matmul matmul = cpu_matmul(cpu, &job->latents, matrix, job->latents.tokens);
    matmul.output = floats;
    matmul.output_stride = matrix.rows;
    cpu->kernels->matmul[matmul.form](&matmul);
    for (int64_t k = 0; k < matmul.tokens; k++)
        cpu->kernels->to_cache(CACHE_F16, floats + k * matrix.rows, (uint8_t *)(halves + k * stride), matrix.rows);
}

static void attend_head(const struct expanding *job, int head, float *scratch) {
    const struct mixer_config *m = layer_mixer(job->cpu->d, job->layer);
    static const int32_t pages[] = {0, 1, 2, 3, 4, 5, 6, 7};
    _Static_assert(sizeof pages / sizeof *pages * PAGE_TOKENS == HOST_EXPAND_KEYS, "a block's pages are in order");
    const struct cpu *cpu = job->cpu;
    int64_t width = m->key_dim + m->value_dim, heads = m->heads;
    float *floats = scratch + attention_scratch_floats(m->key_dim, m->value_dim);
    uint16_t *halves = (uint16_t *)(floats + HOST_EXPAND_KEYS * width); /* [keys][key, value] */
    expand(job, W_K_EXPAND, head, floats, halves, width);
    expand(job, W_V_EXPAND, head, floats, halves + m->key_dim, width);
    for (int64_t k = 0; k < job->latents.tokens; k++)
        cpu->kernels->to_cache(CACHE_F16, job->latents.rows + k * job->latents.stride + m->kv_rank,
                               (uint8_t *)(halves + k * width + m->key_dim - m->rope->dims), m->rope->dims);

    int position = cpu->step->position[job->range.first] - job->first_key;
    for (int t = (int)max64(0, -position); t < job->range.count; t += ATTENTION_ROWS) {
        int64_t row = (job->range.row + t) * heads + head;
        cpu->kernels->attend(&(struct attention){
            .tokens = (int)min64(ATTENTION_ROWS, job->range.count - t),
            .heads = 1,
            .key_dim = m->key_dim,
            .value_dim = m->value_dim,
            .scale = m->scale,
            .queries = {cpu->backend.activations.query + row * m->key_dim, heads * m->key_dim, 0},
            .type = CACHE_F16,
            .keys = (uint8_t *)halves,
            .values = (uint8_t *)(halves + m->key_dim),
            .pages = pages,
            .page_stride = 2 * width * PAGE_TOKENS,
            .key_stride = 2 * width,
            .value_stride = 2 * width,
            .end_key = job->latents.tokens,
            .position = position + t,
            .outputs = {cpu->backend.activations.attended + row * m->value_dim, heads * m->value_dim, 0},
            .log_sums = {cpu->scratch.span_log_sums + head * cpu->extents.slice + t, 1, 0},
            .resume = job->first_key > 0,
            .scratch = scratch});
    }
}

static void heads_task(void *context, struct task task) {
    const struct expanding *job = context;
    for (int64_t unit = task.first; unit < task.end; unit++)
        attend_head(job, cpu_task_head(job->cpu, task, unit), worker_scratch(job->cpu, task));
}

void cpu_attend_expanded(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    const struct mixer_config *m = layer_mixer(cpu->d, layer);
    const struct weight *const *weights = cpu->d->layer[layer].of;
    int end = cpu->step->position[range.first] + range.count;
    for (int first = 0; first < end && !cpu_abandoned(cpu); first += HOST_EXPAND_KEYS) {
        struct expanding job = {cpu, layer, range, first,
                                (struct inputs){.rows = cpu->scratch.expanding,
                                                .stride = mixer_head_key(m),
                                                .cols = m->kv_rank,
                                                .tokens = (int)min64(HOST_EXPAND_KEYS, end - first)}};
        cpu_for_rows(cpu, job.latents.tokens, m->kv_rank, widen_task, &job);
        cpu_want_input(cpu, &job.latents, weights[W_K_EXPAND], job.latents.tokens);
        cpu_want_input(cpu, &job.latents, weights[W_V_EXPAND], job.latents.tokens);
        cpu_encode_inputs(cpu, &job.latents);
        cpu_for_heads(cpu, weights[W_K_EXPAND], 1, 1, heads_task, &job);
    }
}
