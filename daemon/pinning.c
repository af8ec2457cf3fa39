/* The thread that pins the store, one range at a time, between passes. */
#include "daemon/pinning.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

/* A daemon that is never idle gives the thread this share of its passes' time. */
static const double BUSY_SHARE = 0.25;
static const double IDLE_SECONDS = 0.1; /* longer than a gap between two passes */

struct pinning {
    const struct gpu_module *gpu;
    char *base;
    int64_t size, range, pinned;
    pthread_t thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool paused, working, done, stopping;
    double allowance; /* seconds for which passes will wait for the thread */
    double changed_at;
};

static bool pin_range(struct pinning *p) {
    int64_t bytes = min64(p->range, p->size - p->pinned);
    struct error why;
    bool pinned = p->gpu->register_store(p->base + p->pinned, bytes, &why);
    /* The driver pins only writable pages. */
    mprotect(p->base + p->pinned, pinned ? bytes : p->size - p->pinned, PROT_READ);
    if (pinned)
        p->pinned += bytes;
    else
        log_warning("%s; the last %s of %s reach them through a ring of %s, so long prompts may be slower", why.message,
                    size_format(p->size - p->pinned).text, size_format(p->size).text,
                    size_format(PINNED_RING_BYTES).text);
    if (p->pinned == p->size) log_info("pinned %s of weights for the GPUs", size_format(p->size).text);
    return pinned && p->pinned < p->size;
}

/* With the lock held. False once the thread is to stop. */
static bool await_turn(struct pinning *p) {
    while (!p->stopping && p->allowance <= 0) {
        double idle_at = p->changed_at + IDLE_SECONDS;
        if (p->paused)
            pthread_cond_wait(&p->changed, &p->lock);
        else if (clock_seconds() < idle_at)
            pthread_cond_clockwait(&p->changed, &p->lock, CLOCK_MONOTONIC,
                                   &(struct timespec){(time_t)idle_at, (long)(fmod(idle_at, 1) * 1e9)});
        else
            break;
    }
    return !p->stopping;
}

static void *keep_pinning(void *argument) {
    struct pinning *p = argument;
    pthread_mutex_lock(&p->lock);
    while (!p->done && await_turn(p)) {
        p->working = true;
        pthread_mutex_unlock(&p->lock);
        double start = clock_seconds();
        bool more = pin_range(p);
        pthread_mutex_lock(&p->lock);
        p->allowance = fmax(p->allowance, 0) - (clock_seconds() - start);
        p->working = false;
        p->done = !more;
        pthread_cond_broadcast(&p->changed);
    }
    pthread_mutex_unlock(&p->lock);
    return NULL;
}

struct pinning *pinning_start(const struct gpu_module *gpu, const struct plan *plan, struct store *store,
                              struct error *error) {
    struct pinning *p = malloc(sizeof *p);
    if (!p) {
        error_set(error, "out of memory");
        return NULL;
    }
    *p = (struct pinning){.gpu = gpu,
                          .base = store->base,
                          .size = plan->pinned,
                          .changed_at = -IDLE_SECONDS,
                          .range = pinned_range_bytes(plan),
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER};
    mprotect(p->base + p->size, store->size - p->size, PROT_READ);
    int cause = pthread_create(&p->thread, NULL, keep_pinning, p);
    if (!cause) {
        pthread_setname_np(p->thread, "kmoe-pin");
        return p;
    }
    error_set(error, "cannot start a thread: %s", strerror(cause));
    free(p);
    return NULL;
}

void pinning_pause(struct pinning *p) {
    if (!p) return;
    pthread_mutex_lock(&p->lock);
    p->paused = true;
    while (!p->done && (p->working || p->allowance > 0)) pthread_cond_wait(&p->changed, &p->lock);
    p->changed_at = clock_seconds();
    pthread_mutex_unlock(&p->lock);
}

void pinning_resume(struct pinning *p) {
    if (!p) return;
    pthread_mutex_lock(&p->lock);
    p->paused = false;
    p->allowance += BUSY_SHARE * (clock_seconds() - p->changed_at);
    p->changed_at = clock_seconds();
    pthread_cond_broadcast(&p->changed);
    pthread_mutex_unlock(&p->lock);
}

void pinning_finish(struct pinning *p) {
    if (!p) return;
    pthread_mutex_lock(&p->lock);
    while (!p->done) pthread_cond_wait(&p->changed, &p->lock);
    pthread_mutex_unlock(&p->lock);
}

void pinning_destroy(struct pinning *p) {
    if (!p) return;
    pthread_mutex_lock(&p->lock);
    p->stopping = true;
    pthread_cond_broadcast(&p->changed);
    pthread_mutex_unlock(&p->lock);
    pthread_join(p->thread, NULL);
    for (int64_t at = 0; at < p->pinned; at += p->range) p->gpu->unregister_store(p->base + at);
    free(p);
}
