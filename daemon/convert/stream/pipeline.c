/* Each worker takes the next few jobs, starts their reads, and works on the oldest. Jobs end in any order, and the
 * position passes them in the file's. A command only lays files out (output.h), and this does the rest alike for all;
 * verify runs the same layout with a comparison in place of the write. */
#include "daemon/convert/stream/pipeline.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "kernels/arithmetic.h"
#include "proto/support/log.h"

enum {
    BUFFER_BYTES = 224 << 20, /* of all workers */
    READS_IN_FLIGHT = 8,      /* jobs, of all workers: enough to keep a disk busy */
    MAX_HELD = 5,
    TICK_BYTES = 64 << 20,
    AHEAD_BYTES = 256 << 20,
    TICK_NANOSECONDS = 250 * 1000 * 1000,
};

/* What is left of a job that has ended before an earlier one. */
struct receipt {
    const struct segment *segment; /* NULL until then */
    int64_t offset, size;
    double sum;
    uint32_t crc;
};

struct convert_pipeline {
    const struct output *output;
    const struct stage *stage;
    struct source_files sources;
    int held;       /* jobs that a worker may hold */
    int64_t window; /* jobs that may be taken and not passed, which is the most that a kill loses */

    pthread_mutex_t lock; /* for all below */
    pthread_cond_t moved, tick_due;
    struct receipt *receipts; /* job n's is at n % window */
    int64_t next_segment, next_offset;
    int64_t taken, passed;
    struct position position;
    int64_t ticked; /* the offset of the last tick that has returned */
    bool failed;
    struct error failure;
};

static void stop(struct convert_pipeline *p, const struct error *error) {
    if (!p->failed) p->failure = *error;
    p->failed = true;
    pthread_cond_broadcast(&p->moved);
    pthread_cond_signal(&p->tick_due);
}

static bool all_taken(const struct convert_pipeline *p) {
    return p->failed || p->next_segment == output_segment_count(p->output) ||
           (p->stage->end && p->next_offset >= p->stage->end);
}

/* Echoes and NF4's scales need the results of all earlier jobs. */
static bool may_take(const struct convert_pipeline *p) {
    if (p->taken == p->passed) return p->position.offset < p->ticked + AHEAD_BYTES;
    const struct segment *segment = &output_segments(p->output)[p->next_segment];
    if (p->next_offset <= segment->offset && (segment->echo_count || segment->kind == SEGMENT_NF4_SCALES)) return false;
    return p->taken < p->passed + p->window && p->position.offset < p->ticked + AHEAD_BYTES;
}

/* False if there is no job left, or, unless it `waits`, none for now. */
static bool take(struct convert_pipeline *p, struct convert_job *job, bool waits) {
    pthread_mutex_lock(&p->lock);
    while (waits && !all_taken(p) && !may_take(p)) pthread_cond_wait(&p->moved, &p->lock);
    bool found = !all_taken(p) && may_take(p);
    if (found) {
        const struct segment *segment = job->segment = &output_segments(p->output)[p->next_segment];
        int64_t end = segment->offset + segment->size;
        job->output = p->output;
        job->number = p->taken++;
        job->offset = max64(p->next_offset, segment->offset);
        job->size = min64(job_step(p->output, segment), end - job->offset);
        job->tensor_sum = p->position.sum;
        p->next_offset = job->offset + job->size;
        p->next_segment += p->next_offset == end;
    }
    pthread_mutex_unlock(&p->lock);
    return found;
}

static bool pass(struct convert_pipeline *p, const struct receipt *receipt, struct error *error) {
    const struct segment *segment = receipt->segment;
    struct position next = p->position;
    bool first = receipt->offset == segment->offset;
    next.offset = receipt->offset + receipt->size;
    if (segment->kind == SEGMENT_NF4_CODES) next.sum = (first ? 0 : next.sum) + receipt->sum;
    if (segment->crc_at) next.crc = first ? receipt->crc : crc32_combine(next.crc, receipt->crc, receipt->size);
    if (p->stage->passed && !p->stage->passed(p->stage->context, segment, &next, error)) return false;
    p->position = next;
    p->passed++;
    return true;
}

static bool is_finished(const struct convert_pipeline *p) {
    return p->failed || (all_taken(p) && p->passed == p->taken);
}

static bool is_tick_due(const struct convert_pipeline *p) {
    return is_finished(p) || p->position.offset >= p->ticked + TICK_BYTES;
}

static bool hand_in(struct convert_pipeline *p, const struct convert_job *job, struct error *error) {
    bool ok = true;
    pthread_mutex_lock(&p->lock);
    p->receipts[job->number % p->window] = (struct receipt){job->segment, job->offset, job->size, job->sum, job->crc};
    for (struct receipt *next; ok && (next = &p->receipts[p->passed % p->window])->segment; next->segment = NULL)
        ok = pass(p, next, error);
    if (p->passed > job->number) pthread_cond_broadcast(&p->moved);
    if (is_tick_due(p)) pthread_cond_signal(&p->tick_due);
    pthread_mutex_unlock(&p->lock);
    return ok;
}

/* A worker that holds a job never waits for another, since that one may wait for its own. */
static bool work_through(struct convert_pipeline *p, struct convert_job *jobs, struct reads *reads,
                         struct workbench *bench, struct error *error) {
    for (int64_t started = 0, ended = 0;; ended++) {
        for (struct convert_job *job;
             started < ended + p->held && take(p, job = &jobs[started % p->held], started == ended); started++) {
            job_plan(job);
            if (!reads_start(reads, &job->gather.batch, error)) return false;
        }
        if (started == ended) return true;
        struct convert_job *job = &jobs[ended % p->held];
        if (!reads_finish(reads, &job->gather.batch, error) || !p->stage->work(p->stage->context, job, bench, error) ||
            !hand_in(p, job, error))
            return false;
    }
}

static void *work(void *argument) {
    struct convert_pipeline *p = argument;
    struct convert_job jobs[MAX_HELD] = {0};
    struct workbench bench = {.checkpoint = p->sources.checkpoint};
    struct reads reads;
    struct error error;
    reads_init(&reads, &p->sources);
    if (!work_through(p, jobs, &reads, &bench, &error)) {
        pthread_mutex_lock(&p->lock);
        stop(p, &error);
        pthread_mutex_unlock(&p->lock);
    }
    reads_free(&reads);
    for (int i = 0; i < MAX_HELD; i++) gather_free(&jobs[i].gather);
    workbench_free(&bench);
    return NULL;
}

static void tick_until_finished(struct convert_pipeline *p) {
    pthread_mutex_lock(&p->lock);
    for (bool last = false; !last;) {
        struct timespec deadline;
        clock_gettime(CLOCK_MONOTONIC, &deadline);
        deadline.tv_nsec += TICK_NANOSECONDS;
        deadline.tv_sec += deadline.tv_nsec / 1000000000;
        deadline.tv_nsec %= 1000000000;
        while (!is_tick_due(p) && pthread_cond_timedwait(&p->tick_due, &p->lock, &deadline) == 0) continue;
        last = is_finished(p);
        struct position position = p->position;
        struct error error;
        pthread_mutex_unlock(&p->lock);
        bool ok = p->stage->tick(p->stage->context, &position, &error);
        pthread_mutex_lock(&p->lock);
        if (!ok) stop(p, &error);
        last |= !ok;
        p->ticked = position.offset;
        pthread_cond_broadcast(&p->moved);
    }
    pthread_mutex_unlock(&p->lock);
}

/* Finds the first segment, and returns the number of threads. */
static int size_up(struct convert_pipeline *p, int threads) {
    const struct segment *segments = output_segments(p->output);
    int64_t count = output_segment_count(p->output), jobs = 0, memory = 1;
    p->held = (int)min64(1 + ceil_div(READS_IN_FLIGHT, threads), MAX_HELD);
    while (p->next_segment < count &&
           segments[p->next_segment].offset + segments[p->next_segment].size <= p->next_offset)
        p->next_segment++;
    for (int64_t i = p->next_segment; i < count; i++) {
        jobs += ceil_div(segments[i].size, job_step(p->output, &segments[i]));
        memory = max64(memory, job_memory(p->output, &segments[i], p->held));
    }
    threads = (int)max64(min64(min64(threads, jobs), BUFFER_BYTES / memory), 1);
    p->window = 4 * (int64_t)threads * p->held;
    return threads;
}

static void run_workers(struct convert_pipeline *p, pthread_t *workers, int threads) {
    int started = 0, cause = 0;
    while (started < threads && (cause = pthread_create(&workers[started], NULL, work, p)) == 0) started++;
    log_debug("%s: %d threads, from byte %lld", p->output->name.data, started, (long long)p->ticked);
    if (started)
        tick_until_finished(p);
    else
        p->failed = !fail(&p->failure, "cannot start a thread: %s", strerror(cause));
    while (started) pthread_join(workers[--started], NULL);
}

bool pipeline_run(const struct checkpoint *source, const struct output *output, struct position start, int threads,
                  const struct stage *stage, struct error *error) {
    struct convert_pipeline p = {.output = output,
                                 .stage = stage,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .moved = PTHREAD_COND_INITIALIZER,
                                 .next_offset = start.offset,
                                 .position = start,
                                 .ticked = start.offset};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&p.tick_due, &monotonic);
    pthread_condattr_destroy(&monotonic);

    threads = size_up(&p, threads);
    pthread_t *workers = calloc(threads, sizeof *workers);
    p.receipts = calloc(p.window, sizeof *p.receipts);
    bool ok = sources_init(&p.sources, source, error) && ((workers && p.receipts) || fail_memory(error));
    if (ok) run_workers(&p, workers, threads);
    if (p.failed) *error = p.failure;
    ok = ok && !p.failed && sources_unchanged(&p.sources, error);
    sources_free(&p.sources);
    free(p.receipts);
    free(workers);
    pthread_cond_destroy(&p.tick_due);
    return ok;
}
