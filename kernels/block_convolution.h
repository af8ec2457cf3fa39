/* DFlash2's convolution over the rows of a block. It is causal and depthwise, and each row adds coefficients of its own
 * to the weights, one for each tap and group of channels. */
#pragma once

#include "kernels/portable.h"

/* out[t][c] (+)= the sum over taps k of (base[k][c] + dynamic[t][k][c / group]) * input[t - k][c] */
struct block_convolution {
    int rows, width, taps, group;
    const float *input;   /* [rows][width] */
    const float *base;    /* optional: [taps][width] */
    const float *dynamic; /* [rows][dynamic_stride], which start with [taps][width / group] */
    int64_t dynamic_stride;
    const int32_t *block_of; /* [rows]: equal within a block. No tap reaches into another */
    float *out;              /* [rows][width], apart from `input` */
    bool add;
};

PORTABLE void block_convolve(const struct block_convolution *c, int64_t row, int64_t channel) {
    const float *dynamic = c->dynamic + row * c->dynamic_stride + channel / c->group;
    float sum = c->add ? c->out[row * c->width + channel] : 0;
    for (int64_t tap = 0; tap < c->taps && tap <= row && c->block_of[row - tap] == c->block_of[row]; tap++)
        sum += ((c->base ? c->base[tap * c->width + channel] : 0) + dynamic[tap * (c->width / c->group)]) *
               c->input[(row - tap) * c->width + channel];
    c->out[row * c->width + channel] = sum;
}
