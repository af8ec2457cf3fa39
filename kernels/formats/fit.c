/* Least squares for the scales of quantised blocks. */
#include "kernels/formats/fit.h"

#include <math.h>

#include "kernels/formats/cloned.h"

#define EACH_LANE(lane)                                                                                                \
    int lane = 0;                                                                                                      \
    (lane) < FIT_LANES;                                                                                                \
    (lane)++

/* Over a run, each weighted by importance: level, level * level and level * value. */
struct sums {
    float level[FIT_LANES], square[FIT_LANES], matmul[FIT_LANES];
};

/* NaN gives `low`. Adding 1.5 * 2^23 leaves no room for a fraction. */
static inline float nearest(float value, float low, float high) {
    value = value > low ? value : low;
    value = value < high ? value : high;
    return value + 0x1.8p23F - 0x1.8p23F;
}

static inline float inverse_of(float value) {
    return fabsf(value) > 1e-30F ? 1 / value : 0;
}

CLONED void fit_load(struct runs *runs, const float *values, int count, int length, int low, int high) {
    runs->length = length, runs->low = (float)low, runs->high = (float)high;
    for (EACH_LANE(l))
        for (int i = 0, first = (l < count ? l : count - 1) * length; i < length; i++)
            runs->values[i][l] = values[first + i];
    float min[FIT_LANES] = {0}, max[FIT_LANES] = {0}, size[FIT_LANES] = {0}, zero[FIT_LANES] = {0};
    for (int i = 0; i < length; i++)
        for (EACH_LANE(l)) {
            float value = runs->values[i][l];
            min[l] = value < min[l] ? value : min[l];
            max[l] = value > max[l] ? value : max[l];
            size[l] += fabsf(value);
            zero[l] += value * 0;
        }
    /* A model's large weights matter more than their share of the squared error says. */
    float total[FIT_LANES] = {0}, moment[FIT_LANES] = {0}, share = 1 / (float)length;
    for (int i = 0; i < length; i++)
        for (EACH_LANE(l)) {
            float importance = runs->importance[i][l] = size[l] * share + fabsf(runs->values[i][l]);
            total[l] += importance;
            moment[l] += importance * runs->values[i][l];
        }
    for (EACH_LANE(l)) {
        runs->min[l] = min[l], runs->max[l] = max[l];
        runs->total[l] = total[l], runs->moment[l] = moment[l];
        runs->finite[l] = zero[l] == 0;
    }
}

static struct sums sum_levels(const struct runs *runs, const struct lines *lines) {
    struct sums sums = {0};
    float inverse[FIT_LANES], low = runs->low, high = runs->high;
    for (EACH_LANE(l)) inverse[l] = inverse_of(lines->scale[l]);
    for (int i = 0; i < runs->length; i++)
        for (EACH_LANE(l)) {
            float value = runs->values[i][l], level = nearest((value + lines->offset[l]) * inverse[l], low, high);
            float weighted = runs->importance[i][l] * level;
            sums.level[l] += weighted;
            sums.square[l] += weighted * level;
            sums.matmul[l] += weighted * value;
        }
    return sums;
}

struct best {
    struct lines lines;
    float error[FIT_LANES]; /* weighted and squared, less a part that no line changes */
};

static struct best best_of_none(struct lines lines) {
    struct best best = {lines, {0}};
    for (EACH_LANE(l)) best.error[l] = INFINITY;
    return best;
}

/* Judges `lines`, and where one is the best so far, keeps that lane of `kept`. */
static void consider(struct best *best, const struct runs *runs, const struct sums *sums, const struct lines *lines,
                     struct lines kept) {
    struct best next;
    for (EACH_LANE(l)) {
        float scale = lines->scale[l], offset = lines->offset[l];
        float error = scale * (scale * sums->square[l] - 2 * (sums->matmul[l] + offset * sums->level[l])) +
                      offset * (offset * runs->total[l] + 2 * runs->moment[l]);
        float old = best->error[l], old_scale = best->lines.scale[l], old_offset = best->lines.offset[l];
        next.lines.scale[l] = error < old ? kept.scale[l] : old_scale;
        next.lines.offset[l] = error < old ? kept.offset[l] : old_offset;
        next.error[l] = error < old ? error : old;
    }
    *best = next;
}

/* Lines on which the values span all levels and `more`. Without offsets, the largest value gets the lowest level. */
static struct lines spanning(const struct runs *runs, float more) {
    struct lines lines;
    bool centred = runs->low < 0;
    float step = 1 / (centred ? runs->low - more : runs->high + more);
    for (EACH_LANE(l)) {
        float min = runs->min[l], max = runs->max[l];
        lines.scale[l] = step * (!centred ? max - min : max > -min ? max : min);
        lines.offset[l] = centred ? 0 : -min;
    }
    return lines;
}

static struct lines least_squares(const struct runs *runs, const struct sums *sums) {
    struct lines lines;
    float room = runs->low < 0 ? 0 : 1;
    for (EACH_LANE(l)) {
        float spread = runs->total[l] * sums->square[l] - sums->level[l] * sums->level[l];
        /* Where all values have one level, the spread is only rounding. */
        spread = spread > 1e-4F * runs->total[l] * sums->square[l] ? spread : 0;
        float offset =
            room * (sums->level[l] * sums->matmul[l] - sums->square[l] * runs->moment[l]) * inverse_of(spread);
        lines.offset[l] = offset > 0 ? offset : 0;
        lines.scale[l] = (sums->matmul[l] + lines.offset[l] * sums->level[l]) * inverse_of(sums->square[l]);
    }
    return lines;
}

CLONED struct lines fit_lines(const struct runs *runs) {
    static const float MORE[] = {0, -1, -0.75F, -0.5F, -0.25F, 0.25F, 0.5F, 0.75F, 1};
    struct best best = best_of_none(spanning(runs, 0));
    for (unsigned try = 0; try <= sizeof MORE / sizeof *MORE; try++) {
        struct lines start = try < sizeof MORE / sizeof *MORE ? spanning(runs, MORE[try]) : best.lines;
        struct sums sums = sum_levels(runs, &start);
        if (try == 0) consider(&best, runs, &sums, &start, start);
        struct lines fitted = least_squares(runs, &sums);
        consider(&best, runs, &sums, &fitted, fitted);
    }
    return best.lines;
}

/* Tries the multiples on either side. */
CLONED struct lines fit_multiples(const struct runs *runs, const struct lines *wanted, float scale_unit,
                                  float offset_unit, int low, int high) {
    struct best best = best_of_none((struct lines){0});
    float per_scale = inverse_of(scale_unit), per_offset = inverse_of(offset_unit);
    for (int try = 0; try < (offset_unit > 0 ? 4 : 2); try++) {
        struct lines multiples, lines;
        float scale_side = try & 1 ? 0.5F : -0.5F, offset_side = try & 2 ? 0.5F : -0.5F;
        for (EACH_LANE(l)) {
            multiples.scale[l] = nearest(wanted->scale[l] * per_scale + scale_side, (float)low, (float)high);
            multiples.offset[l] = nearest(wanted->offset[l] * per_offset + offset_side, 0, (float)high);
            lines.scale[l] = multiples.scale[l] * scale_unit;
            lines.offset[l] = multiples.offset[l] * offset_unit;
        }
        struct sums sums = sum_levels(runs, &lines);
        consider(&best, runs, &sums, &lines, multiples);
    }
    return best.lines;
}

CLONED void fit_levels(const struct runs *runs, const struct lines *lines,
                       unsigned char levels[FIT_LONGEST][FIT_LANES]) {
    float inverse[FIT_LANES], offset[FIT_LANES], low = runs->low, high = runs->high;
    for (EACH_LANE(l)) inverse[l] = inverse_of(lines->scale[l]), offset[l] = lines->offset[l];
    for (int i = 0, length = runs->length; i < length; i++) {
        int whole[FIT_LANES];
        for (EACH_LANE(l)) whole[l] = (int)(nearest((runs->values[i][l] + offset[l]) * inverse[l], low, high) - low);
        for (EACH_LANE(l)) levels[i][l] = (unsigned char)whole[l];
    }
}
