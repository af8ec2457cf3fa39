/* Weight types as files store them: rows of blocks. */
#pragma once

#include <stdint.h>

/* The values are GGUF's type ids. */
enum weight_type {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q5_0 = 6,
    TYPE_Q8_0 = 8,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_BF16 = 30,
    TYPE_ID_LIMIT
};

struct format {
    const char *name;
    int block_values; /* 1 for the float types */
    int block_bytes;
    void (*decode)(const void *blocks, float *values, int64_t count);
    void (*encode)(const float *values, void *blocks, int64_t count); /* NULL where there is no encoder */
};

/* NULL for an id that has no kernels. */
const struct format *format_of(uint32_t type);

/* `cols` is a whole number of blocks. */
static inline int64_t format_row_bytes(enum weight_type type, int64_t cols) {
    const struct format *format = format_of(type);
    return cols / format->block_values * format->block_bytes;
}
