/* What becomes of each head before attention and after it: norms, rope, the cache, and gates. */
#include "daemon/backend/cpu/state.h"

static uint8_t *token_page(const struct cpu *cpu, int layer, int64_t token) {
    const struct step *step = cpu->step;
    int64_t page = step_pages(step, cpu->d, layer)[step->first_page[token] + step->position[token] / PAGE_TOKENS];
    return cpu->cache[layer].keys + page * cpu->page.page;
}

/* Normalises heads if there is a norm, and rotates them. Compressed attention has a norm without weights. */
static void rotate_heads(const struct cpu *cpu, float *heads, int64_t count, int64_t stride, const struct weight *norm,
                         const float *cos_sin) {
    const struct description *d = cpu->d;
    if (norm_spans_heads(d, norm)) {
        cpu->kernels->rms_norm(heads, cpu_vector(cpu, norm), d->norm_epsilon, heads, norm->cols);
        norm = NULL;
    }
    for (float *head = heads; head < heads + count * stride; head += stride) {
        if (norm || d->attention == ATTENTION_COMPRESSED)
            cpu->kernels->rms_norm(head, cpu_vector(cpu, norm), d->norm_epsilon, head, d->key_dim);
        cpu->kernels->rotate(head + first_rotated(d), cos_sin, d->rope.dims / 2, d->rope.interleaved);
    }
}

static void store_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct description *d = cpu->d;
    const struct weight *const *weights = d->layer[job->layer].of;
    int64_t width = description_cache_width(d), query_width = description_query_width(d);
    for (int64_t i = task.first; i < task.end; i++) {
        int64_t token = job->range.first + i, row = job->range.row + i, slot = cpu->step->position[token] % PAGE_TOKENS;
        const float *cos_sin = token_cos_sin(cpu, token) + layer_cos_sin(d, job->layer);
        float *query = cpu->backend.activations.query + row * d->heads * query_width;
        float *keys = cpu->backend.activations.key_value + row * width;
        uint8_t *page = token_page(cpu, job->layer, token);
        rotate_heads(cpu, query, d->heads, query_width, weights[W_Q_NORM], cos_sin);
        if (d->attention != ATTENTION_GQA) {
            const struct weight *norm = weights[W_KV_A_NORM];
            cpu->kernels->rms_norm(keys, cpu_vector(cpu, norm), d->norm_epsilon, keys, norm->cols);
            cpu->kernels->rotate(keys + width - d->rope.dims, cos_sin, d->rope.dims / 2, d->rope.interleaved);
            cpu->kernels->to_cache(cpu->cache_type, keys, page + slot * cpu->page.key, width);
            continue;
        }
        rotate_heads(cpu, keys, d->kv_heads, d->key_dim, weights[W_K_NORM], cos_sin);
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
                 &(struct layer_job){cpu, layer, range});
}

static void finish_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct description *d = cpu->d;
    const struct activations *a = &cpu->backend.activations;
    float *back = worker_scratch(cpu, task);
    for (int64_t i = task.first; i < task.end; i++) {
        const float *cos_sin = token_cos_sin(cpu, job->range.first + i) + layer_cos_sin(d, job->layer);
        for (int k = 0; k < d->rope.dims; k++) back[k] = k < d->rope.dims / 2 ? cos_sin[k] : -cos_sin[k];
        for (int64_t head = (job->range.row + i) * d->heads, end = head + d->heads; head < end; head++) {
            float *result = a->attended + head * d->value_dim;
            if (d->gated_heads)
                cpu->kernels->gate(result, a->query + head * description_query_width(d) + d->key_dim, d->value_dim);
            else
                cpu->kernels->rotate(result + first_rotated(d), back, d->rope.dims / 2, d->rope.interleaved);
        }
    }
}

void cpu_finish_heads(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, range.count, cpu->extents.attended, finish_task, &(struct layer_job){cpu, layer, range});
}
