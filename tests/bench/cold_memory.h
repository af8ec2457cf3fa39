/* For the benchmarks of CPU kernels: more memory than any CPU cache holds, and the time that a plain read of it takes.
 */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "kernels/formats/layout.h"
#include "proto/support/clock.h"

enum { COLD_BYTES = 512 << 20 };

static inline char *cold_memory(void) {
    char *memory = mmap(NULL, COLD_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        perror("mmap");
        abort();
    }
    madvise(memory, COLD_BYTES, MADV_HUGEPAGE);
    return memory;
}

static inline double seconds_to_read(const char *memory) {
    double start = clock_seconds();
    for (const char *line = memory; line < memory + COLD_BYTES; line += LINE_BYTES) {
        __builtin_prefetch(line + 4096, 0, 2);
        (void)*(const volatile char *)line;
    }
    return clock_seconds() - start;
}

static inline void keep_min(double *min, double seconds) {
    if (*min == 0 || seconds < *min) *min = seconds;
}
