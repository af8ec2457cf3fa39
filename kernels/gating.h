/* How a network's gate and up outputs become the input of its down projection. */
#pragma once

#include <math.h>

/* g * sigmoid(sharpness * g) * (u + shift), where g is at most `limit`, and u lies within it on both sides. */
struct gating {
    float sharpness, limit, shift;
};

#define SWIGLU ((struct gating){1, INFINITY, 0})
