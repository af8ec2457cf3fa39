/* The prompt that is in a long pass: it goes through the model layer by layer, and other jobs' passes come between the
 * layers. Its tokens reach the KV cache together, at the end. */
#pragma once

#include "daemon/engine/job.h"

struct scheduler;

struct scheduled_long_pass {
    struct job *job; /* NULL while there is none */
    struct batch_sequence sequence;
    bool begun; /* in the model */
    struct long_pass_size size;
    int layers_done, chunks_done; /* the chunks are reported after all layers */
    int max_running;              /* jobs, for which it leaves enough window pages and state slots */
    double predicted, seconds;    /* that all its layers will take, and that they have taken */
    int owed_layers;              /* that it runs before other prompts get another pass */
};

/* While a batch is filled. Gives the job's next tokens, of the `wanted`, to a long pass if one can take them. */
void long_pass_schedule(struct scheduler *scheduler, struct job *job, int wanted);

/* Whether a prompt with so many tokens left may join the next batch, or else waits for the long pass. */
bool long_pass_admits_prompt(const struct scheduler *scheduler, int wanted);
/* Likewise beside replies, where the prompt would go in many small passes. */
bool long_pass_spares_time(const struct scheduler *scheduler, const struct job *job, int wanted);
/* For a batch that has so many tokens of prompts. */
void long_pass_charge(struct scheduler *scheduler, int tokens);

/* Whether it is done or not. Its job's pages and states are then as after any other pass. */
void long_pass_end(struct scheduler *scheduler);
