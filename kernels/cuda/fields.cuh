/* The CPU's readers of a panel's fields, compiled for a GPU thread's rows. */
#pragma once

#include "kernels/cuda/lines.cuh"
#include "kernels/formats/codebook.h"

template <int ROWS, typename Function>
DEVICE_FUNCTION Line<ROWS> each_row(Function function) {
    Line<ROWS> result;
#pragma unroll
    for (int r = 0; r < ROWS; r++) result.word[r] = function(r);
    return result;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define LINE_OPERATOR(sign)                                                                                            \
    template <int ROWS>                                                                                                \
    DEVICE_FUNCTION Line<ROWS> operator sign(const Line<ROWS> &a, const Line<ROWS> &b) {                               \
        return each_row<ROWS>([&](int r) { return a.word[r] sign b.word[r]; });                                        \
    }                                                                                                                  \
    template <int ROWS>                                                                                                \
    DEVICE_FUNCTION Line<ROWS> operator sign(const Line<ROWS> &a, uint32_t b) {                                        \
        return each_row<ROWS>([&](int r) { return a.word[r] sign b; });                                                \
    }
// NOLINTEND(bugprone-macro-parentheses)
LINE_OPERATOR(&)
LINE_OPERATOR(|)
LINE_OPERATOR(^)
LINE_OPERATOR(+)
LINE_OPERATOR(*)
LINE_OPERATOR(<<)
LINE_OPERATOR(>>)

/* The functions of fields.h, on a thread's rows. */
template <int ROWS, weight_type TYPE>
struct Fields {
    /* As a plain argument, the type would be folded only after every type's code had been inlined, which takes minutes.
     */
    struct known_type {
        DEVICE_FUNCTION constexpr operator weight_type() const {
            return TYPE;
        }
    };

    using vuint = Line<ROWS>;

    struct row_lanes {
        const uint8_t *block;
        int row;
    };

#define INLINE static DEVICE_FUNCTION
#define UNROLLED _Pragma("unroll")

    INLINE row_lanes lanes_after(row_lanes lanes, int64_t bytes) {
        return {lanes.block + bytes, lanes.row};
    }

    INLINE vuint lanes_line(row_lanes lanes, int line) {
        vuint words;
        words.load_mergeably(lanes.block, line, lanes.row);
        return words;
    }

    /* The rows' bytes, of the 16 that end the block. */
    INLINE vuint last_bytes(row_lanes lanes) {
        uint32_t four =
            __ldg(&as<const uint32_t>(lanes.block + layout_block_bytes(TYPE) - PANEL_HEIGHT + (lanes.row & ~3)));
        return each_row<ROWS>([&](int r) { return four >> ((lanes.row & (4 - ROWS)) + r) * 8 & 255; });
    }

    INLINE vuint lanes_tail(row_lanes lanes, known_type type) {
        const uint8_t *tail = lanes.block + int64_t{layout_words(type)} * LINE_BYTES;
        if (layout_of(type).tail == 1) return last_bytes(lanes);
        HalfLine<ROWS> halves;
        halves.load(tail, 0, lanes.row);
        return each_row<ROWS>([&](int r) { return halves.pair[r / 2] >> r % 2 * 16 & 0xFFFF; });
    }

    INLINE vuint half_bits(const vuint &words) {
        return each_row<ROWS>([&](int r) { return __float_as_uint(half_value(words.word[r])); });
    }

    INLINE vuint lanes_tail_as_half(row_lanes lanes, known_type type) {
        return half_bits(lanes_tail(lanes, type));
    }

    /* Here nibbles stay as they are. Group looks them up, two steps at once. */
    INLINE vuint map_nibbles(known_type /*type*/, const vuint &nibbles) {
        return nibbles;
    }

#include "kernels/formats/fields.h"
#undef UNROLLED
#undef INLINE
};
