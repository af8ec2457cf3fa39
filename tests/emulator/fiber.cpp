/* Stacks, and the switch between them. swapcontext makes a system call each time, so x86-64 has a switch of its own. */
#include "tests/emulator/fiber.h"

#include "tests/emulator/machine.h"

#include <sys/mman.h>
#include <unistd.h>

namespace emulator {

char *all_stacks;

namespace {

constexpr size_t STACK_BYTES = size_t{128} * 1024;
constexpr size_t STAGGER_BYTES = 4096;

std::vector<char *> &spare_stacks() {
    static auto *const spare = new std::vector<char *>;
    return *spare;
}

} // namespace

/* A guard page lies below each stack. Stacks start at different offsets in their pages, to spread over the cache. */
char *take_stack() {
    static size_t made = 0;
    if (!spare_stacks().empty()) {
        char *stack = spare_stacks().back();
        spare_stacks().pop_back();
        return stack;
    }
    if (!all_stacks) {
        void *space = mmap(nullptr, ALL_STACKS_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (space == MAP_FAILED) fail("cannot reserve stacks for threads: %s", strerror(errno));
        all_stacks = static_cast<char *>(space);
    }
    size_t page = getpagesize(), start = made * (page + STACK_BYTES) + page;
    if (start + STACK_BYTES > ALL_STACKS_BYTES || mprotect(all_stacks + start, STACK_BYTES, PROT_READ | PROT_WRITE))
        fail("no room for the stacks of more than %zu threads", made);
    return all_stacks + start + made++ * 7 * 64 % STAGGER_BYTES;
}

void return_stack(char *stack) {
    spare_stacks().push_back(stack);
}

#ifdef __x86_64__
asm(R"(
    .pushsection .text
    .globl emulator_switch
    .hidden emulator_switch
    .type emulator_switch, @function
emulator_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

/* From the top: no return address for `entry`, `entry` itself, and the six registers that the switch pops. */
void start_context(Context &context, char *stack, void (*entry)()) {
    auto **top = reinterpret_cast<void **>(stack + STACK_BYTES - STAGGER_BYTES);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void *>(entry);
    context.stack_pointer = top - 8;
}
#else
void start_context(Context &context, char *stack, void (*entry)()) {
    getcontext(&context);
    context.uc_stack = {stack, 0, STACK_BYTES - STAGGER_BYTES};
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
}

void emulator_switch(Context *from, const Context *to) {
    swapcontext(from, to);
}
#endif

} // namespace emulator
