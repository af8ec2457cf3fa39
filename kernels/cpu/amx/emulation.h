/* AMX's instructions in plain C, as Intel's manual defines them, for kernels/cpu/amx/tiles.h on a CPU without them. */
#pragma once

#include <stdlib.h>

static _Thread_local struct {
    bool configured;
    amx_tile tiles[8];
} emulated;

static inline vuint *emulated_tile(int number) {
    if (!emulated.configured) abort();
    return emulated.tiles[number];
}

#define AMX_LOAD(tile, at) memcpy(emulated_tile(tile), at, sizeof(amx_tile))
#define AMX_STREAM AMX_LOAD
#define AMX_STORE(tile, at) memcpy(at, emulated_tile(tile), sizeof(amx_tile))
#define AMX_ZERO(tile) memset(emulated_tile(tile), 0, sizeof(amx_tile))
#define AMX_DOT(kind, sums, a, b) emulate_##kind(emulated_tile(sums), emulated_tile(a), emulated_tile(b))

static inline void amx_begin(void) {
    memset(&emulated, 0, sizeof emulated);
    emulated.configured = true;
}

static inline void amx_end(void) {
    emulated.configured = false;
}

static void emulate_bssd(vuint *sums, const vuint *a, const vuint *b) {
    for (int k = 0; k < 4 * LANES; k++) {
        vuint bytes = (vuint)((vint)(b[k / 4] << (24 - 8 * (k % 4))) >> 24);
        for (int line = 0; line < AMX_LINES; line++) sums[line] += bytes * (uint32_t)((const int8_t *)(a + line))[k];
    }
}

static void emulate_bf16ps(vuint *sums, const vuint *a, const vuint *b) {
    for (int k = 0; k < 2 * LANES; k++) {
        vfloat values = (vfloat)(k % 2 ? b[k / 2] & 0xFFFF0000 : b[k / 2] << 16);
        for (int line = 0; line < AMX_LINES; line++)
            sums[line] = (vuint)((vfloat)sums[line] + values * bfloat_to_float(((const uint16_t *)(a + line))[k]));
    }
}
