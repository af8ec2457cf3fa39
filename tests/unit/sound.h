/* What the loader and the forward pass rely on in a description, and do not check. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/checkpoint/description.h"
#include "kernels/arithmetic.h"
#include "kernels/formats/layout.h"

static inline bool within_file(const struct checkpoint *checkpoint, int file, int64_t offset, int64_t bytes) {
    return file >= 0 && file < checkpoint->file_count && offset >= 0 && offset + bytes <= checkpoint->files[file].size;
}

static inline bool source_is_sound(const struct checkpoint *checkpoint, const struct weight *weight,
                                   const struct source *source) {
    int64_t rows = source->transposed ? weight->cols : weight->rows * source_step(source);
    int64_t cols = source->transposed ? weight->rows * source_step(source) : weight->cols;
    if (!layout_is_float(source->type) && cols % format_of(source->type)->block_values) return false;
    if (!within_file(checkpoint, source->file, source->offset, rows * source_row_bytes(source, cols))) return false;
    const struct scale_grid *grid = &source->scales;
    return grid->type == SCALE_NONE || (grid->block_cols % GROUP_VALUES == 0 &&
                                        within_file(checkpoint, grid->file, grid->offset,
                                                    ceil_div(grid->first_row + rows, grid->block_rows) *
                                                        ceil_div(cols, grid->block_cols) * scale_bytes(grid->type)));
}

static inline bool description_is_sound(const struct checkpoint *checkpoint, const struct description *d) {
    bool sound = d->layers > 0 && d->routing.top_k <= d->routing.experts / d->routing.groups * d->routing.top_groups;
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        const struct mixer_config *m = layer_mixer(d, layer);
        sound &= m->heads % m->kv_heads == 0 && m->rope->dims <= m->key_dim && m->rope->dims % 2 == 0;
    }
    for (const struct weight *weight = d->weights; weight < d->weights + d->weight_count; weight++) {
        sound &= weight->rows > 0 && weight->cols > 0 && weight->cols <= MAX_ROW_VALUES;
        sound &= layout_is_float(weight->type) || weight->cols % format_of(weight->type)->block_values == 0;
        for (int64_t i = 0; i < weight->count; i++) sound &= source_is_sound(checkpoint, weight, &weight->sources[i]);
    }
    return sound;
}
