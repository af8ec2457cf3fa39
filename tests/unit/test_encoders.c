/* The encoders, judged by what the reference decoders give back. */
#include <xxhash.h>

#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { COUNT = 16 * 256 };

/* The errors are relative, for bell-shaped weights. The digests are of the bytes for a fixed input. */
static const struct {
    enum weight_type type;
    float error;
    uint32_t digest;
} CASES[] = {{TYPE_Q2_K, 0.3F, 0x17B9CCFC},   {TYPE_Q3_K, 0.16F, 0x96C5B6F6},  {TYPE_Q4_0, 0.085F, 0x3A9A7195},
             {TYPE_Q5_1, 0.04F, 0x966BB24C},  {TYPE_Q5_K, 0.037F, 0xD47FD081}, {TYPE_Q4_K, 0.072F, 0xAAA167A2},
             {TYPE_Q5_0, 0.041F, 0xCC9B6E92}, {TYPE_Q6_K, 0.018F, 0x1F593BC2}, {TYPE_Q8_0, 0.0056F, 0x9CF5E375}};

static float values[COUNT], back[COUNT];

static void fill(float size, float centre) {
    for (int i = 0; i < COUNT; i++) {
        float sum = 0;
        for (int term = 0; term < 12; term++) sum += noise_float();
        values[i] = size * (sum / 2 + centre);
    }
}

/* Leaves the decoded values in `back`, and returns a digest of the blocks. */
static uint32_t round_trip(enum weight_type type, int64_t count) {
    int64_t bytes = format_row_bytes(type, count);
    void *blocks = memset(aligned_bytes(bytes), 0xA5, bytes);
    format_of(type)->encode(values, blocks, count);
    format_of(type)->decode(blocks, back, count);
    uint32_t digest = XXH32(blocks, bytes, 0);
    free(blocks);
    return digest;
}

static void assert_error_below(enum weight_type type, int64_t count, double limit) {
    round_trip(type, count);
    double error = 0, size = 0;
    for (int64_t i = 0; i < count; i++) error += pow(back[i] - values[i], 2), size += pow(values[i], 2);
    if (!(error <= limit * limit * size)) fail_msg("%s: the error is %g", format_of(type)->name, sqrt(error / size));
}

static void weights_of_any_usual_size_come_back_close(void **state) {
    (void)state;
    for (int c = 0; c < COUNT_OF(CASES); c++)
        for (int power = -8; power <= 12; power += 4)
            for (int centre = -3; centre <= 3; centre += 3) {
                fill(ldexpf(1, power), (float)centre);
                assert_error_below(CASES[c].type, COUNT, CASES[c].error);
            }
}

/* What is lost is the rounding of a scale to 6 bits. */
static void zeros_constants_and_lone_values_come_back(void **state) {
    (void)state;
    for (int c = 0; c < COUNT_OF(CASES); c++)
        for (int constant = -1; constant <= 1; constant++) {
            for (int i = 0; i < COUNT; i++) values[i] = 0.3F * (float)constant;
            assert_error_below(CASES[c].type, COUNT, 0.5 / 63);
            for (int i = 0; i < COUNT; i++) values[i] = i % 257 ? 0 : 0.3F * (float)constant;
            assert_error_below(CASES[c].type, COUNT, 0.5 / 63);
        }
}

static void a_block_does_not_depend_on_its_neighbours(void **state) {
    (void)state;
    static float whole[COUNT];
    fill(0.02F, 0);
    for (int c = 0; c < COUNT_OF(CASES); c++) {
        round_trip(CASES[c].type, COUNT);
        memcpy(whole, back, sizeof back);
        for (int64_t blocks = 1; blocks <= 9; blocks++) {
            int64_t count = blocks * format_of(CASES[c].type)->block_values;
            memset(back, 0, sizeof back);
            round_trip(CASES[c].type, count);
            assert_memory_equal(back, whole, count * sizeof *back);
        }
    }
}

static void only_what_is_not_finite_becomes_nan(void **state) {
    (void)state;
    const float odd[] = {NAN, INFINITY, -INFINITY, 3e38F, -3e38F, 1e15F, 1e-44F};
    for (int c = 0; c < COUNT_OF(CASES); c++)
        for (int o = 0; o < COUNT_OF(odd); o++) {
            int at = noise_below(COUNT), block = format_of(CASES[c].type)->block_values;
            fill(o % 2 ? 0.02F : 1e-20F, 0);
            values[at] = odd[o];
            round_trip(CASES[c].type, COUNT);
            for (int i = 0; i < COUNT; i++)
                assert_int_equal(!isfinite(back[i]), !isfinite(odd[o]) && i / block == at / block);
        }
}

static void the_bytes_are_the_same_on_every_build(void **state) {
    (void)state;
    for (int i = 0; i < COUNT; i++) values[i] = (float)((i * i * 31 % 1009 - 504) * (i % 13 + 1)) * 0x1p-16F;
    for (int c = 0; c < COUNT_OF(CASES); c++) assert_int_equal(round_trip(CASES[c].type, COUNT), CASES[c].digest);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(weights_of_any_usual_size_come_back_close),
                                       cmocka_unit_test(zeros_constants_and_lone_values_come_back),
                                       cmocka_unit_test(a_block_does_not_depend_on_its_neighbours),
                                       cmocka_unit_test(only_what_is_not_finite_becomes_nan),
                                       cmocka_unit_test(the_bytes_are_the_same_on_every_build)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
