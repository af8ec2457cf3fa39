/* The modelled machine: its rates, and the activities that share its RAM and links. */
#pragma once

#include "tests/emulator/clock/clock.h"
#include "tests/emulator/stream.h"

#include <cstdio>
#include <list>

namespace emulator {

constexpr double LAUNCH_SECONDS = 5e-6;

/* An engine does one activity at a time: the CPU's workers, a GPU's multiprocessors, or its copy engine in one
 * direction. */
enum { NO_ENGINE = -1, CPU_WORKERS = 0 };

struct Activity {
    int engine = NO_ENGINE;
    double latency = 0;          /* seconds before it draws on anything */
    double left = 0;             /* seconds at full speed */
    std::map<int, double> loads; /* at full speed, its part of each bandwidth that it shares */
    double *busy = nullptr;      /* in the span */
    std::function<void()> finish;
    double speed = 1;
    int lane = 0;              /* in the trace: the CPU, or the part of a GPU that it keeps busy */
    const char *name = "work"; /* in the trace */
    double began = -1;         /* when it first drew on anything */
};

class Timeline {
  public:
    Timeline();

    Activity for_host(int engine, double seconds, double ram_bytes);
    /* Also counts the step's bytes in the span. */
    Activity for_step(const Step &step, int device);

    /* It begins when its engine has done the earlier ones. */
    void add(Activity activity);
    /* Infinity if nothing is under way. */
    double next_change();
    /* Up to next_change(). Calls `finish` of the activities that end then. */
    void run_until(double time);

    int times_copied(uintptr_t start, size_t bytes) const;
    void begin_span();

    double now = 0;
    struct clock_host host {};
    struct clock_span span {};

  private:
    void share_bandwidth(std::vector<Activity *> rising);
    void count_copy(uintptr_t start, size_t bytes);
    std::vector<Activity *> under_way();
    void trace_activity(const Activity &activity) const;

    std::vector<double> link_bytes; /* a second, by GPU */
    double cpu_lag = 0, kernel_lag = 0, copy_lag = 0, download_lag = 0;
    std::list<Activity> activities;
    FILE *trace = nullptr;
    std::map<uintptr_t, int> copies; /* how often the host's bytes from each address to the next were copied */
};

} // namespace emulator
