/* The one thread that runs the work of all streams: as late as it can, and in the least helpful legal order. */
#include "tests/emulator/memory.h"
#include "tests/emulator/stream.h"

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <thread>

namespace emulator {
namespace {

/* Work waits until a host thread blocks on it, or until the host has submitted nothing for this long. */
constexpr std::chrono::microseconds LAG{300};
constexpr std::chrono::microseconds SPIN_PAUSE{20};
constexpr size_t MAX_EARLY_KERNELS = 3;

using Lock = std::unique_lock<std::mutex>;

bool blocked(const Step &step) {
    return step.kind == Step::WAIT && !step.marker->reached;
}

bool runnable(const Stream &stream) {
    return !stream.steps.empty() && !stream.spinning && !blocked(stream.steps.front());
}

/* The newest step that a runnable stream can reach without waiting. */
uint64_t reach(const Stream &stream) {
    return std::prev(std::find_if(stream.steps.begin(), stream.steps.end(), blocked))->order;
}

class Scheduler {
  public:
    Scheduler() {
        std::thread([this] { serve(); }).detach();
    }

    void enqueue(Stream &stream, Step step) {
        if (busy.empty()) work_arrived.notify_one();
        if (stream.steps.empty()) {
            stream.rank = random.below(UINT32_MAX);
            busy.push_back(stream.shared_from_this());
        }
        step.order = ++submitted;
        stream.steps.push_back(std::move(step));
        resume_at = Clock::now() + LAG;
    }

    void await(Lock &lock, Marker &marker) {
        if (marker.reached) return;
        marker.waiting_threads++;
        waiting_threads++;
        work_arrived.notify_one();
        marker_reached.wait(lock, [&] { return marker.reached; });
    }

    std::vector<std::shared_ptr<Stream>> busy; /* the streams that hold steps */

  private:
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
                while (runnable(*stream) && !lagging()) advance(lock, *stream);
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
            if (!best || (newest_first ? reach(*stream) > reach(*best) : stream->rank > best->rank)) best = stream;
        }
        return best;
    }

    /* Runs the stream's first step, and removes it unless it is a kernel that sleeps. */
    void advance(Lock &lock, Stream &stream) {
        Step &step = stream.steps.front();
        Gpu &gpu = machine().gpus[stream.device];
        if (step.kind == Step::RECORD) reach_marker(*step.marker);
        if (step.kind == Step::TRANSFER && !gpu.fault) step.action();
        if (step.kind == Step::KERNEL && !gpu.fault) {
            if (!run_kernel(lock, stream)) {
                stream.spinning = ++sleeps;
                return;
            }
            gpu.launches[step.launch->kernel->name]++;
            if (injected("kernel")) gpu.fault = cudaErrorLaunchFailure;
        }
        stream.steps.pop_front();
        if (stream.steps.empty()) busy.erase(std::find(busy.begin(), busy.end(), stream.shared_from_this()));
    }

    void reach_marker(Marker &marker) {
        marker.reached = true;
        marker.when = Clock::now();
        if (marker.waiting_threads == 0) return;
        waiting_threads -= marker.waiting_threads;
        resume_at = marker.when + LAG;
        marker_reached.notify_all();
    }

    bool run_grid(Lock &lock, Step &step, bool early) {
        if (!step.grid) step.grid = std::make_shared<Grid>(step.launch, random.below(UINT32_MAX));
        lock.unlock();
        bool finished = step.grid->run(early);
        lock.lock();
        return finished;
    }

    /* Kernels that may overlap their predecessor go first, each with one block, as far as they can without it. */
    bool run_kernel(Lock &lock, Stream &stream) {
        for (size_t i = 1; i <= MAX_EARLY_KERNELS && i < stream.steps.size(); i++) {
            Step &next = stream.steps[i];
            if (next.kind != Step::KERNEL || !next.launch->programmatic) break;
            if (!next.grid) run_grid(lock, next, true);
            if (!next.grid->triggered) break;
        }
        return run_grid(lock, stream.steps.front(), false);
    }

    std::condition_variable work_arrived, marker_reached;
    Clock::time_point resume_at;
    int waiting_threads = 0;
    uint64_t submitted = 0, sleeps = 0;
    bool newest_first = true;
    bool contested = false; /* since all streams were last empty */
    Random random{machine().seed};
};

Scheduler &scheduler() {
    static auto *const instance = new Scheduler;
    return *instance;
}

} // namespace

void enqueue(Stream &stream, Step step) {
    scheduler().enqueue(stream, std::move(step));
}

void await(Call &call, Marker &marker) {
    scheduler().await(call.lock, marker);
}

void drain(Call &call, int device) {
    std::vector<std::shared_ptr<Marker>> ends;
    for (auto &stream : scheduler().busy) {
        if (device != EVERY_GPU && stream->device != device) continue;
        ends.push_back(std::make_shared<Marker>());
        stream->steps.push_back({Step::RECORD, ends.back()});
        stream->steps.back().order = std::prev(stream->steps.end(), 2)->order;
    }
    for (auto &end : ends) await(call, *end);
}

} // namespace emulator
