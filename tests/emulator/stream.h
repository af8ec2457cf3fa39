/* Streams: queues of steps, which the scheduler runs or a capture keeps. All of this needs the machine's lock. */
#pragma once

#include "tests/emulator/grid.h"

#include <chrono>
#include <deque>
#include <functional>
#include <memory>

namespace emulator {

using Clock = std::chrono::steady_clock;

/* A point in a stream. */
struct Marker {
    bool reached = false;
    int waiting_threads = 0;
    Clock::time_point when;
};

struct Step {
    enum Kind { RECORD, WAIT, TRANSFER, KERNEL } kind;
    std::shared_ptr<Marker> marker{};       /* RECORD and WAIT */
    std::function<void()> action{};         /* TRANSFER; called under the lock */
    std::shared_ptr<const Launch> launch{}; /* KERNEL */
    std::shared_ptr<Grid> grid{};           /* KERNEL, once it has begun */
    uint64_t order = 0;                     /* of submission, over all streams */

    static Step transfer(std::function<void()> action) {
        return {TRANSFER, nullptr, std::move(action)};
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
};

constexpr int EVERY_GPU = -1;

/* scheduler.cpp */
void enqueue(Stream &stream, Step step);
void await(Call &call, Marker &marker);
/* Waits for the work that the streams of a GPU, or of EVERY_GPU, now hold. */
void drain(Call &call, int device);

/* stream.cpp */
/* The handle's stream, or for null the default stream of the caller's GPU. */
Stream &resolve(const Call &call, cudaStream_t handle);
void submit(Stream &stream, Step step);
cudaError_t synchronize(Call &call, Stream &stream);

/* graph.cpp */
void capture_step(Stream &stream, Step step);
/* Makes `stream` part of the capture, if it is not yet, and lets it follow a point there. */
void capture_follow(Stream &stream, const std::shared_ptr<Capture> &capture, const Progress &point);
void forbid_during_capture(const Call &call);

} // namespace emulator
