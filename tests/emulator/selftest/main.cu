/* Runs the scenario that the command line names. */
#include "tests/emulator/selftest/selftest.h"

#include <cstdio>
#include <cstdlib>

void expect(bool right, const char *file, int line) {
    if (right) return;
    fprintf(stderr, "%s:%d: wrong result\n", file, line);
    exit(1);
}

void must(cudaError_t result) {
    if (result == cudaSuccess) return;
    fprintf(stderr, "%s\n", cudaGetErrorName(result));
    exit(1);
}

cudaStream_t new_stream() {
    cudaStream_t stream = nullptr;
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

cudaEvent_t new_event() {
    cudaEvent_t event = nullptr;
    must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return event;
}

void expect_all(const int *on_device, int count, int value) {
    for (int found : to_host(on_device, count)) expect(found == value);
}

int main(int argc, char **argv) {
    Scenarios all = device_scenarios();
    all.merge(intrinsic_scenarios());
    all.merge(runtime_scenarios());
    auto chosen = all.find(argc > 1 ? argv[1] : "");
    if (chosen == all.end()) {
        for (const auto &scenario : all) puts(scenario.first.c_str());
        return 2;
    }
    chosen->second(argc > 2);
    must(cudaDeviceSynchronize());
    return 0;
}
