/* The norms and rope of heads, and their way into the cache. A warp takes one part: a query, a key or a value. */
#include "kernels/cuda/cache.cuh"

namespace {
constexpr int WARPS = 4;
static_assert(CACHE_GROUP == WARP, "a warp finds a group's scale");

/* It is normalised and rotated in place. */
struct Part {
    float *values;
    int width;
    const float *norm;   /* optional */
    int normed;          /* the values that it covers, from the first */
    int turned, turning; /* the first rotated value, and their number */
    uint8_t *cached;     /* null for a query */

    DEVICE_FUNCTION void normalise(int lane, float epsilon) const {
        float squares = 0;
#pragma unroll 4
        for (int i = lane; i < normed; i += WARP) squares += values[i] * values[i];
        float factor = rsqrtf(over_lanes(squares, WARP, Sum()) / static_cast<float>(normed) + epsilon);
#pragma unroll 4
        for (int i = lane; i < normed; i += WARP) values[i] = values[i] * factor * norm[i];
        __syncwarp();
    }

    DEVICE_FUNCTION void rotate(int lane, const float *turns, bool interleaved) const {
        for (int pair = lane, pairs = turning / 2; pair < pairs; pair += WARP) {
            float *first = values + turned + (interleaved ? 2 * pair : pair),
                  *second = first + (interleaved ? 1 : pairs);
            float x = *first, y = *second, cosine = turns[pair], sine = turns[pairs + pair];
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
    }
};

DEVICE_FUNCTION Part find_part(const gpu_storing &job, int token, int index) {
    const gpu_heads &h = job.heads;
    if (index < h.heads)
        return {h.query + (int64_t{token} * h.heads + index) * h.key_dim,
                h.key_dim,
                job.query_norm,
                h.key_dim,
                h.latent_dim ? h.key_dim - h.rope_dims : 0,
                h.rope_dims,
                nullptr};
    int64_t kv_head = (index - h.heads) / 2;
    float *row = job.key_value + int64_t{token} * h.kv_heads * HeadShape(h).stored;
    CacheSlot slot = cache_slot(h, token, static_cast<int>(kv_head), h.step.position[token]);
    if (h.latent_dim) return {row, HeadShape(h).key, job.key_norm, h.latent_dim, h.latent_dim, h.rope_dims, slot.key};
    if ((index - h.heads) % 2)
        return {
            row + int64_t{h.kv_heads} * h.key_dim + kv_head * h.value_dim, h.value_dim, nullptr, 0, 0, 0, slot.value};
    return {row + kv_head * h.key_dim, h.key_dim, job.key_norm, h.key_dim, 0, h.rope_dims, slot.key};
}

/* The grid is tokens by parts. */
__global__ void store_keys(const __grid_constant__ gpu_storing job, int parts) {
    await_earlier_kernels();
    int token = static_cast<int>(blockIdx.x), index = static_cast<int>(blockIdx.y) * WARPS + thread_index() / WARP;
    if (index >= parts) return;
    Part part = find_part(job, token, index);
    int lane = thread_index() % WARP;
    if (part.norm) part.normalise(lane, job.epsilon);
    part.rotate(lane, job.heads.step.turns + int64_t{token} * job.heads.rope_dims, job.interleaved);
    if (part.cached && job.heads.cache_type == CACHE_F16) part.store_halves(lane);
    if (part.cached && job.heads.cache_type == CACHE_Q8) part.store_levels(lane);
}
} // namespace

void gpu_store_keys(gpu_queue *queue, const gpu_storing *job) {
    int parts = job->heads.heads + (job->heads.latent_dim ? 1 : 2 * job->heads.kv_heads);
    launch(queue, store_keys, dim3(job->tokens, ceil_div(parts, WARPS)), int64_t{WARPS} * WARP, 0, *job, parts);
}
