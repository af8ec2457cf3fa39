/* Making a layer's entries on the CPU, and the index's keys. */
#include "daemon/backend/cpu/state.h"

/* An exponential takes about as long as so many plain values. */
enum { POOLING_COST = 16 };

/* The weights of the index's pooling are in the same order as the others. */
static enum role pooling_role(bool index, enum role role) {
    return index ? role - W_POOL_VALUES + W_INDEX_K : role;
}

static struct compressor pooling_of(const struct layer_job *job, bool index) {
    const struct cpu *cpu = job->cpu;
    struct compressor p = layer_pooling(cpu->d, job->layer, index, &cpu->cache[job->layer], &cpu->extents,
                                        cpu->backend.activations.entry_inputs);
    p.bias = cpu_vector(cpu, cpu->d->layer[job->layer].of[pooling_role(index, W_POOL_BIAS)]);
    p.tokens = job->range.count;
    p.position = cpu->step->position + job->range.first;
    p.first_page = cpu->step->first_page + job->range.first;
    p.state_from = cpu->step->state_from + job->range.first;
    p.state_to = cpu->step->state_to + job->range.first;
    return p;
}

/* Rotates the entry that a token ends, and stores it. */
static void store_entry(const struct layer_job *job, bool index, int64_t token, float *entry) {
    const struct cpu *cpu = job->cpu;
    const struct description *d = cpu->d;
    const struct mixer_config *m = layer_mixer(job->cpu->d, job->layer);
    const struct layer_cache *cache = &cpu->cache[job->layer];
    int ratio = m->ratio, width = index ? d->index.dim : m->key_dim;
    int64_t row = entry_row(ratio, cpu->step->pages + cpu->step->first_page[token], cpu->step->position[token] / ratio);
    enum cache_type type = index ? CACHE_F16 : cpu->cache_type;
    cpu->kernels->rotate(entry + (index ? indexer_first_rotated(d, m) : first_rotated(m)),
                         token_cos_sin(cpu, token) + m->entry_rope->offset, m->rope->dims / 2,
                         index ? d->index.interleaved : m->rope->interleaved);
    cpu->kernels->to_cache(type, entry, (index ? cache->index : cache->entries) + row * cache_row_bytes(type, width),
                           width);
}

static void index_key_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct weight *const *of = cpu->d->layer[job->layer].of;
    int dim = cpu->d->index.dim;
    for (int64_t t = task.first; t < task.end; t++) {
        float *key = cpu->backend.activations.entry_inputs + t * cpu->extents.entry_stride, sum = 0;
        for (int i = 0; i < dim; i++) sum += key[i];
        for (int i = 0; i < dim; i++) key[i] -= sum / (float)dim;
        cpu->kernels->rms_norm(key, cpu_vector(cpu, of[W_INDEX_NORM]), INDEX_NORM_EPSILON, key, dim);
        cpu->kernels->accumulate(cpu_vector(cpu, of[W_INDEX_NORM_BIAS]), 1, key, dim);
        store_entry(job, true, job->range.first + t, key);
    }
}

static void pool_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct layer *weights = &cpu->d->layer[job->layer];
    float *entry = worker_scratch(cpu, task);
    for (int index = 0; index <= weights->mixer.selects; index++) {
        struct compressor p = pooling_of(job, index);
        for (int t = (int)task.first; t < task.end; t++) {
            if ((p.position[t] + 1) % p.ratio) continue;
            for (int channel = 0, first = compressor_run_start(&p, t); channel < p.width; channel++)
                entry[channel] = compressor_result(&p, first, t, channel);
            cpu->kernels->rms_norm(entry, cpu_vector(cpu, weights->of[pooling_role(index, W_POOL_NORM)]),
                                   cpu->d->norm_epsilon, entry, p.width);
            store_entry(job, index, job->range.first + t, entry);
        }
    }
}

/* The units are the entries' channels, and then the index's. */
static void save_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct compressor both[2] = {pooling_of(job, false), pooling_of(job, true)};
    int width = both[0].width, first = job->range.first, end = first + job->range.count;
    for (int t = first; t < end; t += step_run(job->cpu->step, t, end))
        for (int unit = (int)task.first; unit < task.end; unit++)
            compressor_save(&both[unit >= width], t - first, unit >= width ? unit - width : unit);
}

void cpu_store_compressed_kv(struct backend *backend, int layer, struct token_range slice) {
    struct cpu *cpu = cpu_of(backend);
    const struct description *d = cpu->d;
    const struct mixer_config *m = layer_mixer(cpu->d, layer);
    struct layer_job job = {cpu, layer, slice};
    if (m->kind == MIXER_MLA) {
        cpu_for_rows(cpu, slice.count, (int64_t)POOLING_COST * d->index.dim, index_key_task, &job);
        return;
    }
    int64_t channels = m->key_dim + (m->selects ? d->index.dim : 0);
    cpu_for_rows(cpu, slice.count, POOLING_COST * channels, pool_task, &job);
    cpu_for_rows(cpu, channels, (int64_t)POOLING_COST * slice.count, save_task, &job);
}
