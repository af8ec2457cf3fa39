/* How host threads and kernels meet the clock. Only the thread whose turn it is may call these. */
#pragma once

#include "tests/emulator/clock/clock.h"
#include "tests/emulator/stream.h"

#include <cmath>
#include <semaphore.h>

namespace emulator {

/* A wait ends at a wake() of its key or at its deadline. One that polls memory also ends, from `earliest` on, once
 * anything has happened that could have changed it. */
struct Wait {
    const void *key = nullptr;
    double deadline = INFINITY;
    bool polls = false;
    double earliest = 0;
};

/* Counts of what may have changed memory. A thread that polled and polls again has probably changed nothing. */
struct Changes {
    uint64_t certain = 0, possible = 0;
};

struct HostThread {
    HostThread() {
        sem_init(&turn, 0, 0);
    }

    sem_t turn{};
    Wait wait;
    Changes seen;
    bool waiting = false, woken_by_certain_change = false, ended = false, in_operation = false;
    int clock_reads = 0; /* since it last waited or took a lock */
};

HostThread &this_thread();
/* The creator calls the first, and the new thread the other two. */
HostThread &add_thread();
void begin_thread(HostThread &thread);
void end_thread();

void wait_for(const Wait &wait);
void wake(const void *key);

/* While it lasts, it prices the calling thread's launches. The first bears the work. In a dry run `stand_in`, if there
 * is one, replaces that launch, and the others are skipped. Kernels named `signal` always run, and bear no work. */
struct Price {
    explicit Price(
        std::function<Demand()> of_first, std::function<void()> in_dry_run = [] {}, const char *kept = "");
    Price(const Price &) = delete;
    Price &operator=(const Price &) = delete;
    ~Price();

    std::function<Demand()> work;
    std::function<void()> stand_in;
    std::string signal;
};

} // namespace emulator
