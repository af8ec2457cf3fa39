/* The table of CPU kernels, and its choice at run time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct cpu_kernels {
    const char *isa;  /* as --isa takes it */
    const char *name; /* with the extensions in use, as in "avx512+vnni" */

    /* The largest value, or NaN if any is NaN. */
    float (*maximum)(const float *values, int64_t count);
    /* out[i] = exp((values[i] - shift) * scale), where no exponent is above 0 and -inf gives 0; returns their sum.
     * `out` may be `values`. */
    float (*exp_sum)(const float *values, float shift, float scale, float *out, int64_t count);
};

/* The best kernels of the instruction set `isa`, or of any if it is NULL. NULL if this CPU lacks it, or it has no
 * kernels. */
const struct cpu_kernels *cpu_kernels_choose(const char *isa);

/* Every table that this CPU can run, from the scalar one up; NULL past the last. */
const struct cpu_kernels *cpu_kernels_at(int index);
