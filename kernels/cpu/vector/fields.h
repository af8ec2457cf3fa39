/* kernels/formats/fields.h, for a vector of rows. */
#pragma once

#include "kernels/cpu/vector/tile.h"
#include "kernels/formats/codebook.h"

typedef enum weight_type known_type;
typedef struct lanes row_lanes;

INLINE vuint lanes_tail(struct lanes lanes, enum weight_type type) {
    const uint8_t *tail = lanes_tail_at(lanes, type);
    return layout_of(type).tail == 1 ? widen_bytes(tail) : widen_shorts(load_halves(tail));
}

INLINE vuint lanes_tail_as_half(struct lanes lanes, enum weight_type type) {
    return (vuint)widen_halves(load_halves(lanes_tail_at(lanes, type)));
}

INLINE vuint half_bits(vuint word) {
    return (vuint)widen_halves(__builtin_convertvector(word, vhalf));
}

INLINE vuint map_nibbles(enum weight_type type, vuint nibbles) {
    return shuffle_bytes(nibble_levels(type, false), nibble_levels(type, true), nibbles);
}

#include "kernels/formats/fields.h"
