/* Checks a launch against the limits of the GPU, and queues it. */
#include "tests/emulator/stream.h"

using namespace emulator;

namespace {

constexpr int OLDEST_CAPABILITY = 70;
constexpr size_t DEFAULT_SHARED_LIMIT = size_t{48} * 1024;

Kernel &find_kernel(const void *function) {
    static auto *const kernels = new std::map<const void *, Kernel>;
    Kernel &kernel = (*kernels)[function];
    if (kernel.name.empty()) kernel.name = function_name(function);
    return kernel;
}

size_t dynamic_shared_limit(const Kernel &kernel, int device) {
    auto found = kernel.dynamic_shared_limits.find(device);
    return found == kernel.dynamic_shared_limits.end() ? DEFAULT_SHARED_LIMIT : found->second;
}

bool refused_or_without_code(Call &call, cudaError_t if_injected) {
    if (call.refused(if_injected)) return true;
    return machine().gpus[call.device].capability < OLDEST_CAPABILITY && call.end(cudaErrorNoKernelImageForDevice);
}

/* Raising a kernel's dynamic limit sets all of it aside, whatever a launch then uses. */
size_t static_shared_limit(const Launch &launch) {
    auto raised = launch.kernel->dynamic_shared_limits.find(launch.device);
    if (raised == launch.kernel->dynamic_shared_limits.end()) return DEFAULT_SHARED_LIMIT - launch.dynamic_shared_bytes;
    return std::min(DEFAULT_SHARED_LIMIT, machine().gpus[launch.device].shared_limit() - raised->second);
}

void check_shape(const Launch &launch) {
    const char *name = launch.kernel->name.c_str();
    const dim3 &grid = launch.grid, &block = launch.block;
    if (volume(grid) == 0 || grid.x > INT_MAX || grid.y > 65535 || grid.z > 65535)
        fail("%s is launched with a grid of %u x %u x %u blocks", name, grid.x, grid.y, grid.z);
    if (volume(block) == 0 || volume(block) > MAX_THREADS || block.z > 64)
        fail("%s is launched with blocks of %u x %u x %u threads", name, block.x, block.y, block.z);
    size_t limit = dynamic_shared_limit(*launch.kernel, launch.device);
    if (launch.dynamic_shared_bytes > limit)
        fail("%s is launched with %zu bytes of dynamic shared memory, and its limit on GPU %d is %zu", name,
             launch.dynamic_shared_bytes, launch.device, limit);
    if (launch.programmatic && machine().gpus[launch.device].capability < 90)
        fail("%s is launched with programmatic stream serialization, which needs compute capability 9.0", name);
}

void list_launch(const Launch &launch, const void *function) {
    static std::set<std::tuple<const void *, uint64_t, size_t>> listed;
    static FILE *const file = fopen(machine().launch_list.c_str(), "w");
    if (!file) fail("cannot write KMOE_EMULATE_LIST to %s: %s", machine().launch_list.c_str(), strerror(errno));
    if (listed.emplace(function, volume(launch.block), launch.dynamic_shared_bytes).second)
        fprintf(file, "%s %zu %zu\n", image().functions.at(reinterpret_cast<uintptr_t>(function)).c_str(),
                volume(launch.block), launch.dynamic_shared_bytes);
}

} // namespace

cudaError_t emulator::launch(const cudaLaunchConfig_t &config, const void *kernel, void (*enter)(const void *),
                             const void *closure, size_t bytes) {
    Call call("cudaLaunchKernelEx");
    if (refused_or_without_code(call, cudaErrorLaunchFailure)) return call.error;
    Stream &stream = resolve(call, config.stream);
    auto launch = std::make_shared<Launch>(Launch{
        &find_kernel(kernel), call.device, config.gridDim, config.blockDim, config.dynamicSmemBytes, false, enter, {}});
    if (stream.device != call.device)
        fail("%s is launched on a stream of GPU %d while GPU %d is current", launch->kernel->name.c_str(),
             stream.device, call.device);
    for (unsigned i = 0; i < config.numAttrs; i++)
        if (config.attrs[i].id == cudaLaunchAttributeProgrammaticStreamSerialization)
            launch->programmatic = config.attrs[i].val.programmaticStreamSerializationAllowed;
    if (launch->programmatic && stream.capture && machine().driver_version < 12030)
        fail("a launch with programmatic stream serialization is captured, which needs a driver for CUDA 12.3");
    check_shape(*launch);
    if (!machine().launch_list.empty()) list_launch(*launch, kernel);
    launch->static_shared_limit = static_shared_limit(*launch);
    launch->closure.resize(bytes / sizeof(Launch::CacheLine) + 1);
    memcpy(launch->closure.data(), closure, bytes);
    submit_work(call, stream, {Step::KERNEL, nullptr, nullptr, launch});
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *kernel) {
    Call call;
    if (refused_or_without_code(call, cudaErrorNoKernelImageForDevice)) return call.error;
    int capability = machine().gpus[call.device].capability;
    *attributes = {MAX_THREADS, static_cast<int>(dynamic_shared_limit(find_kernel(kernel), call.device)), capability,
                   capability};
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute /*attribute*/, int value) {
    Call call;
    if (refused_or_without_code(call, cudaErrorInvalidValue)) return call.error;
    if (value < 0 || static_cast<size_t>(value) > machine().gpus[call.device].shared_limit())
        return call.end(cudaErrorInvalidValue);
    find_kernel(kernel).dynamic_shared_limits[call.device] = value;
    return cudaSuccess;
}
