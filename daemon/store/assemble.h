/* From a band's bytes as the file has them to plain rows of blocks, in its source's type. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/store/schedule.h"

struct band_data {
    const struct band *band;
    const uint8_t *bytes;
    uint8_t *scales; /* [BAND_SCALE_BYTES]: the rows of its source's grid that it needs */
};

struct file_range {
    int file;
    int64_t offset, bytes;
};

/* Of a band's scales, which may lie in another file. It is empty unless the source has them apart. */
struct file_range assemble_scale_range(const struct band *band);

/* Refuses FP8 that holds NaN. */
bool assemble_check(const struct checkpoint *checkpoint, const struct band_data *data, struct error *error);

/* Makes the same check, and reads the band's scales. */
bool assemble_prepare(const struct checkpoint *checkpoint, const struct band_data *data, struct error *error);

/* Rows are counted from the band's first; columns begin at a block. */
struct window {
    int64_t first_row, rows, first_col, cols;
};

struct block_rows {
    const uint8_t *bytes;
    int64_t stride;
};

/* The result lies in the band where it can, and otherwise in `buffer`. A transposed source must be of plain floats. */
struct block_rows assemble_rows(const struct band_data *data, struct window window, uint8_t *buffer);

/* One whole row of the file, which for a transposed source is a column of the matrix. */
const uint8_t *assemble_file_row(const struct band_data *data, int64_t row, uint8_t *buffer);
