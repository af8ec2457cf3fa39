/* The emulated machine: its GPUs, as the environment poses them, and the ways in which a call can fail. */
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace emulator {

struct Gpu {
    int capability = 0; /* 75 for 7.5 */
    size_t total_bytes = 0;
    size_t used_bytes = 0;
    bool watchdog = false;
    cudaError_t fault = cudaSuccess; /* once set, the GPU runs nothing more */
    /* For the report. */
    size_t peak_bytes = 0;
    size_t host_to_device_bytes = 0;
    size_t device_to_host_bytes = 0;
    size_t graph_launches = 0;
    std::map<std::string, size_t> launches, host_reads; /* by kernel; the second in bytes of pinned memory */

    size_t shared_limit() const; /* bytes for a block, after opting in */
};

struct Machine {
    std::mutex mutex; /* over all of the emulator's state, but that of the running grid */
    std::vector<Gpu> gpus;
    int driver_version = CUDART_VERSION;
    uint64_t seed = 1;
    bool checks_unwritten = false, checks_races = false;
    bool clocked = false, dry = false; /* see clock/clock.h */
    std::set<std::string> wait_sites;  /* as FILE:LINE, those that the program has come to */
    std::string dropped_waits;
    std::string launch_list; /* a file; if there is one, no work is run */
    std::string failing_call;
    long failing_turn = 0; /* from 1; 0 for every turn */
    long turns = 0;
};

Machine &machine();

/* These read the environment. A number may be a list, with an item for each GPU. */
std::string setting(const char *name, const char *otherwise);
double number_setting(const char *name, const char *otherwise, int max, size_t gpu = 0);

/* Ends the process: the program under test has broken one of CUDA's rules. */
[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Counts a turn of `name`, and says whether KMOE_EMULATE_FAIL asks for it to fail. */
bool injected(const char *name);

/* One call of the runtime API. It holds the machine's lock. */
struct Call {
    explicit Call(const char *function = __builtin_FUNCTION());
    /* Whether the call fails before it does anything: with no driver or GPU, after a fault, or with `if_injected`. */
    bool refused(cudaError_t if_injected = cudaErrorInvalidValue);
    /* Returns `result`, having kept it for cudaGetLastError if it is an error. */
    cudaError_t end(cudaError_t result);

    const char *name;
    std::unique_lock<std::mutex> lock;
    int device; /* the calling thread's */
    cudaError_t error = cudaSuccess;
};

/* Fills memory that a program may not read yet: NaN as floats and halves, and a wild index as integers. */
void poison(void *memory, size_t bytes);
bool is_poison(const void *memory, size_t bytes);
constexpr uint32_t POISON = 0x7FFF7FFF;

struct Random {
    uint64_t state;
    uint32_t below(uint32_t bound) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        return static_cast<uint32_t>((state >> 32) * bound >> 32);
    }
};

} // namespace emulator
