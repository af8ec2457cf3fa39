/* Writes a layer's compressed KV entries, or its indexer's keys, to the KV cache. */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/part.cuh"

namespace {
constexpr int MAX_THREADS = 256;

/* One warp's work, in place. LayerNorm is RMSNorm of the values less their mean, and then its bias. */
DEVICE_FUNCTION void apply_norm(const gpu_entries &job, float *values) {
    int lane = thread_index(), width = job.compressor.width;
    if (job.norm_bias) {
        float sum = 0;
        for (int i = lane; i < width; i += WARP) sum += values[i];
        float mean = over_lanes(sum, WARP, Sum()) / static_cast<float>(width);
        for (int i = lane; i < width; i += WARP) values[i] -= mean;
    }
    Part{values, width, job.norm, width, 0, 0, nullptr}.rms_norm(lane, job.epsilon);
    for (int i = lane; job.norm_bias && i < width; i += WARP) values[i] += job.norm_bias[i];
    __syncwarp();
}

/* A block is a token. */
__global__ void norm_inputs(const __grid_constant__ gpu_entries job) {
    await_earlier_kernels();
    apply_norm(job, job.norm_first + blockIdx.x * job.compressor.stride);
}

/* A block is a token. All its threads compress, and its first warp does the rest. */
__global__ void store_compressed_kv(const __grid_constant__ gpu_entries job) {
    __shared__ float entry[GPU_ENTRY_VALUES];
    await_earlier_kernels();
    const compressor &p = job.compressor;
    int token = static_cast<int>(blockIdx.x), lane = thread_index();
    float *unrotated = job.unrotated ? job.unrotated + token * job.unrotated_stride : nullptr;
    if (p.inputs) compressor_keep(&p, token, thread_index(), block_threads());
    if ((p.position[token] + 1) % p.ratio) {
        for (int i = thread_index(); unrotated && i < p.width; i += block_threads()) unrotated[i] = 0;
        return;
    }
    for (int i = thread_index(), first = compressor_run_start(&p, token); i < p.width; i += block_threads())
        entry[i] = compressor_result(&p, first, token, i);
    __syncthreads();
    if (lane >= WARP) return;
    if (job.norm && !job.norm_first) apply_norm(job, entry);
    for (int i = lane; unrotated && i < p.width; i += WARP) unrotated[i] = entry[i];
    __syncwarp();
    int64_t offset = entry_offset(p.ratio, p.pages + p.first_page[token], p.position[token] / p.ratio,
                                  cache_row_bytes(job.type, p.width), &p.page_map);
    Part part = {entry, p.width, nullptr, 0, job.first_rotated, job.rope_dims, job.cache + offset};
    part.rotate(lane, job.cos_sin + token * job.cos_sin_stride, job.interleaved);
    part.store(lane, job.type);
}

/* The block of each run's first token does that run. */
__global__ void save_compressor(const __grid_constant__ compressor p) {
    await_earlier_kernels();
    int token = static_cast<int>(blockIdx.x);
    if (token && p.first_page[token - 1] == p.first_page[token]) return;
    for (int i = thread_index(); i < p.width; i += block_threads()) compressor_save(&p, token, i);
}
} // namespace

void gpu_store_compressed_kv(gpu_queue *queue, const gpu_entries *job) {
    GPU_ENFORCE(gpu_compressed_kv_violation(job));
    int64_t threads = min64(round_up(job->compressor.width, WARP), MAX_THREADS);
    if (job->norm_first) launch(queue, norm_inputs, dim3(job->compressor.tokens), WARP, 0, *job);
    launch(queue, store_compressed_kv, dim3(job->compressor.tokens), threads, 0, *job);
    if (compressor_has_states(&job->compressor))
        launch(queue, save_compressor, dim3(job->compressor.tokens), threads, 0, job->compressor);
}
