/* Products of quantised weights and 8-bit inputs.
 *
 * One or two tokens read a panel straight from memory. More unpack a tile's next 256 inputs into L1 once, and run
 * through them TILE_TOKENS at a time. */
#pragma once

#include "kernels/cpu/vector/unpack.h"

enum { TILE_TOKENS = LANES == 16 ? 6 : 4, DIRECT_TOKENS = 2, BATCH_TOKENS = 96, DIRECT_PREFETCH_BYTES = 4096 };

/* 256 inputs of a tile. */
struct block {
    struct scales scales[TILE_VECTORS];
    vuint levels[8 * GROUP_STEPS][TILE_VECTORS]; /* unless direct */
};

/* All of these are constants where a kernel is compiled. */
struct shape {
    enum weight_type type;
    int tokens, vectors;
    bool direct;
};

/* The steps that are summed before they are scaled. Without VNNI the sums have 16 bits. */
INLINE int run_steps(enum weight_type type) {
    if (VNNI) return scale_steps(type);
    return type == TYPE_Q6_K ? 2 : type == TYPE_Q5_K || type == TYPE_Q5_0 ? 4 : 8;
}

/* Without VNNI, 8-bit levels would saturate, so each nibble is multiplied on its own. */
INLINE int planes(enum weight_type type) {
    return !VNNI && type == TYPE_Q8_0 ? 2 : 1;
}

INLINE vint dot_step(vint sum, vuint levels, vuint inputs) {
#if VNNI
    sum = (vint)X86(dpbusd_epi32)((x86_ints)sum, (x86_ints)levels, (x86_ints)inputs);
#else
    sum = (vint)((vshort)sum + multiply_bytes(levels, inputs));
#endif
    PIN(sum);
    return sum;
}

typedef vint tile_sums[TILE_TOKENS][TILE_VECTORS];

#define EACH_SUM(shape)                                                                                                \
    UNROLLED for (int t = 0; t < (shape).tokens; t++) UNROLLED for (int v = 0; v < (shape).vectors; v++)

INLINE void sum_run(struct shape shape, const struct block *block, const struct lanes *lanes,
                    const uint8_t *const *inputs, int64_t group, int first_step, int plane, tile_sums sums) {
    EACH_SUM(shape) sums[t][v] = (vint){0};
    UNROLLED
    for (int i = 0; i < run_steps(shape.type); i++) {
        int step = first_step + i;
        vuint levels[TILE_VECTORS];
        UNROLLED
        for (int v = 0; v < shape.vectors; v++) {
            levels[v] = shape.direct ? unpack_step(shape.type, lanes[v], group, step)
                                     : block->levels[group * GROUP_STEPS + step][v];
            if (planes(shape.type) > 1) levels[v] = levels[v] >> (4 * plane) & BYTES(15);
        }
        EACH_SUM(shape)
        sums[t][v] = dot_step(sums[t][v], levels[v], splat_word(inputs[t] + group * GROUP_VALUES + (int64_t)4 * step));
    }
}

/* `totals` are floats with VNNI, and integers without. */
INLINE void add_wide_group(struct shape shape, const struct block *block, const struct lanes *lanes,
                           const uint8_t *const *inputs, int64_t group, tile_sums totals) {
    UNROLLED
    for (int step = 0; step < GROUP_STEPS; step += run_steps(shape.type)) {
        tile_sums sums;
        sum_run(shape, block, lanes, inputs, group, step, 0, sums);
        int64_t part = group * (GROUP_STEPS / scale_steps(shape.type)) + step / scale_steps(shape.type);
        EACH_SUM(shape) {
            vint scale = block->scales[v].of_part[part];
            totals[t][v] = VNNI ? (vint)((vfloat)totals[t][v] + to_floats(sums[t][v]) * (vfloat)scale)
                                : dot_shorts(totals[t][v], (vshort)sums[t][v], (vshort)scale);
            PIN(totals[t][v]);
        }
    }
}

INLINE void add_wide_block(struct shape shape, const struct block *block, const struct lanes *lanes,
                           const uint8_t *const *inputs, uintptr_t ahead, int64_t lines, vfloat (*out)[TILE_VECTORS]) {
    tile_sums totals;
    EACH_SUM(shape) totals[t][v] = (vint){0};
    if (shape.direct) {
        UNROLLED
        for (int64_t g = 0; g < 8; g++) {
            prefetch_lines(ahead + g * lines * LINE_BYTES, lines);
            add_wide_group(shape, block, lanes, inputs, g, totals);
        }
    } else {
#pragma GCC unroll 1
        for (int64_t g = 0; g < 8; g++) {
            prefetch_lines(ahead + g * lines * LINE_BYTES, lines);
            add_wide_group(shape, block, lanes, inputs, g, totals);
        }
    }
    EACH_SUM(shape) {
        const struct wide_input *input = (const struct wide_input *)inputs[t];
        const struct scales *scales = &block->scales[v];
        const int16_t *sums = shape.type == TYPE_Q6_K ? input->sums_of_16 : input->sums_of_32;
        vint offset = {0};
        const int pairs = shape.type == TYPE_Q6_K ? 8 : 4;
        UNROLLED
        for (int64_t i = 0; i < pairs; i++)
            offset = dot_shorts(offset, scales->offsets[i], (vshort)splat_word(sums + 2 * i));
        vfloat total = VNNI ? (vfloat)totals[t][v] : to_floats(totals[t][v]) * scales->block;
        out[t][v] += (total + to_floats(offset) * scales->offset_scale) * input->scale;
    }
}

/* With VNNI a group is one run. */
INLINE vint add_run(vint dot, vint sums, int plane) {
    return VNNI ? sums : dot_shorts(dot, (vshort)sums, (vshort){0} + (int16_t)(plane ? 16 : 1));
}

INLINE void add_narrow_block(struct shape shape, const struct block *block, const struct lanes *lanes,
                             const uint8_t *const *inputs, int groups, uintptr_t ahead, int64_t lines,
                             vfloat (*out)[TILE_VECTORS]) {
    vfloat totals[TILE_TOKENS][TILE_VECTORS];
    EACH_SUM(shape) totals[t][v] = out[t][v];
#pragma GCC unroll 1
    for (int64_t g = 0; g < groups; g++) {
        prefetch_lines(ahead + g * lines * LINE_BYTES, lines);
        tile_sums dots, sums;
        EACH_SUM(shape) dots[t][v] = (vint){0};
        UNROLLED
        for (int plane = 0; plane < planes(shape.type); plane++) {
            UNROLLED
            for (int step = 0; step < GROUP_STEPS; step += run_steps(shape.type)) {
                sum_run(shape, block, lanes, inputs, g, step, plane, sums);
                EACH_SUM(shape) dots[t][v] = add_run(dots[t][v], sums[t][v], plane);
            }
        }
        EACH_SUM(shape) {
            const struct narrow_input *input = (const struct narrow_input *)inputs[t];
            vfloat centred =
                to_floats(dots[t][v]) * input->scales[g] - input->sums[g] * (float)layout_centre(shape.type);
            totals[t][v] += centred * (vfloat)block->scales[v].of_part[g];
        }
    }
    EACH_SUM(shape) out[t][v] = totals[t][v];
}

/* Adds 256 inputs' products for the tokens whose rows start at `rows`, and prefetches `lines` with each group. */
INLINE void add_block(struct shape shape, const struct block *block, const struct lanes *lanes,
                      const uint8_t *const *rows, int64_t index, int groups, uintptr_t ahead, int64_t lines,
                      vfloat (*out)[TILE_VECTORS]) {
    const uint8_t *inputs[TILE_TOKENS];
    UNROLLED
    for (int t = 0; t < shape.tokens; t++) inputs[t] = rows[t] + index * sizeof(struct wide_input);
    if (layout_is_wide(shape.type))
        add_wide_block(shape, block, lanes, inputs, ahead, lines, out);
    else
        add_narrow_block(shape, block, lanes, inputs, groups, ahead, lines, out);
}

INLINE int block_groups(enum weight_type type, int64_t cols, int64_t index) {
    return layout_is_wide(type) ? 8 : (int)min64(8, cols / GROUP_VALUES - 8 * index);
}

INLINE void multiply_direct(const struct product *p, enum weight_type type, int tokens) {
    const struct shape shape = {type, tokens, PANEL_VECTORS, true};
    const int64_t bytes = layout_panel_bytes(type, INPUT_BLOCK), lines = ceil_div(bytes, (int64_t)8 * LINE_BYTES);
    const uint8_t *rows[DIRECT_TOKENS] = {product_input(p, 0), product_input(p, tokens - 1)};
    struct cursor cursor = cursor_start(p, type, DIRECT_PREFETCH_BYTES);
    for (int64_t row = 0; row < p->rows; row += PANEL_ROWS) {
        vfloat out[DIRECT_TOKENS][TILE_VECTORS] = {0};
        const uint8_t *panel = panel_at(p, type, row);
        for (int64_t b = 0; b * INPUT_BLOCK < p->matrix.cols; b++, panel += bytes) {
            struct block block;
            struct lanes lanes[TILE_VECTORS] = {{panel, 0}, {panel, LANES}};
            int groups = block_groups(type, p->matrix.cols, b);
            UNROLLED
            for (int v = 0; v < PANEL_VECTORS; v++) unpack_scales(type, lanes[v], groups, &block.scales[v]);
            add_block(shape, &block, lanes, rows, b, groups, cursor_take(&cursor, bytes / 8 * groups), lines, out);
        }
        for (int t = 0; t < tokens; t++) tile_store(p, t, row, out[t], PANEL_VECTORS);
    }
}

INLINE void unpack_block(enum weight_type type, struct lanes lanes, int groups, int v, struct block *block) {
    unpack_scales(type, lanes, groups, &block->scales[v]);
    UNROLLED
    for (int64_t g = 0; g < 8; g++) {
        if (g == groups) break;
        UNROLLED
        for (int s = 0; s < GROUP_STEPS; s++) block->levels[g * GROUP_STEPS + s][v] = unpack_step(type, lanes, g, s);
    }
}

/* The tokens from `first` on, through every tile. */
INLINE void multiply_batch(const struct product *p, enum weight_type type, int first, int tokens) {
    const int64_t bytes = layout_panel_bytes(type, INPUT_BLOCK), panels = TILE_ROWS / PANEL_ROWS;
    const int64_t lines = ceil_div(panels * bytes, ceil_div(tokens, TILE_TOKENS) * 8 * LINE_BYTES);
    const uint8_t *rows[BATCH_TOKENS];
    for (int t = 0; t < tokens; t++) rows[t] = product_input(p, first + t);
    struct cursor cursor = cursor_start(p, type, panels * layout_panel_bytes(type, p->matrix.cols));
    struct block block;
    vfloat out[BATCH_TOKENS][TILE_VECTORS];
    for (int64_t row = 0; row < p->rows; row += TILE_ROWS) {
        memset(out, 0, tokens * sizeof out[0]);
        for (int64_t b = 0; b * INPUT_BLOCK < p->matrix.cols; b++) {
            int groups = block_groups(type, p->matrix.cols, b);
#pragma GCC unroll 1
            for (int v = 0; v < TILE_VECTORS; v++)
                unpack_block(type, lanes_after(tile_lanes(p, type, row, v), b * bytes), groups, v, &block);
            uintptr_t ahead = cursor_take(&cursor, panels * bytes / 8 * groups);
            for (int t = 0, count; t < tokens; t += count, ahead += 8 * lines * LINE_BYTES) {
                count = (int)min64(TILE_TOKENS, tokens - t);
                UNROLLED
                for (int n = 1; n <= TILE_TOKENS; n++)
                    if (count == n)
                        add_block((struct shape){type, n, TILE_VECTORS, false}, &block, NULL, rows + t, b, groups,
                                  ahead, lines, out + t);
            }
        }
        for (int t = 0; t < tokens; t++) tile_store(p, first + t, row, out[t], TILE_VECTORS);
    }
}

#define QUANTISED_KERNELS(name, type)                                                                                  \
    __attribute__((noinline)) static void KERNEL(multiply_##name##_direct)(const struct product *p) {                  \
        if (p->tokens == 1)                                                                                            \
            multiply_direct(p, type, 1);                                                                               \
        else                                                                                                           \
            multiply_direct(p, type, 2);                                                                               \
    }                                                                                                                  \
    __attribute__((noinline)) static void KERNEL(multiply_##name##_tiled)(const struct product *p) {                   \
        int batch = batch_tokens(p, TILE_TOKENS, BATCH_TOKENS);                                                        \
        for (int t = 0; t < p->tokens; t += batch) multiply_batch(p, type, t, (int)min64(batch, p->tokens - t));       \
    }

QUANTISED_KERNELS(q4_0, TYPE_Q4_0)
QUANTISED_KERNELS(q5_0, TYPE_Q5_0)
QUANTISED_KERNELS(q8_0, TYPE_Q8_0)
QUANTISED_KERNELS(q4_k, TYPE_Q4_K)
QUANTISED_KERNELS(q5_k, TYPE_Q5_K)
QUANTISED_KERNELS(q6_k, TYPE_Q6_K)

static void KERNEL(multiply_quantised)(const struct product *p) {
#define BOTH(name)                                                                                                     \
    { KERNEL(multiply_##name##_direct), KERNEL(multiply_##name##_tiled) }
    static void (*const kernels[TYPE_ID_LIMIT][2])(const struct product *) = {
        [TYPE_Q4_0] = BOTH(q4_0), [TYPE_Q5_0] = BOTH(q5_0), [TYPE_Q8_0] = BOTH(q8_0),
        [TYPE_Q4_K] = BOTH(q4_k), [TYPE_Q5_K] = BOTH(q5_k), [TYPE_Q6_K] = BOTH(q6_k),
    };
    kernels[p->matrix.type][p->tokens > DIRECT_TOKENS](p);
}

static void install_quantised(struct cpu_kernels *table) {
    table->multiply[INPUT_NARROW] = table->multiply[INPUT_WIDE] = KERNEL(multiply_quantised);
}
