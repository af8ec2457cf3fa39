/* cmocka, and an assertion that floats agree. */
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <cmocka.h>

/* What a failure is said to be in. */
static char current_case[256];
#define NAME_CASE(...) snprintf(current_case, sizeof current_case, __VA_ARGS__)

static inline void assert_within(const float *got, const float *expected, int64_t count, double max) {
    assert_true(isfinite(max));
    for (int64_t i = 0; i < count; i++)
        if (!(fabsf(got[i] - expected[i]) <= max))
            fail_msg("%s: value %lld is %g, not %g to within %g", current_case, (long long)i, got[i], expected[i], max);
}

/* To within `share` of the largest expected value. */
static inline void assert_close(const float *got, const float *expected, int64_t count, double share) {
    double largest = 0;
    for (int64_t i = 0; i < count; i++) largest = fmax(largest, fabsf(expected[i]));
    assert_within(got, expected, count, share * largest);
}
