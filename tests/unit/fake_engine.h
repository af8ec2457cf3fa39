/* The engine on a model whose next token is a hash of what the sequence's pages hold, and clients that check each
 * report. So a page or a state that is shared wrongly, lost or stale fails a test. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/engine.h"
#include "daemon/model/drafter.h"

#undef fail
#include <cmocka.h>

enum { MAX_STATES = 32, LONG_LAYERS = 5 };
enum { VOCABULARY = 50, POISON = VOCABULARY - 1, CONTEXT = 256, MAX_PAGES = 16, MAX_CHUNK = 300 };
/* For the few tests that need more than CONTEXT and MAX_PAGES. */
enum { LONG_CONTEXT = 4096, LONG_PAGES = 128 };

/* A hidden state. */
struct fake_row {
    int32_t token;
    int position;
};

struct fake_model {
    struct capacity capacity;
    int period; /* if not 0, most tokens repeat the one so far back */
    int32_t cache[LONG_PAGES][PAGE_TOKENS], window_cache[LONG_PAGES][PAGE_TOKENS];
    uint32_t states[MAX_STATES]; /* hashes of the tokens so far */
    int outputs, last_asked, widest_batch;
    int32_t next[MAX_CHUNK];
    int rows; /* of `hidden`, that the last pass has left */
    struct fake_row hidden[MAX_CHUNK];
    float logits[VOCABULARY];
    bool interrupted;
    bool used[LONG_PAGES], lost[LONG_PAGES]; /* since a pass had it; and since it was released as not kept */

    struct drafter drafter;
    int drafter_misses; /* in sixteenths of its drafts, beside those for which it lacks the right context */
    int drafter_calls;
    int gaps;                                       /* its rows whose position is not the model's */
    int32_t draft_sources[LONG_PAGES][PAGE_TOKENS]; /* the tokens of the hidden states */
    int32_t draft_windows[LONG_PAGES][PAGE_TOKENS];
    uint32_t draft_states[2 * MAX_STATES];

    /* A clock. A pass of one row takes a second; these are what another row adds, and what a drafter's pass takes. */
    double seconds, row_cost, drafter_cost;
    double depth_cost; /* what each earlier token adds to a row's cost, as a share of that */
    double tick;       /* one of those in seconds, with fake_clock.h: 0.001, unless a test sets it at the start */
    double tap_cost, upkeep_seconds; /* the first is a share of each row's and pass's, unless they skip the drafter */

    struct batch_sequence long_pass; /* its count is 0 while there is none */
    int long_layers;                 /* that it has run, of LONG_LAYERS */
    int long_passes, repeated_windows, passes_between;
};

struct client {
    struct job *job; /* NULL once it has ended */
    int32_t tokens[LONG_CONTEXT];
    int prompt;   /* of those tokens */
    int position; /* at which the next token or row is due */
    int progress_reports;
    double last_token, longest_pause; /* in the engine's seconds */
    struct draft_list proposal;       /* of the last question */
    bool leaves;                      /* is found to be gone at its next report */
    enum ending ending;
    struct usage usage;
};

extern struct fake_model fake;
extern struct engine *engine;

uint32_t hash_of(const int32_t *tokens, int count);
/* POISON, which gives NaN, if the tokens hold it. */
int32_t next_token(const int32_t *tokens, int count);

/* fake_drafter.c */
enum fake_kind { NO_DRAFTER, FAKE_MTP, FAKE_EAGLE, FAKE_SMALL_MODEL, FAKE_BLOCK, FAKE_RECURRENT_MODEL, FAKE_KINDS };
struct drafter fake_drafter(enum fake_kind kind);
/* Answers the question that a job awaits an answer to, with some of the proposal, some right drafts and some wrong.
 * Each mask allows the right token for its position and a wrong one, so a mask that is out of place changes the reply.
 */
void answer_question(struct client *client);

/* `features` has what the setup leaves to choice. */
void start_with(struct capacity capacity, struct engine_setup features);
void start_with_drafter(struct capacity capacity, struct engine_setup features, struct drafter drafter);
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
