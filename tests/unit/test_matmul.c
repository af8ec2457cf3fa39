/* Every vector kernel's matmuls against the scalar ones. */
#include "daemon/engine/job.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"
#include "tests/unit/tables.h"

/* Each weight is off by up to 0.5%, and most by much less. */
#define BF16_WEIGHTS_ERROR 5e-3

struct trial {
    enum weight_type type;
    enum input_form form;
    int rows, cols, tokens, first_row;
    bool indexed; /* and mixed, and added to the output */
    int fill;     /* if not 0: every byte of the weights' levels, and the inputs' levels are alike */
    int lower;    /* than 127, in all of those levels but one in a block */
};

static void *encoded_inputs(const struct trial *t) {
    int64_t stride = input_bytes(t->form, t->cols);
    char *encoded = aligned_bytes(t->tokens * stride);
    for (int token = 0; token < t->tokens; token++) {
        float *values = noise_floats(t->cols, 3);
        for (int col = 0; t->fill && col < t->cols; col++)
            values[col] = (token % 2 ? -3.0F : 3.0F) * (float)(127 - (col % INPUT_BLOCK ? t->lower : 0)) / 127;
        SCALAR->encode[t->form](values, encoded + token * stride, t->cols);
        free(values);
    }
    return encoded;
}

static double largest_weight(const struct matrix *matrix) {
    float *values = aligned_bytes(4 * matrix->cols), largest = 0;
    for (int64_t row = 0; row < matrix->rows; row++) {
        matrix_decode_row(matrix, row, values);
        for (int64_t col = 0; col < matrix->cols; col++) largest = fmaxf(largest, fabsf(values[col]));
    }
    free(values);
    return largest;
}

/* For weights that are rounded to bytes, and inputs from -3 to 3: five standard deviations of a sum's error. With a
 * fill, the errors all have one sign, and each is up to 0.5% of the largest weight. */
static double rounding_error(const struct matmul *p, bool filled) {
    double largest = largest_weight(&p->matrix) * p->scale, cols = (double)p->matrix.cols;
    return filled ? largest * 3 * cols / 200 : 5 * largest / 127 / sqrt(12) * sqrt(3 * cols);
}

static void check(const struct trial *t) {
    int64_t rows = t->rows - t->first_row, stride = rows + 3, count = t->tokens * stride;
    float *before = noise_floats(count, 1), *expected = aligned_bytes(4 * count), *got = aligned_bytes(4 * count);
    int32_t *inputs = noise_order(t->tokens), *outputs = noise_order(t->tokens);
    float *mix = noise_floats(t->tokens, 1);
    struct matmul matmul = {.matrix = noise_matrix(t->type, t->rows, t->cols, t->fill),
                            .first_row = t->first_row,
                            .rows = rows,
                            .tokens = t->tokens,
                            .form = t->form,
                            .input = encoded_inputs(t),
                            .input_stride = input_bytes(t->form, t->cols),
                            .input_index = t->indexed ? inputs : NULL,
                            .output = memcpy(expected, before, 4 * count),
                            .output_stride = stride,
                            .output_index = t->indexed ? outputs : NULL,
                            .mix = t->indexed ? mix : NULL,
                            .scale = 0.75F,
                            .add = t->indexed};
    SCALAR->matmul[t->form](&matmul);
    EACH_TABLE(table) {
        bool widened = t->form == INPUT_BF16 && t->type != TYPE_BF16;
        if (table->matmul[t->form] == SCALAR->matmul[t->form] || (widened && !table->widening_tokens)) continue;
        NAME_CASE("%s, %s, form %d, rows %d to %d, %d columns, %d tokens, fill %d", table->name,
                  format_of(t->type)->name, t->form, t->first_row, t->rows, t->cols, t->tokens, t->fill);
        matmul.output = memcpy(got, before, 4 * count);
        table->matmul[t->form](&matmul);
        bool rounded = t->form == INPUT_WIDE && table->rounding_tokens && t->tokens >= table->rounding_tokens;
        if (rounded && !layout_is_ternary(t->type))
            assert_within(got, expected, count, rounding_error(&matmul, t->fill));
        else
            assert_close(got, expected, count, widened ? BF16_WEIGHTS_ERROR : 5e-5);
    }
    void *buffers[] = {before, expected, got, inputs, outputs, mix, (void *)matmul.matrix.panels, (void *)matmul.input};
    for (int i = 0; i < COUNT_OF(buffers); i++) free(buffers[i]);
}

static void check_each_form(struct trial trial) {
    trial.form = cpu_input_form(SCALAR, trial.type, trial.tokens);
    check(&trial);
    trial.form = INPUT_BF16;
    if (trial.type == TYPE_BF16 || layout_is_fp8(trial.type) || layout_is_narrow(trial.type)) check(&trial);
}

/* Each number of tokens up to a tile's has code of its own. */
static void edges_of_tiles_and_batches(void **state) {
    (void)state;
    static const int tokens[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 16, 17, 33, 96, 97, 257},
                     rows[] = {1, 15, 16, 17, 32, 33, 47};
    for (FOR_EACH_TYPE(type))
        for (int i = 0; i < COUNT_OF(tokens); i++) {
            int blocks = layout_is_float(type) ? 1 + 53 * (i % 4) : layout_is_wide(type) ? 1 + i % 2 : 1 + i % 9;
            check_each_form((struct trial){.type = type,
                                           .rows = rows[i % COUNT_OF(rows)],
                                           .cols = blocks * width_unit(type),
                                           .tokens = tokens[i]});
        }
}

static void seeded_shapes(void **state) {
    (void)state;
    for (FOR_EACH_TYPE(type))
        for (int i = 0; i < 12; i++) {
            int block = width_unit(type), first_row = noise_below(3) * MATMUL_ROWS;
            check_each_form((struct trial){.type = type,
                                           .rows = first_row + 1 + noise_below(70),
                                           .cols = block * (1 + noise_below(800 / block)),
                                           .tokens = 1 + noise_below(i % 2 ? 2 : 40),
                                           .first_row = first_row,
                                           .indexed = noise_below(2)});
        }
}

/* Qwen3.8-Flash-Next's widths, and slices of them that end within a block. */
static void widths_of_real_models(void **state) {
    (void)state;
    static const int widths[] = {160, 224, 640, 2560}, tokens[] = {1, 2, 7, 17};
    for (FOR_EACH_TYPE(type))
        for (int i = 0; i < COUNT_OF(widths) * COUNT_OF(tokens); i++) {
            struct trial trial = {type, .rows = 33, .cols = widths[i / COUNT_OF(tokens)],
                                  .tokens = tokens[i % COUNT_OF(tokens)]};
            if (trial.cols % width_unit(type) == 0 && trial.cols * trial.tokens < 20000) check_each_form(trial);
        }
}

/* A row has one weight, which is 1 times the scale whose byte is the row's number. */
static void each_scale_of_nvfp4_has_its_value(void **state) {
    (void)state;
    enum { ROWS = 256, COLS = 64, TOKENS = 3, E2M1_ONE = 2 };
    uint8_t file[ROWS][36] = {0};
    float ones[COLS], got[TOKENS][ROWS];
    for (int r = 0; r < ROWS; r++) file[r][r % 4] = (uint8_t)r, file[r][4 + r % 4 * 8] = E2M1_ONE;
    for (int col = 0; col < COLS; col++) ones[col] = 127;
    _Alignas(PANEL_ALIGNMENT) uint8_t panels[sizeof file];
    _Alignas(PANEL_ALIGNMENT) struct narrow_input input;
    panel_repack(TYPE_NVFP4, file, sizeof *file, ROWS, COLS, panels);
    SCALAR->encode[INPUT_NARROW](ones, &input, COLS);
    struct matmul p = {.matrix = {.panels = panels, .type = TYPE_NVFP4, .rows = ROWS, .cols = COLS},
                       .rows = ROWS,
                       .form = INPUT_NARROW,
                       .input = &input,
                       .output = *got,
                       .output_stride = ROWS,
                       .scale = 1};
    EACH_TABLE(table) {
        for (p.tokens = 1; p.tokens <= TOKENS; p.tokens++) {
            table->matmul[INPUT_NARROW](&p);
            for (int r = 0; r < ROWS; r++) {
                NAME_CASE("%s, %d tokens, scale %d", table->name, p.tokens, r);
                float expected = r % 128 == 127 ? 0 : 127 * e4m3_to_float(r % 128);
                assert_within(&got[p.tokens - 1][r], &expected, 1, 0);
            }
        }
    }
}

/* AMX takes a long row a part at a time. */
static void many_tokens_through_long_rows(void **state) {
    (void)state;
    static const enum weight_type types[] = {TYPE_Q4_K, TYPE_Q8_0, TYPE_BF16};
    for (int i = 0; i < 2 * COUNT_OF(types); i++)
        check_each_form((struct trial){.type = types[i / 2],
                                       .rows = 33,
                                       .cols = i < 2 ? 4352 : 2848,
                                       .tokens = i < 2 ? 230 : 100,
                                       .indexed = i % 2});
}

/* Without VNNI, sums have 16 bits for a while. */
static void the_largest_levels_do_not_saturate(void **state) {
    (void)state;
    static const int fills[] = {0xFF, 0x7F, 0x80};
    for (FOR_EACH_TYPE(type))
        for (int i = 0; !layout_is_float(type) && i < 3 * COUNT_OF(fills); i++)
            check_each_form(
                (struct trial){.type = type, .rows = 16, .cols = 512, .tokens = 2 + i % 3 * 5, .fill = fills[i / 3]});
}

/* Those sums run for longer where the inputs are smaller. */
static void inputs_of_any_size_do_not_saturate(void **state) {
    (void)state;
    for (FOR_EACH_TYPE(type))
        for (int lower = 1; layout_is_wide(type) && lower < 127; lower++)
            check_each_form(
                (struct trial){.type = type, .rows = 1, .cols = 256, .tokens = 3, .fill = 0xFF, .lower = lower});
}

/* So a reply does not depend on how workers shared the rows. */
static void a_range_of_rows_changes_no_bit(void **state) {
    (void)state;
    enum { ROWS = 75, COLS = 256, TOKENS = 13 };
    for (FOR_EACH_TYPE(type)) {
        struct trial trial = {.type = type, .form = cpu_input_form(SCALAR, type, 1), .cols = COLS, .tokens = TOKENS};
        struct matmul p = {.matrix = noise_matrix(type, ROWS, COLS, 0),
                           .form = trial.form,
                           .input = encoded_inputs(&trial),
                           .input_stride = input_bytes(trial.form, COLS),
                           .output_stride = ROWS,
                           .scale = 1};
        EACH_TABLE(table) {
            for (p.tokens = 1; p.tokens <= TOKENS; p.tokens += TOKENS - 1) {
                float whole[TOKENS * ROWS] = {0}, parts[TOKENS * ROWS] = {0};
                for (p.first_row = 0; p.first_row < ROWS; p.first_row += MATMUL_ROWS) {
                    p.rows = min64(MATMUL_ROWS, ROWS - p.first_row);
                    p.output = parts + p.first_row;
                    table->matmul[p.form](&p);
                }
                p.first_row = 0, p.rows = ROWS, p.output = whole;
                table->matmul[p.form](&p);
                assert_memory_equal(parts, whole, sizeof whole);
            }
        }
        free((void *)p.matrix.panels);
        free((void *)p.input);
    }
}

/* So a reply does not depend on its drafts. */
static void a_few_more_tokens_change_no_bit(void **state) {
    (void)state;
    enum { ROWS = 43, COLS = 512, TOKENS = 1 + MAX_EXACT_DRAFTS };
    for (FOR_EACH_TYPE(type)) {
        struct trial trial = {.type = type, .form = cpu_input_form(SCALAR, type, 1), .cols = COLS, .tokens = TOKENS};
        uint8_t *inputs = encoded_inputs(&trial);
        struct matmul p = {.matrix = noise_matrix(type, ROWS, COLS, 0),
                           .rows = ROWS,
                           .form = trial.form,
                           .input_stride = input_bytes(trial.form, COLS),
                           .output_stride = ROWS,
                           .scale = 1};
        EACH_TABLE(table) {
            float alone[TOKENS][ROWS], together[TOKENS][ROWS];
            assert_int_equal(cpu_input_form(table, type, TOKENS), trial.form);
            for (int t = 0; t < TOKENS; t++) {
                NAME_CASE("%s, %s, %d tokens", table->name, format_of(type)->name, t + 1);
                p.tokens = 1, p.input = inputs + t * p.input_stride, p.output = alone[t];
                table->matmul[p.form](&p);
                p.tokens = t + 1, p.input = inputs, p.output = *together;
                table->matmul[p.form](&p);
                assert_within(*together, *alone, (int64_t)p.tokens * ROWS, 0);
            }
        }
        free((void *)p.matrix.panels);
        free(inputs);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(edges_of_tiles_and_batches),
        cmocka_unit_test(seeded_shapes),
        cmocka_unit_test(many_tokens_through_long_rows),
        cmocka_unit_test(the_largest_levels_do_not_saturate),
        cmocka_unit_test(widths_of_real_models),
        cmocka_unit_test(each_scale_of_nvfp4_has_its_value),
        cmocka_unit_test(a_range_of_rows_changes_no_bit),
        cmocka_unit_test(a_few_more_tokens_change_no_bit),
        cmocka_unit_test(inputs_of_any_size_do_not_saturate),
    };
    return cmocka_run_group_tests(tests, list_tables, NULL);
}
