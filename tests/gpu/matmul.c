/* A GPU's matmuls, with the kernels that feed them, against the scalar kernels. */
#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

/* Both sides round the inputs to int8 alike, but for ties. For many tokens and floats, the GPU rounds both factors to
 * FP16. */
#define INT8_SHARE 5e-4
#define HALF_SHARE 2e-3

static const struct cpu_kernels *scalar(void) {
    return cpu_kernels_at(0);
}

/* out += scale * matrix . input */
static void matmul_on_host(struct matrix matrix, const float *input, float scale, float *out) {
    enum input_form form = layout_is_float(matrix.type) ? INPUT_F32 : INPUT_NARROW;
    void *encoded = aligned_bytes(input_bytes(form, matrix.cols));
    float *permuted = aligned_bytes(4 * matrix.cols);
    if (matrix.trailer) matrix_permute_input(&matrix, input, permuted);
    scalar()->encode[form](matrix.trailer ? permuted : input, encoded, matrix.cols);
    struct matmul matmul = {.matrix = matrix,
                            .rows = matrix.rows,
                            .tokens = 1,
                            .form = form,
                            .input = encoded,
                            .scale = scale,
                            .add = true};
    matmul.output = out;
    scalar()->matmul[form](&matmul);
    free(encoded);
    free(permuted);
}

static struct gpu_target target_of(struct matrix matrix, int64_t stride) {
    int64_t bytes = matrix.trailer ? matrix.trailer + (int64_t)sizeof(struct matrix_trailer) + 2 * matrix.cols
                                   : matrix_bytes(matrix.type, matrix.rows, matrix.cols);
    return (struct gpu_target){.panels = on_gpu(matrix.panels, bytes),
                               .panel_bytes = panel_bytes(matrix.type, matrix.cols),
                               .type = matrix.type,
                               .rows = (int)matrix.rows,
                               .stride = stride,
                               .trailer = matrix.trailer,
                               .permuted = matrix.trailer != 0};
}

static struct matrix kept_matrix(enum weight_type type, int64_t rows, int64_t cols) {
    struct matrix matrix = noise_matrix(type, rows, cols, 0);
    keep(matrix.panels);
    return matrix;
}

/* With a global scale and act-order. */
static struct matrix ordered_matrix(int64_t rows, int64_t cols) {
    struct matrix matrix = kept_matrix(TYPE_UINT4_G128, rows, cols);
    matrix.trailer = round_up(matrix_bytes(matrix.type, rows, cols), PANEL_ALIGNMENT);
    char *bytes = keep(aligned_bytes(matrix.trailer + (int64_t)sizeof(struct matrix_trailer) + 2 * cols));
    matrix.panels = memcpy(bytes, matrix.panels, matrix_bytes(matrix.type, rows, cols));
    struct matrix_trailer *trailer = (struct matrix_trailer *)(bytes + matrix.trailer);
    *trailer = (struct matrix_trailer){.scale = 2 + noise_float()};
    const int32_t *order = keep(noise_order((int)cols));
    for (int64_t col = 0; col < cols; col++) ((uint16_t *)(trailer + 1))[col] = (uint16_t)order[col];
    return matrix;
}

static void run_matmul(bool few, struct gpu_matmul *matmul) {
    matmul->split_floats = 1 << 16;
    matmul->split_sums = on_gpu(NULL, 4 * matmul->split_floats);
    (few ? gpu_gemv : gpu_gemm)(queue, matmul);
}

static struct gpu_preparation preparation_of(const float *values, int rows, int cols, bool few) {
    return (struct gpu_preparation){.from = {on_gpu(values, 4L * rows * cols), cols, 0},
                                    .rows = rows,
                                    .heads = 1,
                                    .cols = cols,
                                    .few = few,
                                    .to = rig_inputs(rows, cols)};
}

/* Three targets, the second of another type, with a norm, a bias and a sum into the output. Returns whether it was
 * split along K. */
static bool check_projection(enum weight_type type, int rows, int cols, int tokens) {
    NAME_CASE("%s, %d x %d, %d tokens", format_of(type)->name, rows, cols, tokens);
    bool few = tokens <= GPU_FEW_TOKENS;
    float *inputs = keep(noise_floats((int64_t)tokens * cols, 3)), *norm = keep(noise_floats(cols, 2));
    struct gpu_preparation preparation = preparation_of(inputs, tokens, cols, few);
    preparation.norm = on_gpu(norm, 4L * cols);
    preparation.epsilon = 0.5F;
    for (int64_t t = 0; t < tokens; t++) scalar()->rms_norm(inputs + t * cols, norm, 0.5F, inputs + t * cols, cols);
    struct gpu_matmul matmul = {.targets = 3,
                                .cols = cols,
                                .tokens = tokens,
                                .inputs = preparation.to,
                                .float_stride = cols,
                                .scale = 0.75F,
                                .add = true,
                                .heads = 1};
    float *expected[3];
    for (int i = 0; i < 3; i++) {
        struct matrix matrix = kept_matrix(i == 1 ? TYPE_BF16 : type, i ? 5L * i : rows, cols);
        int64_t stride = matrix.rows + 3;
        float *bias = keep(noise_floats(matrix.rows, 1));
        expected[i] = keep(noise_floats(tokens * stride, 1));
        matmul.target[i] = target_of(matrix, stride);
        matmul.target[i].out = on_gpu(expected[i], 4 * stride * tokens);
        matmul.target[i].bias = on_gpu(bias, 4 * matrix.rows);
        for (int64_t t = 0; t < tokens; t++) {
            matmul_on_host(matrix, inputs + t * cols, 0.75F, expected[i] + t * stride);
            scalar()->accumulate(bias, 0.75F, expected[i] + t * stride, matrix.rows);
        }
    }
    gpu_prepare(queue, &preparation);
    run_matmul(few, &matmul);
    for (int i = 0; i < 3; i++) {
        int64_t count = tokens * matmul.target[i].stride;
        assert_close(from_gpu(matmul.target[i].out, 4 * count), expected[i], count, HALF_SHARE);
    }
    bool split = !isnan(*(float *)from_gpu(matmul.split_sums, 4));
    rig_clear(NULL);
    return split;
}

static void projections_of_every_type_and_edge(void **state) {
    (void)state;
    static const int shapes[][3] = {{1, 1, 1},  {16, 3, 1},   {67, 19, 1}, {17, 2, 2},  {33, 5, 5},
                                    {48, 1, 8}, {129, 3, 33}, {24, 5, 64}, {19, 2, 65}, {15, 1, 9}};
    for (FOR_EACH_TYPE(type)) /* The edges do not depend on the type, so each type takes a third of them. */
        for (int s = (int)type % 3; s < COUNT_OF(shapes); s += 3) {
            int unit = layout_is_float(type) ? 40 : layout_is_wide(type) ? 256 : 96;
            check_projection(type, shapes[s][0], shapes[s][1] * unit, shapes[s][2]);
        }
}

/* The first two shapes are split along K, in each tile. The others end in each quarter of a large tile, and fill one.
 */
static void gemm_tiles_and_splits(void **state) {
    (void)state;
    static const int shapes[][3] = {{20, 1280, 10}, {20, 768, 33}, {145, 256, 65}, {33, 256, 97}, {16, 256, 129}};
    static const enum weight_type types[] = {TYPE_F16, TYPE_IQ3_XXS, TYPE_Q4_K, TYPE_Q2_K, TYPE_Q6_K};
    for (int i = 0; i < COUNT_OF(types) * COUNT_OF(shapes); i++) {
        const int *shape = shapes[i % COUNT_OF(shapes)];
        assert_int_equal(check_projection(types[i / COUNT_OF(shapes)], shape[0], shape[1], shape[2]), shape[1] > 256);
    }
    check_projection(TYPE_Q8_0, 8, 32, 9 * GPU_LARGE_TILE - 3); /* two bands of tiles, the second of them short */
}

/* A router's, which no number of tokens takes to the tensor cores. */
static void fp32_matmuls_of_many_tokens(void **state) {
    (void)state;
    enum { ROWS = 70, COLS = 136 };
    struct matrix matrix = kept_matrix(TYPE_F32, ROWS, COLS);
    for (int64_t tokens = 63; tokens < 90; tokens += 9) {
        NAME_CASE("%d tokens", (int)tokens);
        float *inputs = keep(noise_floats(tokens * COLS, 1)), *expected = keep(noise_floats(tokens * ROWS, 0));
        for (int64_t t = 0; t < tokens; t++) matmul_on_host(matrix, inputs + t * COLS, 1, expected + t * ROWS);
        struct gpu_matmul matmul = {.target = {target_of(matrix, ROWS)},
                                    .targets = 1,
                                    .cols = COLS,
                                    .tokens = (int)tokens,
                                    .inputs.floats = on_gpu(inputs, 4 * tokens * COLS),
                                    .float_stride = COLS,
                                    .scale = 1,
                                    .heads = 1};
        matmul.target[0].out = on_gpu(NULL, 4 * tokens * ROWS);
        gpu_gemv(queue, &matmul);
        assert_close(from_gpu(matmul.target[0].out, 4 * tokens * ROWS), expected, tokens * ROWS, 1e-6);
    }
}

static void stacks_of_heads(void **state) {
    (void)state;
    enum { HEADS = 3, ROWS = 48, COLS = 544, GAP = 8 };
    for (int tokens = 3; tokens < 100; tokens += 64) {
        NAME_CASE("%d tokens", tokens);
        bool few = tokens <= GPU_FEW_TOKENS;
        int64_t rows = (int64_t)tokens * HEADS, head_bytes = matrix_bytes(TYPE_Q8_0, ROWS, COLS);
        struct matrix stack = kept_matrix(TYPE_Q8_0, (int64_t)HEADS * ROWS, COLS);
        float *inputs = keep(noise_floats(rows * (COLS + GAP), 1)), *expected = keep(noise_floats(rows * ROWS, 0));
        for (int64_t r = 0; r < rows; r++)
            matmul_on_host(
                (struct matrix){(const char *)stack.panels + r % HEADS * head_bytes, TYPE_Q8_0, ROWS, COLS, 0},
                inputs + r * (COLS + GAP), 1, expected + r * ROWS);
        struct gpu_preparation preparation = preparation_of(inputs, (int)rows, COLS + GAP, few);
        preparation.from = (struct head_rows){preparation.from.values, (int64_t)HEADS * (COLS + GAP), COLS + GAP};
        preparation.heads = HEADS;
        preparation.cols = COLS;
        struct gpu_matmul matmul = {.target = {target_of(stack, (int64_t)HEADS * ROWS)},
                                    .targets = 1,
                                    .cols = COLS,
                                    .tokens = tokens,
                                    .inputs = preparation.to,
                                    .scale = 1,
                                    .heads = HEADS,
                                    .head_bytes = head_bytes,
                                    .head_stride = ROWS};
        matmul.target[0].rows = ROWS;
        matmul.target[0].out = on_gpu(NULL, 4 * rows * ROWS);
        gpu_prepare(queue, &preparation);
        run_matmul(few, &matmul);
        assert_close(from_gpu(matmul.target[0].out, 4 * rows * ROWS), expected, rows * ROWS, INT8_SHARE);
    }
}

/* SwiGLU of 3000 and 3000 is far above FP16's range. The second row is zeros, and the third has a NaN. */
static void check_extremes(enum weight_type type, bool few) {
    enum { ROWS = 16, COLS = 256, TOKENS = 3 };
    NAME_CASE("%s, %s", format_of(type)->name, few ? "few" : "many");
    struct matrix matrix = kept_matrix(type, ROWS, COLS);
    float *gates = keep(noise_floats((int64_t)TOKENS * COLS, 1)), ups[TOKENS * COLS], expected[2 * ROWS] = {0};
    for (int i = 0; i < TOKENS * COLS; i++)
        ups[i] = i / COLS == 1 ? 0 : i / 32 == 2 ? (gates[i] = 3000) : noise_float();
    ups[2 * COLS + 77] = NAN;
    struct gpu_preparation preparation = preparation_of(gates, TOKENS, COLS, few);
    preparation.ups = on_gpu(ups, sizeof ups);
    preparation.gating = SWIGLU;
    scalar()->swiglu(SWIGLU, gates, ups, COLS);
    matmul_on_host(matrix, gates, 1, expected);
    struct gpu_matmul matmul = {.target = {target_of(matrix, ROWS)},
                                .targets = 1,
                                .cols = COLS,
                                .tokens = TOKENS,
                                .inputs = preparation.to,
                                .float_stride = COLS,
                                .scale = 1,
                                .heads = 1};
    matmul.target[0].out = on_gpu(NULL, 4L * TOKENS * ROWS);
    gpu_prepare(queue, &preparation);
    run_matmul(few, &matmul);
    const float *got = from_gpu(matmul.target[0].out, 4L * TOKENS * ROWS);
    assert_close(got, expected, 2L * ROWS, HALF_SHARE);
    for (int r = 0; r < ROWS; r++) assert_true(got[ROWS + r] == 0 && isnan(got[2 * ROWS + r]));
}

static void huge_zero_and_nan_rows(void **state) {
    (void)state;
    for (FOR_EACH_TYPE(type)) {
        check_extremes(type, true);
        check_extremes(type, false);
    }
}

/* A gate matmul for each expert, and then their weighted sum. Every third expert is in another round. */
static void check_experts(int count, int tokens, bool ordered) {
    enum { MAX_EXPERTS = 70, TOP_K = 3, WIDTH = 40, COLS = 256, ROUND = 4 };
    NAME_CASE("%d experts, %d tokens%s", count, tokens, ordered ? ", with act-order" : "");
    bool few = tokens <= GPU_FEW_TOKENS;
    int64_t pairs = (int64_t)tokens * TOP_K, outputs = (int64_t)tokens * WIDTH;
    struct matrix matrices[MAX_EXPERTS];
    struct gpu_expert experts[MAX_EXPERTS] = {0};
    for (int e = 0; e < count; e++) {
        matrices[e] = ordered ? ordered_matrix(WIDTH, COLS) : kept_matrix(TYPE_Q4_K, WIDTH, COLS);
        experts[e] = (struct gpu_expert){{e % 3 ? target_of(matrices[e], 0).panels : NULL}, e % 3 ? ROUND : e % 4 - 1};
    }
    float *inputs = keep(noise_floats((int64_t)tokens * COLS, 1)), *mix = keep(noise_floats(pairs, 1));
    float *expected = keep(noise_floats(outputs, 1)), *out = on_gpu(expected, 4 * outputs);
    int32_t *chosen = keep(aligned_bytes(4 * pairs));
    for (int64_t t = 0; t < tokens; t++) {
        memcpy(chosen + t * TOP_K, keep(noise_order(count)), TOP_K * sizeof *chosen);
        for (int64_t pair = t * TOP_K; pair < (t + 1) * TOP_K; pair++)
            if (chosen[pair] % 3)
                matmul_on_host(matrices[chosen[pair]], inputs + t * COLS, 2 * mix[pair], expected + t * WIDTH);
    }
    struct gpu_preparation preparation = preparation_of(inputs, tokens, COLS, few);
    struct gpu_matmul matmul = {.target = {target_of(matrices[0], WIDTH)},
                                .targets = 1,
                                .cols = COLS,
                                .tokens = 1,
                                .inputs = preparation.to,
                                .scale = 1,
                                .heads = 1,
                                .choices = {on_gpu(chosen, 4 * pairs), on_gpu(mix, 4 * pairs), TOP_K, tokens, TOP_K,
                                            on_gpu(experts, sizeof experts), count, .round = ROUND}};
    matmul.target[0].out = on_gpu(NULL, 4 * pairs * WIDTH);
    if (!few) {
        matmul.max_tiles = gpu_max_tiles(&matmul.choices, count, pairs);
        matmul.groups =
            (struct gpu_groups){on_gpu(NULL, 4 * pairs), on_gpu(NULL, 4 * pairs),
                                on_gpu(NULL, matmul.max_tiles * (int64_t)sizeof(struct gpu_tile)), on_gpu(NULL, 8)};
        gpu_group(queue, &matmul.choices, &matmul.groups);
    }
    gpu_prepare(queue, &preparation);
    if (ordered) {
        struct gpu_inputs permuted = rig_inputs(pairs, COLS);
        matmul.float_stride = COLS;
        gpu_permute_inputs(queue, &matmul, (int)pairs, few, &permuted);
    }
    run_matmul(few, &matmul);
    gpu_combine(queue, &matmul.choices, matmul.groups.row_of, matmul.target[0].out, WIDTH, 2, out, true);
    assert_close(from_gpu(out, 4 * outputs), expected, outputs, few || !ordered ? INT8_SHARE : HALF_SHARE);
    rig_clear(NULL);
}

static void experts_of_one_round(void **state) {
    (void)state;
    static const int tokens[] = {1, 8, 9, 48, 129, 400};
    for (int i = 0; i < 2 * COUNT_OF(tokens); i++) check_experts(6, tokens[i / 2], i % 2);
    check_experts(70, GPU_SMALL_TILE, false); /* more experts than lanes, some with no token */
}

static void embedding_and_kept_rows(void **state) {
    (void)state;
    enum { ROWS = 37, COLS = 1280, KEPT = 3 };
    static const int32_t tokens[] = {36, 0, 17, 15, 16}, kept[KEPT] = {1, 2, 4};
    for (FOR_EACH_TYPE(type)) {
        NAME_CASE("%s", format_of(type)->name);
        struct matrix matrix = kept_matrix(type, ROWS, COLS);
        float expected[KEPT][COLS];
        for (int i = 0; i < KEPT; i++) {
            matrix_decode_row(&matrix, tokens[kept[i]], expected[i]);
            for (int col = 0; col < COLS; col++) expected[i][col] *= 12;
        }
        struct gpu_target target = target_of(matrix, COLS);
        target.out = on_gpu(NULL, 4L * COUNT_OF(tokens) * COLS);
        gpu_embed(queue, &target, COLS, on_gpu(tokens, sizeof tokens), COUNT_OF(tokens), 12);
        gpu_keep_rows(queue, target.out, COLS, on_gpu(kept, sizeof kept), KEPT);
        assert_close(from_gpu(target.out, sizeof expected), (float *)expected, (int64_t)KEPT * COLS, 1e-6);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(projections_of_every_type_and_edge),
        cmocka_unit_test(gemm_tiles_and_splits),
        cmocka_unit_test(fp32_matmuls_of_many_tokens),
        cmocka_unit_test(stacks_of_heads),
        cmocka_unit_test(huge_zero_and_nan_rows),
        cmocka_unit_test(experts_of_one_round),
        cmocka_unit_test(embedding_and_kept_rows),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
