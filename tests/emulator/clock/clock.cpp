/* The scheduler of the clock. A thread that waits runs the simulation until some thread can go on, and hands over to
 * that one. A step takes effect at its end. */
#include "tests/emulator/clock/timeline.h"
#include "tests/emulator/clock/turns.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/scheduler.h"

#include <thread>
#include <utility>

namespace emulator {
namespace {

/* While all threads poll and nothing is under way, time passes in ticks that double, up to a deadlock. */
constexpr double FIRST_TICK = 1e-6, DEADLOCK_TICK = 100;

thread_local HostThread *own_thread;
thread_local Price *own_price;

void take(sem_t &semaphore) {
    while (sem_wait(&semaphore)) continue;
}

class ClockScheduler : public Scheduler {
  public:
    ClockScheduler() {
        sem_init(&grid_given, 0, 0);
        sem_init(&grid_run, 0, 0);
        std::thread([this] { run_grids(); }).detach();
        timeline.begin_span();
    }

    void await(Call &call, Marker &marker) override {
        marker.waiting_threads++;
        call.lock.unlock();
        while (!marker.reached) wait_for({&marker});
        call.lock.lock();
    }

    void charge_call(Call &call) override {
        call.lock.unlock();
        wait_for({nullptr, timeline.now + LAUNCH_SECONDS});
        call.lock.lock();
    }

    void describe(Step &kernel) override {
        const std::string &name = kernel.launch->kernel->name;
        if (!own_price && unpriced.insert(name).second) unpriced_names += (unpriced.size() > 1 ? " " : "") + name;
        if (!own_price || own_price->signal == name) return;
        kernel.work = std::exchange(own_price->work, nullptr);
        if (machine().dry && own_price->stand_in) kernel.action = std::exchange(own_price->stand_in, [] {});
    }

    void note_wait(HostThread &thread, const Wait &wait) {
        changes.certain += !wait.polls || !thread.wait.polls;
        changes.possible += thread.woken_by_certain_change;
        thread.wait = wait;
        thread.seen = changes;
        thread.waiting = true;
        thread.clock_reads = 0;
    }

    void resume(HostThread &thread) {
        thread.waiting = false;
        thread.woken_by_certain_change = thread.seen.certain != changes.certain;
        ready.push_back(&thread);
    }

    HostThread &next_thread() {
        std::lock_guard lock(machine().mutex);
        expose_device_memory(true);
        for (;;) {
            while (start_steps()) continue;
            double soonest = resume_due_threads();
            if (!ready.empty()) break;
            soonest = std::min(soonest, timeline.next_change());
            if (soonest == INFINITY)
                tick();
            else
                timeline.run_until(soonest);
        }
        HostThread &next = *ready.front();
        ready.pop_front();
        return next;
    }

    Timeline timeline;
    std::list<HostThread> threads;
    std::string unpriced_names;
    double tick_seconds = FIRST_TICK;

  private:
    void expect_step(Stream & /*stream*/) override {
    }

    void wake_waiters(Marker &marker) override {
        wake(&marker);
    }

    double seconds() const override {
        return timeline.now;
    }

    bool run_grid(Step &step, bool early) override {
        grid_job = [&] { return step.grid->run(early); };
        machine().mutex.unlock();
        sem_post(&grid_given);
        take(grid_run);
        machine().mutex.lock();
        return grid_finished;
    }

    [[noreturn]] void run_grids() {
        for (;;) {
            take(grid_given);
            grid_finished = grid_job();
            sem_post(&grid_run);
        }
    }

    /* A kernel that sleeps is tried again after each change, and once at first, as it may only have paused. */
    void end_step(Stream &stream) {
        const Step &step = stream.steps.front();
        bool seen_by_host = step.kind == Step::RECORD || (step.kind == Step::KERNEL && !step.action) ||
                            (step.kind == Step::TRANSFER && step.work().to_host_bytes > 0) || stream.steps.size() == 1;
        bool first_try = !stream.spinning;
        stream.spinning = advance(stream) ? 0 : changes.certain + changes.possible + 1;
        changes.certain += seen_by_host && (first_try || !stream.spinning);
        tick_seconds = stream.spinning ? tick_seconds : FIRST_TICK;
    }

    /* Returns whether any stream has moved on. */
    bool start_steps() {
        bool moved = false;
        for (const std::shared_ptr<Stream> &stream : std::vector(busy)) {
            const Step &step = stream->steps.front();
            if (timed.count(stream.get()) || blocked(step)) continue;
            if (stream->spinning == changes.certain + changes.possible + 1) continue;
            moved = true;
            if (step.marker || stream->spinning) {
                end_step(*stream);
                continue;
            }
            Activity activity = timeline.for_step(step, stream->device);
            activity.finish = [this, stream] {
                timed.erase(stream.get());
                end_step(*stream);
            };
            timed.insert(stream.get());
            timeline.add(std::move(activity));
        }
        return moved;
    }

    /* Returns when the next of the others is due. */
    double resume_due_threads() {
        double soonest = INFINITY;
        for (HostThread &thread : threads) {
            if (!thread.waiting) continue;
            bool stale = thread.seen.certain != changes.certain || thread.seen.possible != changes.possible;
            double due = thread.wait.polls && stale ? thread.wait.earliest : thread.wait.deadline;
            if (due <= timeline.now)
                resume(thread);
            else
                soonest = std::min(soonest, due);
        }
        return soonest;
    }

    void tick() {
        if (tick_seconds > DEADLOCK_TICK) fail("deadlock: all threads and streams wait, at %.6f s", timeline.now);
        timeline.run_until(timeline.now + tick_seconds);
        tick_seconds *= 2;
        changes.certain++;
    }

    std::deque<HostThread *> ready;
    std::set<const Stream *> timed; /* whose first step is on the timeline */
    std::set<std::string> unpriced;
    Changes changes;
    sem_t grid_given{}, grid_run{};
    std::function<bool()> grid_job;
    bool grid_finished = false;
};

ClockScheduler *simulation;

void charge(int engine, double seconds, double ram_bytes) {
    Activity activity = simulation->timeline.for_host(engine, seconds, ram_bytes);
    activity.finish = [key = &activity] { wake(key); };
    simulation->timeline.add(activity);
    simulation->tick_seconds = FIRST_TICK;
    wait_for({&activity});
}

} // namespace

HostThread &this_thread() {
    return *own_thread;
}

HostThread &add_thread() {
    HostThread &thread = simulation->threads.emplace_back();
    simulation->resume(thread);
    return thread;
}

void begin_thread(HostThread &thread) {
    own_thread = &thread;
    take(thread.turn);
}

void end_thread() {
    simulation->note_wait(*own_thread, {});
    own_thread->ended = true;
    wake(own_thread);
    sem_post(&simulation->next_thread().turn);
}

void wait_for(const Wait &wait) {
    simulation->note_wait(*own_thread, wait);
    sem_post(&simulation->next_thread().turn);
    take(own_thread->turn);
}

void wake(const void *key) {
    for (HostThread &thread : simulation->threads)
        if (thread.waiting && thread.wait.key == key) simulation->resume(thread);
}

Price::Price(std::function<Demand()> of_first, std::function<void()> in_dry_run, const char *kept)
    : work(std::move(of_first)), stand_in(std::move(in_dry_run)), signal(kept) {
    own_price = this;
}

Price::~Price() {
    own_price = nullptr;
}

} // namespace emulator

using namespace emulator;

void clock_start() {
    machine().clocked = true;
    machine().dry = number_setting("KMOE_EMULATE_DRY", "0", 1) != 0;
    use_scheduler(simulation = new ClockScheduler);
    own_thread = &simulation->threads.emplace_back();
}

double clock_now() {
    return simulation->timeline.now;
}

bool clock_is_dry() {
    return machine().dry;
}

const struct clock_host *clock_host() {
    return &simulation->timeline.host;
}

void clock_charge_workers(double seconds, double ram_bytes) {
    charge(CPU_WORKERS, seconds, ram_bytes);
}

void clock_charge_thread(double seconds, double ram_bytes) {
    charge(NO_ENGINE, seconds, ram_bytes);
}

void clock_enter_operation() {
    own_thread->in_operation = true;
}

void clock_leave_operation() {
    own_thread->in_operation = false;
}

bool clock_in_operation() {
    return own_thread->in_operation;
}

void clock_begin_span() {
    simulation->timeline.begin_span();
}

const struct clock_span *clock_span() {
    return &simulation->timeline.span;
}

int clock_times_copied(const void *start, size_t bytes) {
    return simulation->timeline.times_copied(reinterpret_cast<uintptr_t>(start), bytes);
}

const char *clock_unpriced_kernels() {
    return simulation->unpriced_names.c_str();
}
