/* Every vector kernel on a row of activations against the scalar one. */
#include "tests/unit/close.h"
#include "tests/unit/noise.h"
#include "tests/unit/tables.h"

static const int COUNTS[] = {1, 2, 7, 8, 9, 15, 16, 17, 31, 64, 577};

/* Changes `row` in place, and returns a number to compare too. */
typedef float (*operation)(const struct cpu_kernels *k, float *row, const float *other, int64_t count);

static float softmax_numerators(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    (void)other;
    if (count > 1) row[count / 2] = -INFINITY;
    return k->exp_sum(row, k->maximum(row, count), 0.7F, row, count);
}

static float rms_norm(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    k->rms_norm(row, other, 0.5F, row, count);
    return 0;
}

static float rms_norm_unweighted(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    k->rms_norm(row, NULL, 0.5F, row, count);
    return k->sum_squares(other, count);
}

static float sigmoid_gate(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    k->gate(row, other, count);
    return 0;
}

static float swiglu(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    k->swiglu(SWIGLU, row, other, count);
    return 0;
}

static float swiglu_clamped(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    k->swiglu((struct gating){1.702F, 0.7F, 1, 0}, row, other, count);
    return 0;
}

static float geglu(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    k->swiglu(GEGLU, row, other, count);
    return 0;
}

static float soft_cap(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    (void)other;
    row[0] = -1e30F;
    k->soft_cap(row, 3, count);
    return 0;
}

static float accumulate(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    k->accumulate(other, -3, row, count);
    return 0;
}

static float rotate(const struct cpu_kernels *k, float *row, const float *other, int64_t count) {
    k->rotate(row, other, count / 2, true);
    k->rotate(row, other, count / 2, false);
    return 0;
}

static void check(operation run, int index, int64_t count, float size) {
    float *row = noise_floats(count, size), *other = noise_floats(count, 1);
    float *expected = memcpy(aligned_bytes(4 * count), row, 4 * count), *got = aligned_bytes(4 * count);
    float expected_result = run(SCALAR, expected, other, count);
    EACH_TABLE(table) {
        NAME_CASE("%s, operation %d, %lld values of size %g", table->name, index, (long long)count, size);
        float result = run(table, memcpy(got, row, 4 * count), other, count);
        assert_close(&result, &expected_result, 1, 2e-6);
        /* A single value that SwiGLU takes below 1e-30 has no meaningful relative error. */
        if (count > 1 || fabsf(got[0]) + fabsf(expected[0]) > 1e-30F) assert_close(got, expected, count, 2e-6);
    }
    free(row), free(other), free(expected), free(got);
}

static void operations_in_place(void **state) {
    (void)state;
    static const operation operations[] = {softmax_numerators,
                                           rms_norm,
                                           rms_norm_unweighted,
                                           sigmoid_gate,
                                           swiglu,
                                           swiglu_clamped,
                                           accumulate,
                                           rotate,
                                           geglu,
                                           soft_cap};
    for (int o = 0; o < COUNT_OF(operations); o++)
        for (int c = 0; c < COUNT_OF(COUNTS); c++) {
            check(operations[o], o, COUNTS[c], 4);
            if (COUNTS[c] > 8) check(operations[o], o, COUNTS[c], 300);
        }
}

static void geglu_is_gelu_in_its_tanh_form(void **state) {
    (void)state;
    for (int step = -16; step <= 40; step++) {
        double g = step / 8.0;
        float got = (float)g, up = 3,
              expected = (float)(1.5 * g * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))));
        SCALAR->swiglu(GEGLU, &got, &up, 1);
        assert_close(&got, &expected, 1, 2e-6);
    }
}

static void the_maximum_shows_nan_in_any_place(void **state) {
    (void)state;
    enum { COUNT = 37 };
    EACH_TABLE(table) {
        for (int place = 0; place < COUNT; place++) {
            float values[COUNT];
            for (int i = 0; i < COUNT; i++) values[i] = i == place ? -1.0F : -2.0F;
            assert_true(table->maximum(values, COUNT) == -1);
            values[place] = NAN;
            assert_true(isnan(table->maximum(values, COUNT)));
        }
    }
}

/* There are few different values, so most places are decided by the order of equal ones. */
static void top_k_takes_the_largest_and_the_earliest_of_equals(void **state) {
    (void)state;
    EACH_TABLE(table) {
        for (const int *count = COUNTS; count < COUNTS + COUNT_OF(COUNTS); count++) {
            float values[577], left[577];
            int32_t places[12], k = (int32_t)min64(12, (*count + 1) / 2), found = 0;
            for (int i = 0; i < *count; i++) values[i] = left[i] = i % 5 == 3 ? -INFINITY : roundf(noise_float() * 9);
            table->top_k(left, *count, k, places);
            for (int value = 99; value > -99; value--)
                for (int i = 0; i < *count && found < k; i++)
                    if (values[i] == (float)value) assert_int_equal(places[found++], i);
            assert_int_equal(found, k);
        }
    }
}

static void halves_round_to_even_and_saturate(void **state) {
    (void)state;
    enum { COUNT = 45 };
    static const float special[] = {0, -0.0F, 1e6F, -1e6F, 65519, 1e-7F, 1 + 0x1p-11F, 1 + 0x3p-11F};
    static const uint16_t bits[] = {0, 0x8000, 0x7BFF, 0xFBFF, 0x7BFF, 2, 0x3C00, 0x3C02};
    float values[COUNT], back[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = special[i % COUNT_OF(special)];
    EACH_TABLE(table) {
        uint16_t halves[COUNT];
        table->to_cache(CACHE_F16, values, (uint8_t *)halves, COUNT);
        table->from_cache(CACHE_F16, (uint8_t *)halves, back, COUNT);
        for (int i = 0; i < COUNT; i++) {
            assert_int_equal(halves[i], bits[i % COUNT_OF(bits)]);
            assert_int_equal(float_bits(back[i]), float_bits(half_to_float(halves[i])));
        }
    }
}

/* Each group has a size of its own, from zero to far past FP16's range. */
static void check_q8_kv_cache(const struct cpu_kernels *table, int count) {
    static const float sizes[] = {1, 3e6F, 0, 1e-9F};
    float *values = noise_floats(count, 1), *back = noise_floats(count, NAN);
    uint8_t *row = aligned_bytes(cache_row_bytes(CACHE_Q8, count));
    for (int i = 0; i < count; i++) values[i] *= sizes[i / CACHE_GROUP % COUNT_OF(sizes)];
    NAME_CASE("%s, %d values", table->name, count);
    for (int turn = 0; turn < 2; turn++) {
        (turn ? table : SCALAR)->to_cache(CACHE_Q8, values, row, count);
        (turn ? SCALAR : table)->from_cache(CACHE_Q8, row, back, count);
        for (int i = 0; i < count; i += CACHE_GROUP)
            assert_close(back + i, values + i, min64(CACHE_GROUP, count - i), 0.505 / 127);
    }
    values[count - 1] = NAN;
    table->to_cache(CACHE_Q8, values, row, count);
    table->from_cache(CACHE_Q8, row, back, count);
    assert_true(isnan(back[count - 1]));
    free(values), free(back), free(row);
}

static void a_q8_kv_cache_is_within_half_a_step(void **state) {
    (void)state;
    EACH_TABLE(table) for (int c = 0; c < COUNT_OF(COUNTS); c++) check_q8_kv_cache(table, COUNTS[c]);
}

/* Values are whole multiples of their blocks' scales, so that no rounding is a tie. The second block is zeros. */
static void inputs_are_encoded_bit_for_bit(void **state) {
    (void)state;
    enum { COUNT = 3 * INPUT_BLOCK };
    static const int counts[] = {[INPUT_F32] = 77, [INPUT_BF16] = 77, [INPUT_NARROW] = 608, [INPUT_WIDE] = COUNT};
    float values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = i / INPUT_BLOCK == 1 ? 0 : 0.37F * (float)(i % 32 == 5 ? -127 : noise_below(255) - 127);
    for (int form = 0; form < INPUT_FORM_COUNT; form++) {
        int64_t bytes = input_bytes(form, counts[form]);
        void *expected = aligned_bytes(bytes), *got = aligned_bytes(bytes);
        SCALAR->encode[form](values, expected, counts[form]);
#ifndef __x86_64__
        for (int b = 0; form == INPUT_WIDE && b < COUNT / INPUT_BLOCK; b++)
            memset(((struct wide_input *)expected)[b].run_peaks, 0, sizeof(uint16_t[RUN_PEAKS]));
#endif
        EACH_TABLE(table) {
            table->encode[form](values, memset(got, 0, bytes), counts[form]);
            assert_memory_equal(got, expected, bytes);
        }
        free(expected), free(got);
    }
}

static void encoding_does_not_hide_nan(void **state) {
    (void)state;
    float values[INPUT_BLOCK] = {[0] = 1, [40] = NAN};
    EACH_TABLE(table) {
        struct narrow_input narrow;
        struct wide_input wide;
        table->encode[INPUT_NARROW](values, &narrow, INPUT_BLOCK);
        table->encode[INPUT_WIDE](values, &wide, INPUT_BLOCK);
        assert_true(isfinite(narrow.scales[0]) && isnan(narrow.scales[1]) && isnan(wide.scale));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(operations_in_place),
        cmocka_unit_test(geglu_is_gelu_in_its_tanh_form),
        cmocka_unit_test(the_maximum_shows_nan_in_any_place),
        cmocka_unit_test(top_k_takes_the_largest_and_the_earliest_of_equals),
        cmocka_unit_test(halves_round_to_even_and_saturate),
        cmocka_unit_test(a_q8_kv_cache_is_within_half_a_step),
        cmocka_unit_test(inputs_are_encoded_bit_for_bit),
        cmocka_unit_test(encoding_does_not_hide_nan),
    };
    return cmocka_run_group_tests(tests, list_tables, NULL);
}
