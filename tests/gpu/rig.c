#include "tests/gpu/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BUFFERS = 4096 };
enum memory_kind { ON_HOST, ON_GPU, PINNED };

static struct gpu_queue the_queue;
struct gpu_queue *const queue = &the_queue;

static struct {
    void *memory;
    enum memory_kind place;
} buffers[MAX_BUFFERS];
static int buffer_count;

static void must(cudaError_t result) {
    if (gpu_note(queue, result)) return;
    fprintf(stderr, "the GPU failed: %s\n", cudaGetErrorString(queue->error));
    exit(1);
}

static void *remember(void *memory, enum memory_kind place) {
    if (!memory || buffer_count == MAX_BUFFERS) abort();
    buffers[buffer_count].place = place;
    return buffers[buffer_count++].memory = memory;
}

int rig_open(void **state) {
    (void)state;
    must(cudaSetDevice(0));
    gpu_open_kernels(queue, 0);
    must(cudaStreamCreateWithFlags(&queue->stream, cudaStreamNonBlocking));
    return 0;
}

void rig_finish(void) {
    must(cudaStreamSynchronize(queue->stream));
}

int rig_clear(void **state) {
    (void)state;
    rig_finish();
    while (buffer_count > 0) {
        void *memory = buffers[--buffer_count].memory;
        if (buffers[buffer_count].place == ON_HOST)
            free(memory);
        else
            must(buffers[buffer_count].place == PINNED ? cudaFreeHost(memory) : cudaFree(memory));
    }
    return 0;
}

void *keep(const void *host) {
    return remember((void *)host, ON_HOST);
}

void *on_gpu(const void *host, int64_t bytes) {
    void *memory = NULL;
    must(cudaMalloc(&memory, bytes));
    must(host ? cudaMemcpyAsync(memory, host, bytes, cudaMemcpyHostToDevice, queue->stream)
              : cudaMemsetAsync(memory, 0xFF, bytes, queue->stream));
    rig_finish();
    return remember(memory, ON_GPU);
}

void *pinned(int64_t bytes) {
    void *memory = NULL;
    must(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped));
    return memset(remember(memory, PINNED), 0, bytes);
}

void *from_gpu(const void *memory, int64_t bytes) {
    void *host = keep(calloc(bytes, 1));
    must(cudaMemcpyAsync(host, memory, bytes, cudaMemcpyDeviceToHost, queue->stream));
    rig_finish();
    return host;
}

struct gpu_inputs rig_inputs(int64_t rows, int64_t cols) {
    return (struct gpu_inputs){.floats = on_gpu(NULL, 4 * rows * cols),
                               .levels = on_gpu(NULL, rows * cols),
                               .scales =
                                   on_gpu(NULL, ceil_div(rows * cols, 32) * (int64_t)sizeof(struct gpu_group_scale)),
                               .halves = on_gpu(NULL, 2 * rows * cols),
                               .factors = on_gpu(NULL, 4 * rows)};
}
