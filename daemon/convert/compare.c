/* Comparing block by block, so that a few damaged bytes show in a tensor of any size. */
#include "daemon/convert/compare.h"

#include <math.h>
#include <string.h>

#include "kernels/arithmetic.h"

enum { LANES = 8, FLOAT_RUN = 64 };

/* A block's root mean square error may be `share` of its largest value, plus `floor`. */
struct tolerance {
    float share, floor;
};

/* A little over one step between levels, which is twice what the plainest rounding can give. The floor is for values
 * so small that their scale, an F16, has lost its precision. */
static struct tolerance tolerance_of(enum weight_type type) {
    const struct format *format = format_of(type);
    if (format->block_values == 1)
        return (struct tolerance){type == TYPE_F32   ? 0
                                  : type == TYPE_F16 ? 0x1p-10F
                                                     : 0x1p-7F,
                                  type == TYPE_F16 ? 0x1p-24F : 0};
    int bits = type == TYPE_Q4_1 || type == TYPE_MXFP4 ? 4
               : type == TYPE_Q5_1                     ? 5
                                                       : 8 * format->block_bytes / format->block_values;
    return (struct tolerance){ldexpf(2.4F, -bits), format->block_values > 32 ? 1e-4F : 4e-6F};
}

static struct difference compare_block(const float *wanted, const float *got, int64_t count,
                                       struct tolerance tolerance) {
    float errors[LANES] = {0}, sizes[LANES] = {0}, max[LANES] = {0}, largest = 0;
    for (int64_t first = 0; first < count; first += LANES) {
        float a[LANES] = {0}, b[LANES] = {0};
        if (count - first >= LANES)
            memcpy(a, wanted + first, sizeof a), memcpy(b, got + first, sizeof b);
        else
            memcpy(a, wanted + first, (count - first) * sizeof *a), memcpy(b, got + first, (count - first) * sizeof *b);
        for (int l = 0; l < LANES; l++) {
            errors[l] += (a[l] - b[l]) * (a[l] - b[l]);
            sizes[l] += a[l] * a[l];
            max[l] = fabsf(a[l]) > max[l] ? fabsf(a[l]) : max[l];
        }
    }
    struct difference sum = {0};
    for (int l = 0; l < LANES; l++)
        sum.error += errors[l], sum.size += sizes[l], largest = max[l] > largest ? max[l] : largest;
    double limit = tolerance.share * largest + tolerance.floor;
    sum.damaged = !(sum.error <= limit * limit * (double)count);
    return sum;
}

struct difference compare_values(const float *wanted, const float *got, int64_t count, enum weight_type type) {
    struct tolerance tolerance = tolerance_of(type);
    struct difference sum = {0};
    int64_t run = format_of(type)->block_values > 1 ? format_of(type)->block_values : FLOAT_RUN;
    for (int64_t first = 0; first < count; first += run) {
        struct difference block = compare_block(wanted + first, got + first, min64(run, count - first), tolerance);
        sum.error += block.error, sum.size += block.size, sum.damaged += block.damaged;
    }
    return sum;
}

struct difference compare_bytes(const uint8_t *wanted, const uint8_t *got, int64_t count) {
    int64_t differing = 0;
    for (int64_t i = memcmp(wanted, got, count) ? 0 : count; i < count; i++) differing += wanted[i] != got[i];
    return (struct difference){(double)differing, (double)count, differing};
}
