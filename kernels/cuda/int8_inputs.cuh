/* Rounding activations to int8, in groups of 32. */
#pragma once

#include "kernels/cuda/launch.cuh"

constexpr int GROUP = 32, GROUP_LANES = GROUP / 4;
constexpr float NEGLIGIBLE = 1e-30F;

/* As bits, so that NaN is the largest. */
DEVICE_FUNCTION unsigned peak_bits(float4 v) {
    auto bits = [](float x) { return __float_as_uint(fabsf(x)); };
    return max(max(bits(v.x), bits(v.y)), max(bits(v.z), bits(v.w)));
}

/* The whole warp calls this, also lanes past the row's end. */
DEVICE_FUNCTION void store_levels(const gpu_inputs &to, int64_t at, float4 v, bool inside) {
    float peak = __uint_as_float(over_lanes(peak_bits(v), GROUP_LANES, Maximum())), scale = peak / 127;
    v = v * (peak > NEGLIGIBLE ? 127 / peak : 0);
    int x = __float2int_rn(v.x), y = __float2int_rn(v.y), z = __float2int_rn(v.z), w = __float2int_rn(v.w);
    int own = over_lanes(x + y + z + w, GROUP_LANES / 2, Sum()),
        other = __shfl_xor_sync(ALL_LANES, own, GROUP_LANES / 2);
    if (!inside) return;
    as<uint32_t>(to.levels + at) = __byte_perm(__byte_perm(x, y, 0x40), __byte_perm(z, w, 0x40), 0x5410);
    if (at % GROUP == 0)
        as<float4>(to.scales + at / GROUP) =
            make_float4(scale, scale * static_cast<float>(own), scale * static_cast<float>(other),
                        scale * static_cast<float>(own + other));
}
