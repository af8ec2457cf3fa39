/* An MLP's activation, SwiGLU or GeGLU, which makes the input of its down projection from gate and up. */
#pragma once

#include <math.h>

/* g * sigmoid(sharpness * g + cubic * g^3) * (u + shift), where g is at most `limit`, and |u| is too. */
struct gating {
    float sharpness, limit, shift, cubic;
};

#define SWIGLU ((struct gating){1, INFINITY, 0, 0})
/* GELU's tanh form, g / 2 * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 g^3))), since 1 + tanh(x) = 2 sigmoid(2 x). */
#define GEGLU ((struct gating){1.59576912F, INFINITY, 0, 1.59576912F * 0.044715F})
