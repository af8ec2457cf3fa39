/* Measures the cost of draft tokens. Only consecutive passes are compared, so that neither a growing context nor a busy
 * machine is mistaken for that cost. */
#include "daemon/engine/speculation/draft_cost.h"

#include <math.h>

/* A token is never taken to cost a whole pass, so that the surest drafts go on being tried, and measured. */
#define MIN_COST 0.02
#define MAX_COST 0.9
#define MIN_GAIN 1.03

enum { FIRST_SAMPLES = 6, FIRST_INTERVAL = 4, INTERVAL = 32 };

static int class_of(int sequences) {
    int kind = 0;
    while (kind + 1 < BATCH_SIZE_CLASSES && sequences >= 2 << kind) kind++;
    return kind;
}

struct draft_cost draft_cost_initial(void) {
    struct draft_cost costs = {.drafter_pass = 0.1};
    for (int kind = 0; kind < BATCH_SIZE_CLASSES; kind++) costs.token[kind].cost = kind ? 0.7 : 0.5;
    return costs;
}

void draft_cost_record_pass(struct draft_cost *costs, int sequences, int drafts, double seconds) {
    int either = drafts + costs->last_drafts;
    __auto_type token = &costs->token[class_of(sequences)];
    /* Of this pass and the last, one had no drafts, and the other had enough to measure. */
    if (sequences && sequences == costs->last_sequences && !drafts != !costs->last_drafts && 2 * either >= sequences) {
        double ratio = drafts ? seconds / costs->last_seconds : costs->last_seconds / seconds;
        double cost = fmin(fmax((ratio - 1) * sequences / either, 0), 1.5);
        token->samples += token->samples < FIRST_SAMPLES;
        token->cost += (cost - token->cost) / (token->samples + 1);
    }
    if (sequences) costs->plain_seconds = seconds / (1 + token->cost * drafts / sequences);
    costs->drafted_passes = drafts && sequences ? costs->drafted_passes + 1 : 0;
    costs->last_sequences = sequences;
    costs->last_drafts = drafts;
    costs->last_seconds = seconds;
}

void draft_cost_record_drafter(struct draft_cost *costs, int passes, double seconds) {
    if (costs->last_sequences)
        costs->drafter_pass += (fmin(seconds / passes / costs->plain_seconds, 2) - costs->drafter_pass) / 8;
}

bool draft_cost_wants_baseline(const struct draft_cost *costs, int sequences) {
    return costs->drafted_passes >=
           (costs->token[class_of(sequences)].samples < FIRST_SAMPLES ? FIRST_INTERVAL : INTERVAL);
}

double draft_cost_of_token(const struct draft_cost *costs, int sequences) {
    return fmin(fmax(costs->token[class_of(sequences)].cost, MIN_COST), MAX_COST);
}

struct draft_depth draft_cost_best_depth(const struct draft_cost *costs, int sequences, const float *chances,
                                         int max_drafts, struct drafting_price price) {
    double cost = draft_cost_of_token(costs, sequences) + price.each, tokens = 1, all_accepted = 1;
    struct draft_depth best = {0, MIN_GAIN};
    for (int count = 1; count <= max_drafts; count++) {
        all_accepted *= chances[count - 1];
        tokens += all_accepted;
        double gain = tokens / (1 + price.fixed + cost * count);
        if (gain > best.gain) best = (struct draft_depth){count, gain};
    }
    return best;
}
