/* What draft tokens cost, as measured on the passes that run, and so how many are worth trying. */
#pragma once

#include <stdbool.h>

enum { PACE_BATCH_KINDS = 6 };

struct pace {
    /* As shares of a pass without drafts: one more token in each of its sequences, by their number; and one pass of the
     * draft layer. */
    struct {
        double cost;
        int samples;
    } token[PACE_BATCH_KINDS];
    double draft_pass;

    int last_sequences, last_drafts; /* of the last pass; no sequences if it had a prompt in it */
    double last_seconds, plain_seconds;
    int drafted_passes; /* in a row */
};

struct pace pace_first(void);

/* After each pass. `sequences` is 0 if it had a prompt in it. */
void pace_note_pass(struct pace *pace, int sequences, int drafts, double seconds);
void pace_note_draft_passes(struct pace *pace, int passes, double seconds);

/* Now and then a pass goes without drafts, to be measured against. */
bool pace_wants_plain_pass(const struct pace *pace, int sequences);

struct depth {
    int tokens;
    double gain; /* the rate, over that without drafts */
};

/* chances[i] is that of draft i, if those before it were accepted. */
struct depth pace_best_depth(const struct pace *pace, int sequences, const float *chances, int most, bool from_layer);
