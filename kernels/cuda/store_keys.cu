/* RMSNorm and RoPE of heads, and the write to the KV cache. A warp takes one part: a query, a key or a value. It works
 * in shared memory, where each stage need not wait for the last one's writes to reach the L2 cache. */
#include "kernels/cuda/cache.cuh"
#include "kernels/cuda/part.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int WARPS = 4;

/* Without a norm, only the rotated values of a query matter. */
DEVICE_FUNCTION Part query_part(const gpu_storing &job, int token, int head) {
    const gpu_heads &h = job.heads;
    float *query = head_query(h, int64_t{token} * h.heads + head);
    int first_rotated = HeadShape(h).has_values() ? 0 : h.key_dim - h.rope_dims;
    if (job.query_norm || h.compressed)
        return {query, h.key_dim, job.query_norm, h.key_dim, first_rotated, h.rope_dims, nullptr};
    return {query + (first_rotated & -4),
            (first_rotated % 4 + h.rope_dims + 3) & -4,
            nullptr,
            0,
            first_rotated % 4,
            h.rope_dims,
            nullptr};
}

DEVICE_FUNCTION Part cached_part(const gpu_storing &job, int token, int index) {
    const gpu_heads &h = job.heads;
    int64_t kv_head = index / 2;
    float *row = job.key_value + int64_t{token} * h.kv_heads * HeadShape(h).stored;
    CacheSlot slot = cache_slot(h, token_pages(h, token), index / 2, settled(h.step.position + token));
    if (HeadShape shape(h); !shape.has_values())
        return {row, shape.key, job.key_norm, shape.value, shape.key - h.rope_dims, h.rope_dims, slot.key};
    if (index % 2) {
        float *values = job.values_from_keys ? row : row + int64_t{h.kv_heads} * h.key_dim;
        return {
            values + kv_head * h.value_dim, h.value_dim, nullptr, job.value_norm ? h.value_dim : 0, 0, 0, slot.value};
    }
    return {row + kv_head * h.key_dim, h.key_dim, job.key_norm, job.key_norm ? h.key_dim : 0, 0, h.rope_dims, slot.key};
}

/* The whole warp calls this. */
DEVICE_FUNCTION void copy_floats(const float *from, float *to, int count) {
    in_batches<5>(
        thread_index() % WARP * 4, count, 4 * WARP, [&](int i) { return as<const float4>(from + i); },
        [&](int i, float4 v) { as<float4>(to + i) = v; });
    __syncwarp();
}

/* The grid is tokens by parts. A warp has `room` floats each for its values, their norm and their angles. */
__global__ void __launch_bounds__(WARPS *WARP)
    store_keys(const __grid_constant__ gpu_storing job, int parts, int room) {
    int lane = thread_index() % WARP, warp = thread_index() / WARP;
    int token = static_cast<int>(blockIdx.x), index = static_cast<int>(blockIdx.y) * WARPS + warp;
    if (index >= parts) return await_earlier_kernels();
    Part part =
        index < job.heads.heads ? query_part(job, token, index) : cached_part(job, token, index - job.heads.heads);
    float *home = part.values;
    part.values = &as<float>(dynamic_shared) + int64_t{3} * room * warp;
    float *norm = part.values + room, *cos_sin = norm + room;
    if (part.norm) copy_floats(part.norm, norm, part.normed), part.norm = norm;
    in_batches<4>(
        lane, part.rope_dims, WARP, [&](int i) { return settled(token_cos_sin(job.heads, token) + i); },
        [&](int i, float turn) { cos_sin[i] = turn; });
    await_earlier_kernels();

    copy_floats(home, part.values, part.width);
    if (part.normed) part.normalise(lane, job.epsilon);
    part.rotate(lane, cos_sin, job.interleaved);
    if (part.cached)
        part.store(lane, job.heads.cache_type);
    else
        copy_floats(part.values, home, part.width);
}
} // namespace

void gpu_store_keys(gpu_queue *queue, const gpu_storing *job) {
    HeadShape shape(job->heads);
    int parts = job->heads.heads + (shape.has_values() ? 2 * job->heads.kv_heads : 1);
    int64_t room = max64(max64(shape.key, shape.value), job->query_norm ? job->heads.key_dim : 0);
    launch(queue, store_keys, dim3(job->tokens, ceil_div(parts, WARPS)), int64_t{WARPS} * WARP, room * 4 * 3 * WARPS,
           *job, parts, static_cast<int>(room));
}
