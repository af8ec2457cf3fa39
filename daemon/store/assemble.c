/* From a band's bytes as the file has them to plain rows of blocks. */
#include "daemon/store/assemble.h"

#include <string.h>

#include "daemon/checkpoint/scales.h"

static const struct source *source_of(const struct band_data *data) {
    return &data->band->weight->sources[data->band->matrix];
}

static int64_t file_cols(const struct band_data *data) {
    const struct weight *weight = data->band->weight;
    return source_of(data)->transposed ? weight->rows : weight->cols;
}

/* The row of the grid that has the scales for a row of the band, as the file has it. */
static int64_t grid_row(const struct band_data *data, int64_t row) {
    const struct source *source = source_of(data);
    int64_t own = (data->band->first_row + row) * source_step(source) + source->second;
    return (source->scales.first_row + own) / source->scales.block_rows;
}

static int64_t grid_row_bytes(const struct band_data *data) {
    const struct scale_grid *grid = &source_of(data)->scales;
    return ceil_div(file_cols(data), grid->block_cols) * scale_bytes(grid->type);
}

struct file_range assemble_scale_range(const struct band *band) {
    const struct band_data data = {.band = band};
    const struct source *source = source_of(&data);
    if (source->scales.type == SCALE_NONE) return (struct file_range){0};
    int64_t first = grid_row(&data, 0),
            last = grid_row(&data, (source->transposed ? band->weight->cols : band->rows) - 1);
    return (struct file_range){source->scales.file, source->scales.offset + first * grid_row_bytes(&data),
                               (last + 1 - first) * grid_row_bytes(&data)};
}

bool assemble_check(const struct checkpoint *checkpoint, const struct band_data *data, struct error *error) {
    const struct band *band = data->band;
    const struct source *source = source_of(data);
    if (source->scales.type != SCALE_NONE && source->type == TYPE_FP8 &&
        (memchr(data->bytes, 0x7F, band->bytes) || memchr(data->bytes, 0xFF, band->bytes)))
        return fail(error, "%s: the tensor %s holds NaN; download the file again", checkpoint->files[band->file].path,
                    band->weight->name);
    return true;
}

bool assemble_prepare(const struct checkpoint *checkpoint, const struct band_data *data, struct error *error) {
    struct file_range scales = assemble_scale_range(data->band);
    return assemble_check(checkpoint, data, error) &&
           (!scales.bytes ||
            checkpoint_read(checkpoint, scales.file, scales.offset, data->scales, scales.bytes, error));
}

static void join_fp8(const struct scale_grid *grid, const uint8_t *levels, const uint8_t *scales, int64_t col,
                     int64_t end, uint8_t *out) {
    for (; col < end; col += FP8_BLOCK, out += sizeof(struct fp8_block)) {
        struct fp8_block block = {0};
        memcpy(block.values, levels + col, min64(FP8_BLOCK, end - col));
        for (int64_t g = 0; g < FP8_BLOCK / FP8_GROUP && col + g * FP8_GROUP < end; g++) {
            uint32_t index = (uint32_t)(col + g * FP8_GROUP) / (uint32_t)grid->block_cols;
            block.scales[g] = scale_value(grid->type, scales + index * scale_bytes(grid->type));
        }
        memcpy(out, &block, sizeof block);
    }
}

static void join_nibbles(const struct scale_grid *grid, const uint8_t *levels, const uint8_t *scales, int64_t col,
                         int64_t end, uint8_t *out) {
    for (int64_t size = scale_bytes(grid->type); col < end; col += NIBBLE_BLOCK, out += size + NIBBLE_BLOCK / 2)
        join_nibble_block(scales + (uint32_t)col / (uint32_t)grid->block_cols * size, size, levels + col / 2, out);
}

static struct block_rows file_rows(const struct band_data *data, struct window w, uint8_t *buffer) {
    const struct source *source = source_of(data);
    int64_t stride = source_step(source) * source_row_bytes(source, file_cols(data));
    if (source->scales.type == SCALE_NONE)
        return (struct block_rows){data->bytes + w.first_row * stride + format_row_bytes(source->type, w.first_col),
                                   stride};
    struct block_rows joined = {buffer, format_row_bytes(source->type, w.cols)};
    for (int64_t row = w.first_row; row < w.first_row + w.rows; row++, buffer += joined.stride)
        (source->type == TYPE_FP8 ? join_fp8 : join_nibbles)(&source->scales, data->bytes + row * stride,
                                                             data->scales + (grid_row(data, row) - grid_row(data, 0)) *
                                                                                grid_row_bytes(data),
                                                             w.first_col, w.first_col + w.cols, buffer);
    return joined;
}

static inline void gather(const uint8_t *from, int64_t col_stride, int64_t row_stride, struct window w, int64_t size,
                          uint8_t *to) {
    for (int64_t col = 0; col < w.cols; col++)
        for (int64_t row = 0; row < w.rows; row++)
            memcpy(to + (row * w.cols + col) * size, from + col * col_stride + row * row_stride, size);
}

struct block_rows assemble_rows(const struct band_data *data, struct window w, uint8_t *buffer) {
    const struct source *source = source_of(data);
    if (!source->transposed) return file_rows(data, w, buffer);
    int64_t size = format_of(source->type)->block_bytes, row_stride = source_step(source) * size;
    int64_t col_stride = data->band->weight->rows * row_stride;
    const uint8_t *from = data->bytes + w.first_col * col_stride + w.first_row * row_stride + source->second * size;
    if (size == 2)
        gather(from, col_stride, row_stride, w, 2, buffer);
    else
        gather(from, col_stride, row_stride, w, 4, buffer);
    return (struct block_rows){buffer, w.cols * size};
}

const uint8_t *assemble_file_row(const struct band_data *data, int64_t row, uint8_t *buffer) {
    return file_rows(data, (struct window){row, 1, 0, file_cols(data)}, buffer).bytes;
}
