/* The one thread that runs the work of all streams: as late as it can, and in the least helpful legal order. */
#include "tests/emulator/memory.h"
#include "tests/emulator/scheduler.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <thread>

namespace emulator {
namespace {

/* Work waits until a host thread blocks on it, or until the host has submitted nothing for this long. */
constexpr std::chrono::microseconds LAG{300};
constexpr std::chrono::microseconds SPIN_PAUSE{20};

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

bool runnable(const Stream &stream) {
    return !stream.steps.empty() && !stream.spinning && !blocked(stream.steps.front());
}

/* The newest step that a runnable stream can reach without waiting. */
uint64_t newest_step(const Stream &stream) {
    return std::prev(std::find_if(stream.steps.begin(), stream.steps.end(), blocked))->order;
}

class LazyScheduler : public Scheduler {
  public:
    LazyScheduler() {
        std::thread([this] { serve(); }).detach();
    }

    void await(Call &call, Marker &marker) override {
        if (marker.reached) return;
        marker.waiting_threads++;
        waiting_threads++;
        work_arrived.notify_one();
        marker_reached.wait(call.lock, [&] { return marker.reached; });
    }

  private:
    void expect_step(Stream &stream) override {
        if (busy.empty()) work_arrived.notify_one();
        if (stream.steps.empty()) stream.rank = random.below(UINT32_MAX);
        resume_at = Clock::now() + LAG;
    }

    void wake_waiters(Marker &marker) override {
        waiting_threads -= marker.waiting_threads;
        resume_at = Clock::now() + LAG;
        marker_reached.notify_all();
    }

    double seconds() const override {
        return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
    }

    bool run_grid(Step &step, bool early) override {
        machine().mutex.unlock();
        bool finished = step.grid->run(early);
        machine().mutex.lock();
        return finished;
    }

    bool lagging() const {
        return waiting_threads == 0 && Clock::now() < resume_at;
    }

    /* The thread inherits the signal mask and the CPUs of whichever thread submitted first, and wants neither. */
    static void detach_from_creator() {
        sigset_t signals;
        sigfillset(&signals);
        sigdelset(&signals, SIGSEGV);
        pthread_sigmask(SIG_SETMASK, &signals, nullptr);
        cpu_set_t cpus;
        memset(&cpus, 0xFF, sizeof cpus);
        sched_setaffinity(0, sizeof cpus, &cpus);
    }

    [[noreturn]] void serve() {
        detach_from_creator();
        Lock lock(machine().mutex);
        for (;;) {
            if (busy.empty() || lagging()) {
                rest(lock);
            } else if (std::shared_ptr<Stream> stream = choose()) {
                expose_device_memory(true);
                while (runnable(*stream) && !lagging())
                    if (!advance(*stream)) stream->spinning = ++sleeps;
            } else {
                work_arrived.wait_for(lock, SPIN_PAUSE);
                wake_spinner();
            }
        }
    }

    /* The one that has slept longest wakes, so a reader gets its turn before the writer that paused for it. */
    void wake_spinner() {
        Stream *oldest = nullptr;
        for (auto &stream : busy)
            if (stream->spinning && (!oldest || stream->spinning < oldest->spinning)) oldest = stream.get();
        if (oldest) oldest->spinning = 0;
    }

    void rest(Lock &lock) {
        expose_device_memory(false);
        if (!busy.empty()) {
            work_arrived.wait_until(lock, resume_at);
            return;
        }
        if (contested) newest_first = !newest_first;
        contested = false;
        work_arrived.wait(lock);
    }

    /* A wait that is missing lets a later step overtake an earlier one, so the stream that reaches the newest step
     * goes first. One schedule cannot invert every pair, so every other busy spell ranks the streams at random. */
    std::shared_ptr<Stream> choose() {
        std::shared_ptr<Stream> best;
        for (auto &stream : busy) {
            if (!runnable(*stream)) continue;
            contested |= best != nullptr;
            if (!best || (newest_first ? newest_step(*stream) > newest_step(*best) : stream->rank > best->rank))
                best = stream;
        }
        return best;
    }

    std::condition_variable work_arrived, marker_reached;
    Clock::time_point resume_at;
    int waiting_threads = 0;
    uint64_t sleeps = 0;
    bool newest_first = true;
    bool contested = false; /* since all streams were last empty */
};

} // namespace

Scheduler *new_lazy_scheduler() {
    return new LazyScheduler;
}

} // namespace emulator
