/* Small CUDA programs, each in a right form and with one mistake. tests/e2e/hardware/test_emulator.py runs them. */
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <string>
#include <vector>

using Scenarios = std::map<std::string, void (*)(bool mistaken)>;
Scenarios device_scenarios();
Scenarios intrinsic_scenarios();
Scenarios runtime_scenarios();

/* These end the program with "wrong result", or with the error's name. */
void expect(bool right, const char *file = __builtin_FILE(), int line = __builtin_LINE());
void must(cudaError_t result);

cudaStream_t new_stream();
cudaEvent_t new_event();
void expect_all(const int *on_device, int count, int value);

template <typename T>
T *to_device(const std::vector<T> &values) {
    T *memory = nullptr;
    must(cudaMalloc(&memory, values.size() * sizeof(T)));
    must(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    must(cudaDeviceSynchronize());
    return memory;
}

inline int *device_zeros(size_t count) {
    return to_device(std::vector<int>(count));
}

template <typename T>
std::vector<T> to_host(const T *memory, size_t count) {
    std::vector<T> values(count);
    must(cudaDeviceSynchronize());
    must(cudaMemcpy(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
}

struct Shape {
    unsigned blocks, threads;
    cudaStream_t stream = nullptr;
    size_t shared_bytes = 0;
    bool programmatic = false;
};

template <typename... Parameters, typename... Arguments>
void launch(const Shape &shape, void (*kernel)(Parameters...), Arguments... arguments) {
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes,
                              shape.stream, &overlap,      shape.programmatic};
    must(cudaLaunchKernelEx(&config, kernel, arguments...));
}

/* Captures what `submit` puts on the stream, and launches it as a graph: all at once, however slow the host is. */
template <typename Submit>
void replay(cudaStream_t stream, Submit submit, int times = 1) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    submit();
    must(cudaStreamEndCapture(stream, &graph));
    must(cudaGraphInstantiate(&executable, graph));
    must(cudaGraphDestroy(graph));
    for (int i = 0; i < times; i++) must(cudaGraphLaunch(executable, stream));
    must(cudaGraphExecDestroy(executable));
}
