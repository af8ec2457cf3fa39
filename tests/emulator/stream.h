/* Streams: queues of steps, which the scheduler runs or a capture keeps. All of this needs the machine's lock. */
#pragma once

#include "tests/emulator/grid.h"
#include "tests/emulator/races.h"

#include <deque>
#include <functional>
#include <memory>

namespace emulator {

/* A point in a stream. */
struct Marker {
    bool reached = false;
    int waiting_threads = 0;
    double seconds = 0; /* when it was reached */
    History history;
};

/* What a step asks of the machine, for the clock. */
struct Demand {
    double vram_bytes = 0, gemm_operations = 0, attention_operations = 0;
    double to_gpu_bytes = 0, to_host_bytes = 0; /* over the link */
    bool pageable = false;
    const void *source = nullptr; /* of to_gpu_bytes, if they lie side by side */
};

struct Step {
    enum Kind { RECORD, WAIT, TRANSFER, KERNEL } kind;
    std::shared_ptr<Marker> marker{};         /* RECORD and WAIT */
    std::function<void()> action{};           /* TRANSFER, or in place of a KERNEL; called under the lock */
    std::shared_ptr<const Launch> launch{};   /* KERNEL */
    std::shared_ptr<Grid> grid{};             /* KERNEL, once it has begun */
    uint64_t order = 0;                       /* of submission, over all streams */
    std::function<Demand()> work{};           /* optional; called as the step begins, so it may read device memory */
    std::shared_ptr<Marker> done{};           /* optional: reached at its end */
    std::shared_ptr<const History> follows{}; /* what the host knew to have ended when it was submitted */
    bool in_graph = false;

    static Step transfer(const Demand &work, std::function<void()> action) {
        Step step{TRANSFER, nullptr, std::move(action)};
        step.work = [work] { return work; };
        return step;
    }
};

struct Capture;

/* For each stream of a capture, how many of its kernels and transfers come before a point. */
using Progress = std::map<size_t, size_t>;

struct Stream : std::enable_shared_from_this<Stream> {
    int device = 0;
    std::deque<Step> steps;
    uint64_t spinning = 0; /* if its first step is a kernel that sleeps, the number of that sleep */
    uint32_t rank = 0;     /* for the scheduler */
    std::shared_ptr<Capture> capture;
    size_t branch = 0; /* in the capture */
    Progress progress;
    uint32_t number = 0; /* for races.cpp, from 1 */
    History history;
};

constexpr int EVERY_GPU = -1;

/* scheduler.cpp */
void enqueue(Stream &stream, Step step);
void await(Call &call, Marker &marker);
void await_stream(Call &call, Stream &stream);
/* Blocks while the stream's queue is full. */
void await_room(Call &call, Stream &stream);
/* Waits for the work that the streams of a GPU, or of EVERY_GPU, now hold. */
void drain(Call &call, int device);

/* stream.cpp */
/* The handle's stream, or for null the default stream of the caller's GPU. */
Stream &resolve(const Call &call, cudaStream_t handle);
void submit(Stream &stream, Step step);
/* For a kernel, a copy or a fill, which takes the caller time and may block it. */
void submit_work(Call &call, Stream &stream, Step step);
cudaError_t synchronize(Call &call, Stream &stream);

/* graph.cpp */
void capture_step(Stream &stream, Step step);
/* Makes `stream` part of the capture, if it is not yet, and lets it follow a point there. */
void capture_follow(Stream &stream, const std::shared_ptr<Capture> &capture, const Progress &point);
void forbid_during_capture(const Call &call);

} // namespace emulator
