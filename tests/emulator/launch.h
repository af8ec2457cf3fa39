/* Kernels, and their launches. */
#pragma once

#include "tests/emulator/image.h"
#include "tests/emulator/machine.h"

namespace emulator {

struct Kernel {
    std::string name;
    std::map<int, size_t> dynamic_shared_limits; /* by GPU, where raised or lowered */
    std::vector<Span> shared_arrays; /* those that it has been seen to write; only the scheduler's thread uses this */
};

struct Launch {
    struct alignas(64) CacheLine {
        char bytes[64];
    };

    Kernel *kernel;
    int device;
    dim3 grid, block;
    size_t dynamic_shared_bytes;
    bool programmatic; /* may begin before its predecessor ends */
    void (*enter)(const void *closure);
    std::vector<CacheLine> closure;
    size_t static_shared_limit = 0; /* what the dynamic memory leaves */
};

} // namespace emulator
