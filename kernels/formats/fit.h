/* Chooses the scales and levels that hold runs of weights best. The results are the same on every CPU. */
#pragma once

#include <stdbool.h>

/* Runs are fitted side by side, one to a lane. So the loops are vector code, yet each sum has one order. */
enum { FIT_LANES = 8, FIT_LONGEST = 32 };

struct runs {
    int length;
    float low, high; /* the levels' range. With `low` below 0 there are no offsets */
    float values[FIT_LONGEST][FIT_LANES];
    float importance[FIT_LONGEST][FIT_LANES];
    float min[FIT_LANES], max[FIT_LANES];      /* of the values and 0 */
    float total[FIT_LANES], moment[FIT_LANES]; /* sums of importance, and of importance * value */
    bool finite[FIT_LANES];
};

/* A weight is scale * level - offset. No offset is negative. */
struct lines {
    float scale[FIT_LANES], offset[FIT_LANES];
};

/* Takes `count` consecutive runs, up to FIT_LANES. Other lanes repeat the last. */
void fit_load(struct runs *runs, const float *values, int count, int length, int low, int high);

struct lines fit_lines(const struct runs *runs);

/* Gives each line a whole multiple, from `low` to `high`, of each unit. A unit of 0 gives multiples of 0. */
struct lines fit_multiples(const struct runs *runs, const struct lines *wanted, float scale_unit, float offset_unit,
                           int low, int high);

/* The nearest level of each value, less `low`. */
void fit_levels(const struct runs *runs, const struct lines *lines, unsigned char levels[FIT_LONGEST][FIT_LANES]);
