/* The measured cost of draft tokens, and the depth of speculation that gives the best speedup. */
#pragma once

#include <stdbool.h>

enum { BATCH_SIZE_CLASSES = 6 };

struct draft_cost {
    /* As fractions of a pass without drafts. `token`: one more token in each sequence, by log2 of the batch size.
     * `drafter_pass`: one pass of the drafter, with its head. */
    struct {
        double cost;
        int samples;
    } token[BATCH_SIZE_CLASSES];
    double drafter_pass;

    int last_sequences, last_drafts; /* of the last pass; no sequences if it had a prompt in it */
    double last_seconds, plain_seconds;
    int drafted_passes; /* in a row */
};

struct draft_cost draft_cost_initial(void);

/* After each pass. `sequences` is 0 if it had a prompt in it. */
void draft_cost_record_pass(struct draft_cost *costs, int sequences, int drafts, double seconds);
void draft_cost_record_drafter(struct draft_cost *costs, int passes, double seconds);

/* Whether the next pass should have no drafts, as a baseline for the measurement. */
bool draft_cost_wants_baseline(const struct draft_cost *costs, int sequences);

struct draft_depth {
    int tokens;
    double gain; /* the expected speedup over decoding without drafts */
};

/* What one more draft in each sequence adds to a pass. */
double draft_cost_of_token(const struct draft_cost *costs, int sequences);

/* What it takes to make drafts, as fractions of a pass. */
struct drafting_price {
    double fixed, each;
};

/* chances[i] is the chance that draft i is accepted, if those before it are. */
struct draft_depth draft_cost_best_depth(const struct draft_cost *costs, int sequences, const float *chances,
                                         int max_drafts, struct drafting_price price);
