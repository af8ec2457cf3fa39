/* Divides the machine's time between replies under way and other requests' prompts, and keeps prefill's turns short. */
#pragma once

#include "daemon/model/model.h"

struct time_share {
    struct model *model;
    double owed;                /* seconds that the replies are to get before prefill goes on, if above 0 */
    double reply_pass;          /* the seconds of the last pass that had only replies */
    int replies;                /* in that pass; 0 if they have all ended since */
    double measured, estimated; /* recent prefill's seconds, whose ratio corrects the plan's estimates */
};

/* While no reply is under way. */
void time_share_reset(struct time_share *share);

/* What is owed once so many more seconds have gone to prefill. */
double time_share_owed_after(const struct time_share *share, double seconds);

/* For time that has passed while replies were under way, of which `for_replies` was theirs. */
void time_share_count(struct time_share *share, double seconds, double for_replies);

/* model_estimate_pass, corrected by what has been measured. */
struct pass_estimate time_share_predict(const struct time_share *share, int tokens, int position);
void time_share_calibrate(struct time_share *share, int tokens, int position, double seconds);

/* How many of these tokens of prompts fit into a pass that replies wait for. A few always do. */
int time_share_fit_batch(const struct time_share *share, int tokens, int position);
/* Whether replies may wait so long for a long pass. */
bool time_share_fits_turn(const struct time_share *share, double seconds);
/* How many of these tokens fit into a long pass whose layers are short enough for replies, as far as that costs little
 * speed. */
int time_share_fit_long_pass(const struct time_share *share, int tokens, int position);
