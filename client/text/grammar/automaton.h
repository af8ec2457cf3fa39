/* A grammar as an automaton over bytes, built as far as it is used. */
#pragma once

#include "client/text/grammar/interner.h"
#include "client/text/grammar/rules.h"

/* A frame is a rule, how far it has got, and the frame to go on with after it. A state is the set of frames that
 * could read next. Both are numbered, so a step that was taken before is one look-up. */
struct automaton {
    const struct grammar *grammar;
    struct interner frames, states;
    struct array steps; /* int32_t [states][256]: a state, or UNKNOWN */
    /* Finding a state. */
    struct array pending, found; /* frames */
    struct array visits;         /* uint32_t [frames]: the search that last saw it */
    uint32_t search;
    size_t work;
    const char *fault; /* after which every step leads to DEAD */
};

enum { UNKNOWN = -1, DEAD = 0 };

/* The fault that is not a lack of memory. */
extern const char TOO_AMBIGUOUS[];

/* Returns the first state. */
int32_t automaton_open(struct automaton *automaton, const struct grammar *grammar);
void automaton_close(struct automaton *automaton);

int32_t automaton_find_step(struct automaton *automaton, int32_t state, uint8_t byte);

static inline int32_t automaton_step(struct automaton *automaton, int32_t state, uint8_t byte) {
    int32_t next = ((const int32_t *)automaton->steps.items)[(size_t)state * 256 + byte];
    return next != UNKNOWN ? next : automaton_find_step(automaton, state, byte);
}

int32_t automaton_step_token(struct automaton *automaton, int32_t state, int32_t id);
/* Sets the bits of the control tokens that may come next. */
void automaton_mark_tokens(const struct automaton *automaton, int32_t state, uint8_t *mask, size_t size);
bool automaton_may_end(const struct automaton *automaton, int32_t state);

enum { NO_CONTROL = -1, SEVERAL_CONTROLS = -2 };

struct state_survey {
    int32_t control; /* the one control token that may come next */
    /* The next byte of the literal that was made last, or 0. An object's names are made from the last member back, so
     * that is the first in its schema. */
    uint8_t first_listed;
};

struct state_survey automaton_survey(const struct automaton *automaton, int32_t state);

/* Takes out the frames that stand between two characters of a JSON string. Returns what is left, and sets `room` to
 * the most characters that any of them allows, or 0. */
int32_t automaton_without_strings(struct automaton *automaton, int32_t state, size_t *room);

size_t automaton_bytes(const struct automaton *automaton);
/* Forgets all but this state, and returns its new number. */
int32_t automaton_shrink(struct automaton *automaton, int32_t state);
