/* Sparse attention's indexer on the CPU: scores for each token's entries, and their top k. */
#include "daemon/backend/cpu/state.h"
#include "kernels/cpu/select.h"

/* Each unit of a scan lays out its token's queries anew. Few tokens have short units, to occupy many cores. */
enum { SHORT_SCAN = 10 * SCAN_KEYS, LONG_SCAN = 80 * SCAN_KEYS, FEW_TOKENS = 8 };

struct selecting {
    const struct cpu *cpu;
    const struct select_operands *o;
    struct token_range range;    /* as many of the tokens as scratch.scores has rows for */
    int64_t unit_entries, units; /* for each token */
};

static int entries_to_scan(const struct selecting *job, int64_t index) {
    return entries_to_score(job->o, job->cpu->step->position[job->range.first + index]);
}

static float *queries_of(const struct selecting *job, int64_t index) {
    return job->o->queries + (job->range.row + index) * job->o->shape.heads * job->o->shape.dim;
}

static float *scores_of(const struct selecting *job, int64_t index) {
    return job->cpu->scratch.scores + index * job->cpu->extents.score_stride;
}

static void rotate_task(void *context, struct task task) {
    const struct selecting *job = context;
    const struct select_operands *o = job->o;
    for (int64_t i = task.first; i < task.end; i++)
        for (int64_t head = 0; head < o->shape.heads; head++)
            job->cpu->kernels->rotate(queries_of(job, i) + head * o->shape.dim + o->first_rotated,
                                      token_cos_sin(job->cpu, job->range.first + i, o->rope), o->rope->dims / 2,
                                      o->shape.interleaved);
}

static void scan_task(void *context, struct task task) {
    const struct selecting *job = context;
    const struct select_operands *o = job->o;
    const struct cpu *cpu = job->cpu;
    for (int64_t unit = task.first, end; unit < task.end && !cpu_abandoned(cpu); unit = end) {
        int64_t i = unit / job->units, first = unit % job->units * job->unit_entries;
        end = min64((i + 1) * job->units, task.end);
        int64_t count = min64((end - unit) * job->unit_entries, entries_to_scan(job, i) - first);
        if (count <= 0) continue;
        cpu->kernels->scan(&(struct scan){.heads = o->shape.heads,
                                          .dim = o->shape.dim,
                                          .queries = queries_of(job, i),
                                          .weights = o->weights + (job->range.row + i) * o->weight_stride,
                                          .keys = o->keys,
                                          .pages = cpu->step->pages + cpu->step->first_page[job->range.first + i],
                                          .ratio = o->ratio,
                                          .first = (int)first,
                                          .count = (int)count,
                                          .scores = scores_of(job, i) + first,
                                          .scratch = worker_scratch(cpu, task)});
    }
}

static void top_k_task(void *context, struct task task) {
    const struct selecting *job = context;
    int top_k = job->o->shape.top_k;
    for (int64_t i = task.first; i < task.end; i++)
        if (entries_to_scan(job, i))
            cpu_select_best(scores_of(job, i), entries_to_scan(job, i), top_k,
                            job->o->selected + (job->range.first + i) * top_k);
}

void cpu_select(struct backend *backend, const struct select_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    struct selecting job = {.cpu = cpu, .o = o, .range = o->range};
    cpu_for_rows(cpu, o->range.count, (int64_t)o->shape.heads * o->rope->dims, rotate_task, &job);
    for (int done = 0, count; done < o->range.count; done += count) {
        count = (int)min64(cpu->extents.score_rows, o->range.count - done);
        job.range = (struct token_range){o->range.first + done, count, o->range.row + done};
        job.unit_entries = count <= FEW_TOKENS ? SHORT_SCAN : LONG_SCAN;
        int64_t longest = 0;
        for (int i = 0; i < count; i++) longest = max64(longest, entries_to_scan(&job, i));
        if (!longest) continue;
        job.units = ceil_div(longest, job.unit_entries);
        pool_run(cpu->pool, count * job.units, job.units, scan_task, &job);
        cpu_for_rows(cpu, count, 16 * longest, top_k_task, &job);
    }
}
