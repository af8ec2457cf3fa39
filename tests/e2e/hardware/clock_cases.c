/* For test_clock.py: small CUDA programs under the clock, in a dry run. Prints, as JSON, the seconds after which each
 * one's calls had returned, and those after which its work had ended. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/emulator/clock/clock.h"

enum { GB = 1000000000, MANY = 2000, SMALL_BYTES = 2500000 };

static void *pinned, *pageable, *vram[2];
static cudaStream_t copies[2], compute;

static void must(cudaError_t result) {
    if (result == cudaSuccess) return;
    fprintf(stderr, "%s\n", cudaGetErrorName(result));
    exit(EXIT_FAILURE);
}

static void upload(int gpu, const void *from, size_t bytes, cudaStream_t stream) {
    must(cudaMemcpyAsync(vram[gpu], from, bytes, cudaMemcpyHostToDevice, stream));
}

static void one_link(void) {
    upload(0, pinned, GB, copies[0]);
}

static void two_links(void) {
    one_link();
    upload(1, pinned, GB, copies[1]);
}

static void two_streams(void) {
    one_link();
    upload(0, pinned, GB, compute);
}

static void pageable_copy(void) {
    upload(0, pageable, GB, copies[0]);
}

static void beside_gpu(void) {
    one_link();
    must(cudaMemsetAsync(vram[0], 0, GB, compute));
}

static void after_event(void) {
    cudaEvent_t copied;
    one_link();
    must(cudaEventCreate(&copied));
    must(cudaEventRecord(copied, copies[0]));
    must(cudaStreamWaitEvent(compute, copied, 0));
    must(cudaMemsetAsync(vram[0], 0, GB, compute));
    must(cudaEventDestroy(copied));
}

static void beside_cpu_arithmetic(void) {
    one_link();
    clock_charge_workers(0.04, GB);
}

static void beside_cpu_reads(void) {
    one_link();
    clock_charge_workers(0, 2.6 * GB);
}

static void many_copies(void) {
    for (int i = 0; i < MANY; i++) upload(0, pinned, SMALL_BYTES, copies[0]);
}

static void large_graph(void) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    must(cudaStreamBeginCapture(copies[0], cudaStreamCaptureModeThreadLocal));
    many_copies();
    must(cudaStreamEndCapture(copies[0], &graph));
    must(cudaGraphInstantiate(&executable, graph, 0));
    must(cudaGraphLaunch(executable, copies[0]));
}

static void report(const char *name, void (*program)(void)) {
    clock_begin_span();
    program();
    double returned = clock_span()->seconds;
    must(cudaDeviceSynchronize());
    must(cudaStreamSynchronize(copies[1]));
    printf("{\"name\": \"%s\", \"returned\": %.9f, \"ended\": %.9f, \"link\": %.9f, \"copied\": %d}\n", name, returned,
           clock_span()->seconds, clock_span()->gpu[0].to_gpu, clock_times_copied(pinned, 1));
}

int main(void) {
    clock_start();
    pageable = malloc(GB);
    must(cudaHostAlloc(&pinned, GB, cudaHostAllocPortable));
    for (int gpu = 1; gpu >= 0; gpu--) {
        must(cudaSetDevice(gpu));
        must(cudaMalloc(&vram[gpu], GB));
        must(cudaStreamCreateWithFlags(&copies[gpu], cudaStreamNonBlocking));
    }
    must(cudaStreamCreateWithFlags(&compute, cudaStreamNonBlocking));
#define REPORT(program) report(#program, program)
    REPORT(one_link);
    REPORT(two_links);
    REPORT(two_streams);
    REPORT(pageable_copy);
    REPORT(beside_gpu);
    REPORT(after_event);
    REPORT(beside_cpu_arithmetic);
    REPORT(beside_cpu_reads);
    REPORT(many_copies);
    REPORT(large_graph);
    return EXIT_SUCCESS;
}
