/* What all schedulers do alike: queues that block when they are full, and the running of one step. */
#include "tests/emulator/scheduler.h"

#include <algorithm>

namespace emulator {
namespace {

constexpr size_t MAX_EARLY_KERNELS = 3;
constexpr size_t QUEUE_STEPS = 1024;
constexpr size_t RESUMING_STEPS = 992; /* a thread that found the queue full goes on when it holds so many */

Scheduler *chosen;

/* A marker that is reached once this step is done. */
std::shared_ptr<Marker> end_of(Step &step) {
    if (!step.done) step.done = std::make_shared<Marker>();
    return step.done;
}

} // namespace

void Scheduler::enqueue(Stream &stream, Step step) {
    expect_step(stream);
    if (stream.steps.empty()) busy.push_back(stream.shared_from_this());
    step.order = ++submitted;
    step.follows = host_history();
    stream.steps.push_back(std::move(step));
}

void Scheduler::reach(Stream &stream, Marker &marker) {
    marker.reached = true;
    marker.seconds = seconds();
    marker.history = stream.history;
    if (marker.waiting_threads) wake_waiters(marker);
}

bool Scheduler::resume(Stream &stream, Step &step, bool early) {
    if (!step.grid) step.grid = std::make_shared<Grid>(step.launch, random.below(UINT32_MAX));
    begin_accesses(stream, step);
    return run_grid(step, early);
}

/* Kernels that may overlap their predecessor go first, each with one block, as far as they can without it. */
bool Scheduler::run_kernel(Stream &stream) {
    for (size_t i = 1; i <= MAX_EARLY_KERNELS && i < stream.steps.size(); i++) {
        Step &next = stream.steps[i];
        if (next.kind != Step::KERNEL || next.action || !next.launch->programmatic) break;
        if (!next.grid) resume(stream, next, true);
        if (!next.grid->triggered) break;
    }
    return resume(stream, stream.steps.front(), false);
}

bool Scheduler::advance(Stream &stream) {
    Step &step = stream.steps.front();
    Gpu &gpu = machine().gpus[stream.device];
    begin_accesses(stream, step);
    if (step.kind == Step::RECORD) reach(stream, *step.marker);
    if (step.action && !gpu.fault) step.action();
    if (step.kind == Step::KERNEL && !gpu.fault) {
        if (!step.action && !run_kernel(stream)) return false;
        gpu.launches[step.launch->kernel->name]++;
        if (injected("kernel")) gpu.fault = cudaErrorLaunchFailure;
    }
    if (step.done) reach(stream, *step.done);
    stream.steps.pop_front();
    if (stream.steps.empty()) busy.erase(std::find(busy.begin(), busy.end(), stream.shared_from_this()));
    return true;
}

Scheduler &scheduler() {
    if (!chosen) chosen = new_lazy_scheduler();
    return *chosen;
}

void use_scheduler(Scheduler *instance) {
    chosen = instance;
}

void enqueue(Stream &stream, Step step) {
    scheduler().enqueue(stream, std::move(step));
}

void await(Call &call, Marker &marker) {
    scheduler().await(call, marker);
    host_learns(marker.history);
}

void await_room(Call &call, Stream &stream) {
    if (stream.capture || stream.steps.size() < QUEUE_STEPS) return;
    /* No program may count on this wait, so it orders nothing. */
    scheduler().await(call, *end_of(stream.steps[stream.steps.size() - RESUMING_STEPS - 1]));
}

void await_stream(Call &call, Stream &stream) {
    if (stream.steps.empty()) return host_learns(stream.history);
    await(call, *end_of(stream.steps.back()));
}

void drain(Call &call, int device) {
    std::vector<std::shared_ptr<Marker>> ends;
    for (auto &stream : scheduler().busy)
        if (device == EVERY_GPU || stream->device == device) ends.push_back(end_of(stream->steps.back()));
    for (auto &end : ends) await(call, *end);
    host_learns_all(device);
}

} // namespace emulator
