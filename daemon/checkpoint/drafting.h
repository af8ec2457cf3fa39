/* How a drafter for speculative decoding works, beyond what its layers say of themselves. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum draft_method {
    DRAFT_NONE,
    DRAFT_MTP,    /* a layer of the model's own, for multi-token prediction */
    DRAFT_MODEL,  /* a small model, which reads only tokens */
    DRAFT_EAGLE3, /* reads the features, and the token that follows each */
    DRAFT_BLOCK,  /* DFlash or DSpark: the features go to its KV cache, and one pass proposes several tokens */
};

enum { MAX_TAPS = 16 };

/* A tap is the residual stream at the input of one of the target's layers, or after the last; of several streams, their
 * mean. A token's features are one projection, `fc`, of all its taps side by side. */
enum tap_norm {
    TAP_NORM_NONE,
    TAP_NORM_EACH, /* each tap has an RMSNorm before that */
    TAP_NORM_JOINT /* one RMSNorm spans them all */
};

struct draft_config {
    enum draft_method method;
    int tap_count;
    int tap_layers[MAX_TAPS]; /* rising, from 0 to the target's number of layers */
    enum tap_norm tap_norm;
    int32_t *ids; /* [vocabulary]: the target's token for each row of the head; NULL if they are its first tokens */

    /* EAGLE-3 */
    bool norm_before_residual; /* the residual stream starts from the features after their RMSNorm, not before */
    bool norm_output;          /* the next draft's features are this one's result after the final RMSNorm */
};
