/* Packs fitted scales and levels into blocks. The decoders describe each layout. */
#include "kernels/formats/encoders.h"

#include "kernels/arithmetic.h"
#include "kernels/formats/blocks.h"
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
void encode_q8_0(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; block += 34, values += 32, count -= 32) {
        int32_t sizes[32], most = 0;
        memcpy(sizes, values, sizeof sizes);
        for (int i = 0; i < 32; i++) most = (sizes[i] & INT32_MAX) > most ? sizes[i] & INT32_MAX : most;
        float largest = float_from_bits(most), inverse = largest > 1e-30F ? 127 / largest : 0;
        store_scale(block, largest / 127, isfinite(largest));
        uint8_t levels[32];
        for (int i = 0; i < 32; i++) levels[i] = (uint8_t)float_bits(values[i] * inverse + 0x1.8p23F);
        memcpy(block + 2, levels, sizeof levels);
    }
}

void encode_q5_0(const float *values, void *blocks, int64_t count) {
    uint8_t *block = blocks;
    for (int64_t first = 0; first < count / 32; first += FIT_LANES) {
        int lanes = (int)min64(FIT_LANES, count / 32 - first);
        struct runs runs;
        level_grid levels;
        fit_load(&runs, values + first * 32, lanes, 32, -16, 15);
        struct lines lines = fit_lines(&runs);
        for (int64_t l = 0; l < lanes; l++)
            lines.scale[l] = store_scale(block + 22 * l, lines.scale[l], runs.finite[l]);
        fit_levels(&runs, &lines, levels);
        for (int l = 0; l < lanes; l++, block += 22) {
            memset(block + 2, 0, 4);
            for (int i = 0; i < 32; i++) block[2 + i / 8] |= levels[i][l] >> 4 << i % 8;
            for (int i = 0; i < 16; i++) block[6 + i] = (levels[i][l] & 15) | (levels[i + 16][l] & 15) << 4;
        }
    }
}

void encode_q4_k(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; block += 144, values += 256, count -= 256) {
        struct runs runs;
        level_grid levels;
        fit_load(&runs, values, FIT_LANES, 32, 0, 15);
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
            for (int i = 0; i < 32; i++) block[16 + 32 * g + i] = levels[i][2 * g] | levels[i][2 * g + 1] << 4;
        }
    }
}

/* One half of a Q6_K block: 8 runs of 16. */
static void pack_sixes(level_grid levels, uint8_t *nibbles, uint8_t *pairs) {
    for (int i = 0; i < 32; i++) {
        const uint8_t *level = &levels[i % 16][i / 16];
        nibbles[i] = (level[0] & 15) | (level[4] & 15) << 4;
        nibbles[i + 32] = (level[2] & 15) | (level[6] & 15) << 4;
        pairs[i] = level[0] >> 4 | level[2] >> 4 << 2 | level[4] >> 4 << 4 | level[6] >> 4 << 6;
    }
}

void encode_q6_k(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; block += 210, values += 256, count -= 256) {
        struct runs runs[2];
        struct lines lines[2];
        for (int64_t half = 0; half < 2; half++) {
            fit_load(&runs[half], values + 128 * half, FIT_LANES, 16, -32, 31);
            lines[half] = fit_lines(&runs[half]);
        }
        float unit = store_scale(block + 208, extreme(extreme(0, lines[0].scale), lines[1].scale) / -128,
                                 all_finite(&runs[0]) && all_finite(&runs[1]));
        for (int64_t half = 0; half < 2; half++) {
            level_grid levels;
            struct lines multiples = fit_multiples(&runs[half], &lines[half], unit, 0, -128, 127);
            make_levels(&runs[half], multiples, unit, 0, levels);
            pack_sixes(levels, block + 64 * half, block + 128 + 32 * half);
            for (int l = 0; l < FIT_LANES; l++) block[192 + FIT_LANES * half + l] = (uint8_t)(int)multiples.scale[l];
        }
    }
}
