/* The thread that saves the expert counts. */
#include "daemon/engine/counts_saver.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "daemon/placement/roles.h"

enum { SAVE_SECONDS = 300, PATIENCE_MILLISECONDS = 10000, POLL_MILLISECONDS = 10 };

static size_t count_bytes(const struct expert_counts *counts) {
    return expert_slots(counts->description) * sizeof *counts->counts;
}

static void *keep_saving(void *argument) {
    struct counts_saver *saver = argument;
    for (bool last = false; !last;) {
        struct timespec due;
        clock_gettime(CLOCK_MONOTONIC, &due);
        due.tv_sec += SAVE_SECONDS;
        last = sem_clockwait(&saver->ending, CLOCK_MONOTONIC, &due) == 0;
        memcpy(saver->counts->counts, saver->at_start, count_bytes(saver->counts));
        engine_expert_counts(saver->engine, saver->counts->counts);
        expert_counts_save(saver->counts);
    }
    saver->running = false;
    return NULL;
}

bool counts_saver_start(struct counts_saver *saver, struct expert_counts *counts, struct engine *engine,
                        struct error *error) {
    if (!counts->path) return true;
    saver->counts = counts;
    saver->engine = engine;
    if (!(saver->at_start = malloc(count_bytes(counts)))) return fail_memory(error);
    memcpy(saver->at_start, counts->counts, count_bytes(counts));
    sem_init(&saver->ending, 0, 0);
    saver->running = true;

    /* A handler that waits for the thread must not run on it. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    int cause = pthread_create(&saver->thread, NULL, keep_saving, saver);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (cause) {
        saver->running = false;
        free(saver->at_start);
        saver->at_start = NULL;
        return fail(error, "cannot start a thread: %s", strerror(cause));
    }
    pthread_setname_np(saver->thread, "kmoe-counts");
    return true;
}

/* The semaphore is left as it is, since a handler may still post to it. */
void counts_saver_stop(struct counts_saver *saver) {
    if (!saver->at_start) return;
    sem_post(&saver->ending);
    pthread_join(saver->thread, NULL);
    free(saver->at_start);
    saver->at_start = NULL;
}

bool counts_saver_abandon(struct counts_saver *saver) {
    if (saver->running) sem_post(&saver->ending);
    for (int waited = 0; saver->running && waited < PATIENCE_MILLISECONDS; waited += POLL_MILLISECONDS)
        poll(NULL, 0, POLL_MILLISECONDS); /* unlike nanosleep, it is safe in a handler */
    return !saver->running;
}
