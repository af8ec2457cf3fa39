/* Brings cached keys and values to shared memory as FP16, a tile at a time, while the block computes with the last.
 *
 * FP16 rows are copied asynchronously to two buffers in turn. Rows of CACHE_Q8 are copied as they are to the second,
 * and widened from there into the first. The rows' addresses are looked up many at once, so they may lie anywhere. */
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/cuda/cache.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

/* A ring at the start of shared memory has the addresses of twice LOOKUP_KEYS keys. The buffers follow it. */
constexpr int LOOKUP_KEYS = 128, TILES_AT = 2 * LOOKUP_KEYS * static_cast<int>(sizeof(CacheSlot));
/* The halves in 16 bytes. Rows are padded by so many, which spreads eight of them over all banks. */
constexpr int TILE_PIECE = 8;

/* The keys or the values of a tile. */
struct TilePart {
    int width, cached_bytes; /* of a row; 0 for values that are the start of their keys */
    int pitch, at;           /* in halves, within a buffer */
};

struct TileLayout {
    cache_type type;
    TilePart key, value;
    int buffer_bytes, bytes; /* the second counts from the start of shared memory */
    bool one_buffer;         /* copies do not overlap the computing */
    bool prefetches;         /* rows start towards the L2 cache when they are looked up */

    /* Rows have room for `key_room` and `value_room` values, multiples of 64. Keys are padded with zeros. */
    TileLayout(cache_type of, int keys, int key_width, int key_room, int value_width, int value_room)
        : type(of), key{key_width, cache_row_bytes(of, key_width), key_room + TILE_PIECE, 0},
          value{value_width, cache_row_bytes(of, value_width), value_width ? value_room + TILE_PIECE : key.pitch,
                value_width ? keys * key.pitch : 0},
          buffer_bytes(2 * (value.at + keys * value.pitch)),
          bytes(TILES_AT + buffer_bytes +
                (of == CACHE_F16 ? buffer_bytes : keys * (key.cached_bytes + value.cached_bytes))),
          one_buffer(false), prefetches(false) {
    }

    /* For a GPU that has no room for two. */
    void drop_second_buffer() {
        one_buffer = type == CACHE_F16;
        if (one_buffer) bytes = TILES_AT + buffer_bytes;
    }
};

DEVICE_FUNCTION uint4 widen_levels(uint2 levels, uint16_t scale_bits) {
    float scale = __uint_as_float(static_cast<uint32_t>(scale_bits) << 16);
    auto value = [&](uint32_t word, int byte) {
        return within_half(scale * (byte_value(word ^ 0x80808080, byte) - 128));
    };
    auto pair = [&](uint32_t word, int byte) { return two_halves(value(word, byte), value(word, byte + 1)); };
    return make_uint4(pair(levels.x, 0), pair(levels.x, 2), pair(levels.y, 0), pair(levels.y, 2));
}

/* The keys from `first` to `end`, of which find(key) gives a CacheSlot. The last key also fills the rest of its tile.
 * The whole block calls look_up(first), then begin(), and then take() for each tile in turn. */
template <int THREADS, int KEYS, int MAX_WIDTH, typename Find>
struct KeyTiles {
    static_assert(THREADS >= LOOKUP_KEYS && LOOKUP_KEYS % KEYS == 0 && KEYS < LOOKUP_KEYS);
    /* So many threads share a row. */
    static constexpr int LANES = THREADS / KEYS > 8 ? THREADS / KEYS : 8;

    const TileLayout &layout;
    int first, end;
    Find find;

    DEVICE_FUNCTION CacheSlot &slot(int key) const {
        return (&as<CacheSlot>(dynamic_shared))[(key - first) & (2 * LOOKUP_KEYS - 1)];
    }

    DEVICE_FUNCTION __half *buffer(int index) const {
        return &as<__half>(dynamic_shared + (TILES_AT + index * layout.buffer_bytes));
    }

    static DEVICE_FUNCTION int own_lane() {
        return thread_index() % LANES;
    }

    template <typename Visit>
    static DEVICE_FUNCTION void for_own_rows(Visit visit) {
#pragma unroll
        for (int row = 0; row < KEYS; row += THREADS / LANES) visit(row + thread_index() / LANES);
    }

    DEVICE_FUNCTION void look_up(int key) const {
        constexpr int LINE = 128;
        key += thread_index();
        if (thread_index() >= LOOKUP_KEYS || first >= end) return;
        CacheSlot found = slot(key) = find(min(key, end - 1));
        if (CUDA_ARCH_AT_MIN(900) && layout.prefetches && key < end) {
#pragma unroll 1
            for (int at = 0; at < layout.key.cached_bytes; at += LINE) prefetch(found.key + at);
#pragma unroll 1
            for (int at = 0; at < layout.value.cached_bytes; at += LINE) prefetch(found.value + at);
        }
    }

    /* Before compute capability 8.0 copies go through registers, and are complete on return. */
    template <typename Piece, cache_type TYPE>
    static DEVICE_FUNCTION void copy_row(const uint8_t *from, void *row, int bytes) {
        constexpr int PIECE_BYTES = sizeof(Piece),
                      MAX_BYTES = TYPE == CACHE_F16 ? 2 * MAX_WIDTH : MAX_WIDTH + 2 * MAX_WIDTH / CACHE_GROUP;
        auto *to = static_cast<uint8_t *>(row);
        if (CUDA_ARCH_AT_MIN(800)) {
            int own = own_lane() * PIECE_BYTES;
#pragma unroll
            for (int at = 0; at < MAX_BYTES; at += LANES * PIECE_BYTES)
                if (own + at < bytes) __pipeline_memcpy_async(to + own + at, from + own + at, PIECE_BYTES);
        } else {
            in_batches<3>(
                own_lane() * PIECE_BYTES, bytes, LANES * PIECE_BYTES,
                [&](int at) { return as<const Piece>(from + at); },
                [&](int at, Piece piece) { as<Piece>(to + at) = piece; });
        }
    }

    DEVICE_FUNCTION uint8_t *levels(int row) const {
        return &as<uint8_t>(buffer(1)) + row * (layout.key.cached_bytes + layout.value.cached_bytes);
    }

    static DEVICE_FUNCTION __half *row_in(__half *tile, const TilePart &part, int row) {
        return tile + (part.at + row * part.pitch);
    }

    DEVICE_FUNCTION void start(int key, int index) const {
        if (key >= end) return;
        const TilePart &keys = layout.key, &values = layout.value;
        for_own_rows([&](int row) {
            CacheSlot from = slot(key + row);
            if (layout.type == CACHE_F16) {
                copy_row<uint4, CACHE_F16>(from.key, row_in(buffer(index), keys, row), keys.cached_bytes);
                copy_row<uint4, CACHE_F16>(from.value, row_in(buffer(index), values, row), values.cached_bytes);
            } else {
                copy_row<uint2, CACHE_Q8>(from.key, levels(row), keys.cached_bytes);
                copy_row<uint2, CACHE_Q8>(from.value, levels(row) + keys.cached_bytes, values.cached_bytes);
            }
        });
        if (CUDA_ARCH_AT_MIN(800)) __pipeline_commit();
    }

    static DEVICE_FUNCTION void finish() {
        if (CUDA_ARCH_AT_MIN(800)) __pipeline_wait_prior(0);
        __syncthreads();
    }

    DEVICE_FUNCTION void widen_row(const uint8_t *from, const TilePart &part, int row) const {
#pragma unroll 1
        for (int col = own_lane() * TILE_PIECE; col < part.width; col += LANES * TILE_PIECE)
            as<uint4>(row_in(buffer(0), part, row) + col) =
                widen_levels(as<const uint2>(from + col), (&as<const uint16_t>(from + part.width))[col / CACHE_GROUP]);
    }

    DEVICE_FUNCTION void begin() const {
        int buffers = layout.type == CACHE_F16 && !layout.one_buffer ? 2 : 1;
        __syncthreads();
        start(first, 0);
#pragma unroll 1
        for (int col = layout.key.width + own_lane() * TILE_PIECE; col < layout.key.pitch - TILE_PIECE;
             col += LANES * TILE_PIECE)
            for_own_rows([&](int row) {
                as<uint4>(row_in(buffer(0), layout.key, row) + col) = make_uint4(0, 0, 0, 0);
                as<uint4>(row_in(buffer(buffers - 1), layout.key, row) + col) = make_uint4(0, 0, 0, 0);
            });
    }

    /* Returns the buffer that has the tile from `key` on. It is a barrier, and ends the use of the tile before. */
    DEVICE_FUNCTION const __half *take(int key) const {
        int next = key + KEYS, index = (key - first) / KEYS & 1;
        if (next < end && ((next - first) & (LOOKUP_KEYS - 1)) == 0) look_up(next);
        finish();
        if (layout.type != CACHE_F16) {
            for_own_rows([&](int row) {
                widen_row(levels(row), layout.key, row);
                widen_row(levels(row) + layout.key.cached_bytes, layout.value, row);
            });
            __syncthreads();
            index = 0;
        }
        if (layout.one_buffer && key == first) return buffer(0);
        start(layout.one_buffer ? key : next, layout.one_buffer ? 0 : 1 - index);
        if (!layout.one_buffer) return buffer(index);
        finish();
        return buffer(0);
    }
};

template <int THREADS, int KEYS, int MAX_WIDTH, typename Find>
DEVICE_FUNCTION KeyTiles<THREADS, KEYS, MAX_WIDTH, Find> key_tiles(const TileLayout &layout, int first, int end,
                                                                   Find find) {
    return {layout, first, end, find};
}

/* The row that this lane gives load_matrices for 16 rows by 16 columns of a tile: as mma_f16's A, or when transposed as
 * B for two tiles of 8 columns. */
DEVICE_FUNCTION const __half *rows_first(const __half *corner, int pitch) {
    return corner + (thread_index() % 16 * pitch + thread_index() % WARP / 16 * 8);
}

/* Likewise as B for two tiles of 8 rows. */
DEVICE_FUNCTION const __half *columns_first(const __half *corner, int pitch) {
    return corner + ((thread_index() % 8 + thread_index() % WARP / 16 * 8) * pitch + (thread_index() & 8));
}
