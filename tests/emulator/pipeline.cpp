/* A thread's asynchronous copies; see cuda_pipeline_primitives.h. */
#include "tests/emulator/access.h"
#include "tests/emulator/grid.h"

#include <cuda_pipeline_primitives.h>

void __pipeline_memcpy_async(void *shared, const void *global, size_t bytes) {
    if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % bytes)
        emulator::fail_in_kernel("misaligned address in an asynchronous copy of %zu bytes", bytes);
    emulator::check_access(global, bytes, false);
    emulator::check_access(shared, bytes, true);
    memset(shared, 0xFF, bytes);
    emulator::running_pipeline().copies.push_back({shared, global, bytes});
}

void __pipeline_commit() {
    emulator::Pipeline &pipeline = emulator::running_pipeline();
    pipeline.committed = pipeline.copies.size();
}

void __pipeline_wait_prior(size_t prior) {
    if (prior) emulator::fail_in_kernel("__pipeline_wait_prior(%zu) is not emulated", prior);
    auto &[copies, committed] = emulator::running_pipeline();
    for (size_t i = 0; i < committed; i++) memcpy(copies[i].to, copies[i].from, copies[i].bytes);
    copies.erase(copies.begin(), copies.begin() + static_cast<ptrdiff_t>(committed));
    committed = 0;
}
