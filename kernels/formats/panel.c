/* Repacking rows of blocks into panels, and reading a row back. */
#include "kernels/formats/panel.h"

#include <string.h>

#include "kernels/arithmetic.h"
#include "kernels/formats/layout.h"

enum { LARGEST_BLOCK_BYTES = 256 };

int64_t panel_bytes(enum weight_type type, int64_t cols) {
    return layout_panel_bytes(type, cols);
}

int64_t matrix_bytes(enum weight_type type, int64_t rows, int64_t cols) {
    return ceil_div(rows, PANEL_ROWS) * panel_bytes(type, cols);
}

/* Where the parts of a block lie in the file. */
struct file_block {
    int64_t words, bytes, words_at, half_at;
    bool half, spread_fifths;
};

static struct file_block file_block(enum weight_type type) {
    int64_t words = layout_words(type);
    bool half = layout_has_half(type), half_last = type == TYPE_Q6_K;
    return (struct file_block){.words = words,
                               .bytes = 4 * words + (half ? 2 : 0),
                               .words_at = half && !half_last ? 2 : 0,
                               .half_at = half_last ? 4 * words : 0,
                               .half = half,
                               .spread_fifths = type == TYPE_Q5_0};
}

/* Exchanges the bits under `mask` with those `distance` above them. */
static uint32_t swap_bits(uint32_t bits, uint32_t mask, int distance) {
    uint32_t differing = (bits ^ bits >> distance) & mask;
    return bits ^ differing ^ differing << distance;
}

/* Moving bit 4s + b to bit 8b + s rotates the five bits of its index, which four exchanges of two of them do. */
static const struct {
    uint32_t mask;
    int distance;
} fifth_swaps[4] = {{0x0A0A0A0A, 3}, {0x00CC00CC, 6}, {0x0000F0F0, 12}, {0x0000FF00, 8}};

static void permute_fifths(uint8_t *word, bool inverse) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        int swap = inverse ? 3 - i : i;
        bits = swap_bits(bits, fifth_swaps[swap].mask, fifth_swaps[swap].distance);
    }
    memcpy(word, &bits, sizeof bits);
}

typedef uint32_t quad __attribute__((vector_size(16), aligned(1), may_alias));

/* Four words of four rows, to four lines. */
static void transpose_quads(const uint8_t *from, int64_t stride, uint8_t *to) {
    quad a = *(const quad *)from, b = *(const quad *)(from + stride);
    quad c = *(const quad *)(from + 2 * stride), d = *(const quad *)(from + 3 * stride);
    quad ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5), ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    quad cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5), cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
    quad *lines = (quad *)to;
    lines[0] = __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5);
    lines[4] = __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7);
    lines[8] = __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5);
    lines[12] = __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7);
}

static void interleave_words(const uint8_t *from, int64_t stride, int64_t rows, int64_t words, uint8_t *lines) {
    int64_t w = 0;
    for (; rows == PANEL_ROWS && w + 4 <= words; w += 4)
        for (int64_t r = 0; r < PANEL_ROWS; r += 4)
            transpose_quads(from + r * stride + 4 * w, stride, lines + w * LINE_BYTES + 4 * r);
    for (; w < words; w++)
        for (int64_t r = 0; r < rows; r++) memcpy(lines + w * LINE_BYTES + 4 * r, from + r * stride + 4 * w, 4);
}

static void repack_panel(enum weight_type type, const uint8_t *source, int64_t stride, int64_t rows, int64_t cols,
                         uint8_t *panel) {
    struct file_block file = file_block(type);
    int64_t blocks = cols / layout_values(type), block_bytes = layout_block_bytes(type);
    bool odd = cols % layout_values(type) != 0;
    if (rows < PANEL_ROWS || odd) memset(panel, 0, panel_bytes(type, cols));
    if (!file.half) {
        interleave_words(source, stride, rows, blocks * file.words, panel);
        for (int64_t r = 0; odd && r < rows; r++)
            memcpy(panel + blocks * LINE_BYTES + 4 * r, source + r * stride + 4 * blocks, 2);
        return;
    }
    for (int64_t b = 0; b < blocks; b++, source += file.bytes, panel += block_bytes) {
        interleave_words(source + file.words_at, stride, rows, file.words, panel);
        uint8_t *halves = panel + file.words * LINE_BYTES;
        for (int64_t r = 0; r < rows; r++) memcpy(halves + 2 * r, source + r * stride + file.half_at, 2);
        for (int64_t r = 0; file.spread_fifths && r < rows; r++) permute_fifths(panel + 4 * r, false);
    }
}

void panel_repack(enum weight_type type, const void *source, int64_t row_stride, int64_t rows, int64_t cols,
                  void *panels) {
    for (int64_t row = 0; row < rows; row += PANEL_ROWS)
        repack_panel(type, (const uint8_t *)source + row * row_stride, row_stride, min64(PANEL_ROWS, rows - row), cols,
                     (uint8_t *)panels + matrix_bytes(type, row, cols));
}

void matrix_decode_row(const struct matrix *matrix, int64_t row, float *values) {
    enum weight_type type = matrix->type;
    struct file_block file = file_block(type);
    const struct format *format = format_of(type);
    int64_t r = row % PANEL_ROWS, block_values = layout_values(type), block_bytes = layout_block_bytes(type);
    const uint8_t *lines = (const uint8_t *)matrix->panels + matrix_bytes(type, row - r, matrix->cols);
    for (int64_t col = 0; col < matrix->cols; col += block_values, lines += block_bytes) {
        uint8_t block[LARGEST_BLOCK_BYTES];
        for (int64_t w = 0; w < file.words; w++)
            memcpy(block + file.words_at + 4 * w, lines + w * LINE_BYTES + 4 * r, 4);
        if (file.half) memcpy(block + file.half_at, lines + file.words * LINE_BYTES + 2 * r, 2);
        if (file.spread_fifths) permute_fifths(block + file.words_at, true);
        format->decode(block, values + col, min64(block_values, matrix->cols - col));
    }
}
