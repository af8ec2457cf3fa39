/* For threads that wait by spinning. */
#pragma once

/* Tells the processor that this thread is waiting in a loop. */
static inline void spin_pause(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* yield takes no time on most cores */
#endif
}
