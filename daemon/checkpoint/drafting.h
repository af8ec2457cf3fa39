/* How a drafter for speculative decoding works, beyond what its layers say of themselves. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum draft_method {
    DRAFT_NONE,
    DRAFT_MTP,    /* a layer of the model's own, for multi-token prediction */
    DRAFT_MODEL,  /* a small model, which reads only tokens */
    DRAFT_EAGLE3, /* reads the features, and the token that follows each; also P-EAGLE */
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

enum { MAX_BLOCK_ROWS = 16, MAX_SELECTOR_TOP_K = 64 };

/* A block is the anchor, which is the last token so far, and then mask tokens. */
struct block_drafting {
    int rows;
    bool from_anchor;            /* a row gives the token after its own, so the anchor's gives a draft too */
    bool confidence_before_norm; /* DSpark's confidence head reads the hidden state before the final RMSNorm */

    /* DFlash2; otherwise 0. See kernels/block_convolution.h. */
    int convolution_taps, convolution_group;
    int selector_rank, selector_top_k;
};

struct draft_config {
    enum draft_method method;
    int tap_count;
    int tap_layers[MAX_TAPS]; /* rising, from 0 to the target's number of layers */
    enum tap_norm tap_norm;
    int32_t *ids; /* [vocabulary]: the target's token for each row of the head; NULL if they are its first tokens */
    struct block_drafting block;

    /* The input of a row whose token is not drafted yet. */
    int32_t mask_token;
    float *mask_row; /* [hidden], or NULL: a block's, in place of that token's embedding; P-EAGLE's features */

    /* EAGLE-3 */
    bool norm_before_residual; /* the residual stream starts from the features after their RMSNorm, not before */
    bool norm_output;          /* the next draft's features are this one's result after the final RMSNorm */
};
