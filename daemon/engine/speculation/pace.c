/* Only neighbouring passes are compared, so neither a growing context nor a busy machine passes for a draft's cost. */
#include "daemon/engine/speculation/pace.h"

#include <math.h>

/* A token is never taken to cost a whole pass, so that the surest drafts go on being tried, and measured. */
#define MIN_COST 0.02
#define MAX_COST 0.9
#define MIN_GAIN 1.03

enum { FIRST_SAMPLES = 6, FIRST_INTERVAL = 4, INTERVAL = 32 };

static int kind_of(int sequences) {
    int kind = 0;
    while (kind + 1 < PACE_BATCH_KINDS && sequences >= 2 << kind) kind++;
    return kind;
}

struct pace pace_first(void) {
    struct pace pace = {.draft_pass = 0.1};
    for (int kind = 0; kind < PACE_BATCH_KINDS; kind++) pace.token[kind].cost = kind ? 0.7 : 0.5;
    return pace;
}

void pace_note_pass(struct pace *pace, int sequences, int drafts, double seconds) {
    int either = drafts + pace->last_drafts;
    __auto_type token = &pace->token[kind_of(sequences)];
    /* Of this pass and the last, one had no drafts, and the other enough to show. */
    if (sequences && sequences == pace->last_sequences && !drafts != !pace->last_drafts && 2 * either >= sequences) {
        double ratio = drafts ? seconds / pace->last_seconds : pace->last_seconds / seconds;
        double cost = fmin(fmax((ratio - 1) * sequences / either, 0), 1.5);
        token->samples += token->samples < FIRST_SAMPLES;
        token->cost += (cost - token->cost) / (token->samples + 1);
    }
    if (sequences) pace->plain_seconds = seconds / (1 + token->cost * drafts / sequences);
    pace->drafted_passes = drafts && sequences ? pace->drafted_passes + 1 : 0;
    pace->last_sequences = sequences;
    pace->last_drafts = drafts;
    pace->last_seconds = seconds;
}

void pace_note_draft_passes(struct pace *pace, int passes, double seconds) {
    if (pace->last_sequences)
        pace->draft_pass += (fmin(seconds / passes / pace->plain_seconds, 1) - pace->draft_pass) / 8;
}

bool pace_wants_plain_pass(const struct pace *pace, int sequences) {
    return pace->drafted_passes >=
           (pace->token[kind_of(sequences)].samples < FIRST_SAMPLES ? FIRST_INTERVAL : INTERVAL);
}

struct depth pace_best_depth(const struct pace *pace, int sequences, const float *chances, int most, bool from_layer) {
    double cost = fmin(fmax(pace->token[kind_of(sequences)].cost, MIN_COST), MAX_COST), tokens = 1, all_accepted = 1;
    if (from_layer) cost += pace->draft_pass;
    struct depth best = {0, MIN_GAIN};
    for (int count = 1; count <= most; count++) {
        all_accepted *= chances[count - 1];
        tokens += all_accepted;
        if (tokens / (1 + cost * count) > best.gain) best = (struct depth){count, tokens / (1 + cost * count)};
    }
    return best;
}
