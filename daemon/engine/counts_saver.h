/* Writes the engine's expert counts to their file from a thread of its own, so that neither a busy disk holds up a pass
 * nor a stuck pass the file. */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "daemon/engine/engine.h"
#include "daemon/placement/expert_counts.h"

/* Zero until it is started. */
struct counts_saver {
    struct expert_counts *counts;
    struct engine *engine;
    uint64_t *at_start; /* [expert_slots]: the file's counts, to which the engine's are added */
    pthread_t thread;
    sem_t ending;
    atomic_bool running;
};

/* Saves every five minutes, if the counts are to be kept at all. They are the thread's until counts_saver_stop. */
bool counts_saver_start(struct counts_saver *saver, struct expert_counts *counts, struct engine *engine,
                        struct error *error);

/* Saves once more, and ends the thread. */
void counts_saver_stop(struct counts_saver *saver);

/* Likewise, but it frees nothing, and may be called in a signal's handler. False if the thread still runs after ten
 * seconds: then the process can only exit. */
bool counts_saver_abandon(struct counts_saver *saver);
