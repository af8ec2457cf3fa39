/* Seeded noise for tests of kernels: numbers, and matrices of every weight type. */
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/arithmetic.h"
#include "kernels/formats/half.h"
#include "kernels/formats/layout.h"
#include "kernels/formats/panel.h"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline uint32_t noise_bits(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (uint32_t)(state >> 32);
}

static inline int noise_below(int64_t limit) {
    return (int)(noise_bits() % limit);
}

/* From -1 to 1. */
static inline float noise_float(void) {
    return (float)(int32_t)noise_bits() * 0x1p-31F;
}

/* Exactly this large, so that a sanitizer sees a kernel pass the end. */
static inline void *aligned_bytes(int64_t bytes) {
    void *memory = NULL;
    if (posix_memalign(&memory, PANEL_ALIGNMENT, max64(bytes, 1))) abort();
    return memset(memory, 0, bytes);
}

static inline float *noise_floats(int64_t count, float size) {
    float *values = aligned_bytes(4 * count);
    for (int64_t i = 0; i < count; i++) values[i] = size * noise_float();
    return values;
}

static inline uint16_t *noise_halves(int64_t count) {
    uint16_t *values = aligned_bytes(2 * count);
    for (int64_t i = 0; i < count; i++) values[i] = float_to_half(noise_float());
    return values;
}

static inline int32_t *noise_order(int count) {
    int32_t *order = aligned_bytes(4L * count);
    for (int i = 0; i < count; i++) {
        int other = noise_below(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

/* Rows as a file has them. With `fill`, every byte of a quantised block but its scales has that value. */
static inline uint8_t *noise_rows(enum weight_type type, int64_t rows, int64_t cols, int fill) {
    const struct format *format = format_of(type);
    int64_t bytes = rows * format_row_bytes(type, cols);
    uint8_t *file = aligned_bytes(bytes);
    for (uint8_t *block = file; block < file + bytes; block += format->block_bytes) {
        if (layout_is_float(type)) {
            format->encode(&(float){noise_float()}, block, 1);
            continue;
        }
        for (int i = 0; i < format->block_bytes; i++) block[i] = (uint8_t)(fill ? (uint32_t)fill : noise_bits());
        uint16_t scales[2] = {float_to_half(noise_float() / 256), float_to_half(noise_float() / 256)};
        memcpy(type == TYPE_Q6_K ? block + format->block_bytes - 2 : block, scales, layout_has_half(type) ? 2 : 4);
    }
    return file;
}

/* Free its panels. */
static inline struct matrix noise_matrix(enum weight_type type, int64_t rows, int64_t cols, int fill) {
    uint8_t *file = noise_rows(type, rows, cols, fill);
    void *panels = aligned_bytes(matrix_bytes(type, rows, cols));
    panel_repack(type, file, format_row_bytes(type, cols), rows, cols, panels);
    free(file);
    return (struct matrix){panels, type, rows, cols};
}

/* for (FOR_EACH_TYPE(type)) goes through every type that has kernels. */
static inline enum weight_type type_from(uint32_t id) {
    while (id < TYPE_ID_LIMIT && !format_of(id)) id++;
    return (enum weight_type)id;
}

#define FOR_EACH_TYPE(type)                                                                                            \
    enum weight_type type = type_from(0);                                                                              \
    (type) < TYPE_ID_LIMIT;                                                                                            \
    (type) = type_from((type) + 1)
