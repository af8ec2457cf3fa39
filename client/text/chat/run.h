/* One reply in the making: what run.c, batch.c, masks.c and budget.c share. */
#pragma once

#include "client/lib/generate.h"
#include "client/text/chat/turn.h"

struct chat_run_state {
    struct chat_turn *turn;
    struct chat_job *job;
    chat_listener *listener;
    void *context;
    struct kmoe_decoder *decoder, *token_decoder;
    struct parser *parser;
    struct grammar_matcher *matcher; /* NULL if the reply is free */
    struct grammar_guesser *guesser; /* NULL unless the daemon takes drafts for it */
    struct array held;               /* content that may be the start of a stop string */
    struct array token_texts;
    double began, first_token, last_event;
    bool complete;  /* the reply has ended before the daemon's did */
    bool cancelled; /* by the listener */
    struct error *error;

    /* For n_indent. */
    bool in_indent; /* a line has begun, and has only blanks so far */
    int64_t indent;

    /* batch.c */
    struct kmoe_generate_options options;
    struct generate_stream stream;
    struct array continued; /* the prompt's ids and then `tokens`, once the reasoning has been closed */
    int requests;
    bool suspended; /* its daemon has gone, or is about to, and it waits for the next */
    bool deferred;  /* the daemon had no room for it, and it waits for another of the batch to end */

    /* budget.c */
    struct array tokens; /* the reply's ids with those that closed its reasoning, if there is a budget */
    int closings;
};

/* run.c. All are false once the reply is complete or cancelled, or with the run's error set. */
bool run_open(struct chat_run_state *run);
void run_close(struct chat_run_state *run);
kmoe_token_callback run_on_token;
kmoe_progress_callback run_on_progress;
restart_listener run_on_restart;
/* Adds a token to the reply's text, and to nothing that is counted. */
bool run_feed(struct chat_run_state *run, int32_t id);
/* Gives out what was held back, and sets the finish. With `cut`, the reply has met its limit. */
bool run_finish(struct chat_run_state *run, bool cut);
/* Makes the job's reply show what has come. */
void run_gather(struct chat_run_state *run);
/* Sets the failure from a result that is not KMOE_OK. It is false. */
bool run_explain(const struct chat_run_state *run, struct kmoe *client, enum kmoe_result result,
                 struct chat_failure *failure);

/* masks.c */
kmoe_mask_callback run_fill_mask;
kmoe_draft_callback run_draft;

/* budget.c */
/* Whether the model is reasoning, has used up its budget, and is not in the middle of a character. */
bool budget_is_spent(const struct chat_run_state *run);
/* Feeds the run the tokens with which the model would have closed its reasoning. */
bool budget_close_reasoning(struct chat_run_state *run);
