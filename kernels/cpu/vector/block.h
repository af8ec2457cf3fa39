/* A tile's unpacked levels for 256 inputs, and what else a kernel needs to multiply by them. */
#pragma once

#include "kernels/cpu/vector/unpack.h"

enum { TILE_TOKENS = LANES == 16 ? 6 : 4 };

/* 256 inputs of a tile. */
struct unpacked_block {
    struct scales scales[TILE_VECTORS];
    vuint levels[TILE_VECTORS][8][GROUP_STEPS]; /* unless direct; with method.signs, their magnitudes */
#if !VNNI
    vuint negative[TILE_VECTORS][8][GROUP_STEPS]; /* a byte of ones for each level that is */
    vint shortfalls[TILE_VECTORS][8];
#endif
};

/* All of these are constants where a kernel is compiled. */
struct tile_shape {
    struct method method;
    int tokens, vectors;
    bool direct; /* levels come straight from a panel of `type` */
    enum weight_type type;
};

/* What a kernel reads beside the block, and the `lines` from `ahead` on that it prefetches with each group. */
struct operands {
    const uint8_t *inputs[TILE_TOKENS];
    struct lanes lanes[TILE_VECTORS]; /* if direct */
    int groups;
    uintptr_t ahead;
    int64_t lines;
};

typedef vint tile_sums[TILE_TOKENS][TILE_VECTORS];
typedef vsum run_sums[TILE_TOKENS][TILE_VECTORS];

#define EACH_SUM(shape)                                                                                                \
    UNROLLED for (int t = 0; t < (shape).tokens; t++) UNROLLED for (int v = 0; v < (shape).vectors; v++)
