/* MLA for a long run of tokens: each head's keys and values are expanded from the latent cache, a block at a time. A
 * score and its value then cost about a third of what they do in the latent space. */
#include "daemon/backend/cpu/state.h"

struct expanding {
    const struct cpu *cpu;
    const struct attention_operands *o;
    const struct weight *key_up, *value_up;
    int first_key;
    struct inputs latents; /* one row for each key of the block */
};

static const uint8_t *cached_key(const struct expanding *job, int64_t key) {
    const struct cpu *cpu = job->cpu;
    int64_t page = cpu->step->pages[cpu->step->first_page[job->o->range.first] + key / PAGE_TOKENS];
    return job->o->cache->keys + page * job->o->cache->page.page + key % PAGE_TOKENS * job->o->cache->page.key;
}

static void widen_task(void *context, struct task task) {
    const struct expanding *job = context;
    const struct cpu *cpu = job->cpu;
    int64_t width = job->o->cache->key_dim;
    for (int64_t k = task.first; k < task.end; k++)
        cpu->kernels->from_cache(job->o->cache->type, cached_key(job, job->first_key + k),
                                 cpu->scratch.expanding + k * width, width);
}

static void expand(const struct expanding *job, const struct weight *up, int head, float *floats, uint16_t *halves,
                   int64_t stride) {
    const struct cpu *cpu = job->cpu;
    struct matrix matrix = cpu_head_matrix(cpu, up, head);
    struct matmul matmul = cpu_matmul(cpu, &job->latents, matrix, job->latents.tokens);
    matmul.output = floats;
    matmul.output_stride = matrix.rows;
    cpu->kernels->matmul[matmul.form](&matmul);
    for (int64_t k = 0; k < matmul.tokens; k++)
        cpu->kernels->to_cache(CACHE_F16, floats + k * matrix.rows, (uint8_t *)(halves + k * stride), matrix.rows);
}

static void attend_head(const struct expanding *job, int head, float *scratch) {
    static const int32_t pages[] = {0, 1, 2, 3, 4, 5, 6, 7};
    _Static_assert(sizeof pages / sizeof *pages * PAGE_TOKENS == HOST_EXPAND_KEYS, "a block's pages are in order");
    const struct cpu *cpu = job->cpu;
    const struct attention_operands *o = job->o;
    int key_dim = o->query_width, value_dim = (int)job->value_up->rows;
    int64_t width = key_dim + value_dim, heads = o->heads, expanded = job->key_up->rows;
    float *floats = scratch + attention_scratch_floats(key_dim, value_dim);
    uint16_t *halves = (uint16_t *)(floats + HOST_EXPAND_KEYS * width); /* [keys][key, value] */
    expand(job, job->key_up, head, floats, halves, width);
    expand(job, job->value_up, head, floats, halves + key_dim, width);
    for (int64_t k = 0; k < job->latents.tokens; k++)
        cpu->kernels->to_cache(CACHE_F16, job->latents.rows + k * job->latents.stride + job->latents.cols,
                               (uint8_t *)(halves + k * width + expanded), key_dim - expanded);

    int position = cpu->step->position[job->o->range.first] - job->first_key;
    for (int t = (int)max64(0, -position); t < job->o->range.count; t += ATTENTION_ROWS) {
        int64_t row = (job->o->range.row + t) * heads + head;
        cpu->kernels->attend(
            &(struct attention){.tokens = (int)min64(ATTENTION_ROWS, job->o->range.count - t),
                                .heads = 1,
                                .key_dim = key_dim,
                                .value_dim = value_dim,
                                .scale = o->scale,
                                .queries = {o->queries + row * key_dim, heads * key_dim, 0},
                                .type = CACHE_F16,
                                .keys = (uint8_t *)halves,
                                .values = (uint8_t *)(halves + key_dim),
                                .pages = pages,
                                .page_stride = 2 * width * PAGE_TOKENS,
                                .key_stride = 2 * width,
                                .value_stride = 2 * width,
                                .end_key = job->latents.tokens,
                                .position = position + t,
                                .outputs = {o->out + row * value_dim, heads * value_dim, 0},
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

void cpu_attend_expanded(struct backend *backend, const struct expanded_attention_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    const struct layer_cache *cache = o->attention.cache;
    struct token_range range = o->attention.range;
    int end = cpu->step->position[range.first] + range.count;
    for (int first = 0; first < end && !cpu_abandoned(cpu); first += HOST_EXPAND_KEYS) {
        struct expanding job = {cpu,
                                &o->attention,
                                o->key_up,
                                o->value_up,
                                first,
                                (struct inputs){.rows = cpu->scratch.expanding,
                                                .stride = cache->key_dim,
                                                .cols = cache->value_dim,
                                                .tokens = (int)min64(HOST_EXPAND_KEYS, end - first)}};
        cpu_for_rows(cpu, job.latents.tokens, cache->value_dim, widen_task, &job);
        cpu_want_input(cpu, &job.latents, o->key_up, job.latents.tokens);
        cpu_want_input(cpu, &job.latents, o->value_up, job.latents.tokens);
        cpu_encode_inputs(cpu, &job.latents);
        cpu_for_heads(cpu, o->key_up, 1, 1, heads_task, &job);
    }
}
