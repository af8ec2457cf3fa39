/* Poisons, measures and saves a block's shared memory. */
#include "tests/emulator/shared.h"

#include <algorithm>

constexpr size_t CANARY_BYTES = 1024;
alignas(1024) thread_local unsigned char dynamic_shared[size_t{227} * 1024 + 4 + CANARY_BYTES];

namespace emulator {
namespace {

void *memory(const Span &span) {
    return reinterpret_cast<void *>(span.start); // NOLINT(performance-no-int-to-ptr): from the symbol table
}

Span dynamic_array(const Launch &launch) {
    return {reinterpret_cast<uintptr_t>(dynamic_shared), launch.dynamic_shared_bytes};
}

const std::vector<Span> &static_arrays() {
    static const auto *const arrays = [] {
        auto *placed = new std::vector<Span>(image().shared_arrays);
        for (Span &array : *placed) {
            array.start += reinterpret_cast<uintptr_t>(dynamic_shared) - image().dynamic_shared_offset;
            poison(memory(array), array.bytes);
        }
        poison(dynamic_shared, sizeof dynamic_shared);
        return placed;
    }();
    return *arrays;
}

} // namespace

bool find_shared(const Launch &launch, uintptr_t address, size_t bytes, Span &array) {
    array = dynamic_array(launch);
    for (const Span &candidate : static_arrays())
        if (candidate.holds(address, 1)) array = candidate;
    return array.holds(address, bytes);
}

bool near_shared(uintptr_t address) {
    auto near = [&](const Span &array) { return address - array.start < array.bytes + CANARY_BYTES; };
    return near({reinterpret_cast<uintptr_t>(dynamic_shared), sizeof dynamic_shared}) ||
           std::any_of(static_arrays().begin(), static_arrays().end(), near);
}

void renew_shared(const Launch &launch) {
    static_arrays();
    for (const Span &array : launch.kernel->shared_arrays) poison(memory(array), array.bytes);
    poison(dynamic_shared, launch.dynamic_shared_bytes);
}

void survey_shared(const Launch &launch) {
    std::vector<Span> &known = launch.kernel->shared_arrays;
    for (const Span &array : static_arrays()) {
        auto same = [&](const Span &other) { return other.start == array.start; };
        if (!is_poison(memory(array), array.bytes) && std::none_of(known.begin(), known.end(), same))
            known.push_back(array);
    }
    const char *name = launch.kernel->name.c_str();
    size_t bytes = launch.dynamic_shared_bytes;
    if (!is_poison(dynamic_shared + (bytes + 3) / 4 * 4, CANARY_BYTES))
        fail("%s writes past its %zu bytes of dynamic shared memory", name, bytes);
    size_t static_bytes = 0;
    for (const Span &array : known) static_bytes += array.bytes;
    if (static_bytes > launch.static_shared_limit)
        fail("%s uses %zu bytes of static shared memory, and its dynamic memory leaves %zu on GPU %d", name,
             static_bytes, launch.static_shared_limit, launch.device);
}

SavedShared save_shared(const Launch &launch) {
    std::vector<Span> arrays = launch.kernel->shared_arrays;
    arrays.push_back(dynamic_array(launch));
    SavedShared saved;
    for (const Span &array : arrays) {
        const auto *start = static_cast<const char *>(memory(array));
        saved.emplace_back(array, std::vector<char>(start, start + array.bytes));
    }
    return saved;
}

void restore_shared(const SavedShared &saved) {
    for (const auto &[array, contents] : saved)
        std::copy(contents.begin(), contents.end(), static_cast<char *>(memory(array)));
}

} // namespace emulator
