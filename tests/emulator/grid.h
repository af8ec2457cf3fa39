/* One launch while it runs: its blocks one after another, and a block's threads as fibers. */
#pragma once

#include "tests/emulator/fiber.h"
#include "tests/emulator/shared.h"

#include <memory>

namespace emulator {

constexpr int MAX_THREADS = 1024;

inline uint64_t volume(const dim3 &size) {
    return uint64_t{size.x} * size.y * size.z;
}

/* Does a warp's operation, once all `lanes` have come to it. Each has brought a record, which is indexed by lane. */
using WarpOperation = void (*)(void *const records[warpSize], unsigned lanes);

struct Pipeline {
    struct Copy {
        void *to;
        const void *from;
        size_t bytes;
    };
    std::vector<Copy> copies;
    size_t committed = 0;
};

class Grid {
  public:
    Grid(std::shared_ptr<const Launch> to_run, uint64_t seed);
    Grid(const Grid &) = delete;
    Grid &operator=(const Grid &) = delete;
    ~Grid();

    /* Returns true at the end, and false if all threads of a block sleep. If `early`, the kernel before it has not yet
     * run: then one block runs, as far as cudaGridDependencySynchronize. */
    bool run(bool early);

    /* For the running thread. */
    void meet_block(int line);
    void meet_warp(unsigned mask, WarpOperation operation, void *record);
    void sleep();
    void fence_system();
    void await_predecessor();
    Pipeline &pipeline();

    const std::shared_ptr<const Launch> launch;
    bool triggered = false; /* a thread has let the next kernel begin */

  private:
    struct Thread {
        Context context;
        uint3 index;
        char *stack;
        Pipeline pipeline;
    };

    /* Sets of lanes. A live lane is in one of the other four, or is running. */
    struct Warp {
        unsigned live, ready, sleeping, at_barrier, meeting;
        unsigned first_lane;
        bool descending;
        unsigned masks[warpSize];
        WarpOperation operations[warpSize];
        void *records[warpSize];
    };

    [[noreturn]] static void thread_main();
    void begin_block();
    bool resume_block();
    void release(unsigned warp, unsigned lanes);
    void settle_meeting(unsigned warp, unsigned lane);
    void settle_barrier();
    void end_thread();
    void yield(Context &from);

    Random random;
    std::vector<Thread> threads;
    std::vector<Warp> warps;
    Context scheduler{};
    unsigned running = 0;     /* thread */
    unsigned ready_warps = 0; /* a set */
    unsigned live_threads = 0, threads_at_barrier = 0;
    unsigned signalling = MAX_THREADS; /* the last thread to pass a system fence, if any */
    int barrier_line = 0;
    uint64_t blocks_begun = 0, block = 0, block_stride = 1;
    bool is_early = false, awaited_predecessor = false;
    SavedShared saved;
};

const Launch &running_launch();
Pipeline &running_pipeline();
void meet_warp(unsigned mask, WarpOperation operation, void *record);

/* As `fail`, naming the kernel, block and thread. */
[[noreturn]] void fail_in_kernel(const char *format, ...) __attribute__((format(printf, 1, 2)));

} // namespace emulator
