/* A token for each pass of a prompt would give a reply a few hundredths of its rate, and passes that are small enough
 * to give it more would read the weights too often. So the two take turns, by the clock. */
#include "daemon/engine/time_share.h"

#include <math.h>

/* Of the time, while prompts wait. */
#define REPLY_SHARE 0.5
/* A reply that could not use its time, for lack of masks, saves up no more than this from turn to turn. */
#define MAX_OWED_SECONDS 1.0

/* The aims for a pass with prompts, and for a long pass's turn. They leave room for error within a second. */
#define BATCH_SECONDS 0.4
#define TURN_SECONDS 0.7
/* A shorter long pass may take so much longer for each token. */
#define MAX_SLOWDOWN 1.08
/* Of prefill, over which the correction follows the machine. */
#define MEMORY_SECONDS 5.0

enum { MIN_BATCH_TOKENS = 16 };

void time_share_reset(struct time_share *share) {
    share->owed = share->reply_pass = 0;
    share->replies = 0;
}

double time_share_owed_after(const struct time_share *share, double seconds) {
    return fmin(share->owed, MAX_OWED_SECONDS) + REPLY_SHARE * seconds;
}

/* Prefill saves up no more than one pass of the replies. */
void time_share_count(struct time_share *share, double seconds, double for_replies) {
    double owed = for_replies > 0 ? share->owed + REPLY_SHARE * seconds : time_share_owed_after(share, seconds);
    share->owed = fmax(owed - for_replies, (REPLY_SHARE - 1) * share->reply_pass);
}

struct pass_estimate time_share_predict(const struct time_share *share, int tokens, int position) {
    struct pass_estimate estimate = model_estimate_pass(share->model, tokens, position);
    double correction = share->estimated > 0 ? share->measured / share->estimated : 1;
    return (struct pass_estimate){correction * estimate.seconds, correction * estimate.turn_seconds};
}

void time_share_calibrate(struct time_share *share, int tokens, int position, double seconds) {
    double kept = exp(-seconds / MEMORY_SECONDS);
    share->measured = kept * share->measured + seconds;
    share->estimated = kept * share->estimated + model_estimate_pass(share->model, tokens, position).seconds;
}

/* Where a token takes longer than the aim, a shorter turn would gain nothing. */
static double limit_of(const struct time_share *share, double aim) {
    return fmax(aim, 2 * share->reply_pass);
}

int time_share_fit_batch(const struct time_share *share, int tokens, int position) {
    double limit = limit_of(share, BATCH_SECONDS);
    while (tokens > MIN_BATCH_TOKENS) {
        double seconds = time_share_predict(share, tokens, position).seconds;
        if (seconds <= limit) break;
        tokens = (int)fmax(tokens * fmin(limit / seconds, 0.8), MIN_BATCH_TOKENS);
    }
    return tokens;
}

bool time_share_fits_turn(const struct time_share *share, double seconds) {
    return seconds <= limit_of(share, TURN_SECONDS);
}

/* Each shorter pass is compared at the same mean depth. */
int time_share_fit_long_pass(const struct time_share *share, int tokens, int position) {
    struct pass_estimate whole = time_share_predict(share, tokens, position), best = whole;
    int fitted = tokens;
    while (!time_share_fits_turn(share, best.turn_seconds)) {
        int fewer = fitted * 3 / 4 / PAGE_TOKENS * PAGE_TOKENS;
        if (!fewer) break;
        best = time_share_predict(share, fewer, position + (tokens - fewer) / 2);
        if (best.seconds / fewer > MAX_SLOWDOWN * whole.seconds / tokens) break;
        fitted = fewer;
    }
    return fitted;
}
