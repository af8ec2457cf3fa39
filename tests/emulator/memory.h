/* Who owns an address: a GPU, pinned host memory, or neither. All of this needs the machine's lock. */
#pragma once

#include "tests/emulator/image.h"
#include "tests/emulator/machine.h"

namespace emulator {

constexpr int HOST = -1;

struct Region : Span {
    int owner;       /* a GPU, or HOST */
    bool registered; /* by cudaHostRegister, so the memory is the program's */
};

const Region *find_region(uintptr_t address);

/* Whether the address is, or was, or borders on memory of a GPU. */
bool in_device_space(uintptr_t address);

/* "memory of GPU 1", "pageable host memory" and so on. */
std::string describe_address(uintptr_t address);

/* Device memory is mapped only while the scheduler works, so host code that follows a device pointer faults. */
void expose_device_memory(bool exposed);

} // namespace emulator
