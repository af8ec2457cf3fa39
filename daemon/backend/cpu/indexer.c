/* The index on the CPU: scores for each token's entries, and the best of them. */
#include "kernels/cpu/select.h"

#include "daemon/backend/cpu/state.h"

/* Each unit of a scan lays out its token's queries anew. Few tokens have short units, to occupy many cores. */
enum { SHORT_SCAN = 10 * SCAN_KEYS, LONG_SCAN = 80 * SCAN_KEYS, FEW_TOKENS = 8 };

struct selecting {
    struct layer_job of;
    int64_t unit_entries, units; /* for each token */
};

/* 0 for a token that sees them all. */
static int entries_to_scan(const struct layer_job *job, int64_t index) {
    const struct description *d = job->cpu->d;
    const struct mixer_config *m = layer_mixer(job->cpu->d, job->layer);
    int position = job->cpu->step->position[job->range.first + index];
    return layer_selects_at(d, job->layer, position) ? entry_count(m->ratio, position) : 0;
}

static float *queries_of(const struct layer_job *job, int64_t index) {
    const struct indexer_shape *shape = &job->cpu->d->index;
    return job->cpu->backend.activations.index_query + (job->range.row + index) * shape->heads * shape->dim;
}

static void rotate_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct description *d = job->cpu->d;
    const struct mixer_config *m = layer_mixer(job->cpu->d, job->layer);
    for (int64_t i = task.first; i < task.end; i++)
        for (int64_t head = 0; head < d->index.heads; head++)
            job->cpu->kernels->rotate(queries_of(job, i) + head * d->index.dim + indexer_first_rotated(d, m),
                                      token_cos_sin(job->cpu, job->range.first + i) + m->rope->offset,
                                      m->rope->dims / 2, d->index.interleaved);
}

static void scan_task(void *context, struct task task) {
    const struct selecting *selecting = context;
    const struct layer_job *job = &selecting->of;
    const struct cpu *cpu = job->cpu;
    const struct mixer_config *m = layer_mixer(job->cpu->d, job->layer);
    const struct activations *a = &cpu->backend.activations;
    for (int64_t unit = task.first, end; unit < task.end && !cpu_abandoned(cpu); unit = end) {
        int64_t i = unit / selecting->units, first = unit % selecting->units * selecting->unit_entries;
        end = min64((i + 1) * selecting->units, task.end);
        int64_t count = min64((end - unit) * selecting->unit_entries, entries_to_scan(job, i) - first);
        if (count <= 0) continue;
        cpu->kernels->scan(&(struct scan){.heads = cpu->d->index.heads,
                                          .dim = cpu->d->index.dim,
                                          .queries = queries_of(job, i),
                                          .weights = a->index_weights + (job->range.row + i) * cpu->extents.index_heads,
                                          .keys = cpu->cache[job->layer].index,
                                          .pages = cpu->step->pages + cpu->step->first_page[job->range.first + i],
                                          .ratio = m->ratio,
                                          .first = (int)first,
                                          .count = (int)count,
                                          .scores = a->scores + i * cpu->extents.score_stride + first,
                                          .scratch = worker_scratch(cpu, task)});
    }
}

static void best_task(void *context, struct task task) {
    const struct layer_job *job = context;
    const struct activations *a = &job->cpu->backend.activations;
    int top_k = job->cpu->d->index.top_k;
    for (int64_t i = task.first; i < task.end; i++)
        if (entries_to_scan(job, i))
            cpu_select_best(a->scores + i * job->cpu->extents.score_stride, entries_to_scan(job, i), top_k,
                            a->selected + (job->range.first + i) * top_k);
}

void cpu_select(struct backend *backend, int layer, struct token_range range) {
    struct cpu *cpu = cpu_of(backend);
    const struct mixer_config *m = layer_mixer(cpu->d, layer);
    cpu_for_rows(cpu, range.count, (int64_t)cpu->d->index.heads * m->rope->dims, rotate_task,
                 &(struct layer_job){cpu, layer, range});
    for (int done = 0, count; done < range.count; done += count) {
        count = (int)min64(cpu->extents.score_rows, range.count - done);
        struct selecting job = {.of = {cpu, layer, {range.first + done, count, range.row + done}},
                                .unit_entries = count <= FEW_TOKENS ? SHORT_SCAN : LONG_SCAN};
        int64_t longest = 0;
        for (int i = 0; i < count; i++) longest = max64(longest, entries_to_scan(&job.of, i));
        if (!longest) continue;
        job.units = ceil_div(longest, job.unit_entries);
        pool_run(cpu->pool, count * job.units, job.units, scan_task, &job);
        cpu_for_rows(cpu, count, 16 * longest, best_task, &job.of);
    }
}
