/* The engine on a model whose next token is a hash of what the sequence's pages hold, and clients that check each
 * report. So a page or a state that is shared wrongly, lost or stale fails a test. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/engine.h"

#undef fail
#include <cmocka.h>

enum { MAX_STATES = 32, LONG_LAYERS = 5 };
enum { VOCABULARY = 50, POISON = VOCABULARY - 1, CONTEXT = 256, MAX_PAGES = 16, MAX_CHUNK = 300 };

struct fake_model {
    struct capacity capacity;
    int period; /* if not 0, most tokens repeat the one so far back */
    int32_t cache[MAX_PAGES][PAGE_TOKENS], window_cache[MAX_PAGES][PAGE_TOKENS], draft_cache[MAX_PAGES][PAGE_TOKENS];
    uint32_t states[MAX_STATES]; /* hashes of the tokens so far */
    int outputs, last_asked, widest_batch;
    int32_t next[MAX_CHUNK];
    int rows; /* that a pass of the MTP layer takes */
    int32_t row_positions[MAX_CHUNK];
    float logits[VOCABULARY];
    bool interrupted;
    bool used[MAX_PAGES], lost[MAX_PAGES]; /* since a pass had it; and since it was released as not kept */

    struct batch_sequence long_pass; /* its count is 0 while there is none */
    int long_layers;                 /* that it has run, of LONG_LAYERS */
    int long_passes, repeated_windows, passes_between;
};

struct client {
    struct job *job; /* NULL once it has ended */
    int32_t tokens[CONTEXT];
    int prompt;   /* of those tokens */
    int position; /* at which the next token or row is due */
    int progress_reports;
    bool leaves; /* is found to be gone at its next report */
    enum ending ending;
    struct usage usage;
};

extern struct fake_model fake;
extern struct engine *engine;

/* `features` has what the setup leaves to choice. */
void start_with(struct capacity capacity, struct engine_setup features);
/* With no prefix caching and no speculative decoding, and perhaps a sliding window. */
void start(int pages, int chunk, int sequences);
int finish(void **state);

/* The prompt is random, after the first `shared` tokens of `earlier`. */
struct job *submit_after(struct client *client, enum job_kind kind, int prompt, int limit, const struct client *earlier,
                         int shared);
struct job *submit(struct client *client, enum job_kind kind, int prompt, int limit);

void step(int count);
void run_out(struct client *client, enum ending ending);

/* Makes a paused job look as if it had been so for long. */
void stall(struct job *job);
