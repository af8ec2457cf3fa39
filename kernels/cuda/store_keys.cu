/* The norms and rope of heads, and their way into the cache. A warp takes one part: a query, a key or a value. */
#include "kernels/cuda/cache.cuh"

namespace {
constexpr int WARPS = 4;

struct Part {
    float *values;
    int width;
    const float *norm;   /* optional */
    int turned, turning; /* the first rotated value, and their number */
    uint16_t *cached;    /* null to stay in place */

    DEVICE_FUNCTION float normed(int i, float factor) const {
        return norm ? values[i] * factor * norm[i] : values[i];
    }

    DEVICE_FUNCTION void put(int i, float value) const {
        if (cached)
            cached[i] = __half_as_ushort(__float2half_rn(within_half(value)));
        else
            values[i] = value;
    }
};

DEVICE_FUNCTION Part find_part(const gpu_storing &job, int token, int index) {
    const gpu_heads &h = job.heads;
    if (index < h.heads)
        return {h.query + (int64_t{token} * h.heads + index) * h.key_dim,
                h.key_dim,
                job.query_norm,
                h.latent_dim ? h.key_dim - h.rope_dims : 0,
                h.rope_dims,
                nullptr};
    int64_t kv_head = (index - h.heads) / 2;
    bool second = (index - h.heads) % 2;
    float *row = job.key_value + int64_t{token} * h.kv_heads * HeadShape(h).stored;
    CacheSlot slot = cache_slot(h, token, static_cast<int>(kv_head), h.step.position[token]);
    if (h.latent_dim && second)
        return {row + h.latent_dim, h.rope_dims, nullptr, 0, h.rope_dims, slot.key + h.latent_dim};
    if (h.latent_dim) return {row, h.latent_dim, job.key_norm, 0, 0, slot.key};
    if (second)
        return {row + int64_t{h.kv_heads} * h.key_dim + kv_head * h.value_dim, h.value_dim, nullptr, 0, 0, slot.value};
    return {row + kv_head * h.key_dim, h.key_dim, job.key_norm, 0, h.rope_dims, slot.key};
}

/* The grid is tokens by parts. */
__global__ void store_keys(const __grid_constant__ gpu_storing job) {
    await_earlier_kernels();
    int token = static_cast<int>(blockIdx.x), index = static_cast<int>(blockIdx.y) * WARPS + thread_index() / WARP;
    if (index >= job.heads.heads + 2 * job.heads.kv_heads) return;
    Part part = find_part(job, token, index);
    int lane = thread_index() % WARP, pairs = part.turning / 2;
    float factor = 1;
    if (part.norm) {
        float squares = 0;
#pragma unroll 4
        for (int i = lane; i < part.width; i += WARP) squares += part.values[i] * part.values[i];
        squares = over_lanes(squares, WARP, Sum());
        __syncwarp();
        factor = rsqrtf(squares / static_cast<float>(part.width) + job.epsilon);
    }
    const float *turns = job.heads.step.turns + int64_t{token} * job.heads.rope_dims;
    for (int pair = lane; pair < pairs; pair += WARP) {
        int first = part.turned + (job.interleaved ? 2 * pair : pair), second = first + (job.interleaved ? 1 : pairs);
        float x = part.normed(first, factor), y = part.normed(second, factor), cosine = turns[pair],
              sine = turns[pairs + pair];
        part.put(first, x * cosine - y * sine);
        part.put(second, x * sine + y * cosine);
    }
    if (!part.norm && !part.cached) return;
#pragma unroll 4
    for (int i = lane; i < part.width; i += WARP)
        if (i < part.turned || i >= part.turned + part.turning) part.put(i, part.normed(i, factor));
}
} // namespace

void gpu_store_keys(gpu_queue *queue, const gpu_storing *job) {
    launch(queue, store_keys, dim3(job->tokens, ceil_div(job->heads.heads + 2 * job->heads.kv_heads, WARPS)),
           int64_t{WARPS} * WARP, 0, *job);
}
