/* From a band's bytes in the file to its place in one piece. */
#include "daemon/store/repack.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/arithmetic.h"
#include "kernels/formats/panel.h"

enum { LEAST_STAGED_BYTES = 1 << 20 };

static int64_t float_bytes(const struct schedule *schedule) {
    return (schedule->scratch_values + 1) * (int64_t)sizeof(float);
}

int64_t repacker_bytes(const struct schedule *schedule) {
    return 2 * float_bytes(schedule) + max64(float_bytes(schedule), LEAST_STAGED_BYTES);
}

bool repacker_init(struct repacker *repacker, const struct load *load, const struct schedule *schedule) {
    int64_t bytes = float_bytes(schedule), staged = max64(bytes, LEAST_STAGED_BYTES);
    *repacker = (struct repacker){load, malloc(bytes), malloc(bytes), malloc(staged), staged};
    return repacker->values && repacker->encoded && repacker->staged;
}

void repacker_free(struct repacker *repacker) {
    free(repacker->values);
    free(repacker->encoded);
    free(repacker->staged);
}

/* Leaves the whole matrix in `values`, as [rows, cols]. */
static void decode_transposed(const struct repacker *repacker, const struct weight *weight, enum weight_type type,
                              const uint8_t *bytes) {
    float *column = (float *)repacker->encoded;
    for (int64_t col = 0; col < weight->cols; col++) {
        format_of(type)->decode(bytes + col * format_row_bytes(type, weight->rows), column, weight->rows);
        for (int64_t row = 0; row < weight->rows; row++) repacker->values[row * weight->cols + col] = column[row];
    }
}

/* Writes the piece's columns of `rows` rows, from row `first` of the band, as panels. */
static void make_panels(const struct repacker *repacker, const struct band *band, const uint8_t *bytes,
                        const struct piece *piece, int64_t first, int64_t rows, uint8_t *panels) {
    const struct weight *weight = band->weight;
    const struct source *source = &weight->sources[band->matrix];
    enum weight_type type = weight->type;
    int64_t cols = weight->cols, stride = format_row_bytes(type, cols);
    int64_t skipped = format_row_bytes(type, piece->first_col);
    if (source->type == type && !source->transposed) {
        panel_repack(type, bytes + first * stride + skipped, stride, rows, piece->cols, panels);
        return;
    }
    for (int64_t done = 0; done < rows; done += PANEL_ROWS) {
        int64_t row = first + done, count = min64(PANEL_ROWS, rows - done);
        float *values = repacker->values + (source->transposed ? row * cols : 0);
        if (!source->transposed)
            format_of(source->type)->decode(bytes + row * format_row_bytes(source->type, cols), values, count * cols);
        format_of(type)->encode(values, repacker->encoded, count * cols);
        panel_repack(type, repacker->encoded + skipped, stride, count, piece->cols,
                     panels + matrix_bytes(type, done, piece->cols));
    }
}

/* Where to build `size` bytes that belong at `offset` in a piece. */
static uint8_t *begin_write(const struct repacker *repacker, const struct piece *piece, int64_t offset, int64_t size) {
    if (piece->device != DEVICE_HOST) return repacker->staged;
    struct store *store = repacker->load->store;
    store_populate(store, piece->offset + offset, size);
    return (uint8_t *)store->base + piece->offset + offset;
}

static bool end_write(const struct repacker *repacker, const struct piece *piece, int64_t offset, int64_t size,
                      struct error *error) {
    const struct load *load = repacker->load;
    return piece->device == DEVICE_HOST ||
           load->upload(load->context, piece->device, piece->offset + offset, repacker->staged, size, error);
}

bool repack_band(const struct repacker *repacker, const struct band *band, const uint8_t *bytes,
                 const struct piece *piece, struct error *error) {
    const struct weight *weight = band->weight;
    const struct source *source = &weight->sources[band->matrix];
    int64_t first = max64(band->first_row, piece->first_row);
    int64_t end = min64(band->first_row + band->rows, piece->first_row + piece->rows);
    if (first >= end || piece->cols == 0) return true;
    if (weight->vector) {
        int64_t size = weight->cols * (int64_t)sizeof(float);
        format_of(source->type)->decode(bytes, (float *)begin_write(repacker, piece, 0, size), weight->cols);
        return end_write(repacker, piece, 0, size, error);
    }
    if (source->transposed) decode_transposed(repacker, weight, source->type, bytes);
    int64_t step = repacker->staged_bytes / panel_bytes(weight->type, piece->cols) * PANEL_ROWS;
    for (int64_t row = first; row < end; row += step) {
        int64_t rows = min64(step, end - row), size = matrix_bytes(weight->type, rows, piece->cols);
        int64_t offset = matrix_bytes(weight->type, row - piece->first_row, piece->cols);
        make_panels(repacker, band, bytes, piece, row - band->first_row, rows,
                    begin_write(repacker, piece, offset, size));
        if (!end_write(repacker, piece, offset, size, error)) return false;
    }
    return true;
}
