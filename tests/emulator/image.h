/* What the symbol table of the module, or of the test program, says about its kernels. */
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace emulator {

struct Span {
    uintptr_t start;
    size_t bytes;

    bool holds(uintptr_t address, size_t length) const {
        return address - start < bytes && length <= bytes - (address - start);
    }
};

struct Image {
    std::map<uintptr_t, std::string> functions; /* mangled names, by address */
    std::vector<Span> constants;                /* the read-only segments */
    std::vector<Span> shared_arrays;            /* static __shared__ ones, by offset in the thread's storage */
    uintptr_t dynamic_shared_offset = 0;
};

const Image &image();

/* Without namespaces, template arguments or parameters. */
std::string function_name(const void *function);

} // namespace emulator
