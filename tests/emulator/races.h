/* With KMOE_EMULATE_RACES, finds two accesses of kernels or copies to one word, one a write, that nothing orders.
 *
 * Each stream has a vector clock. Events, the host's waits, and a flag that a kernel writes or reads beside
 * __threadfence_system carry it. The host counts as one thread, and its own accesses are not seen. */
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

namespace emulator {

struct Step;
struct Stream;

/* For each stream, by number, the last of its accesses that is known to have ended. */
using History = std::map<uint32_t, uint32_t>;

/* These need the machine's lock. */
std::shared_ptr<const History> host_history();
void host_learns(const History &history);
void host_learns_all(int device); /* that a GPU, or EVERY_GPU, has run so far */
/* The accesses that are noted from now on are this step's. */
void begin_accesses(Stream &stream, const Step &step);

/* For the running step. */
void note_access(uintptr_t address, size_t bytes, bool writes);
void note_system_fence();

} // namespace emulator
