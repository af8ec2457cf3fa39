/* Fibers: the stacks on which a block's threads take turns. */
#pragma once

#include <cstddef>
#include <cstdint>
#include <ucontext.h>

namespace emulator {

constexpr size_t ALL_STACKS_BYTES = size_t{1} << 31;
extern char *all_stacks;

inline bool on_fiber_stack(uintptr_t address) {
    return all_stacks && address - reinterpret_cast<uintptr_t>(all_stacks) < ALL_STACKS_BYTES;
}

char *take_stack();
void return_stack(char *stack);

#ifdef __x86_64__
struct Context {
    void *stack_pointer;
};
#else
using Context = ucontext_t;
#endif

/* The first switch to `context` calls `entry`, which must not return. */
void start_context(Context &context, char *stack, void (*entry)());
extern "C" void emulator_switch(Context *from, const Context *to);

} // namespace emulator
