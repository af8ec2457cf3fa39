/* Which passes run as CUDA graphs, and the bounded cache of those. */
#pragma once

#include "daemon/model/state.h"

/* For a step that is `graph_sized`, what such a program queues on a GPU depends only on `variant`, the pass's
 * skips_drafter, where KV pages are staged, and the step's numbers of tokens, sequences and outputs. It begins the
 * pass's step once, and no other but parts of that. */
struct graph_program {
    pass_program run;
    void *context;
    int variant;
    int layers; /* that it goes through, by which a graph's memory is reckoned */
};

/* NULL if memory is short. It is to be freed. */
struct graph_cache *graph_cache_create(void);

/* Whether the model's pass should be `graph_sized`. */
bool graph_fits_step(const struct model *model, const struct step *step);

/* As pass_run. The GPUs replay their part of the pass, if its shape is common enough to have a graph. */
bool graph_run(struct model *model, const struct graph_program *program, struct error *error);

/* Whether a GPU's thread has work to do throughout a decode step, and not only at its start. */
bool graph_threads_stay_busy(const struct model *model);
