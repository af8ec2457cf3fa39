/* Patches a GPU's expert table, and reads a share of a layer's uncached experts from pinned RAM. */
#include "kernels/cuda/expert_cache.h"
#include "kernels/cuda/launch.cuh"

namespace {
constexpr int THREADS = GPU_MAX_FETCH_PAIRS, AT_ONCE = 4, WEIGHTS = 2 * GPU_MATRICES;
/* Their loads, 512 KiB in all, are several times what a link has in flight. */
constexpr int MAX_FETCH_BLOCKS = 32;

/* One block. The patch is a parameter, so the host has no memory to keep until the kernel has run. */
__global__ void patch_experts(const __grid_constant__ gpu_table_patch patch, gpu_expert *table) {
    await_earlier_kernels();
    if (thread_index() < patch.count) table[patch.index[thread_index()]] = patch.entry[thread_index()];
}

static_assert(GPU_SPAN_UNIT == sizeof(float4) && GPU_MAX_SPANS <= THREADS);

struct PlacedUnit {
    float4 value;
    int to;
};

/* All blocks share the bytes. One loop covers all spans, so the link has no pause between them. */
DEVICE_FUNCTION void copy_expert(const gpu_expert_span *spans, int count, char *slot) {
    const gpu_expert_span *span = spans;
    int begin = 0;
    in_batches<AT_ONCE>(
        static_cast<int>(blockIdx.x) * THREADS + thread_index(), spans[count - 1].end,
        static_cast<int>(gridDim.x) * THREADS,
        [&](int i) {
            while (i >= span->end) begin = span++->end;
            int at = i - begin;
            return PlacedUnit{__ldcv(static_cast<const float4 *>(span->from) + at),
                              span->to + at / span->width * span->pitch + at % span->width};
        },
        [&](int /*i*/, const PlacedUnit &unit) { (&as<float4>(slot))[unit.to] = unit.value; });
}

/* Every block makes the same choice, with a thread for each pair. */
__global__ void __launch_bounds__(THREADS) fetch_misses(const __grid_constant__ gpu_miss_fetch job) {
    __shared__ int chosen[THREADS], fetched[THREADS];
    __shared__ bool is_miss[THREADS];
    __shared__ gpu_expert_span spans[GPU_MAX_SPANS];
    await_earlier_kernels();
    const gpu_choices &choices = job.choices;
    const int pair = thread_index(), pairs = choices.tokens * choices.top_k;
    const int expert = pair < pairs ? choices.chosen[pair / choices.top_k * choices.stride + pair % choices.top_k] : -1;
    chosen[pair] = expert;
    __syncthreads();
    bool is_first = pair < pairs;
    for (int other = 0; is_first && other < pair; other++) is_first = chosen[other] != expert;
    gpu_expert entry = is_first ? choices.experts[expert] : gpu_expert{};
    is_miss[pair] = is_first && entry.round == GPU_EXPERT_IN_RAM;
    __syncthreads();
    int misses = 0, rank = 0;
    for (int other = 0; other < pairs; other++) misses += is_miss[other], rank += is_miss[other] && other < pair;
    const int count = miss_share_count(job.share, misses);
    if (is_miss[pair] && rank < count) {
        fetched[rank] = expert;
        entry.round = choices.round;
#pragma unroll
        for (int m = 0; m < WEIGHTS; m++)
            if (job.offsets[m + 1] > job.offsets[m])
                entry.weights[m] = job.slots + rank * job.offsets[WEIGHTS] + job.offsets[m];
    }
    if (is_first && blockIdx.x == 0) job.table[expert] = entry;
    for (int slot = 0; slot < count; slot++) {
        __syncthreads();
        if (pair < job.span_count) spans[pair] = job.spans[fetched[slot] * job.span_count + pair];
        __syncthreads();
        copy_expert(spans, job.span_count, job.slots + slot * job.offsets[WEIGHTS]);
    }
}
} // namespace

void gpu_patch_experts(gpu_queue *queue, const gpu_table_patch *patch, gpu_expert *table) {
    launch(queue, patch_experts, dim3(1), GPU_MAX_PATCHES, 0, *patch, table);
}

void gpu_fetch_misses(gpu_queue *queue, const gpu_miss_fetch *job) {
    int64_t blocks = ceil_div(job->offsets[WEIGHTS], int64_t{sizeof(float4)} * THREADS * AT_ONCE);
    launch(queue, fetch_misses, dim3(min64(blocks, MAX_FETCH_BLOCKS)), THREADS, 0, *job);
}
