/* A clock for the emulator: a model of a machine's time, in which one host thread runs at once and takes no time, until
 * it waits or is charged for work. So its figures depend on nothing but the program and the settings. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The product's calls of `name` come to the function that is defined after this; see rules.mk. */
#define WRAPPED(result, name)                                                                                          \
    __typeof__(name) __wrap_##name; /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */             \
    result __wrap_##name

/* Reads the settings. Call it first, on the main thread. */
void clock_start(void);
double clock_now(void);

/* In a dry run, only the arithmetic that steers the program is done. */
bool clock_is_dry(void);

struct clock_host {
    const char *name;
    double ram_bytes, operations; /* a second */
    double cpu_bytes;             /* the part of `ram_bytes` that the CPU alone can read */
};

const struct clock_host *clock_host(void);

/* Blocks the caller for work that takes so long with all of RAM's bandwidth. The CPU's workers do one job at a time; a
 * thread's own work runs beside them. */
void clock_charge_workers(double seconds, double ram_bytes);
void clock_charge_thread(double seconds, double ram_bytes);

/* Clock reads between these two are no sign of a thread that spins. */
void clock_enter_operation(void);
void clock_leave_operation(void);
bool clock_in_operation(void);

enum { CLOCK_GPUS = 16 };

/* Since clock_begin_span. Busy seconds leave out the fixed cost of each launch and copy. */
struct clock_span {
    double seconds, cpu;
    struct clock_gpu {
        double kernels, to_gpu, to_host; /* busy seconds */
        double to_gpu_bytes, to_host_bytes;
    } gpu[CLOCK_GPUS];
};

void clock_begin_span(void);
const struct clock_span *clock_span(void);
/* The most times that any byte of this host memory was copied to a GPU in the span. */
int clock_times_copied(const void *start, size_t bytes);
/* With spaces between them, the kernels that have run with no price in kernel_costs.cpp. */
const char *clock_unpriced_kernels(void);

#ifdef __cplusplus
}
#endif
