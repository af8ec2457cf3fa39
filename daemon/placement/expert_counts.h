/* How often each routed expert has been chosen, kept in a file across restarts so that the most used go to the GPUs. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "proto/support/error.h"

/* --hot-experts learn|frozen|off */
enum hot_experts {
    HOT_EXPERTS_LEARN,  /* plan by the file, and add this run's routing to it */
    HOT_EXPERTS_FROZEN, /* plan by the file, and never write it: the same plan at each start */
    HOT_EXPERTS_OFF,    /* neither read nor write it */
};

struct expert_counts {
    const struct description *description;
    uint64_t *counts; /* [layers][experts], for the planner and for model_take_expert_counts; NULL in a dense model */
    char *path;       /* where saving goes; NULL if nothing will be saved */
    uint64_t saved;   /* the sum of the counts when they were last read or written */
};

/* `option` (--expert-counts), or with NULL this model's file in the state directory, if there is one. The caller frees
 * it. */
char *expert_counts_path(const struct description *description, const char *option);

/* Reads the file that expert_counts_path gives for `path`. An absent, damaged or foreign file gives zeros, and the last
 * two a warning. Fails only for lack of memory. */
bool expert_counts_open(struct expert_counts *counts, const struct description *description, enum hot_experts mode,
                        const char *path, struct error *error);

/* Replaces the file atomically, if the counts have changed. A failure is one warning. Call it now and then, and on
 * stop. */
void expert_counts_save(struct expert_counts *counts);

void expert_counts_close(struct expert_counts *counts);
