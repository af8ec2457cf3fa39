/* Reads the environment, answers questions about the GPUs, keeps errors, and writes the report. */
#include "tests/emulator/machine.h"

extern "C" {
#include "proto/support/size.h"
#undef fail
}

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace emulator {
namespace {

constexpr int OLDEST_DRIVER = CUDART_VERSION / 1000 * 1000;
constexpr int MULTIPROCESSORS = 4; /* few, so that grids sized by it stay cheap */

thread_local int current_device;
thread_local cudaError_t last_error;

/* The GPU's item of a list with commas. The last item serves the remaining GPUs. */
std::string item(std::string list, size_t gpu) {
    for (; gpu > 0 && list.find(',') != std::string::npos; gpu--) list.erase(0, list.find(',') + 1);
    return list.substr(0, list.find(','));
}

double number(const char *name, const std::string &text, int max) {
    char *end = nullptr;
    double value = strtod(text.c_str(), &end);
    if (text.empty() || *end || !(value >= 0 && value <= max))
        fail("%s holds \"%s\"; give a number from 0 to %d", name, text.c_str(), max);
    return value;
}

bool lazy_loading; /* as the environment said at the first call */

void write_counts(FILE *file, const char *key, const std::map<std::string, size_t> &counts) {
    fprintf(file, ", \"%s\": {", key);
    const char *separator = "";
    for (const auto &[name, count] : counts) {
        fprintf(file, "%s\"%s\": %zu", separator, name.c_str(), count);
        separator = ", ";
    }
    fputs("}", file);
}

void write_report() {
    std::string path = setting("KMOE_EMULATE_REPORT", "");
    if (path.empty()) return;
    std::lock_guard lock(machine().mutex);
    FILE *file = fopen(path.c_str(), "w");
    if (!file) fail("cannot write KMOE_EMULATE_REPORT to %s: %s", path.c_str(), strerror(errno));
    fputs("{\"devices\": [", file);
    for (const Gpu &gpu : machine().gpus) {
        fprintf(file,
                "%s\n {\"peak_bytes\": %zu, \"host_to_device_bytes\": %zu, \"device_to_host_bytes\": %zu, "
                "\"graph_launches\": %zu",
                &gpu == machine().gpus.data() ? "" : ",", gpu.peak_bytes, gpu.host_to_device_bytes,
                gpu.device_to_host_bytes, gpu.graph_launches);
        write_counts(file, "launches", gpu.launches);
        write_counts(file, "host_reads", gpu.host_reads);
        fputs("}", file);
    }
    fputs("\n], \"waits\": [", file);
    for (const std::string &site : machine().wait_sites)
        fprintf(file, "%s\"%s\"", &site == &*machine().wait_sites.begin() ? "" : ", ", site.c_str());
    fprintf(file, "], \"lazy_loading\": %s}\n", lazy_loading ? "true" : "false");
    fclose(file);
}

Machine *pose() {
    auto *posed = new Machine;
    lazy_loading = setting("CUDA_MODULE_LOADING", "LAZY") != "EAGER";
    posed->gpus.resize(lround(number_setting("KMOE_EMULATE_DEVICES", "2", 16)));
    for (size_t i = 0; i < posed->gpus.size(); i++) {
        int64_t bytes = 0;
        struct error error {};
        if (!size_parse(item(setting("KMOE_EMULATE_MEMORY", "8G"), i).c_str(), &bytes, &error))
            fail("KMOE_EMULATE_MEMORY: %s", error.message);
        posed->gpus[i].total_bytes = bytes;
        posed->gpus[i].used_bytes =
            lround(number_setting("KMOE_EMULATE_USED_MIB", "0", static_cast<int>(bytes / MIB), i)) * MIB;
        posed->gpus[i].watchdog = number_setting("KMOE_EMULATE_WATCHDOG", "0", 1, i) != 0;
        posed->gpus[i].capability = lround(10 * number_setting("KMOE_EMULATE_CAPABILITY", "9.0", 20, i));
    }
    int driver = lround(10 * number_setting("KMOE_EMULATE_DRIVER", "12.9", 20));
    posed->driver_version = driver / 10 * 1000 + driver % 10 * 10;
    posed->seed = lround(number_setting("KMOE_EMULATE_SEED", "1", INT_MAX));
    posed->checks_unwritten = number_setting("KMOE_EMULATE_UNWRITTEN", "0", 1) != 0;
    posed->checks_races = number_setting("KMOE_EMULATE_RACES", "0", 1) != 0;
    posed->dropped_waits = setting("KMOE_EMULATE_DROP", "");
    posed->launch_list = setting("KMOE_EMULATE_LIST", "");
    posed->dry = !posed->launch_list.empty();
    std::string failure = setting("KMOE_EMULATE_FAIL", "");
    size_t colon = failure.find(':');
    posed->failing_call = failure.substr(0, colon);
    if (colon != std::string::npos)
        posed->failing_turn = lround(number("KMOE_EMULATE_FAIL", failure.substr(colon + 1), INT_MAX));
    atexit(write_report);
    return posed;
}

const auto &poison_pattern() {
    static const auto pattern = [] {
        std::array<uint32_t, 1024> words{};
        words.fill(POISON);
        return words;
    }();
    return pattern;
}

struct ErrorText {
    cudaError_t error;
    const char *name;
    const char *description;
};

ErrorText error_text(cudaError_t error) {
#define TEXT(code, description)                                                                                        \
    { code, #code, description }
    static const ErrorText texts[] = {
        TEXT(cudaSuccess, "no error"),
        TEXT(cudaErrorInvalidValue, "invalid argument"),
        TEXT(cudaErrorMemoryAllocation, "out of memory"),
        TEXT(cudaErrorInsufficientDriver, "CUDA driver version is insufficient for CUDA runtime version"),
        TEXT(cudaErrorNoDevice, "no CUDA-capable device is detected"),
        TEXT(cudaErrorInvalidDevice, "invalid device ordinal"),
        TEXT(cudaErrorNoKernelImageForDevice, "no kernel image is available for execution on the device"),
        TEXT(cudaErrorNotReady, "device not ready"),
        TEXT(cudaErrorHostMemoryAlreadyRegistered, "part or all of the requested memory range is already mapped"),
        TEXT(cudaErrorHostMemoryNotRegistered, "pointer does not correspond to a registered memory region"),
        TEXT(cudaErrorLaunchFailure, "unspecified launch failure"),
    };
    for (const ErrorText &text : texts)
        if (text.error == error) return text;
    return {error, "unrecognized error code", "unrecognized error code"};
}

bool exists(int device) {
    return device >= 0 && static_cast<size_t>(device) < machine().gpus.size();
}

} // namespace

std::string setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

double number_setting(const char *name, const char *otherwise, int max, size_t gpu) {
    return number(name, item(setting(name, otherwise), gpu), max);
}

size_t Gpu::shared_limit() const {
    if (capability < 70) return 48 * KIB;
    if (capability < 80) return (capability == 75 ? 64 : 96) * KIB;
    if (capability == 80) return 163 * KIB;
    return (capability >= 90 && capability < 120 ? 227 : 99) * KIB;
}

/* Never destroyed: the scheduler's thread outlives main. */
Machine &machine() {
    static Machine *const posed = pose();
    return *posed;
}

void fail(const char *format, ...) { // NOLINT(cert-dcl50-cpp): the compiler checks printf's formats
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "emulator: %s\n", message);
    abort();
}

bool injected(const char *name) {
    Machine &m = machine();
    return m.failing_call == name && (++m.turns == m.failing_turn || m.failing_turn == 0);
}

Call::Call(const char *function) : name(function), lock(machine().mutex), device(current_device) {
}

bool Call::refused(cudaError_t if_injected) {
    if (machine().driver_version < OLDEST_DRIVER) return end(cudaErrorInsufficientDriver);
    if (machine().gpus.empty()) return end(cudaErrorNoDevice);
    return end(injected(name) ? if_injected : machine().gpus[device].fault);
}

cudaError_t Call::end(cudaError_t result) {
    if (result != cudaSuccess && result != cudaErrorNotReady) last_error = result;
    return error = result;
}

void poison(void *memory, size_t bytes) {
    const auto &pattern = poison_pattern();
    for (size_t at = 0; at < bytes; at += sizeof pattern)
        memcpy(static_cast<char *>(memory) + at, pattern.data(), std::min(sizeof pattern, bytes - at));
}

bool is_poison(const void *memory, size_t bytes) {
    const auto &pattern = poison_pattern();
    for (size_t at = 0; at < bytes; at += sizeof pattern)
        if (memcmp(static_cast<const char *>(memory) + at, pattern.data(), std::min(sizeof pattern, bytes - at)) != 0)
            return false;
    return true;
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t error) {
    return error_text(error).name;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error_text(error).description;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = machine().driver_version;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    Call call;
    *count = call.refused() ? 0 : static_cast<int>(machine().gpus.size());
    return call.error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    Call call;
    if (call.refused()) return call.error;
    if (!exists(device)) return call.end(cudaErrorInvalidDevice);
    const Gpu &gpu = machine().gpus[device];
    *properties = {"Emulated GPU",
                   gpu.total_bytes,
                   gpu.shared_limit(),
                   gpu.capability / 10,
                   gpu.capability % 10,
                   MULTIPROCESSORS,
                   1536,
                   1 + device,
                   0,
                   0};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    Call call;
    if (call.refused()) return call.error;
    if (!exists(device)) return call.end(cudaErrorInvalidDevice);
    const Gpu &gpu = machine().gpus[device];
    const std::map<cudaDeviceAttr, int> values = {
        {cudaDevAttrMultiProcessorCount, MULTIPROCESSORS},
        {cudaDevAttrKernelExecTimeout, gpu.watchdog},
        {cudaDevAttrMemoryClockRate, 1000000},
        {cudaDevAttrGlobalMemoryBusWidth, 64},
        {cudaDevAttrL2CacheSize, MIB},
        {cudaDevAttrCanUseHostPointerForRegisteredMem, 1},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.shared_limit()},
    };
    *value = values.at(attribute);
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    Call call;
    if (exists(device)) call.device = device;
    bool refused = call.refused();
    current_device = call.device; /* also to a GPU that has faulted, so that its resources can be released */
    if (refused) return call.error;
    return call.end(exists(device) ? cudaSuccess : cudaErrorInvalidDevice);
}
