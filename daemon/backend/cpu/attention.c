/* Attention over the paged cache on the CPU. How the work is cut depends on the step alone, never on the workers. */
#include <math.h>
#include <string.h>

#include "daemon/backend/cpu/cascade.h"

_Static_assert((int)PAGE_TOKENS == (int)ATTENTION_PAGE, "the kernels read the cache's pages");

/* Each span costs a start and a merge, so those past the first few are longer. */
enum { SHORT_SPANS = 8, SHORT_SPAN_KEYS = 128, LONG_SPAN_KEYS = 512 };
enum { DECODE_HEADS = 32, MAX_LIKE_DECODE = 7 };

struct attending {
    const struct cpu *cpu;
    const struct attention_operands *o;
    struct token_range range; /* a part of o->range */
    int block_count, block_heads, head_blocks, spans;
    bool merges; /* its tasks merge the spans too, as that is too little work for a barrier of its own */
    const struct cascade *cascades; /* optional [block_count] */
};

/* Rows of [tokens][heads][width], from one token and head on. */
static struct head_rows rows_from(const struct attention_operands *o, float *values, int64_t width, int64_t token,
                                  int64_t head) {
    return (struct head_rows){values + (token * o->heads + head) * width, o->heads * width, width};
}

static void point_at_head(const struct attention_operands *o, struct attention *a, int64_t row, int64_t kv_head,
                          int64_t head) {
    const struct layer_cache *cache = o->cache;
    a->queries = rows_from(o, o->queries, o->query_width, row, head);
    if (o->absorbed) {
        a->tail_dim = cache->key_dim - cache->value_dim;
        a->tails = a->queries;
        a->tails.values += o->query_width - a->tail_dim;
        a->queries = rows_from(o, o->out, cache->value_dim, row, head);
    }
    a->values = a->keys = cache->keys + kv_head * cache->page.head;
    a->value_stride = a->key_stride = cache->page.key;
    if (cache->page.value) {
        a->values += PAGE_TOKENS * cache->page.key;
        a->value_stride = cache->page.value;
    }
}

static struct key_list_token list_token_of(const struct attending *job, int64_t token, int kv_head) {
    const struct step *step = job->cpu->step;
    const struct attention_operands *o = job->o;
    return (struct key_list_token){step->position[token], step->pages + step->first_page[token],
                                   step->window_pages + step->first_page[token],
                                   o->selected + list_selection_at(o->lists, token, o->cache->kv_heads, kv_head)};
}

/* A list has no window, and its token stands at its end. */
static int window_of(const struct attending *job) {
    return job->o->lists ? 0 : job->o->cache->window;
}

static int position_of(const struct attending *job, int token) {
    int position = job->cpu->step->position[token];
    return job->o->lists ? list_max_length(job->o->lists, position) - 1 : position;
}

static int64_t first_seen(const struct attending *job, int position) {
    return window_of(job) ? max64(0, position + 1 - window_of(job)) : 0;
}

/* For a span past the last key, or an empty list. */
static void attend_to_nothing(const struct attention *a) {
    for (int row = 0; row < a->tokens * a->heads; row++) {
        if (a->log_sums.values) *head_row(&a->log_sums, a->heads, row) = -FLT_MAX;
        memset(head_row(&a->outputs, a->heads, row), 0, a->value_dim * sizeof(float));
    }
}

/* The block attends as if it began at its run's last token, and no key is past that one. A wider window keeps each
 * token's first key where it was. */
static void see_whole_run(const struct attending *job, int token, struct attention *a) {
    int last = a->position + step_run(job->cpu->step, token, job->range.first + job->range.count) - 1;
    if (a->window) a->window += last - a->position;
    a->end_key = a->end_key > a->position ? last + 1 : a->end_key;
    a->position = last;
    a->goes_on = false;
}

/* A unit is one span of keys, for some heads of one block. The last blocks see the most keys, and go first. A span's
 * units are neighbours, so that a worker finds its keys in its cache.
 *
 * The first spans of a cascade's blocks divide its prefix, and the others each block's own keys. One block's unit does
 * a span of the prefix for all of them, and the other blocks' units for it are idle. */
struct attention_unit {
    struct query_block block; /* without tokens if it is idle */
    int first_block, blocks;  /* of cpu->blocks, which those tokens make up */
    int64_t index;            /* of the block's first token in the job's range */
    int64_t span, kv_head, head;
    int heads;
    bool ends_group;        /* its heads are the KV head's last */
    int first_span, spans;  /* which divide the same keys as its span */
    int first_key, end_key; /* of those; an end of 0 is the block's own */
};

static void join_cascade(const struct attending *job, const struct cascade *cascade, struct attention_unit *unit) {
    int spans = (int)min64(max64((int64_t)job->spans * cascade->keys / cascade->longest, 1), job->spans - 1);
    if (unit->span >= spans) {
        unit->first_span = spans, unit->spans -= spans, unit->first_key = cascade->keys;
    } else if (unit->first_block == cascade->first_block + unit->span * cascade->blocks / spans) {
        unit->block = cascade->queries, unit->first_block = cascade->first_block, unit->blocks = cascade->blocks;
        unit->spans = spans, unit->end_key = cascade->keys;
    } else {
        unit->block.count = 0;
    }
}

static struct attention_unit unit_of(const struct attending *job, int64_t number) {
    int64_t kv_heads = job->o->cache->kv_heads, group = job->o->heads / kv_heads;
    int64_t in_group = number % job->head_blocks * job->block_heads, rest = number / job->spans / job->head_blocks;
    int block = job->block_count - 1 - (int)(rest / kv_heads);
    struct attention_unit unit = {.block = job->cpu->blocks[block],
                                  .first_block = block,
                                  .blocks = 1,
                                  .span = number / job->head_blocks % job->spans,
                                  .kv_head = rest % kv_heads,
                                  .head = rest % kv_heads * group + in_group,
                                  .heads = (int)min64(job->block_heads, group - in_group),
                                  .ends_group = in_group + job->block_heads >= group,
                                  .spans = job->spans};
    if (job->cascades && job->cascades[block].keys) join_cascade(job, job->cascades + block, &unit);
    unit.index = unit.block.first - job->range.first;
    return unit;
}

static void attend_unit(const struct attending *job, struct attention_unit unit, bool more_follow, float *scratch) {
    const struct cpu *cpu = job->cpu;
    const struct attention_operands *o = job->o;
    const struct query_block block = unit.block;
    const int64_t span = unit.span, kv_head = unit.kv_head, head = unit.head, index = unit.index;

    /* Every span starts at a key that the block's first token sees. */
    struct key_list_token list = o->lists ? list_token_of(job, block.first, (int)kv_head) : (struct key_list_token){0};
    int position = unit.end_key ? unit.end_key - 1
                   : o->lists   ? list_length(o->lists, &list) - 1
                                : position_of(job, block.first);
    int64_t start = max64(first_seen(job, position), unit.first_key);
    int64_t span_keys = round_up(ceil_div(position + 1 - start, unit.spans), PAGE_TOKENS);
    int64_t first_key = start + (span - unit.first_span) * span_keys;
    int end_key = unit.end_key ? unit.end_key : position + block.count;
    const float *sinks = cpu_vector(cpu, o->sinks);
    struct attention a = {.tokens = block.count,
                          .heads = unit.heads,
                          .key_dim = o->cache->key_dim,
                          .value_dim = o->cache->value_dim,
                          .scale = o->scale,
                          .type = o->cache->type,
                          .pages = step_pages(cpu->step, o->cache) + cpu->step->first_page[block.first],
                          .page_stride = o->cache->page.page,
                          .first_key = (int)first_key,
                          .end_key = first_key + span_keys > position ? end_key : (int)(first_key + span_keys),
                          .position = position,
                          .window = window_of(job),
                          .sinks = sinks && span == 0 ? sinks + head : NULL,
                          .outputs = rows_from(o, o->out, o->cache->value_dim, job->range.row + index, head),
                          .scratch = scratch,
                          .goes_on = unit.ends_group && more_follow};
    point_at_head(o, &a, job->range.row + index, kv_head, head);
    if (job->spans > 1) {
        a.outputs = rows_from(o, cpu->scratch.span_outputs, a.value_dim, span * job->range.count + index, head);
        a.log_sums = rows_from(o, cpu->scratch.span_log_sums, 1, span * job->range.count + index, head);
    }
    if (a.first_key > position) {
        attend_to_nothing(&a);
        return;
    }
    if (o->bidirectional) see_whole_run(job, block.first, &a);
    if (o->lists)
        attention_use_list(&a, o->lists, &list,
                           (struct kv_row *)(a.scratch + attention_scratch_floats(a.key_dim, a.value_dim)));
    cpu->kernels->attend(&a);
}

static void merge_row(const struct attending *job, int64_t row) {
    const struct cpu *cpu = job->cpu;
    const struct attention_operands *o = job->o;
    int64_t rows = (int64_t)job->range.count * o->heads, width = o->cache->value_dim;
    float weights[HOST_SPANS], *out = o->out + ((int64_t)job->range.row * o->heads + row) * width;
    for (int64_t s = 0; s < job->spans; s++) weights[s] = cpu->scratch.span_log_sums[s * rows + row];
    float sum = cpu->kernels->exp_sum(weights, cpu->kernels->maximum(weights, job->spans), 1, weights, job->spans);
    memset(out, 0, width * sizeof *out);
    for (int64_t s = 0; s < job->spans; s++)
        if (weights[s] != 0)
            cpu->kernels->accumulate(cpu->scratch.span_outputs + (s * rows + row) * width, weights[s] / sum, out,
                                     width);
}

static void merge_task(void *context, struct task task) {
    for (int64_t row = task.first; row < task.end; row++) merge_row(context, row);
}

/* The worker that finishes the last span of some heads merges them. */
static void finish_unit(const struct attending *job, struct attention_unit unit) {
    for (int b = unit.first_block; b < unit.first_block + unit.blocks; b++) {
        struct query_block block = job->cpu->blocks[b];
        int64_t first = (int64_t)(block.first - job->range.first) * job->o->heads + unit.head;
        if (atomic_fetch_sub_explicit(&job->cpu->scratch.spans_left[first], 1, memory_order_acq_rel) > 1) continue;
        for (int64_t t = 0; t < block.count; t++)
            for (int h = 0; h < unit.heads; h++) merge_row(job, first + t * job->o->heads + h);
    }
}

static void attend_task(void *context, struct task task) {
    const struct attending *job = context;
    for (int64_t number = task.first; number < task.end && !cpu_abandoned(job->cpu); number++) {
        struct attention_unit unit = unit_of(job, number);
        if (!unit.block.count) continue;
        attend_unit(job, unit, number + 1 < task.end, worker_scratch(job->cpu, task));
        if (job->merges) finish_unit(job, unit);
    }
}

/* Tokens with lists share no keys, so where there are many, each takes as many heads together as it can. */
static void attend_together(struct cpu *cpu, const struct attention_operands *o, struct token_range range) {
    const struct key_lists *lists = o->lists;
    int group = o->heads / o->cache->kv_heads, end = range.first + range.count, longest = 1;
    struct attending job = {.cpu = cpu, .o = o, .range = range};
    job.block_heads = (int)min64(group, lists && range.count > HOST_SPANS ? ATTENTION_ROWS : DECODE_HEADS);
    job.head_blocks = (int)ceil_div(group, job.block_heads);
    for (int t = range.first, count; t < end; t += count) {
        count = lists ? 1 : step_run(cpu->step, t, (int)min64(end, t + ATTENTION_ROWS / job.block_heads));
        cpu->blocks[job.block_count++] = (struct query_block){t, count};
        longest = (int)max64(longest, position_of(&job, t) + 1 - first_seen(&job, position_of(&job, t)));
    }
    int64_t spans = min64(longest / SHORT_SPAN_KEYS, SHORT_SPANS + longest / LONG_SPAN_KEYS);
    job.spans = (int)max64(1, min64(HOST_SPANS / range.count, spans));
    struct cascade cascades[HOST_SPANS / 2];
    if (job.spans > 1 && job.block_count > 1 && !lists && !window_of(&job) && !o->bidirectional) {
        cascades_find(cpu->step, cpu->blocks, job.block_count, ATTENTION_ROWS / job.block_heads, cascades);
        job.cascades = cascades;
    }
    int64_t units_of_kv_head = (int64_t)job.head_blocks * job.spans;
    int64_t rows = (int64_t)range.count * o->heads;
    job.merges = job.spans > 1 && !cpu_rows_worth_sharing(rows, (int64_t)job.spans * o->cache->value_dim);
    for (int64_t row = 0; job.merges && row < rows; row++) atomic_init(&cpu->scratch.spans_left[row], job.spans);
    pool_run(cpu->pool, units_of_kv_head * job.block_count * o->cache->kv_heads, units_of_kv_head, attend_task, &job);
    if (job.spans > 1 && !job.merges) pool_run(cpu->pool, rows, rows, merge_task, &job);
}

/* A reply's token and its drafts attend one by one, so each gets the very bits that a pass of its own would give it. */
void cpu_attend(struct backend *backend, const struct attention_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    struct token_range range = o->range;
    if (o->bidirectional || range.count > MAX_LIKE_DECODE ||
        step_run(cpu->step, range.first, range.first + range.count) < range.count) {
        attend_together(cpu, o, range);
        return;
    }
    for (int i = 0; i < range.count; i++)
        attend_together(cpu, o, (struct token_range){range.first + i, 1, range.row + i});
}
