/* The GPUs' threads, and the processors that they run on.
 *
 * Where the workers leave processors free, such as SMT siblings, the threads run there and spin between decode steps.
 * Otherwise they sleep, and wake on the engine's processor, which yields while it waits for them. On any other, a
 * spinning worker could keep them out for a whole time slice. */
#include "daemon/model/gpu_threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/backend/futex.h"
#include "daemon/backend/spin.h"
#include "daemon/model/vram_cache.h"
#include "proto/support/clock.h"

/* Long enough to span the sampler between two tokens. */
#define IDLE_SPIN_SECONDS 0.003

enum { MAX_PROCESSORS = 8192 };

struct processor_set {
    cpu_set_t sets[MAX_PROCESSORS / CPU_SETSIZE];
};

struct gpu_thread {
    struct gpu_threads *all;
    pthread_t id;
    int device;
    struct pass pass;
};

struct gpu_threads {
    atomic_uint busy;  /* a bit for each device. Setting it hands the thread its pass, and clearing it the backend */
    atomic_uint calls; /* rises whenever the threads should look at `busy` and `stopping` */
    atomic_int sleepers;
    atomic_bool stopping;
    bool share_cores, follow_engine;
    int processor; /* with `follow_engine`, where the threads are pinned */
    pass_program program;
    void *context;
    int count;
    struct gpu_thread thread[MAX_GPUS];
};

/* Both atomics are sequentially consistent: either the caller sees the sleeper, or its futex sees the call. */
static void call_threads(struct gpu_threads *threads) {
    threads->calls++;
    if (threads->sleepers) futex_wake(&threads->calls);
}

static void await_call(struct gpu_threads *threads, unsigned seen) {
    for (double end = clock_seconds() + IDLE_SPIN_SECONDS; !threads->share_cores && clock_seconds() < end; spin_pause())
        if (threads->calls != seen) return;
    threads->sleepers++;
    futex_wait(&threads->calls, seen);
    threads->sleepers--;
}

static void *serve_gpu(void *argument) {
    struct gpu_thread *thread = argument;
    struct gpu_threads *threads = thread->all;
    for (unsigned seen = threads->calls; !threads->stopping; seen = threads->calls) {
        if (threads->busy >> thread->device & 1) {
            threads->program(&thread->pass, threads->context);
            if (thread->pass.model->vram_cache) vram_cache_queue_uploads(thread->pass.model, thread->device);
            threads->busy &= ~(1U << thread->device);
        }
        await_call(threads, seen);
    }
    return NULL;
}

/* A thread that cannot be moved still works. */
static void confine(const struct gpu_threads *threads, const struct processor_set *set) {
    for (int i = 0; i < threads->count; i++) pthread_setaffinity_np(threads->thread[i].id, sizeof *set, set->sets);
}

static void avoid_workers(const struct gpu_threads *threads, const struct workers *workers) {
    struct processor_set set = {0};
    sched_getaffinity(0, sizeof set, set.sets);
    for (int w = 0; w < workers->count; w++) CPU_CLR_S(workers->place[w].cpu, sizeof set, set.sets);
    confine(threads, &set);
}

/* The engine's thread may swap cores with another worker at any time. */
static void follow_engine(struct gpu_threads *threads) {
    int processor = sched_getcpu();
    if (processor == threads->processor) return;
    struct processor_set set = {0};
    CPU_SET_S(threads->processor = processor, sizeof set, set.sets);
    confine(threads, &set);
}

struct gpu_threads *gpu_threads_create(struct model *model, struct error *error) {
    struct gpu_threads *threads = calloc(1, sizeof *threads);
    if (!threads) {
        error_set(error, "out of memory");
        return NULL;
    }
    const struct workers *workers = model->setup.workers;
    int gpus = 0;
    while (model->gpu_backends[gpus]) gpus++;
    bool pinned = workers->place[0].cpu >= 0;
    threads->share_cores = workers->spare < gpus;
    threads->follow_engine = pinned && threads->share_cores;
    threads->processor = -1;
    for (int device = 1; device < model->plan->devices; device++) {
        if (!model->backend[device]) continue;
        struct gpu_thread *thread = &threads->thread[threads->count];
        *thread = (struct gpu_thread){.all = threads, .device = device};
        int status = pthread_create(&thread->id, NULL, serve_gpu, thread);
        if (status) {
            error_set(error, "cannot start the thread of GPU %d: %s; lower --threads", device - 1, strerror(status));
            gpu_threads_destroy(threads);
            return NULL;
        }
        pthread_setname_np(thread->id, "kmoe-gpu");
        threads->count++;
    }
    if (pinned && !threads->share_cores) avoid_workers(threads, workers);
    return threads;
}

void gpu_threads_destroy(struct gpu_threads *threads) {
    if (!threads) return;
    threads->stopping = true;
    call_threads(threads);
    for (int i = 0; i < threads->count; i++) pthread_join(threads->thread[i].id, NULL);
    free(threads);
}

void gpu_threads_start(struct gpu_threads *threads, const struct pass *pass, pass_program program, void *context) {
    if (threads->follow_engine) follow_engine(threads);
    threads->program = program;
    threads->context = context;
    unsigned devices = 0;
    for (struct gpu_thread *thread = threads->thread; thread < threads->thread + threads->count; thread++) {
        thread->pass = *pass;
        thread->pass.self = thread->device;
        devices |= 1U << thread->device;
    }
    threads->busy = devices;
    call_threads(threads);
}

unsigned gpu_threads_busy(const struct gpu_threads *threads) {
    return threads->busy;
}

void gpu_threads_expect(struct gpu_threads *threads) {
    if (!threads->share_cores) call_threads(threads);
}

bool gpu_threads_share_cores(const struct gpu_threads *threads) {
    return threads->share_cores;
}
