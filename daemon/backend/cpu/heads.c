/* Each head's steps before attention and after it, on the CPU: RMSNorm, RoPE, the write to the KV cache, and gates. */
#include "daemon/backend/cpu/state.h"

static uint8_t *token_page(const struct cpu *cpu, const struct layer_cache *cache, int64_t token) {
    const struct step *step = cpu->step;
    int64_t page = step_pages(step, cache)[step->first_page[token] + step->position[token] / PAGE_TOKENS];
    return cache->keys + page * cache->page.page;
}

static float *head_at(const struct head_operand *h, int64_t row, int64_t head) {
    return h->rows.values + row * h->rows.token_stride + head * h->rows.head_stride;
}

static void norm_and_rotate(const struct cpu *cpu, const struct store_kv_operands *o, const struct head_operand *h,
                            int64_t row, const float *cos_sin) {
    const float *norm = cpu_vector(cpu, h->norm);
    bool spans = norm_spans_heads(h);
    if (spans) cpu->kernels->rms_norm(head_at(h, row, 0), norm, o->epsilon, head_at(h, row, 0), h->norm->cols);
    for (int i = 0; i < h->heads; i++) {
        float *head = head_at(h, row, i);
        if (h->normed && !spans) cpu->kernels->rms_norm(head, norm, o->epsilon, head, h->normed);
        cpu->kernels->rotate(head + h->first_rotated, cos_sin, o->rope->dims / 2, o->rope->interleaved);
    }
}

/* Other workers have just written them. */
static void prefetch_heads(const struct cpu *cpu, const struct head_operand *h, int64_t row) {
    if (h->norm) cpu_prefetch_floats(cpu_vector(cpu, h->norm), h->norm->cols);
    for (int i = 0; i < h->heads; i++) cpu_prefetch_floats(head_at(h, row, i), h->width);
}

static void store_task(void *context, struct task task) {
    const struct cpu *cpu = job_cpu(context);
    const struct store_kv_operands *o = job_operands(context);
    const struct page_shape *shape = &o->cache->page;
    float *normed = worker_scratch(cpu, task);
    for (int64_t i = task.first; i < task.end; i++) {
        int64_t token = o->range.first + i, row = o->range.row + i, slot = cpu->step->position[token] % PAGE_TOKENS;
        uint8_t *page = token_page(cpu, o->cache, token);
        prefetch_heads(cpu, &o->values, row);
        prefetch_heads(cpu, &o->keys, row);
        prefetch_heads(cpu, &o->queries, row);
        for (int64_t h = 0; h < o->values.heads; h++) {
            const float *value = head_at(&o->values, row, h);
            if (o->values.normed)
                cpu->kernels->rms_norm(value, cpu_vector(cpu, o->values.norm), o->epsilon, normed, o->values.width);
            cpu->kernels->to_cache(o->cache->type, o->values.normed ? normed : value,
                                   page + h * shape->head + PAGE_TOKENS * shape->key + slot * shape->value,
                                   o->values.width);
        }
        norm_and_rotate(cpu, o, &o->queries, row, token_cos_sin(cpu, token, o->rope));
        norm_and_rotate(cpu, o, &o->keys, row, token_cos_sin(cpu, token, o->rope));
        for (int64_t h = 0; h < o->keys.heads; h++)
            cpu->kernels->to_cache(o->cache->type, head_at(&o->keys, row, h),
                                   page + h * shape->head + slot * shape->key, o->keys.width);
    }
}

void cpu_store_kv(struct backend *backend, const struct store_kv_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, o->range.count, (int64_t)o->queries.heads * o->queries.width, store_task,
                 &(struct operation_job){cpu, o});
}

static void gate_task(void *context, struct task task) {
    const struct finish_heads_operands *o = job_operands(context);
    for (int64_t head = (o->range.row + task.first) * o->heads; head < (o->range.row + task.end) * o->heads; head++)
        job_cpu(context)->kernels->gate(o->results + head * o->width,
                                        o->queries + (head + 1) * o->query_width - o->width, o->width);
}

static void undo_rope_task(void *context, struct task task) {
    const struct cpu *cpu = job_cpu(context);
    const struct finish_heads_operands *o = job_operands(context);
    float *back = worker_scratch(cpu, task);
    int dims = o->rope->dims;
    for (int64_t i = task.first; i < task.end; i++) {
        const float *cos_sin = token_cos_sin(cpu, o->range.first + i, o->rope);
        for (int k = 0; k < dims; k++) back[k] = k < dims / 2 ? cos_sin[k] : -cos_sin[k];
        for (int64_t head = (o->range.row + i) * o->heads, end = head + o->heads; head < end; head++)
            cpu->kernels->rotate(o->results + (head + 1) * o->width - dims, back, dims / 2, o->rope->interleaved);
    }
}

void cpu_finish_heads(struct backend *backend, const struct finish_heads_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, o->range.count, (int64_t)o->heads * o->width, o->queries ? gate_task : undo_rope_task,
                 &(struct operation_job){cpu, o});
}
