/* What becomes of each head before attention and after it: norms, rope, the cache, and gates. */
#include <string.h>

#include "daemon/backend/cpu/state.h"

static uint8_t *token_page(const struct cpu *cpu, int layer, int64_t token) {
    const struct step *step = cpu->step;
    int64_t page = step_pages(step, cpu->d, layer)[step->first_page[token] + step->position[token] / PAGE_TOKENS];
    return cpu->cache[layer].keys + page * cpu->cache[layer].page.page;
}

/* Normalises heads if there is a norm, and rotates them. Compressed attention has a norm without weights. */
static void rotate_heads(const struct cpu *cpu, const struct mixer_config *m, float *heads, int64_t count,
                         int64_t stride, const struct weight *norm, const float *cos_sin) {
    const struct description *d = cpu->d;
    if (norm_spans_heads(m, norm)) {
        cpu->kernels->rms_norm(heads, cpu_vector(cpu, norm), d->norm_epsilon, heads, norm->cols);
        norm = NULL;
    }
    for (float *head = heads; head < heads + count * stride; head += stride) {
        if (norm || m->kind == MIXER_COMPRESSED)
            cpu->kernels->rms_norm(head, cpu_vector(cpu, norm), d->norm_epsilon, head, m->key_dim);
        cpu->kernels->rotate(head + first_rotated(m), cos_sin, m->rope->dims / 2, m->rope->interleaved);
    }
}

static void store_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct description *d = cpu->d;
    const struct mixer_config *m = layer_mixer(job->cpu->d, job->layer);
    const struct weight *const *weights = d->layer[job->layer].of;
    const struct page_shape *shape = &cpu->cache[job->layer].page;
    int64_t width = mixer_cache_width(m), query_width = mixer_query_width(m);
    for (int64_t i = task.first; i < task.end; i++) {
        int64_t token = job->range.first + i, row = job->range.row + i, slot = cpu->step->position[token] % PAGE_TOKENS;
        const float *cos_sin = token_cos_sin(cpu, token) + m->rope->offset;
        float *query = cpu->backend.activations.query + row * m->heads * query_width;
        float *keys = cpu->backend.activations.key_value + row * width;
        uint8_t *page = token_page(cpu, job->layer, token);
        rotate_heads(cpu, m, query, m->heads, query_width, weights[W_Q_NORM], cos_sin);
        if (m->kind != MIXER_GQA) {
            const struct weight *norm = weights[W_KV_A_NORM];
            cpu->kernels->rms_norm(keys, cpu_vector(cpu, norm), d->norm_epsilon, keys, norm->cols);
            cpu->kernels->rotate(keys + width - m->rope->dims, cos_sin, m->rope->dims / 2, m->rope->interleaved);
            cpu->kernels->to_cache(cpu->cache_type, keys, page + slot * shape->key, width);
            continue;
        }
        float *values = keys + (int64_t)m->kv_heads * m->key_dim;
        if (m->values_from_keys) memcpy(values, keys, (values - keys) * sizeof *keys);
        rotate_heads(cpu, m, keys, m->kv_heads, m->key_dim, weights[W_K_NORM], cos_sin);
        for (int64_t h = 0; h < m->kv_heads; h++, page += shape->head) {
            float *value = values + h * m->value_dim;
            if (m->value_norm) cpu->kernels->rms_norm(value, NULL, d->norm_epsilon, value, m->value_dim);
            cpu->kernels->to_cache(cpu->cache_type, keys + h * m->key_dim, page + slot * shape->key, m->key_dim);
            cpu->kernels->to_cache(cpu->cache_type, value, page + PAGE_TOKENS * shape->key + slot * shape->value,
                                   m->value_dim);
        }
    }
}

void cpu_store_keys(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    const struct mixer_config *m = layer_mixer(cpu->d, layer);
    cpu_for_rows(cpu, range.count, (int64_t)m->heads * m->key_dim, store_task, &(struct layer_job){cpu, layer, range});
}

static void finish_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct mixer_config *m = layer_mixer(job->cpu->d, job->layer);
    const struct activations *a = &cpu->backend.activations;
    float *back = worker_scratch(cpu, task);
    for (int64_t i = task.first; i < task.end; i++) {
        const float *cos_sin = token_cos_sin(cpu, job->range.first + i) + m->rope->offset;
        for (int k = 0; k < m->rope->dims; k++) back[k] = k < m->rope->dims / 2 ? cos_sin[k] : -cos_sin[k];
        for (int64_t head = (job->range.row + i) * m->heads, end = head + m->heads; head < end; head++) {
            float *result = a->attended + head * m->value_dim;
            if (m->gated_heads)
                cpu->kernels->gate(result, a->query + head * mixer_query_width(m) + m->key_dim, m->value_dim);
            else
                cpu->kernels->rotate(result + first_rotated(m), back, m->rope->dims / 2, m->rope->interleaved);
        }
    }
}

void cpu_finish_heads(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, range.count, cpu->extents.attended, finish_task, &(struct layer_job){cpu, layer, range});
}
