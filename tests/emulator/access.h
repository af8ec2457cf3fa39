/* Checks of the running kernel's loads and stores. */
#pragma once

#include <cstddef>

namespace emulator {

/* Call when another kernel begins or resumes. */
void forget_allowed_memory();
void check_access(const void *pointer, size_t bytes, bool writes);

} // namespace emulator
