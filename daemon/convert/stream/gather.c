/* From views to reads, and from what was read to floats. */
#include "daemon/convert/stream/gather.h"

#include <inttypes.h>

#include "daemon/checkpoint/scales.h"
#include "kernels/arithmetic.h"
#include "kernels/formats/floats.h"

enum {
    TILE_ROWS = 16, /* of the file, transposed together, so that each write fills a line of the cache */
    SHORT_GAP = 64, /* reading past so much costs less than another request */
};

/* Some rows of one view, and the rectangle of its file's matrix that is read for them. */
struct patch {
    const struct view *view;
    int64_t row, rows; /* in the view */
    int64_t at;        /* of its first value, among the gather's */
    int64_t file_row, file_rows, file_col, file_cols;
    int64_t data, stride, scales; /* in the batch's buffer */
};

static bool has_nibbles(const struct view *view) {
    return view->scales.type != SCALE_NONE && view->type != TYPE_FP8;
}

static int64_t grid_row(const struct view *view, int64_t file_row) {
    return (view->scales.first_row + file_row) / view->scales.block_rows;
}

static int64_t grid_row_bytes(const struct view *view) {
    return ceil_div(view->width, view->scales.block_cols) * scale_bytes(view->scales.type);
}

static void find_rectangle(struct patch *patch) {
    const struct view *view = patch->view;
    struct view part = view->paired ? *view : view_rows(*view, patch->row, patch->rows);
    if (part.transposed) part = view_transposed(part);
    int64_t unit = has_nibbles(view) ? NIBBLE_BLOCK : 1;
    patch->file_row = part.first_row;
    patch->file_rows = (part.rows - 1) * part.row_step + 1;
    patch->file_col = part.first_col / unit * unit;
    patch->file_cols = round_up(part.first_col + (part.cols - 1) * part.col_step + 1, unit) - patch->file_col;
}

/* One read if most of each row is wanted, and otherwise one for each row. */
static void add_reads(struct patch *patch, struct read_batch *batch) {
    const struct view *view = patch->view;
    int64_t whole = view_file_bytes(view, view->width), slice = view_file_bytes(view, patch->file_cols);
    int64_t offset = view->offset + patch->file_row * whole + view_file_bytes(view, patch->file_col);
    bool together = whole - slice <= max64(slice, SHORT_GAP);
    patch->stride = together ? whole : slice;
    patch->data = batch_add(batch, view->file, offset, together ? (patch->file_rows - 1) * whole + slice : slice);
    for (int64_t row = 1; !together && row < patch->file_rows; row++)
        batch_add(batch, view->file, offset + row * whole, slice);
    if (view->scales.type == SCALE_NONE) return;
    int64_t first = grid_row(view, patch->file_row), last = grid_row(view, patch->file_row + patch->file_rows - 1);
    patch->scales = batch_add(batch, view->scales.file, view->scales.offset + first * grid_row_bytes(view),
                              (last + 1 - first) * grid_row_bytes(view));
}

void gather_plan(struct gather *gather, const struct output *output, const struct segment *segment, int64_t first_value,
                 int64_t count) {
    const struct view_stack *stack = &segment->stack;
    const struct view *views = output_views(output, segment);
    int64_t first = first_value / stack->cols, end = ceil_div(first_value + count, stack->cols);
    gather->first_row = first, gather->rows = end - first, gather->cols = stack->cols;
    gather->patches.size = 0;

    int64_t low = 0;
    for (int64_t high = stack->view_count; low < high;) {
        int64_t middle = (low + high) / 2;
        if (views[middle].at_row + views[middle].rows <= first)
            low = middle + 1;
        else
            high = middle;
    }
    for (int64_t i = low; i < stack->view_count && views[i].at_row < end; i++) {
        const struct view *view = &views[i];
        struct patch patch = {.view = view, .row = max64(first - view->at_row, 0)};
        patch.rows = min64(end - view->at_row, view->rows) - patch.row;
        patch.at = (view->at_row + patch.row - first) * stack->cols + i % stack->across * view->cols;
        find_rectangle(&patch);
        add_reads(&patch, &gather->batch);
        bytes_add(&gather->patches, &patch, sizeof patch);
    }
    gather->batch.parts.failed |= gather->patches.failed;
}

/* The file's row for a row of a view that is not transposed. */
static int64_t file_row_of(const struct view *view, int64_t row) {
    return view->first_row + (view->paired ? row / 2 + row % 2 * (view->rows / 2) : row) * view->row_step;
}

static const uint8_t *levels_of(const struct patch *patch, const uint8_t *buffer, int64_t file_row) {
    return buffer + patch->data + (file_row - patch->file_row) * patch->stride;
}

static const uint8_t *scales_of(const struct patch *patch, const uint8_t *buffer, int64_t file_row) {
    const struct view *view = patch->view;
    return buffer + patch->scales + (grid_row(view, file_row) - grid_row(view, patch->file_row)) * grid_row_bytes(view);
}

/* Writes patch->file_cols values. */
static void decode_slice(const struct patch *patch, const uint8_t *buffer, int64_t file_row, float *out) {
    const struct view *view = patch->view;
    const uint8_t *levels = levels_of(patch, buffer, file_row);
    if (view->scales.type == SCALE_NONE) {
        format_of(view->type)->decode(levels, out, patch->file_cols);
        return;
    }
    int64_t block = view->scales.block_cols, size = scale_bytes(view->scales.type);
    const uint8_t *scale = scales_of(patch, buffer, file_row) + patch->file_col / block * size;
    for (int64_t at = 0, next = block - patch->file_col % block; at < patch->file_cols; next += block, scale += size) {
        int64_t end = min64(next, patch->file_cols);
        if (view->type == TYPE_FP8) {
            decode_e4m3(levels + at, scale_value(view->scales.type, scale), out + at, end - at);
            at = end;
        }
        for (uint8_t joined[MAX_NIBBLE_BLOCK_BYTES]; at < end; at += NIBBLE_BLOCK) {
            join_nibble_block(scale, size, levels + at / 2, joined);
            format_of(view->type)->decode(joined, out + at, NIBBLE_BLOCK);
        }
    }
}

static void decode_upright(const struct patch *patch, const uint8_t *buffer, float *tile, float *out, int64_t stride) {
    const struct view *view = patch->view;
    if (view->scales.type == SCALE_NONE && !view->paired && view->row_step == 1 && view->cols == view->width &&
        view->cols == stride) {
        format_of(view->type)->decode(buffer + patch->data, out, patch->rows * stride);
        return;
    }
    bool exact = patch->file_cols == view->cols;
    for (int64_t row = patch->row; row < patch->row + patch->rows; row++, out += stride) {
        decode_slice(patch, buffer, file_row_of(view, row), exact ? out : tile);
        for (int64_t col = 0; !exact && col < view->cols; col++)
            out[col] = tile[view->first_col - patch->file_col + col * view->col_step];
    }
}

static void decode_transposed(const struct patch *patch, const uint8_t *buffer, float *tile, float *out,
                              int64_t stride) {
    const struct view *view = patch->view;
    int64_t pitch = patch->file_cols | TILE_ROWS; /* no power of two, whose rows would share a set of the cache */
    for (int64_t col = 0; col < view->cols; col += TILE_ROWS) {
        int64_t count = min64(TILE_ROWS, view->cols - col);
        for (int64_t i = 0; i < count; i++)
            decode_slice(patch, buffer, view->first_row + (col + i) * view->row_step, tile + i * pitch);
        for (int64_t row = 0; row < patch->rows; row++) {
            const float *from = tile + view->first_col + (patch->row + row) * view->col_step - patch->file_col;
            for (int64_t i = 0; i < count; i++) out[row * stride + col + i] = from[i * pitch];
        }
    }
}

static bool refuse(const struct checkpoint *checkpoint, const struct view *view, const char *what,
                   struct error *error) {
    const char *name = "?";
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        if (tensor->file == view->file && view->offset >= tensor->offset &&
            view->offset < tensor->offset + tensor->bytes)
            name = tensor->name;
    }
    return fail(
        error, "%s: the tensor %s%s holds %s; compare the file's checksum with the publisher's, and download it again",
        checkpoint->files[view->file].path, name, view->scales.type == SCALE_NONE ? "" : ", or its scale,", what);
}

bool gather_decode(const struct gather *gather, const struct checkpoint *checkpoint, float *values, struct bytes *spare,
                   struct error *error) {
    const struct patch *patches = BYTES_ITEMS(gather->patches, struct patch);
    const struct patch *end = patches + BYTES_COUNT(gather->patches, struct patch);
    for (const struct patch *patch = patches; patch < end; patch++) {
        bool transposed = patch->view->transposed;
        float *tile =
            bytes_scratch(spare, (transposed ? TILE_ROWS : 1) * (patch->file_cols + TILE_ROWS) * (int64_t)sizeof *tile);
        if (!tile) return fail_memory(error);
        (transposed ? decode_transposed : decode_upright)(patch, gather->batch.buffer.data, tile, values + patch->at,
                                                          gather->cols);
        change_values(patch->view->change, values + patch->at, patch->rows);
    }
    if (all_are_finite(values, gather->rows * gather->cols)) return true;
    for (const struct patch *patch = patches; patch < end; patch++)
        for (int64_t i = 0, cols = patch->view->cols; i < patch->rows * cols; i++) {
            float value = values[patch->at + i / cols * gather->cols + i % cols];
            if (!isfinite(value)) return refuse(checkpoint, patch->view, isnan(value) ? "NaN" : "infinity", error);
        }
    return true;
}

bool gather_join(const struct gather *gather, const struct checkpoint *checkpoint, uint8_t *blocks,
                 struct error *error) {
    const uint8_t *buffer = gather->batch.buffer.data;
    for (int64_t i = 0; i < BYTES_COUNT(gather->patches, struct patch); i++) {
        const struct patch *patch = &BYTES_ITEMS(gather->patches, struct patch)[i];
        const struct view *view = patch->view;
        int64_t size = scale_bytes(view->scales.type);
        for (int64_t row = patch->row; row < patch->row + patch->rows; row++) {
            const uint8_t *levels = levels_of(patch, buffer, file_row_of(view, row));
            const uint8_t *scales = scales_of(patch, buffer, file_row_of(view, row));
            for (int64_t col = 0; col < view->cols; col += NIBBLE_BLOCK, blocks += size + NIBBLE_BLOCK / 2) {
                join_nibble_block(scales + col / view->scales.block_cols * size, size, levels + col / 2, blocks);
                float scale = scale_value(view->scales.type, blocks);
                if (!isfinite(scale)) return refuse(checkpoint, view, "NaN or infinity", error);
                if (view->scales.type == SCALE_BF16) store_u16(blocks, float_to_half(scale));
            }
        }
    }
    return true;
}

void gather_free(struct gather *gather) {
    batch_free(&gather->batch);
    bytes_free(&gather->patches);
}
