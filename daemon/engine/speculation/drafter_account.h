/* What the drafter has gained and cost. One that loses time is suspended, with the upkeep of its KV cache, until that
 * loss is a small share of the time since. Then it gets another trial. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct drafter_account {
    bool suspended;
    uint64_t trial; /* the number of suspensions that have ended */
    /* In seconds. */
    double pass;    /* the usual time of a pass without a prompt; 0 until there has been one */
    double recent;  /* the gain in decode, of which only a little is carried on */
    double balance; /* the gain of this trial, prefill included. While suspended: less the allowance that is due */
};

/* After each pass of the model. It is a `decode` pass if it had no prompt in it. */
void drafter_account_add_pass(struct drafter_account *account, double seconds, bool decode);

/* Time that the drafter has saved, or if negative has taken. */
void drafter_account_add_gain(struct drafter_account *account, double seconds, bool decode);

/* Before a pass: suspends or resumes the drafter. A trial best begins with a prompt, so that it sees all of it. */
void drafter_account_review(struct drafter_account *account, bool prompt_begins);
