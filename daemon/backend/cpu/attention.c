/* Attention over the paged cache on the CPU. How the work is cut depends on the step alone, never on the workers. */
#include <math.h>
#include <string.h>

#include "daemon/backend/cpu/state.h"

_Static_assert((int)PAGE_TOKENS == (int)ATTENTION_PAGE, "the kernels read the cache's pages");

/* Each span costs a start and a merge, so those past the first few are longer. */
enum { SHORT_SPANS = 8, SHORT_SPAN_KEYS = 128, LONG_SPAN_KEYS = 512 };
enum { DECODE_HEADS = 32, MOST_LIKE_DECODE = 7 };

struct attending {
    const struct cpu *cpu;
    int layer;
    struct token_range range;
    int block_count, block_heads, head_blocks, spans;
};

static uint8_t *token_page(const struct cpu *cpu, int layer, int token) {
    const struct step *step = cpu->step;
    int64_t page = step_pages(step, cpu->d, layer)[step->first_page[token] + step->position[token] / PAGE_TOKENS];
    return cpu->cache[layer] + page * cpu->page.page;
}

/* Normalises heads if there is a norm, and rotates them from value `rotated` on. */
static void turn_heads(const struct cpu *cpu, float *heads, int count, const struct weight *norm, int64_t rotated,
                       const float *turns) {
    const struct description *d = cpu->d;
    if (norm_spans_heads(d, norm)) {
        cpu->kernels->rms_norm(heads, cpu_vector(cpu, norm), d->norm_epsilon, heads, norm->cols);
        norm = NULL;
    }
    for (float *head = heads; head < heads + (int64_t)count * d->key_dim; head += d->key_dim) {
        if (norm) cpu->kernels->rms_norm(head, cpu_vector(cpu, norm), d->norm_epsilon, head, d->key_dim);
        cpu->kernels->rotate(head + rotated, turns, d->rope.dims / 2, d->rope.interleaved);
    }
}

static void store_task(void *context, struct task task) {
    const struct attending *job = context;
    const struct cpu *cpu = job->cpu;
    const struct description *d = cpu->d;
    const struct weight *const *weights = d->layer[job->layer].of;
    int64_t width = description_cache_width(d);
    for (int64_t i = task.first; i < task.end; i++) {
        int64_t token = job->range.first + i, row = job->range.row + i, slot = cpu->step->position[token] % PAGE_TOKENS;
        const float *turns = cpu->step->turns + token * d->rope.dims;
        float *query = cpu->backend.activations.query + row * d->heads * d->key_dim;
        float *keys = cpu->backend.activations.key_value + row * width;
        uint8_t *page = token_page(cpu, job->layer, (int)token);
        if (d->attention == ATTENTION_MLA) {
            turn_heads(cpu, query, d->heads, NULL, d->key_dim - d->rope.dims, turns);
            cpu->kernels->rms_norm(keys, cpu_vector(cpu, weights[W_KV_A_NORM]), d->latent_norm_epsilon, keys,
                                   d->kv_rank);
            cpu->kernels->rotate(keys + d->kv_rank, turns, d->rope.dims / 2, d->rope.interleaved);
            cpu->kernels->to_cache(cpu->cache_type, keys, page + slot * cpu->page.key, width);
            continue;
        }
        turn_heads(cpu, query, d->heads, weights[W_Q_NORM], 0, turns);
        turn_heads(cpu, keys, d->kv_heads, weights[W_K_NORM], 0, turns);
        const float *values = keys + (int64_t)d->kv_heads * d->key_dim;
        for (int64_t h = 0; h < d->kv_heads; h++, page += cpu->page.head) {
            cpu->kernels->to_cache(cpu->cache_type, keys + h * d->key_dim, page + slot * cpu->page.key, d->key_dim);
            cpu->kernels->to_cache(cpu->cache_type, values + h * d->value_dim,
                                   page + PAGE_TOKENS * cpu->page.key + slot * cpu->page.value, d->value_dim);
        }
    }
}

void cpu_store_keys(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, range.count, (int64_t)cpu->d->heads * cpu->d->key_dim, store_task,
                 &(struct attending){.cpu = cpu, .layer = layer, .range = range});
}

/* Rows of [tokens][heads][width], from one token and head on. */
static struct head_rows rows_from(const struct cpu *cpu, float *values, int64_t width, int64_t token, int64_t head) {
    return (struct head_rows){values + (token * cpu->d->heads + head) * width, cpu->d->heads * width, width};
}

static float *results(const struct cpu *cpu) {
    return cpu->d->attention == ATTENTION_MLA ? cpu->backend.activations.latent : cpu->backend.activations.attended;
}

static void point_at_head(const struct attending *job, struct attention *a, int64_t row, int64_t kv_head,
                          int64_t head) {
    const struct cpu *cpu = job->cpu;
    const struct description *d = cpu->d;
    a->queries = rows_from(cpu, cpu->backend.activations.query, d->key_dim, row, head);
    a->keys = cpu->cache[job->layer] + kv_head * cpu->page.head;
    a->key_stride = cpu->page.key;
    if (d->attention == ATTENTION_MLA) {
        a->tails = a->queries;
        a->tails.values += d->key_dim - d->rope.dims;
        a->tail_dim = d->rope.dims;
        a->queries = rows_from(cpu, cpu->backend.activations.latent, d->kv_rank, row, head);
        a->values = a->keys;
        a->value_stride = a->key_stride;
    } else {
        a->values = a->keys + PAGE_TOKENS * cpu->page.key;
        a->value_stride = cpu->page.value;
    }
}

static int64_t first_seen(const struct attending *job, int position) {
    const struct description *d = job->cpu->d;
    return d->layer[job->layer].windowed ? max64(0, position + 1 - d->window) : 0;
}

/* A unit is one span of keys, for some heads of one block. The last blocks see the most keys, and go first. */
static void attend_unit(const struct attending *job, int64_t unit, float *scratch) {
    const struct cpu *cpu = job->cpu;
    const struct description *d = cpu->d;
    int64_t span = unit % job->spans, head_block = unit / job->spans % job->head_blocks;
    int64_t rest = unit / job->spans / job->head_blocks, kv_head = rest % d->kv_heads, group = d->heads / d->kv_heads;
    struct query_block block = cpu->blocks[job->block_count - 1 - rest / d->kv_heads];
    int64_t head = kv_head * group + head_block * job->block_heads, index = block.first - job->range.first;

    /* Every span starts at a key that the block's first token sees. */
    int position = cpu->step->position[block.first];
    int64_t start = first_seen(job, position),
            span_keys = round_up(ceil_div(position + 1 - start, job->spans), PAGE_TOKENS);
    int64_t first_key = start + span * span_keys;
    const float *sinks = cpu_vector(cpu, d->layer[job->layer].of[W_SINKS]);
    struct attention a = {
        .tokens = block.count,
        .heads = (int)min64(job->block_heads, group - head_block * job->block_heads),
        .key_dim = (int)cpu->extents.head_key,
        .value_dim = (int)cpu->extents.head_output,
        .scale = d->attention_scale,
        .type = cpu->cache_type,
        .pages = step_pages(cpu->step, d, job->layer) + cpu->step->first_page[block.first],
        .page_stride = cpu->page.page,
        .first_key = (int)first_key,
        .end_key = first_key + span_keys > position ? position + block.count : (int)(first_key + span_keys),
        .position = position,
        .window = d->layer[job->layer].windowed ? d->window : 0,
        .sinks = sinks && span == 0 ? sinks + head : NULL,
        .outputs = rows_from(cpu, results(cpu), cpu->extents.head_output, job->range.row + index, head),
        .scratch = scratch};
    point_at_head(job, &a, job->range.row + index, kv_head, head);
    if (job->spans > 1) {
        a.outputs = rows_from(cpu, cpu->scratch.span_outputs, a.value_dim, span * job->range.count + index, head);
        a.log_sums = rows_from(cpu, cpu->scratch.span_log_sums, 1, span * job->range.count + index, head);
    }
    if (a.first_key <= position)
        cpu->kernels->attend(&a);
    else
        for (int row = 0; row < a.tokens * a.heads; row++) *head_row(&a.log_sums, a.heads, row) = -INFINITY;
}

static void attend_task(void *context, struct task task) {
    const struct attending *job = context;
    for (int64_t unit = task.first; unit < task.end && !cpu_abandoned(job->cpu); unit++)
        attend_unit(job, unit, worker_scratch(job->cpu, task));
}

static void merge_task(void *context, struct task task) {
    const struct attending *job = context;
    const struct cpu *cpu = job->cpu;
    int64_t rows = (int64_t)job->range.count * cpu->d->heads, width = cpu->extents.head_output;
    for (int64_t row = task.first; row < task.end; row++) {
        float weights[HOST_SPANS], *out = results(cpu) + ((int64_t)job->range.row * cpu->d->heads + row) * width;
        for (int64_t s = 0; s < job->spans; s++) weights[s] = cpu->scratch.span_log_sums[s * rows + row];
        float sum = cpu->kernels->exp_sum(weights, cpu->kernels->maximum(weights, job->spans), 1, weights, job->spans);
        memset(out, 0, width * sizeof *out);
        for (int64_t s = 0; s < job->spans; s++)
            if (weights[s] != 0)
                cpu->kernels->accumulate(cpu->scratch.span_outputs + (s * rows + row) * width, weights[s] / sum, out,
                                         width);
    }
}

static void attend_together(struct cpu *cpu, int layer, struct token_range range) {
    const struct description *d = cpu->d;
    int group = d->heads / d->kv_heads, end = range.first + range.count, longest = 1;
    struct attending job = {.cpu = cpu, .layer = layer, .range = range, .block_heads = (int)min64(group, DECODE_HEADS)};
    job.head_blocks = (int)ceil_div(group, job.block_heads);
    for (int t = range.first, count; t < end; t += count) {
        count = step_run(cpu->step, t, (int)min64(end, t + ATTENTION_ROWS / job.block_heads));
        cpu->blocks[job.block_count++] = (struct query_block){t, count};
        longest = (int)max64(longest, cpu->step->position[t] + 1 - first_seen(&job, cpu->step->position[t]));
    }
    int64_t spans = min64(longest / SHORT_SPAN_KEYS, SHORT_SPANS + longest / LONG_SPAN_KEYS);
    job.spans = (int)max64(1, min64(HOST_SPANS / range.count, spans));
    pool_run(cpu->pool, (int64_t)job.block_count * d->kv_heads * job.head_blocks * job.spans, 1, attend_task, &job);
    if (job.spans > 1)
        cpu_for_rows(cpu, (int64_t)range.count * d->heads, job.spans * cpu->extents.head_output, merge_task, &job);
}

/* A reply's token and its drafts attend one by one, so each gets the very bits that a pass of its own would give it. */
void cpu_attend(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    if (range.count > MOST_LIKE_DECODE || step_run(cpu->step, range.first, range.first + range.count) < range.count) {
        attend_together(cpu, layer, range);
        return;
    }
    for (int i = 0; i < range.count; i++)
        attend_together(cpu, layer, (struct token_range){range.first + i, 1, range.row + i});
}
