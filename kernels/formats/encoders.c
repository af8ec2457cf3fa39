/* Packs fitted scales and levels into blocks. The decoders describe each layout. */
#include "kernels/formats/encoders.h"

#include "kernels/arithmetic.h"
#include "kernels/formats/blocks.h"
#include "kernels/formats/cloned.h"
#include "kernels/formats/fit.h"

typedef uint8_t level_grid[FIT_LONGEST][FIT_LANES];

/* Returns the value as a decoder will see it. */
static float store_scale(uint8_t *bytes, float value, bool finite) {
    store_u16(bytes, float_to_half(finite ? value : NAN));
    return load_half(bytes);
}

static bool all_finite(const struct runs *runs) {
    return !memchr(runs->finite, false, sizeof runs->finite);
}

/* The value that lies furthest from 0, of `start` and the lanes. */
static float extreme(float start, const float lanes[FIT_LANES]) {
    for (int l = 0; l < FIT_LANES; l++) start = fabsf(lanes[l]) > fabsf(start) ? lanes[l] : start;
    return start;
}

static void make_levels(const struct runs *runs, struct lines multiples, float scale_unit, float offset_unit,
                        level_grid levels) {
    for (int l = 0; l < FIT_LANES; l++) multiples.scale[l] *= scale_unit, multiples.offset[l] *= offset_unit;
    fit_levels(runs, &multiples, levels);
}

/* With so many levels, a search gains nothing. The sizes of floats have the order of their bits, with NaN last. */
CLONED void encode_q8_0(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q8_0, block, count), values += BLOCK_VALUES_Q8_0) {
        int32_t sizes[32], max = 0;
        memcpy(sizes, values, sizeof sizes);
        for (int i = 0; i < 32; i++) max = (sizes[i] & INT32_MAX) > max ? sizes[i] & INT32_MAX : max;
        float largest = float_from_bits(max), inverse = largest > 1e-30F ? 127 / largest : 0;
        store_scale(block, largest / 127, isfinite(largest));
        uint8_t levels[32];
        for (int i = 0; i < 32; i++) levels[i] = (uint8_t)float_bits(values[i] * inverse + 0x1.8p23F);
        memcpy(block + 2, levels, sizeof levels);
    }
}

/* Blocks of 32: a scale, a minimum unless the levels are centred, any fifth bits, and the nibbles. */
static void encode_narrow(const float *values, uint8_t *block, int64_t count, int64_t size, int low, int high) {
    int64_t scale_bytes = low < 0 ? 2 : 4, fifth_bytes = high - low > 15 ? 4 : 0;
    for (int64_t first = 0; first < count / 32; first += FIT_LANES) {
        int lanes = (int)min64(FIT_LANES, count / 32 - first);
        struct runs runs;
        level_grid levels;
        fit_load(&runs, values + first * 32, lanes, 32, low, high);
        struct lines lines = fit_lines(&runs);
        for (int64_t l = 0; l < lanes; l++) {
            lines.scale[l] = store_scale(block + size * l, lines.scale[l], runs.finite[l]);
            if (low == 0) lines.offset[l] = -store_scale(block + size * l + 2, -lines.offset[l], runs.finite[l]);
        }
        fit_levels(&runs, &lines, levels);
        for (int l = 0; l < lanes; l++, block += size) {
            uint32_t fifths = 0;
            for (int i = 0; i < 32; i++) fifths |= (uint32_t)(levels[i][l] >> 4) << i;
            memcpy(block + scale_bytes, &fifths, fifth_bytes);
            for (int i = 0; i < 16; i++) block[size - 16 + i] = (levels[i][l] & 15) | (levels[i + 16][l] & 15) << 4;
        }
    }
}

void encode_q4_0(const float *values, void *blocks, int64_t count) {
    encode_narrow(values, blocks, count, BLOCK_BYTES_Q4_0, -8, 7);
}

void encode_q5_0(const float *values, void *blocks, int64_t count) {
    encode_narrow(values, blocks, count, BLOCK_BYTES_Q5_0, -16, 15);
}

void encode_q5_1(const float *values, void *blocks, int64_t count) {
    encode_narrow(values, blocks, count, BLOCK_BYTES_Q5_1, 0, 31);
}

/* Q4_K, or Q5_K. */
static void encode_with_minimums(const float *values, uint8_t *block, bool has_fifths) {
    uint8_t *fifths = block + 16, *nibbles = has_fifths ? fifths + 32 : fifths;
    struct runs runs;
    level_grid levels;
    fit_load(&runs, values, FIT_LANES, 32, 0, has_fifths ? 31 : 15);
    struct lines lines = fit_lines(&runs);
    float scale_unit = store_scale(block, fabsf(extreme(0, lines.scale)) / 63, all_finite(&runs));
    float offset_unit = store_scale(block + 2, extreme(0, lines.offset) / 63, all_finite(&runs));
    struct lines multiples = fit_multiples(&runs, &lines, scale_unit, offset_unit, 0, 63);
    make_levels(&runs, multiples, scale_unit, offset_unit, levels);
    for (int64_t g = 0; g < 4; g++) {
        int scale = (int)multiples.scale[g + 4], minimum = (int)multiples.offset[g + 4];
        block[4 + g] = (int)multiples.scale[g] | scale >> 4 << 6;
        block[8 + g] = (int)multiples.offset[g] | minimum >> 4 << 6;
        block[12 + g] = (scale & 15) | (minimum & 15) << 4;
        for (int i = 0; i < 32; i++) nibbles[32 * g + i] = (levels[i][2 * g] & 15) | (levels[i][2 * g + 1] & 15) << 4;
    }
    for (int i = 0; has_fifths && i < 32; i++) {
        fifths[i] = 0;
        for (int g = 0; g < 8; g++) fifths[i] |= levels[i][g] >> 4 << g;
    }
}

CLONED void encode_q4_k(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q4_K, block, count), values += BLOCK_VALUES_Q4_K)
        encode_with_minimums(values, block, false);
}

CLONED void encode_q5_k(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q5_K, block, count), values += BLOCK_VALUES_Q5_K)
        encode_with_minimums(values, block, true);
}

/* A block of 16 runs of 16. Its levels are in the order of the weights. */
struct sixteens {
    int scales[16], offsets[16];
    uint8_t levels[256];
};

/* Levels go from `low` to `high`, and the runs' scales from `min` to `max`. Their unit goes to `units`, and that of
 * any offsets after it. */
static void fit_sixteens(const float *values, int low, int high, int min, int max, uint8_t *units,
                         struct sixteens *out) {
    struct runs runs[2];
    struct lines lines[2];
    for (int64_t half = 0; half < 2; half++) {
        fit_load(&runs[half], values + 128 * half, FIT_LANES, 16, low, high);
        lines[half] = fit_lines(&runs[half]);
    }
    bool finite = all_finite(&runs[0]) && all_finite(&runs[1]);
    float scale = extreme(extreme(0, lines[0].scale), lines[1].scale);
    float offset = extreme(extreme(0, lines[0].offset), lines[1].offset);
    float scale_unit = store_scale(units, min < 0 ? scale / (float)min : fabsf(scale) / (float)max, finite);
    float offset_unit = low < 0 ? 0 : store_scale(units + 2, offset / (float)max, finite);
    for (int half = 0; half < 2; half++) {
        level_grid levels;
        struct lines multiples = fit_multiples(&runs[half], &lines[half], scale_unit, offset_unit, min, max);
        make_levels(&runs[half], multiples, scale_unit, offset_unit, levels);
        for (int l = 0, run = FIT_LANES * half; l < FIT_LANES; l++, run++) {
            out->scales[run] = (int)multiples.scale[l], out->offsets[run] = (int)multiples.offset[l];
            for (int i = 0; i < 16; i++) out->levels[16 * run + i] = levels[i][l];
        }
    }
}

/* Bits `shift` and `shift` + 1 of each level. */
static void pack_bit_pairs(const uint8_t *levels, int shift, uint8_t *packed) {
    for (int half = 0; half < 2; half++, levels += 128, packed += 32)
        for (int i = 0; i < 32; i++)
            packed[i] = (levels[i] >> shift & 3) | (levels[i + 32] >> shift & 3) << 2 |
                        (levels[i + 64] >> shift & 3) << 4 | (levels[i + 96] >> shift & 3) << 6;
}

CLONED void encode_q2_k(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q2_K, block, count), values += BLOCK_VALUES_Q2_K) {
        struct sixteens fitted;
        fit_sixteens(values, 0, 3, 0, 15, block + 80, &fitted);
        for (int run = 0; run < 16; run++) block[run] = fitted.scales[run] | fitted.offsets[run] << 4;
        pack_bit_pairs(fitted.levels, 0, block + 16);
    }
}

CLONED void encode_q3_k(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q3_K, block, count), values += BLOCK_VALUES_Q3_K) {
        struct sixteens fitted;
        memset(block, 0, BLOCK_BYTES_Q3_K);
        fit_sixteens(values, -4, 3, -32, 31, block + 108, &fitted);
        for (int bit = 0; bit < 8; bit++)
            for (int i = 0; i < 32; i++) block[i] |= fitted.levels[32 * bit + i] >> 2 << bit;
        pack_bit_pairs(fitted.levels, 0, block + 32);
        for (int run = 0; run < 16; run++) {
            int scale = fitted.scales[run] + 32;
            block[96 + run % 8] |= (scale & 15) << run / 8 * 4;
            block[104 + run % 4] |= scale >> 4 << run / 4 * 2;
        }
    }
}

CLONED void encode_q6_k(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q6_K, block, count), values += BLOCK_VALUES_Q6_K) {
        struct sixteens fitted;
        fit_sixteens(values, -32, 31, -128, 127, block + 208, &fitted);
        for (int half = 0; half < 2; half++)
            for (int i = 0; i < 64; i++)
                block[64 * half + i] = (fitted.levels[128 * half + i] & 15) | (fitted.levels[128 * half + i + 64] & 15)
                                                                                  << 4;
        pack_bit_pairs(fitted.levels, 4, block + 128);
        for (int run = 0; run < 16; run++) block[192 + run] = (uint8_t)fitted.scales[run];
    }
}
