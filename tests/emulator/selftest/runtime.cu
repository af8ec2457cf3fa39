/* Scenarios of the runtime: streams, graphs, and the owners of memory. */
#include "tests/emulator/selftest/selftest.h"

#include <cstring>
#include <sched.h>
#include <unistd.h>

namespace {

constexpr int COUNT = 32;
constexpr size_t BYTES = COUNT * sizeof(int);

__global__ void increment(int *to, const int *from) {
    to[threadIdx.x] = from[threadIdx.x] + 1;
}

void add_one(cudaStream_t stream, int *to, const int *from) {
    launch({1, COUNT, stream}, increment, to, from);
}

int *pinned_zeros() {
    int *memory = nullptr;
    must(cudaHostAlloc(&memory, BYTES, cudaHostAllocMapped | cudaHostAllocPortable));
    memset(memory, 0, BYTES);
    return memory;
}

void follow(cudaStream_t later, cudaStream_t earlier) {
    cudaEvent_t event = new_event();
    must(cudaEventRecord(event, earlier));
    must(cudaStreamWaitEvent(later, event));
    must(cudaEventDestroy(event));
}

/* A host that is held up lets the GPU catch up, which hides a missing wait. So these scenarios have many rounds. */
constexpr int ROUNDS = 20;

void stream_wait(bool mistaken) {
    cudaStream_t first = new_stream(), second = new_stream();
    for (int round = 0; round < ROUNDS; round++) {
        int *middle = device_zeros(COUNT), *last = device_zeros(COUNT);
        add_one(first, middle, middle);
        if (!mistaken) follow(second, first);
        add_one(second, last, middle);
        expect_all(last, COUNT, 2);
    }
}

void host_wait(bool mistaken) {
    cudaStream_t stream = new_stream();
    int *staging = pinned_zeros(), *values = device_zeros(COUNT);
    for (int round = 0; round < ROUNDS; round++) {
        staging[0] = round;
        must(cudaMemcpyAsync(values, staging, BYTES, cudaMemcpyHostToDevice, stream));
        if (!mistaken) must(cudaStreamSynchronize(stream));
        staging[0] = -1;
        expect_all(values, 1, round);
    }
}

void between_gpus(bool mistaken) {
    int *passed = pinned_zeros(), *near = device_zeros(COUNT);
    cudaStream_t first = new_stream();
    add_one(first, near, near);
    must(cudaMemcpyAsync(passed, near, BYTES, cudaMemcpyDeviceToHost, first));
    cudaEvent_t sent = new_event();
    must(cudaEventRecord(sent, first));
    must(cudaSetDevice(1));
    int *far = device_zeros(COUNT);
    cudaStream_t second = new_stream();
    must(cudaStreamWaitEvent(second, sent));
    add_one(second, far, mistaken ? near : passed);
    expect_all(far, COUNT, 2);
}

void current_gpu(bool mistaken) {
    int *values = device_zeros(COUNT);
    cudaStream_t stream = new_stream();
    must(cudaSetDevice(mistaken));
    add_one(stream, values, values);
    expect_all(values, COUNT, 1);
}

void pageable_in_kernel(bool mistaken) {
    std::vector<int> host(COUNT, 4);
    int *values = device_zeros(COUNT);
    if (!mistaken) must(cudaHostRegister(host.data(), BYTES, cudaHostRegisterMapped));
    add_one(nullptr, values, host.data());
    expect_all(values, COUNT, 5);
    must(cudaHostUnregister(host.data()));
}

void device_on_host(bool mistaken) {
    int *values = mistaken ? device_zeros(COUNT) : pinned_zeros();
    /* Device memory is out of the host's reach once the GPU has come to rest. */
    for (int turn = 0; turn < (mistaken ? 100000 : 1); turn++) {
        expect(*static_cast<volatile int *>(values) == 0);
        usleep(100);
    }
}

void copy_direction(bool mistaken) {
    int *values = device_zeros(COUNT), *host = pinned_zeros();
    host[COUNT / 2] = host[0] = 3;
    must(cudaMemcpy2DAsync(values, sizeof(int), host, BYTES / 2, sizeof(int), 2,
                           mistaken ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice, new_stream()));
    expect_all(values, 2, 3);
    expect_all(values + 2, COUNT - 2, 0);
}

void freed_memory(bool mistaken) {
    int *values = device_zeros(COUNT);
    if (mistaken) must(cudaFree(values));
    add_one(nullptr, values, values);
    expect_all(values, COUNT, 1);
}

void unset_memory(bool mistaken) {
    int *values = nullptr;
    must(cudaMalloc(&values, BYTES));
    cudaStream_t stream = new_stream();
    if (!mistaken) must(cudaMemsetAsync(values, 0, BYTES, stream));
    add_one(stream, values, values);
    expect_all(values, COUNT, 1);
}

enum CaptureMistake { ALLOCATES, SYNCHRONIZES, COPIES_PAGEABLE, LEAVES_FORK };

template <CaptureMistake MISTAKE>
void forked_graph(bool mistaken) {
    auto makes = [=](CaptureMistake mistake) { return mistaken && mistake == MISTAKE; };
    cudaStream_t origin = new_stream(), fork = new_stream();
    int *values = device_zeros(COUNT), *result = pinned_zeros(), pageable[COUNT];
    auto submit = [&] {
        add_one(origin, values, values);
        if (makes(ALLOCATES)) device_zeros(1);
        if (makes(SYNCHRONIZES)) must(cudaStreamSynchronize(origin));
        follow(fork, origin);
        add_one(fork, values, values);
        if (!makes(LEAVES_FORK)) follow(origin, fork);
        must(
            cudaMemcpyAsync(makes(COPIES_PAGEABLE) ? pageable : result, values, BYTES, cudaMemcpyDeviceToHost, origin));
    };
    replay(origin, submit, 3);
    must(cudaStreamSynchronize(origin));
    expect(result[0] == 6);
}

/* Rings flags[0], waits for flags[1], and keeps shared memory meanwhile. */
__global__ void ask_host(int *answers, volatile int *flags) {
    __shared__ int kept[COUNT];
    kept[threadIdx.x] = 40;
    if (threadIdx.x == 0) {
        flags[0] = 1;
        __threadfence_system();
        while (!flags[1]) __nanosleep(100);
    }
    __syncthreads();
    answers[threadIdx.x] = kept[threadIdx.x ^ 1] + flags[1];
}

void hand_over(bool /*mistaken*/) {
    int *answers = device_zeros(COUNT), *other = device_zeros(COUNT), *flags = pinned_zeros();
    cudaStream_t waiting = new_stream(), working = new_stream();
    add_one(working, other, other);
    launch({1, COUNT, waiting}, ask_host, answers, flags);
    while (!__atomic_load_n(flags, __ATOMIC_ACQUIRE)) sched_yield();
    add_one(working, other, other);
    must(cudaStreamSynchronize(working));
    expect(cudaStreamQuery(waiting) == cudaErrorNotReady);
    __atomic_store_n(flags + 1, 2, __ATOMIC_RELEASE);
    expect_all(answers, COUNT, 42);
    expect_all(other, COUNT, 2);
}

__global__ void post(int *message, volatile int *flag, bool mistaken) {
    message[threadIdx.x] = 7;
    if (!mistaken) __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence_system();
    *flag = 1;
}

__global__ void collect(int *to, const volatile int *message, const volatile int *flag) {
    while (!*flag) __nanosleep(100);
    __threadfence_system();
    to[threadIdx.x] = message[threadIdx.x];
}

void barrier_before_flag(bool mistaken) {
    cudaStream_t writer = new_stream(), reader = new_stream();
    for (int round = 0; round < ROUNDS; round++) {
        int *message = pinned_zeros(), *flag = pinned_zeros(), *collected = device_zeros(COUNT);
        launch({1, COUNT, writer}, post, message, flag, mistaken);
        launch({1, COUNT, reader}, collect, collected, message, flag);
        expect_all(collected, COUNT, 7);
    }
}

/* Holds 3 MiB on GPU 0 at most, then 1 MiB on GPU 1. */
void allocate(bool /*mistaken*/) {
    constexpr size_t MEBIBYTE_OF_INTS = (size_t{1} << 20) / sizeof(int);
    must(cudaFree(device_zeros(2 * MEBIBYTE_OF_INTS)));
    for (int i = 0; i < 3; i++) device_zeros(MEBIBYTE_OF_INTS);
    must(cudaSetDevice(1));
    device_zeros(MEBIBYTE_OF_INTS);
}

} // namespace

Scenarios runtime_scenarios() {
    return {
        {"stream_wait", stream_wait},
        {"host_wait", host_wait},
        {"between_gpus", between_gpus},
        {"current_gpu", current_gpu},
        {"pageable_in_kernel", pageable_in_kernel},
        {"device_on_host", device_on_host},
        {"copy_direction", copy_direction},
        {"freed_memory", freed_memory},
        {"unset_memory", unset_memory},
        {"capture_allocation", forked_graph<ALLOCATES>},
        {"capture_synchronization", forked_graph<SYNCHRONIZES>},
        {"capture_pageable", forked_graph<COPIES_PAGEABLE>},
        {"capture_join", forked_graph<LEAVES_FORK>},
        {"barrier_before_flag", barrier_before_flag},
        {"hand_over", hand_over},
        {"allocate", allocate},
    };
}
