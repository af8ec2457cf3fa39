/* Compressed KV entries and the indexer's keys, on the CPU. */
#include "daemon/backend/cpu/state.h"

/* An exponential takes about as long as so many plain values. */
enum { POOLING_COST = 16 };

static struct compressor compressor_of(const struct cpu *cpu, const struct compressed_kv_operands *o) {
    struct compressor p = o->compressor;
    p.bias = cpu_vector(cpu, o->position_bias);
    p.tokens = o->slice.count;
    p.position = cpu->step->position + o->slice.first;
    p.first_page = cpu->step->first_page + o->slice.first;
    p.state_from = cpu->step->state_from + o->slice.first;
    p.state_to = cpu->step->state_to + o->slice.first;
    return p;
}

/* Applies RMSNorm and RoPE to the entry that a token ends, and stores it. */
static void store_entry(const struct cpu *cpu, const struct compressed_kv_operands *o, int64_t token, float *entry) {
    int ratio = o->compressor.ratio, width = o->compressor.width;
    int64_t row = entry_row(ratio, cpu->step->pages + cpu->step->first_page[token], cpu->step->position[token] / ratio);
    cpu->kernels->rms_norm(entry, cpu_vector(cpu, o->norm), o->epsilon, entry, width);
    if (o->norm_bias) cpu->kernels->accumulate(cpu_vector(cpu, o->norm_bias), 1, entry, width);
    cpu->kernels->rotate(entry + o->first_rotated, token_cos_sin(cpu, token, o->rope), o->rope->dims / 2,
                         o->interleaved);
    cpu->kernels->to_cache(o->type, entry, o->pages + row * cache_row_bytes(o->type, width), width);
}

/* LayerNorm is RMSNorm of the values less their mean. */
static void centre_task(void *context, struct task task) {
    const struct compressed_kv_operands *o = job_operands(context);
    float *entry = worker_scratch(job_cpu(context), task);
    int width = o->compressor.width;
    for (int64_t t = task.first; t < task.end; t++) {
        const float *values = o->compressor.values + t * o->compressor.stride;
        float sum = 0;
        for (int i = 0; i < width; i++) sum += values[i];
        for (int i = 0; i < width; i++) entry[i] = values[i] - sum / (float)width;
        store_entry(job_cpu(context), o, o->slice.first + t, entry);
    }
}

static void pool_task(void *context, struct task task) {
    const struct cpu *cpu = job_cpu(context);
    const struct compressed_kv_operands *o = job_operands(context);
    struct compressor p = compressor_of(cpu, o);
    float *entry = worker_scratch(cpu, task);
    for (int t = (int)task.first; t < task.end; t++) {
        if ((p.position[t] + 1) % p.ratio) continue;
        for (int channel = 0, first = compressor_run_start(&p, t); channel < p.width; channel++)
            entry[channel] = compressor_result(&p, first, t, channel);
        store_entry(cpu, o, o->slice.first + t, entry);
    }
}

/* A unit is one channel. */
static void save_task(void *context, struct task task) {
    const struct cpu *cpu = job_cpu(context);
    const struct compressed_kv_operands *o = job_operands(context);
    struct compressor p = compressor_of(cpu, o);
    for (int t = o->slice.first, end = t + o->slice.count; t < end; t += step_run(cpu->step, t, end))
        for (int channel = (int)task.first; channel < task.end; channel++)
            compressor_save(&p, t - o->slice.first, channel);
}

void cpu_store_compressed_kv(struct backend *backend, const struct compressed_kv_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    struct operation_job job = {cpu, o};
    int64_t tokens = o->slice.count, channels = o->compressor.width;
    cpu_for_rows(cpu, tokens, POOLING_COST * channels, o->position_bias ? pool_task : centre_task, &job);
    if (o->position_bias) cpu_for_rows(cpu, channels, POOLING_COST * tokens, save_task, &job);
}
