/* Reading a tap for a drafter, where the residual stream cannot go to its projection as it is. */
#pragma once

#include <math.h>

#include "kernels/portable.h"

/* An RMSNorm over all taps side by side, which come one at a time. As in an online softmax, each rescales the sum of
 * the earlier ones' projections to the RMS of all so far. */
struct joint_norm {
    float *features; /* [rows][feature_width]: that sum. NULL without such a norm */
    float *squares;  /* [rows]: the sum of the earlier taps' squares */
    int feature_width;
    int first_col, all_cols; /* of this tap among all. The first finds nothing in those two */
    float epsilon;
};

/* out = the mean of the streams, through the joint norm if there is one. */
struct tap_rows {
    const float *input; /* [rows][streams][width] */
    float *out;         /* [rows][width] */
    int rows, streams, width;
    struct joint_norm joint;
};

PORTABLE float tap_mean(const struct tap_rows *tap, int64_t row, int col) {
    float sum = 0;
    for (int s = 0; s < tap->streams; s++) sum += tap->input[(row * tap->streams + s) * tap->width + col];
    return sum / (float)tap->streams;
}

PORTABLE float joint_rms(const struct joint_norm *joint, float squares) {
    return sqrtf(squares / (float)joint->all_cols + joint->epsilon);
}
