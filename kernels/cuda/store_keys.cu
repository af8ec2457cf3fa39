/* The norms and rope of heads, and their way into the cache. A warp takes one part: a query, a key or a value. */
#include "kernels/cuda/cache.cuh"
#include "kernels/cuda/part.cuh"

namespace {
constexpr int WARPS = 4;

DEVICE_FUNCTION Part find_part(const gpu_storing &job, int token, int index) {
    const gpu_heads &h = job.heads;
    if (index < h.heads)
        return {head_query(h, int64_t{token} * h.heads + index),
                h.key_dim,
                job.query_norm,
                job.query_norm || h.compressed ? h.key_dim : 0,
                HeadShape(h).has_values() ? 0 : h.key_dim - h.rope_dims,
                h.rope_dims,
                nullptr};
    int64_t kv_head = (index - h.heads) / 2;
    float *row = job.key_value + int64_t{token} * h.kv_heads * HeadShape(h).stored;
    CacheSlot slot = cache_slot(h, token, static_cast<int>(kv_head), h.step.position[token]);
    if (HeadShape shape(h); !shape.has_values())
        return {row, shape.key, job.key_norm, shape.value, shape.key - h.rope_dims, h.rope_dims, slot.key};
    if ((index - h.heads) % 2)
        return {
            row + int64_t{h.kv_heads} * h.key_dim + kv_head * h.value_dim, h.value_dim, nullptr, 0, 0, 0, slot.value};
    return {row + kv_head * h.key_dim, h.key_dim, job.key_norm, job.key_norm ? h.key_dim : 0, 0, h.rope_dims, slot.key};
}

/* The grid is tokens by parts. */
__global__ void store_keys(const __grid_constant__ gpu_storing job, int parts) {
    await_earlier_kernels();
    int token = static_cast<int>(blockIdx.x), index = static_cast<int>(blockIdx.y) * WARPS + thread_index() / WARP;
    if (index >= parts) return;
    Part part = find_part(job, token, index);
    int lane = thread_index() % WARP;
    if (part.normed) part.normalise(lane, job.epsilon);
    part.rotate(lane, token_turns(job.heads, token), job.interleaved);
    if (part.cached) part.store(lane, job.heads.cache_type);
}
} // namespace

void gpu_store_keys(gpu_queue *queue, const gpu_storing *job) {
    int parts = job->heads.heads + (HeadShape(job->heads).has_values() ? 2 * job->heads.kv_heads : 1);
    launch(queue, store_keys, dim3(job->tokens, ceil_div(parts, WARPS)), int64_t{WARPS} * WARP, 0, *job, parts);
}
