/* Matmuls (GEMV and GEMM) of quantised weights and 8-bit inputs.
 *
 * One or two tokens read a panel straight from memory. More unpack a tile's next 256 inputs into L1 once, and run
 * through them TILE_TOKENS at a time. */
#pragma once

#include "kernels/cpu/vector/sum_block.h"

enum { DIRECT_TOKENS = 2, BATCH_TOKENS = 96, WIDE_PREFETCH_BYTES = 4096, NARROW_PREFETCH_BYTES = 6144 };

INLINE int block_groups(enum weight_type type, int64_t cols, int64_t index) {
    return layout_is_wide(type) ? 8 : (int)min64(8, cols / GROUP_VALUES - 8 * index);
}

/* The bytes of so many groups, of which 8 have `bytes`. A last block counts whole. */
INLINE int64_t groups_bytes(enum weight_type type, int64_t bytes, int64_t groups) {
    return bytes / 8 * ((groups + layout_groups(type) - 1) & -layout_groups(type));
}

INLINE int64_t input_block_bytes(enum weight_type type) {
    return input_bytes(layout_is_wide(type) ? INPUT_WIDE : INPUT_NARROW, INPUT_BLOCK);
}

INLINE void gemv_quantised(const struct matmul *p, enum weight_type type, int tokens) {
    const struct tile_shape shape = {method_of(type), tokens, PANEL_VECTORS, true, type};
    const int64_t bytes = layout_panel_bytes(type, INPUT_BLOCK), lines = ceil_div(bytes, (int64_t)8 * LINE_BYTES);
    const uint8_t *rows[DIRECT_TOKENS] = {matmul_input(p, 0), matmul_input(p, tokens - 1)};
    /* The scales of 256 inputs are needed first, and may lie anywhere among their levels. */
    struct prefetch_cursor cursor =
        cursor_start(p, type, bytes + (layout_is_wide(type) ? WIDE_PREFETCH_BYTES : NARROW_PREFETCH_BYTES));
    cursor_catch_up(p, type, cursor);
    for (int64_t row = 0; row < p->rows; row += PANEL_ROWS) {
        vfloat out[DIRECT_TOKENS][TILE_VECTORS] = {0};
        const uint8_t *panel = panel_at(p, type, row);
        for (int64_t b = 0; b * INPUT_BLOCK < p->matrix.cols; b++, panel += bytes) {
            struct unpacked_block block;
            int groups = block_groups(type, p->matrix.cols, b);
            int64_t input = b * input_block_bytes(type);
            struct operands from = {.inputs = {rows[0] + input, rows[1] + input},
                                    .groups = groups,
                                    .ahead = cursor_take(&cursor, groups_bytes(type, bytes, groups)),
                                    .lines = lines};
            UNROLLED
            for (int64_t v = 0; v < PANEL_VECTORS; v++) {
                from.lanes[v] = (struct lanes){panel, v * LANES};
                unpack_scales(type, from.lanes[v], groups, &block.scales[v]);
            }
            add_block(shape, &block, &from, out);
        }
        for (int t = 0; t < tokens; t++) tile_store(p, t, row, out[t], PANEL_VECTORS);
    }
}

typedef void unpacker(struct lanes lanes, int groups, int v, struct unpacked_block *block);
typedef void tile_kernel(const struct unpacked_block *block, const struct operands *from, vfloat (*out)[TILE_VECTORS]);

struct type_kernels {
    unpacker *unpack;
    void (*direct[DIRECT_TOKENS])(const struct matmul *p); /* optional */
};

/* Two levels are multiplied at a time. Both results fit their bytes, so no carry is left between them. */
INLINE void scale_levels(enum weight_type type, struct unpacked_block *block, int v) {
    typedef uint16_t level_pairs __attribute__((vector_size(4 * LANES)));
    const int steps = part_steps(layout_parts(type));
    const uint16_t centre = (uint16_t)layout_centre(type);
    UNROLLED
    for (int part = 0; part < layout_parts(type); part++) {
        const vuint low = (vuint)block->scales[v].of_part[part];
        const level_pairs scale = (level_pairs)(low | low << 16);
        const level_pairs addend = centre ? (WHOLE_CENTRE - scale * centre) * 0x0101 : (level_pairs){0};
        UNROLLED
        for (int step = part * steps; step < (part + 1) * steps; step++) {
            vuint *levels = &block->levels[v][step / GROUP_STEPS][step % GROUP_STEPS];
            *levels = (vuint)((level_pairs)*levels * scale + addend);
        }
    }
}

#define UNPACKER(name, ...)                                                                                            \
    static void KERNEL(unpack_##name)(struct lanes lanes, int groups, int v, struct unpacked_block *block) {           \
        unpack_scales(TYPE_##name, lanes, groups, &block->scales[v]);                                                  \
        unpack_levels(TYPE_##name, lanes, groups, block->levels[v]);                                                   \
        if (method_of(TYPE_##name).signs) split_signs(TYPE_##name, block, v, groups);                                  \
        if (method_of(TYPE_##name).whole) scale_levels(TYPE_##name, block, v);                                         \
    }
#define DIRECT_KERNEL(name, tokens)                                                                                    \
    static void KERNEL(gemv_##name##_##tokens)(const struct matmul *p) {                                               \
        gemv_quantised(p, TYPE_##name, tokens);                                                                        \
    }
#define TYPE_KERNELS(name, ...) UNPACKER(name) DIRECT_KERNEL(name, 1) DIRECT_KERNEL(name, 2)
#define TYPE_ROW(name, ...) [TYPE_##name] = {KERNEL(unpack_##name), {KERNEL(gemv_##name##_1), KERNEL(gemv_##name##_2)}},
#define ONE_TOKEN_ROW(name) [TYPE_##name] = {KERNEL(unpack_##name), {KERNEL(gemv_##name##_1)}},

CODEBOOK_LAYOUTS(TYPE_KERNELS)
#ifdef VBMI /* which does nothing for the other types */
static const struct type_kernels type_kernels[TYPE_ID_LIMIT] = {CODEBOOK_LAYOUTS(TYPE_ROW)};
#else
NARROW_LAYOUTS(TYPE_KERNELS)
WIDE_LAYOUTS(TYPE_KERNELS)
UNPACKER(TQ1_0)
DIRECT_KERNEL(TQ1_0, 1)

static const struct type_kernels type_kernels[TYPE_ID_LIMIT] = {NARROW_LAYOUTS(TYPE_ROW) WIDE_LAYOUTS(TYPE_ROW)
                                                                    CODEBOOK_LAYOUTS(TYPE_ROW) ONE_TOKEN_ROW(TQ1_0)};
#endif

/* One type of each method. */
#ifdef VBMI
#define METHODS(X) X(Q4_K) X(Q6_K)
#elif VNNI
#define METHODS(X) X(Q4_0) X(Q5_1) X(Q4_K) X(Q6_K) X(NVFP4) X(Q2_K) X(Q3_K) X(TQ2_0)
#else
#define METHODS(X)                                                                                                     \
    X(Q4_0)                                                                                                            \
    X(Q5_1)                                                                                                            \
    X(Q4_K)                                                                                                            \
    X(Q6_K) X(Q5_0) X(Q8_0) X(Q3_K) X(Q5_K) X(IQ4_XS) X(IQ2_S) X(NVFP4) X(Q4_1) X(UINT8_G32) X(IQ2_XXS) X(IQ3_XXS)
#endif

#if LANES == 16
#define TILE_SIZES(X, name) X(name, 1) X(name, 2) X(name, 3) X(name, 4) X(name, 5) X(name, 6)
#else
#define TILE_SIZES(X, name) X(name, 1) X(name, 2) X(name, 3) X(name, 4)
#endif

#define TILE_KERNEL(name, tokens)                                                                                      \
    static void KERNEL(tile_like_##name##_##tokens)(const struct unpacked_block *block, const struct operands *from,   \
                                                    vfloat(*out)[TILE_VECTORS]) {                                      \
        add_block((struct tile_shape){method_of(TYPE_##name), tokens, TILE_VECTORS, false, TYPE_##name}, block, from,  \
                  out);                                                                                                \
    }
#define TILE_KERNELS(name) TILE_SIZES(TILE_KERNEL, name)
#define TILE_NAME(name, tokens) KERNEL(tile_like_##name##_##tokens),
#define METHOD_ROW(name) {TYPE_##name, {TILE_SIZES(TILE_NAME, name)}},

METHODS(TILE_KERNELS)

/* By the number of tokens, less one. */
static tile_kernel *const *tile_kernels(struct method wanted) {
    static const struct {
        enum weight_type like;
        tile_kernel *kernels[TILE_TOKENS];
    } rows[] = {METHODS(METHOD_ROW)};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        struct method method = method_of(rows[i].like);
        if (method.parts == wanted.parts && method.run_steps == wanted.run_steps && method.signs == wanted.signs &&
            method.offsets == wanted.offsets && method.whole == wanted.whole)
            return rows[i].kernels;
    }
    __builtin_trap();
}

/* A method's runs are short enough for any inputs. Nearly all inputs allow longer ones, which give the same sums with
 * fewer multiplications. */
struct run_choices {
    tile_kernel *const *kernels[RUN_PEAKS + 1]; /* for the method's runs, those twice as long, and so on */
    int doublings;                              /* that a part has room for */
    int first_peak, max_peak;                   /* the run_peaks of the first doubling, and the most that fits */
};

INLINE struct run_choices run_choices(enum weight_type type) {
    struct method method = method_of(type);
    struct run_choices choices = {
        {tile_kernels(method)}, 0, __builtin_ctz(method.run_steps), INT16_MAX / layout_of(type).top};
    while (layout_is_wide(type) && method.run_steps < part_steps(method.parts)) {
        method.run_steps *= 2;
        choices.kernels[++choices.doublings] = tile_kernels(method);
    }
    return choices;
}

INLINE tile_kernel *choose_kernel(const struct run_choices *choices, const uint8_t *const *inputs, int tokens) {
    int doublings = VNNI ? 0 : choices->doublings;
    for (int t = 0; t < tokens; t++) {
        const uint16_t *peaks = ((const struct wide_input *)inputs[t])->run_peaks + choices->first_peak;
        while (doublings && peaks[doublings - 1] > choices->max_peak) doublings--;
    }
    return choices->kernels[doublings][tokens - 1];
}

/* The tokens from `first` on, through every tile. */
static void KERNEL(gemm_quantised)(const struct matmul *p, int first, int tokens) {
    const enum weight_type type = p->matrix.type;
    const struct run_choices choices = run_choices(type);
    const int64_t bytes = layout_panel_bytes(type, INPUT_BLOCK), panels = TILE_ROWS / PANEL_ROWS;
    const int64_t input_step = input_block_bytes(type);
    const uint8_t *rows[BATCH_TOKENS];
    for (int t = 0; t < tokens; t++) rows[t] = matmul_input(p, first + t);
    struct prefetch_cursor cursor = cursor_start(p, type, panels * layout_panel_bytes(type, p->matrix.cols));
    struct operands from = {.lines = ceil_div(panels * bytes, ceil_div(tokens, TILE_TOKENS) * 8 * LINE_BYTES)};
    struct unpacked_block block;
    vfloat out[BATCH_TOKENS][TILE_VECTORS];
    for (int64_t row = 0; row < p->rows; row += TILE_ROWS) {
        memset(out, 0, tokens * sizeof out[0]);
        struct lanes lanes[TILE_VECTORS];
        tile_all_lanes(p, type, row, lanes);
        for (int64_t b = 0; b * INPUT_BLOCK < p->matrix.cols; b++) {
            const bool last = (b + 1) * INPUT_BLOCK >= p->matrix.cols;
            from.groups = block_groups(type, p->matrix.cols, b);
            for (int v = 0; v < TILE_VECTORS; v++)
                type_kernels[type].unpack(lanes_after(lanes[v], b * bytes), from.groups, v, &block);
            from.ahead = cursor_take(&cursor, panels * groups_bytes(type, bytes, from.groups));
            for (int t = 0; t < tokens; t += TILE_TOKENS, from.ahead += 8 * from.lines * LINE_BYTES) {
                int count = (int)min64(TILE_TOKENS, tokens - t);
                for (int i = 0; i < count; i++) from.inputs[i] = rows[t + i] + b * input_step;
                for (int i = 0; last && i < count; i++) tile_prefetch_output(p, first + t + i, row);
                choose_kernel(&choices, from.inputs, count)(&block, &from, out + t);
            }
        }
        for (int t = 0; t < tokens; t++) tile_store(p, first + t, row, out[t], TILE_VECTORS);
    }
}

static void KERNEL(matmul_quantised)(const struct matmul *p) {
    if (p->tokens <= DIRECT_TOKENS && type_kernels[p->matrix.type].direct[p->tokens - 1]) {
        type_kernels[p->matrix.type].direct[p->tokens - 1](p);
        return;
    }
    int batch = batch_tokens(p, TILE_TOKENS, BATCH_TOKENS);
    for (int t = 0; t < p->tokens; t += batch) KERNEL(gemm_quantised)(p, t, (int)min64(batch, p->tokens - t));
}

static int64_t KERNEL(burst_bytes)(void) {
    static const uint8_t inputs[16] = {1, 2, 3, 4};
    vsum sums[BURST_CHAINS] = {0};
    vuint levels = {0};
    for (int round = 0; round < BURST_ROUNDS; round++) {
        UNROLLED
        for (int i = 0; i < BURST_CHAINS; i++) {
            KEEP(levels);
            sums[i] = dot_bytes(sums[i], levels, inputs, 0);
            KEEP(sums[i]);
        }
    }
    return (int64_t)BURST_ROUNDS * BURST_CHAINS * LANES * 4;
}

static inline void install_quantised(struct cpu_kernels *table) {
    table->burst[INPUT_NARROW] = table->burst[INPUT_WIDE] = KERNEL(burst_bytes);
    table->matmul[INPUT_NARROW] = table->matmul[INPUT_WIDE] = KERNEL(matmul_quantised);
}
