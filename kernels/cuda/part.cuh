/* A query, a key or a value, on its way through one warp. */
#pragma once

#include "kernels/cuda/launch.cuh"

static_assert(CACHE_GROUP == WARP, "a warp finds a group's scale");

/* RMSNorm and RoPE are applied to it in place. */
struct Part {
    float *values;
    int width;
    const float *norm;            /* optional */
    int normed;                   /* how many values RMSNorm covers, from the first */
    int first_rotated, rope_dims; /* the first rotated value, and their number */
    uint8_t *cached;              /* null for a query */

    DEVICE_FUNCTION void rms_norm(int lane, float epsilon) const {
        float squares = 0;
#pragma unroll 4
        for (int i = lane; i < normed; i += WARP) squares += values[i] * values[i];
        float factor = rsqrtf(over_lanes(squares, WARP, Sum()) / static_cast<float>(normed) + epsilon);
#pragma unroll 4
        for (int i = lane; i < normed; i += WARP) values[i] = values[i] * factor * (norm ? norm[i] : 1);
        __syncwarp();
    }

    DEVICE_FUNCTION void rotate(int lane, const float *cos_sin, bool interleaved) const {
        for (int pair = lane, pairs = rope_dims / 2; pair < pairs; pair += WARP) {
            float *first = values + first_rotated + (interleaved ? 2 * pair : pair),
                  *second = first + (interleaved ? 1 : pairs);
            float x = *first, y = *second, cosine = cos_sin[pair], sine = cos_sin[pairs + pair];
            *first = x * cosine - y * sine;
            *second = x * sine + y * cosine;
        }
        __syncwarp();
    }

    DEVICE_FUNCTION void store_halves(int lane) const {
#pragma unroll 4
        for (int i = lane; i < width; i += WARP) (&as<__half>(cached))[i] = __float2half_rn(within_half(values[i]));
    }

    DEVICE_FUNCTION void store_levels(int lane) const {
        for (int i = lane; i - lane < width; i += WARP) {
            float value = i < width ? values[i] : 0;
            float peak = __uint_as_float(over_lanes(__float_as_uint(fabsf(value)), WARP, Maximum()));
            uint16_t bits = cache_scale(__float_as_uint(peak / 127));
            float scale = __uint_as_float(static_cast<uint32_t>(bits) << 16);
            if (i < width) cached[i] = static_cast<uint8_t>(__float2int_rn(scale > 1e-30F ? value * (1 / scale) : 0));
            if (lane == 0) (&as<uint16_t>(cached + width))[i / CACHE_GROUP] = bits;
        }
        /* Attention copies a row whole, with its padding. */
        int padding = width + 2 * ((width + CACHE_GROUP - 1) / CACHE_GROUP) + lane;
        if (padding < cache_row_bytes(CACHE_Q8, width)) cached[padding] = 0;
    }

    DEVICE_FUNCTION void store(int lane, cache_type type) const {
        if (type == CACHE_F16)
            store_halves(lane);
        else
            store_levels(lane);
    }
};
