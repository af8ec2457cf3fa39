/* What decides when the streams' steps run: by default as late as they can, and under clock/ at their modelled times.
 */
#pragma once

#include "tests/emulator/stream.h"

namespace emulator {

class Scheduler {
  public:
    Scheduler() = default;
    Scheduler(const Scheduler &) = delete;
    Scheduler &operator=(const Scheduler &) = delete;
    virtual ~Scheduler() = default;

    void enqueue(Stream &stream, Step step);
    virtual void await(Call &call, Marker &marker) = 0;

    /* The call launches or copies, which takes its thread some time. */
    virtual void charge_call(Call & /*call*/) {
    }

    /* Before a kernel is queued or captured. */
    virtual void describe(Step & /*kernel*/) {
    }

    std::vector<std::shared_ptr<Stream>> busy; /* the streams that hold steps */

  protected:
    /* Before a step joins the stream. */
    virtual void expect_step(Stream &stream) = 0;
    /* A marker for which threads wait has been reached. */
    virtual void wake_waiters(Marker &marker) = 0;
    virtual double seconds() const = 0;
    /* As Grid::run. Shared memory is thread-local, so one thread must run all grids. */
    virtual bool run_grid(Step &step, bool early) = 0;

    /* Runs the stream's first step and removes it. False, with the step still there, for a kernel that sleeps. */
    bool advance(Stream &stream);

    Random random{machine().seed};

  private:
    void reach(Stream &stream, Marker &marker);
    bool resume(Stream &stream, Step &step, bool early);
    bool run_kernel(Stream &stream);

    uint64_t submitted = 0;
};

Scheduler &scheduler();
/* Before the first call of the runtime. */
void use_scheduler(Scheduler *instance);
Scheduler *new_lazy_scheduler();

inline bool blocked(const Step &step) {
    return step.kind == Step::WAIT && !step.marker->reached;
}

} // namespace emulator
