/* GCC's instrumentation calls these hooks for the loads and stores of a .cu file (see rules.mk). A kernel may touch
 * its stack, its shared memory, allocations of its own GPU, and pinned host memory, and may read constants. */
#include "tests/emulator/access.h"

#include "tests/emulator/grid.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/races.h"

namespace emulator {
namespace {

/* What the running kernel was found to be allowed, for reads and for writes; and the latest hit for each 4 KB. */
constexpr size_t HINTS = 64;
struct AllowedSpan : Span {
    bool global; /* device or pinned memory, which other streams can reach */
    bool on_host;
};
struct Allowed {
    AllowedSpan hints[HINTS];
    std::vector<AllowedSpan> *spans;
} allowed[2];
bool checks_unwritten, checks_races;

AllowedSpan find_allowed(uintptr_t address, size_t bytes, bool writes) {
    const Launch &launch = running_launch();
    Span span{reinterpret_cast<uintptr_t>(launch.closure.data()), launch.closure.size() * sizeof(Launch::CacheLine)};
    if (!writes && span.holds(address, bytes)) return {span, false, false};
    for (const Span &constants : image().constants)
        if (!writes && constants.holds(address, bytes)) return {constants, false, false};
    std::unique_lock lock(machine().mutex);
    const Region *region = find_region(address);
    bool reachable = region && (region->owner == HOST || region->owner == launch.device);
    if (reachable && region->holds(address, bytes)) return {*region, true, region->owner == HOST};
    if (find_shared(launch, address, bytes, span)) return {span, false, false};
    std::string place = reachable ? "past the end of an allocation" : describe_address(address);
    if (!region && near_shared(address)) place = "shared memory out of bounds";
    fail_in_kernel("%s %zu bytes at %#zx: %s", writes ? "writes" : "reads", bytes, address, place.c_str());
}

__attribute__((noinline)) void check_slowly(uintptr_t address, size_t bytes, bool writes) {
    AllowedSpan &hint = allowed[writes].hints[address / 4096 % HINTS];
    for (const AllowedSpan &span : *allowed[writes].spans) {
        if (!span.holds(address, bytes)) continue;
        hint = span;
        return;
    }
    hint = find_allowed(address, bytes, writes);
    allowed[writes].spans->push_back(hint);
}

__attribute__((noinline)) void check_written(uintptr_t address, size_t bytes) {
    if (!in_device_space(address)) return;
    for (uintptr_t word = address / 4 * 4; word < address + bytes; word += 4)
        if (*reinterpret_cast<const uint32_t *>(word) == POISON) // NOLINT(performance-no-int-to-ptr): a hook's argument
            fail_in_kernel("reads %zu bytes at %#zx: device memory that was never written", bytes, address);
}

__attribute__((noinline)) void count_host_read(size_t bytes) {
    const Launch &launch = running_launch();
    std::lock_guard lock(machine().mutex);
    machine().gpus[launch.device].host_reads[launch.kernel->name] += bytes;
}

/* The host code of a .cu file is instrumented too, and is told apart by its stack. */
inline bool in_kernel() {
    return on_fiber_stack(reinterpret_cast<uintptr_t>(__builtin_frame_address(0)));
}

__attribute__((always_inline)) inline void check(uintptr_t address, size_t bytes, bool writes) {
    if (!in_kernel() || on_fiber_stack(address)) return;
    if (!allowed[writes].hints[address / 4096 % HINTS].holds(address, bytes)) check_slowly(address, bytes, writes);
    if (!writes && allowed[0].hints[address / 4096 % HINTS].on_host) count_host_read(bytes);
    if (!writes && checks_unwritten) check_written(address, bytes);
    if (checks_races && allowed[writes].hints[address / 4096 % HINTS].global) note_access(address, bytes, writes);
}

/* Those hints whose accesses need no more than the check of their bounds. */
Span plain_hints[2][HINTS];

__attribute__((noinline)) void check_and_hint(uintptr_t address, size_t bytes, bool writes) {
    if (!in_kernel()) return;
    check(address, bytes, writes);
    const AllowedSpan &hint = allowed[writes].hints[address / 4096 % HINTS];
    bool watched = checks_races || (!writes && (checks_unwritten || !in_device_space(address)));
    if (!hint.global || !watched) plain_hints[writes][address / 4096 % HINTS] = hint;
}

/* Most accesses end here, with no stack frame. */
__attribute__((always_inline)) inline void check_quickly(uintptr_t address, size_t bytes, bool writes) {
    if (on_fiber_stack(address) || plain_hints[writes][address / 4096 % HINTS].holds(address, bytes)) return;
    check_and_hint(address, bytes, writes);
}

struct SourceLocation {
    const char *file;
    uint32_t line, column;
};

[[noreturn]] void fail_at(const SourceLocation &where, const char *what, uintptr_t value) {
    (in_kernel() ? fail_in_kernel : fail)("%s:%u: %s (%#zx)", where.file, where.line, what, value);
    abort();
}

} // namespace

void forget_allowed_memory() {
    checks_unwritten = machine().checks_unwritten;
    checks_races = machine().checks_races;
    memset(plain_hints, 0, sizeof plain_hints);
    for (Allowed &kind : allowed) {
        kind = {{}, kind.spans ? kind.spans : new std::vector<AllowedSpan>};
        kind.spans->clear();
    }
}

void check_access(const void *pointer, size_t bytes, bool writes) {
    check(reinterpret_cast<uintptr_t>(pointer), bytes, writes);
}

#define HOOKS(bytes)                                                                                                   \
    void __asan_load##bytes##_noabort(uintptr_t address) {                                                             \
        check_quickly(address, bytes, false);                                                                          \
    }                                                                                                                  \
    void __asan_store##bytes##_noabort(uintptr_t address) {                                                            \
        check_quickly(address, bytes, true);                                                                           \
    }

extern "C" {
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __asan_loadN_noabort(uintptr_t address, size_t bytes) {
    check_quickly(address, bytes, false);
}

void __asan_storeN_noabort(uintptr_t address, size_t bytes) {
    check_quickly(address, bytes, true);
}

void __ubsan_handle_type_mismatch_v1(const SourceLocation *where, uintptr_t address) {
    fail_at(*where, "misaligned address", address);
}

void __ubsan_handle_out_of_bounds(const SourceLocation *where, uintptr_t index) {
    fail_at(*where, "array index out of bounds", index);
}

/* Stack frames are not tracked, so there is nothing to undo before a function that never returns. */
void __asan_handle_no_return() {
}
}

} // namespace emulator
