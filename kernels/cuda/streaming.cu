/* What a GPU needs to run a prompt's experts in rounds: their loads, and a table of each round's experts. */
#include "kernels/cuda/expert_rounds.h"
#include "kernels/cuda/launch.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
/* The whole block calls this. Each expert's number of tokens, in shared memory. */
DEVICE_FUNCTION int *tokens_of_experts(const gpu_choices &choices) {
    int *counts = &as<int>(dynamic_shared);
    for (int e = thread_index(); e < choices.expert_count; e += block_threads()) counts[e] = 0;
    __syncthreads();
    for (int pair = thread_index(); pair < choices.tokens * choices.top_k; pair += block_threads())
        atomicAdd(&counts[choices.chosen[pair / choices.top_k * choices.stride + pair % choices.top_k]], 1);
    __syncthreads();
    return counts;
}

/* One block. */
__global__ void count_pairs(gpu_choices choices, float *pairs) {
    await_earlier_kernels();
    const int *counts = tokens_of_experts(choices);
    for (int e = thread_index(); e < choices.expert_count; e += block_threads())
        pairs[e] = static_cast<float>(counts[e]);
}

/* One block. An expert's count gives way to its round. */
__global__ void assign_rounds(gpu_choices choices, int max_pairs, gpu_expert *table) {
    await_earlier_kernels();
    int *counts = tokens_of_experts(choices);
    for (int e = thread_index(); e < choices.expert_count; e += block_threads()) {
        table[e] = choices.experts[e];
        if (table[e].round != choices.round) counts[e] = 0;
    }
    __syncthreads();
    for (int e = 0, round = 0, pairs = 0; thread_index() == 0 && e < choices.expert_count; e++) {
        if (pairs + counts[e] > max_pairs) round++, pairs = 0;
        pairs += counts[e];
        counts[e] = counts[e] ? round : -1;
    }
    __syncthreads();
    for (int e = thread_index(); e < choices.expert_count; e += block_threads()) table[e].round = counts[e];
}

/* One block. The list is a parameter, so the host has no memory to keep until the kernel has run. */
__global__ void list_experts(gpu_expert_list list, gpu_expert *table, int expert_count) {
    await_earlier_kernels();
    for (int e = thread_index(); e < expert_count; e += block_threads()) table[e] = {{}, -1};
    __syncthreads();
    for (int slot = thread_index(); slot < list.count; slot += block_threads()) {
        gpu_expert expert = list.first;
        for (const void *&weights : expert.weights)
            if (weights) weights = static_cast<const char *>(weights) + slot * list.slot_bytes;
        table[list.experts[slot]] = expert;
    }
}

int64_t counting_threads(const gpu_choices &choices) {
    return min64(round_up(int64_t{choices.tokens} * choices.top_k, WARP), 1024);
}
} // namespace

void gpu_count_pairs(gpu_queue *queue, const gpu_choices *choices, float *pairs) {
    launch(queue, count_pairs, dim3(1), counting_threads(*choices), int64_t{4} * choices->expert_count, *choices,
           pairs);
}

void gpu_assign_rounds(gpu_queue *queue, const gpu_choices *choices, int max_pairs, gpu_expert *table) {
    launch(queue, assign_rounds, dim3(1), counting_threads(*choices), int64_t{4} * choices->expert_count, *choices,
           max_pairs, table);
}

void gpu_list_experts(gpu_queue *queue, const gpu_expert_list *list, gpu_expert *table, int expert_count) {
    launch(queue, list_experts, dim3(1), min64(round_up(expert_count, WARP), 256), 0, *list, table, expert_count);
}
