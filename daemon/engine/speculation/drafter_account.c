/* Bounds the time that a useless drafter takes. */
#include "daemon/engine/speculation/drafter_account.h"

#include <math.h>

/* The share of the time that a drafter may lose. */
#define ALLOWANCE 0.0075

/* In passes: the loss that ends a trial, and the most of earlier gains that puts that off. */
#define TRIAL_LOSS 3.0
#define KEPT_GAIN 12.0

void drafter_account_add_pass(struct drafter_account *account, double seconds, bool decode) {
    if (decode) account->pass = account->pass > 0 ? account->pass + (seconds - account->pass) / 8 : seconds;
    drafter_account_add_gain(account, ALLOWANCE * seconds, decode);
}

void drafter_account_add_gain(struct drafter_account *account, double seconds, bool decode) {
    account->balance += seconds;
    /* One slow pass, as after a page fault or a graph's capture, ends no trial. */
    if (decode) account->recent = fmin(account->recent + fmax(seconds, -2 * account->pass), KEPT_GAIN * account->pass);
}

void drafter_account_review(struct drafter_account *account, bool prompt_begins) {
    double trial_loss = TRIAL_LOSS * account->pass;
    if (!account->suspended && account->recent < -trial_loss) {
        account->suspended = true;
        account->balance = fmin(account->balance, -trial_loss);
    } else if (account->suspended && account->balance >= (prompt_begins ? 0 : trial_loss)) {
        *account = (struct drafter_account){.trial = account->trial + 1, .pass = account->pass};
    }
}
