/* AMX's instructions. Every tile is 16 lines that follow one another.
 *
 * A product takes a tile with a line for each token and one with the lines of a panel, and adds to one with a line of
 * 16 sums for each token. Tiles 0 to 3 hold the sums of two by two such products, 4 and 5 the first operands, and 6 and
 * 7 the second. With KMOE_SIMDE, emulation.h stands in for the instructions. */
#pragma once

#include "kernels/cpu/vector/bfloats.h"
#include "kernels/cpu/vector/tile.h"

enum { AMX_LINES = 16, AMX_PAIR = 2 * AMX_LINES };

typedef vuint amx_tile[AMX_LINES];

#ifdef KMOE_SIMDE
#include "kernels/cpu/amx/emulation.h"
#else
/* GCC's own intrinsics do not say that they read memory. */
#define AMX_LOAD(tile, at) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(at), "r"(64L) : "memory")
/* For what is read once, and so should leave the rest in L1. */
#define AMX_STREAM(tile, at) __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile ::"r"(at), "r"(64L) : "memory")
#define AMX_STORE(tile, at) __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(at), "r"(64L) : "memory")
#define AMX_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define AMX_DOT(kind, sums, a, b) __asm__ volatile("tdp" #kind " %%tmm" #b ", %%tmm" #a ", %%tmm" #sums ::)

INLINE void amx_begin(void) {
    static const _Alignas(64) struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t lines[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

/* A core whose tiles are in use does not sleep deeply, and saves them at each switch of threads. */
INLINE void amx_end(void) {
    __asm__ volatile("tilerelease");
}
#endif

INLINE void amx_zero_sums(void) {
    AMX_ZERO(0);
    AMX_ZERO(1);
    AMX_ZERO(2);
    AMX_ZERO(3);
}

/* The sums of first operand i and second operand j are at sums[i * first + j * second]. A stride of 0 leaves out the
 * other tile of that operand, here and below. */
INLINE void amx_load_sums(amx_tile *sums, int64_t first, int64_t second) {
    AMX_LOAD(0, sums);
    if (second) AMX_LOAD(1, sums + second);
    if (first) AMX_LOAD(2, sums + first);
    if (first && second) AMX_LOAD(3, sums + first + second);
}

INLINE void amx_store_sums(amx_tile *sums, int64_t first, int64_t second) {
    AMX_STORE(0, sums);
    if (second) AMX_STORE(1, sums + second);
    if (first) AMX_STORE(2, sums + first);
    if (first && second) AMX_STORE(3, sums + first + second);
}

/* LOAD_A and LOAD_B are AMX_LOAD or AMX_STREAM. */
#define AMX_ADD(kind, LOAD_A, a, a_stride, LOAD_B, b, b_stride)                                                        \
    do {                                                                                                               \
        LOAD_A(4, a);                                                                                                  \
        LOAD_B(6, b);                                                                                                  \
        AMX_DOT(kind, 0, 4, 6);                                                                                        \
        if (b_stride) LOAD_B(7, (b) + (b_stride));                                                                     \
        if (b_stride) AMX_DOT(kind, 1, 4, 7);                                                                          \
        if ((a_stride) == 0) break;                                                                                    \
        LOAD_A(5, (a) + (a_stride));                                                                                   \
        AMX_DOT(kind, 2, 5, 6);                                                                                        \
        if (b_stride) AMX_DOT(kind, 3, 5, 7);                                                                          \
    } while (0)
