/* A tile of cached keys and values, on its way to FP16 in shared memory. Eight threads share a row. */
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/cache.cuh"

constexpr int TILE_THREADS = 256, TILE_LANES = 8, TILE_PIECE = 8, PIECE_STRIDE = TILE_LANES * TILE_PIECE;
constexpr int TILE_STRIDE = TILE_THREADS / TILE_LANES, TILE_SHARE = CACHE_PAGE / TILE_STRIDE;

/* From compute capability 8.0, copies to shared memory need no registers, and so a whole tile's go at once. */
DEVICE_FUNCTION bool copies_by_itself(cache_type type) {
    return type == CACHE_F16 && CUDA_ARCH_AT_MIN(800);
}

struct LevelPiece {
    uint2 levels;
    uint16_t scale;
};

DEVICE_FUNCTION uint4 widen(LevelPiece piece) {
    uint2 levels = piece.levels;
    float scale = __uint_as_float(static_cast<uint32_t>(piece.scale) << 16);
    auto value = [&](uint32_t word, int byte) {
        return within_half(scale * (byte_value(word ^ 0x80808080, byte) - 128));
    };
    auto pair = [&](uint32_t word, int byte) { return two_halves(value(word, byte), value(word, byte + 1)); };
    return make_uint4(pair(levels.x, 0), pair(levels.x, 2), pair(levels.y, 0), pair(levels.y, 2));
}

DEVICE_FUNCTION int first_piece() {
    return thread_index() % TILE_LANES * TILE_PIECE;
}

template <cache_type TYPE>
DEVICE_FUNCTION void start_pieces(const uint8_t *from, int width, __half *to) {
    int first = first_piece();
    if (copies_by_itself(TYPE)) {
#pragma unroll 1
        for (int col = first; col < width; col += PIECE_STRIDE)
            __pipeline_memcpy_async(to + col, from + int64_t{2} * col, 16);
    } else if (TYPE == CACHE_F16) {
        in_batches<5>(
            first, width, PIECE_STRIDE, [&](int col) { return as<const uint4>(from + int64_t{2} * col); },
            [&](int col, uint4 piece) { as<uint4>(to + col) = piece; });
    } else {
        in_batches<3>(
            first, width, PIECE_STRIDE,
            [&](int col) {
                return LevelPiece{as<const uint2>(from + col), (&as<const uint16_t>(from + width))[col / CACHE_GROUP]};
            },
            [&](int col, LevelPiece piece) { as<uint4>(to + col) = widen(piece); });
    }
}

/* Starts this thread's pieces of one row, and pads them with zeros up to `padded`. A null row is all zeros. */
template <cache_type TYPE>
DEVICE_FUNCTION void start_row(const uint8_t *from, int width, __half *to, int padded) {
    if (from) start_pieces<TYPE>(from, width, to);
#pragma unroll 1
    for (int col = (from ? width : 0) + first_piece(); col < padded; col += PIECE_STRIDE)
        as<uint4>(to + col) = make_uint4(0, 0, 0, 0);
}

/* A barrier must follow, before any thread reads another's pieces. */
DEVICE_FUNCTION void finish_rows(cache_type type) {
    if (!copies_by_itself(type)) return;
    __pipeline_commit();
    __pipeline_wait_prior(0);
}

/* So many neighbouring threads share the work: a power of two. */
DEVICE_FUNCTION void prefetch_bytes(const uint8_t *start, int bytes, int threads) {
    constexpr int LINE = 128;
#pragma unroll 1
    for (int at = (thread_index() & (threads - 1)) * LINE; at < bytes; at += threads * LINE) prefetch(start + at);
}
