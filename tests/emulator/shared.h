/* Shared memory. It is the thread-local storage of the scheduler's thread, and all poison while no block runs. */
#pragma once

#include "tests/emulator/launch.h"

namespace emulator {

/* Whether the range lies in one static array, or in the launch's dynamic memory. If so, `array` is that one. */
bool find_shared(const Launch &launch, uintptr_t address, size_t bytes, Span &array);

/* For messages: whether the address is in or just beyond the storage of shared memory. */
bool near_shared(uintptr_t address);

/* Poisons what the kernel is known to write, for its next block. */
void renew_shared(const Launch &launch);

/* Learns which arrays the kernel has written, and checks that they fit the GPU. */
void survey_shared(const Launch &launch);

/* For a block that sleeps while other kernels run. */
using SavedShared = std::vector<std::pair<Span, std::vector<char>>>;
SavedShared save_shared(const Launch &launch);
void restore_shared(const SavedShared &saved);

} // namespace emulator
