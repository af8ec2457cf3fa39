/* From a band's bytes in the file to its place in one piece. */
#include "daemon/store/repack.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/placement/piece_size.h"

enum { MIN_STAGED_BYTES = 1 << 20 };

/* With room for the last, partly used blocks of a panel of FP8. */
static int64_t float_bytes(const struct schedule *schedule) {
    return schedule->scratch_values * (int64_t)sizeof(float) + PANEL_ROWS * (int64_t)sizeof(struct fp8_block);
}

int64_t repacker_bytes(const struct schedule *schedule) {
    int64_t integers =
        schedule->side_bytes ? (int64_t)offsetof(struct integer_scratch, lines) + schedule->scratch_values : 0;
    return 2 * float_bytes(schedule) + max64(float_bytes(schedule), MIN_STAGED_BYTES) + schedule->side_bytes + integers;
}

bool repacker_init(struct repacker *repacker, const struct load *load, const struct schedule *schedule) {
    int64_t bytes = float_bytes(schedule), staged = max64(bytes, MIN_STAGED_BYTES);
    *repacker = (struct repacker){load,
                                  malloc(bytes),
                                  malloc(bytes),
                                  malloc(staged),
                                  staged,
                                  malloc(schedule->side_bytes + 1),
                                  malloc(sizeof *repacker->integers)};
    return repacker->values && repacker->encoded && repacker->staged && repacker->sides && repacker->integers;
}

void repacker_free(struct repacker *repacker) {
    free(repacker->values);
    free(repacker->encoded);
    free(repacker->staged);
    free(repacker->sides);
    free(repacker->integers);
}

/* For a weight that has no trailer to carry it. */
static void fold_global_scale(const struct band_data *data, float *values, int64_t count) {
    float factor = data->band->weight->scaled ? 1 : assemble_factor(data);
    for (int64_t i = 0; factor != 1 && i < count; i++) values[i] *= factor;
}

/* Leaves the whole matrix in `values`, as [rows, cols]. */
static void decode_transposed(const struct repacker *repacker, const struct band_data *data) {
    const struct weight *weight = data->band->weight;
    float *column = (float *)repacker->encoded;
    for (int64_t col = 0; col < weight->cols; col++) {
        assemble_floats(data, col, 1, repacker->staged, column);
        fold_global_scale(data, column, weight->rows);
        for (int64_t row = 0; row < weight->rows; row++) repacker->values[row * weight->cols + col] = column[row];
    }
}

/* Up to a panel's rows in the weight's type, by way of floats. */
static struct block_rows convert_rows(const struct repacker *repacker, const struct band_data *data, struct window w) {
    const struct weight *weight = data->band->weight;
    const struct source *source = &weight->sources[data->band->matrix];
    float *values = repacker->values;
    if (source_is_decoded_whole(source)) {
        values += w.first_row * weight->cols;
    } else {
        assemble_floats(data, w.first_row, w.rows, repacker->encoded, values);
        fold_global_scale(data, values, w.rows * weight->cols);
    }
    format_of(weight->type)->encode(values, repacker->encoded, w.rows * weight->cols);
    return (struct block_rows){repacker->encoded + format_row_bytes(weight->type, w.first_col),
                               format_row_bytes(weight->type, weight->cols)};
}

/* Writes the piece's columns of `count` rows, from row `first` of the band, as panels. */
static void make_panels(const struct repacker *repacker, const struct band_data *data, const struct piece *piece,
                        int64_t first, int64_t count, uint8_t *panels) {
    const struct weight *weight = data->band->weight;
    const struct source *source = &weight->sources[data->band->matrix];
    bool converts = source_is_decoded_whole(source) || assemble_type(data->band) != weight->type ||
                    (source->global.type && !weight->scaled);
    for (int64_t done = 0; done < count; done += PANEL_ROWS) {
        struct window w = {first + done, min64(PANEL_ROWS, count - done), piece->first_col, piece->cols};
        struct block_rows rows = converts ? convert_rows(repacker, data, w) : assemble_rows(data, w, repacker->encoded);
        panel_repack(weight->type, rows.bytes, rows.stride, w.rows, w.cols,
                     panels + matrix_bytes(weight->type, done, w.cols));
    }
}

/* In a stack, a matrix may lack the act-order that others have. */
static void make_trailer(const struct band_data *data, uint8_t *bytes) {
    const struct weight *weight = data->band->weight;
    struct matrix_trailer *trailer = (struct matrix_trailer *)bytes;
    *trailer = (struct matrix_trailer){.scale = assemble_factor(data)};
    if (!weight->permuted) return;
    uint16_t *order = (uint16_t *)(trailer + 1);
    if (band_source(data->band)->integers.act_order)
        memcpy(order, data->scratch->order, weight->cols * sizeof *order);
    else
        for (int64_t col = 0; col < weight->cols; col++) order[col] = (uint16_t)col;
    trailer->order_digest = XXH3_64bits(order, weight->cols * sizeof *order);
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

/* Kernels index by these, and give each expert a token at most once. */
static bool check_experts(const struct load *load, const struct band *band, const float *row, int64_t token,
                          struct error *error) {
    int experts = description_of_layer(load->description, band->weight->layer)->routing.experts;
    for (int64_t i = 0; i < band->weight->cols; i++) {
        bool sound = row[i] >= 0 && row[i] < (float)experts;
        for (int64_t j = 0; j < i; j++) sound &= row[j] != row[i];
        if (!sound)
            return fail(error,
                        "%s: the tensor %s gives token %lld the expert %.0f, twice or not among the %d; download the "
                        "file again",
                        load->checkpoint->files[band->file].path, band->weight->name, (long long)token, row[i],
                        experts);
    }
    return true;
}

/* A vector, or some rows of a table. */
static bool repack_floats(const struct repacker *repacker, const struct band_data *data, const struct piece *piece,
                          struct error *error) {
    const struct band *band = data->band;
    const struct weight *weight = band->weight;
    int64_t row_bytes = weight->cols * (int64_t)sizeof(float), step = repacker->staged_bytes / row_bytes;
    for (int64_t first = 0; first < band->rows; first += step) {
        int64_t rows = min64(step, band->rows - first), offset = (band->first_row + first) * row_bytes;
        float *out = (float *)begin_write(repacker, piece, offset, rows * row_bytes);
        for (int64_t r = first; r < first + rows; r++, out += weight->cols) {
            assemble_floats(data, r, 1, repacker->encoded, out);
            fold_global_scale(data, out, weight->cols);
            change_values(weight->change, out, weight->cols);
            if (weight->role == W_ROUTER_TABLE && !check_experts(repacker->load, band, out, band->first_row + r, error))
                return false;
        }
        if (!end_write(repacker, piece, offset, rows * row_bytes, error)) return false;
    }
    return true;
}

void repack_band_apart(const struct repacker *repacker, const struct band_data *data, const struct piece *piece,
                       uint8_t *expert) {
    const struct band *band = data->band;
    const struct source *source = &band->weight->sources[band->matrix];
    int64_t first = max64(band->first_row, piece->first_row);
    int64_t end = min64(band->first_row + band->rows, piece->first_row + piece->rows);
    if (first >= end || piece->cols == 0) return;
    if (source_is_decoded_whole(source)) decode_transposed(repacker, data);
    int64_t trailer = piece_trailer_offset(band->weight, piece->rows, piece->cols);
    if (trailer && first == piece->first_row) make_trailer(data, expert + piece->offset + trailer);
    make_panels(repacker, data, piece, first - band->first_row, end - first,
                expert + piece->offset + matrix_bytes(band->weight->type, first - piece->first_row, piece->cols));
}

bool repack_band(const struct repacker *repacker, const struct band_data *data, const struct piece *piece,
                 struct error *error) {
    const struct band *band = data->band;
    const struct weight *weight = band->weight;
    const struct source *source = &weight->sources[band->matrix];
    int64_t first = max64(band->first_row, piece->first_row);
    int64_t end = min64(band->first_row + band->rows, piece->first_row + piece->rows);
    if (first >= end || piece->cols == 0) return true;
    if (weight->vector) return repack_floats(repacker, data, piece, error);
    if (source_is_decoded_whole(source)) decode_transposed(repacker, data);
    int64_t step = repacker->staged_bytes / panel_bytes(weight->type, piece->cols) * PANEL_ROWS;
    for (int64_t row = first; row < end; row += step) {
        int64_t rows = min64(step, end - row), size = matrix_bytes(weight->type, rows, piece->cols);
        int64_t offset = matrix_bytes(weight->type, row - piece->first_row, piece->cols);
        make_panels(repacker, data, piece, row - band->first_row, rows, begin_write(repacker, piece, offset, size));
        if (!end_write(repacker, piece, offset, size, error)) return false;
    }
    int64_t trailer = piece_trailer_offset(weight, piece->rows, piece->cols), size = weight_trailer_bytes(weight);
    if (!trailer || first != piece->first_row) return true;
    make_trailer(data, begin_write(repacker, piece, trailer, size));
    return end_write(repacker, piece, trailer, size, error);
}
