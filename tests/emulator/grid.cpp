/* Runs threads in a hostile order. A thread runs until it must wait, and a warp until all its threads must, so each
 * gets as far ahead of the others as the program's barriers allow. Which goes next is drawn at random. */
#include "tests/emulator/grid.h"

#include "tests/emulator/access.h"
#include "tests/emulator/races.h"

#include <cstdarg>
#include <numeric>
#include <utility>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

int running_architecture;

namespace {

Grid *running_grid;

uint3 coordinates(uint64_t index, const dim3 &size) {
    return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
            static_cast<unsigned>(index / size.x / size.y)};
}

/* The first member of a set of 32, going round from `start` in either direction. */
unsigned pick(unsigned set, unsigned start, bool descending) {
    unsigned rotated = set >> start | set << (-start % 32);
    return (start + (descending ? 31 - __builtin_clz(rotated) : __builtin_ctz(rotated))) % 32;
}

void need_architecture_900(const char *function) {
    if (running_architecture < 900) fail_in_kernel("%s needs compute capability 9.0", function);
}

} // namespace

Grid::Grid(std::shared_ptr<const Launch> to_run, uint64_t seed)
    : launch(std::move(to_run)), random{seed}, threads(volume(launch->block)),
      warps((threads.size() + warpSize - 1) / warpSize) {
    for (size_t i = 0; i < threads.size(); i++) {
        threads[i].index = coordinates(i, launch->block);
        threads[i].stack = take_stack();
        start_context(threads[i].context, threads[i].stack, thread_main);
    }
    uint64_t blocks = volume(launch->grid);
    block = random.below(UINT32_MAX) % blocks;
    block_stride = random.below(UINT32_MAX) % blocks;
    while (std::gcd(block_stride, blocks) != 1) block_stride++;
}

Grid::~Grid() {
    for (auto thread = threads.rbegin(); thread != threads.rend(); ++thread) return_stack(thread->stack);
}

bool Grid::run(bool early) {
    running_grid = this;
    running_architecture = 10 * machine().gpus[launch->device].capability;
    gridDim = launch->grid;
    blockDim = launch->block;
    is_early = early;
    forget_allowed_memory();
    restore_shared(saved);
    uint64_t last_block = early ? 1 : volume(gridDim);
    while (live_threads > 0 || blocks_begun < last_block) {
        if (live_threads == 0) begin_block();
        if (!resume_block()) break;
        if (blocks_begun == 1 && last_block > 1 && launch->kernel->shared_arrays.empty()) survey_shared(*launch);
    }
    survey_shared(*launch);
    saved = live_threads > 0 ? save_shared(*launch) : SavedShared();
    renew_shared(*launch);
    if (early || live_threads > 0) return false;
    if (launch->programmatic && !awaited_predecessor)
        fail("%s is launched with programmatic stream serialization, and never calls cudaGridDependencySynchronize",
             launch->kernel->name.c_str());
    return true;
}

void Grid::thread_main() {
    for (;;) {
        const Launch &launch = running_launch();
        launch.enter(launch.closure.data());
        running_grid->end_thread();
    }
}

void Grid::begin_block() {
    blocks_begun++;
    block = (block + block_stride) % volume(gridDim);
    renew_shared(*launch);
    live_threads = threads.size();
    for (unsigned w = 0; w < warps.size(); w++) {
        unsigned lanes = live_threads - w * warpSize;
        warps[w].live = warps[w].sleeping = lanes >= warpSize ? ~0U : (1U << lanes) - 1;
    }
}

/* Wakes the threads that sleep, and says whether the block then comes to its end. */
bool Grid::resume_block() {
    blockIdx = coordinates(block, gridDim);
    for (unsigned w = 0; w < warps.size(); w++) release(w, std::exchange(warps[w].sleeping, 0));
    running = warpSize * random.below(warps.size());
    yield(scheduler);
    if (live_threads == 0) return true;
    for (const Warp &warp : warps)
        if (warp.sleeping) return false;
    fail_in_kernel("deadlock: threads wait at different barriers or warp operations");
}

void Grid::release(unsigned warp, unsigned lanes) {
    if (!lanes) return;
    unsigned order = random.below(2 * warpSize);
    warps[warp].first_lane = order / 2;
    warps[warp].descending = order % 2;
    warps[warp].ready |= lanes;
    ready_warps |= 1U << warp;
}

/* Goes on with a ready thread, of the same warp if possible, or else returns to the scheduler. */
inline void Grid::yield(Context &from) {
    unsigned w = running / warpSize;
    if (!warps[w].ready) {
        ready_warps &= ~(1U << w);
        if (!ready_warps) return emulator_switch(&from, &scheduler);
        w = pick(ready_warps, random.below(warps.size()), false);
    }
    Warp &warp = warps[w];
    unsigned lane = pick(warp.ready, warp.first_lane, warp.descending);
    warp.ready &= ~(1U << lane);
    running = w * warpSize + lane;
    Thread &next = threads[running];
    threadIdx = next.index;
    if (&next.context != &from) emulator_switch(&from, &next.context);
}

/* Threads that have ended are not waited for, as on compute capability 7.0 and later. */
void Grid::end_thread() {
    if (!pipeline().copies.empty()) fail_in_kernel("the thread ends before it has waited for its asynchronous copies");
    unsigned w = running / warpSize;
    warps[w].live &= ~(1U << running % warpSize);
    live_threads--;
    for (unsigned left = warps[w].meeting; left; left = left & (left - 1) & warps[w].meeting)
        settle_meeting(w, __builtin_ctz(left));
    if (threads_at_barrier) settle_barrier();
    /* It has probably raised a flag. The others pause, so that a reader sees what they have not yet written. */
    if (running == signalling) {
        signalling = MAX_THREADS;
        for (Warp &warp : warps) warp.sleeping |= std::exchange(warp.ready, 0);
        ready_warps = 0;
    }
    yield(threads[running].context);
}

void Grid::settle_barrier() {
    if (threads_at_barrier < live_threads) return;
    threads_at_barrier = 0;
    for (unsigned w = 0; w < warps.size(); w++) release(w, std::exchange(warps[w].at_barrier, 0));
}

void Grid::meet_block(int line) {
    if (threads_at_barrier++ > 0 && line != barrier_line)
        fail_in_kernel("threads wait at different __syncthreads, on lines %d and %d", barrier_line, line);
    barrier_line = line;
    warps[running / warpSize].at_barrier |= 1U << running % warpSize;
    settle_barrier();
    Context &from = threads[running].context;
    /* The last to arrive has no claim to be the first to leave. */
    if (threads_at_barrier == 0) running = warpSize * random.below(warps.size());
    yield(from);
}

/* Does the operation at which `lane` waits, if all the lanes that it names have come to the same one. */
inline void Grid::settle_meeting(unsigned warp, unsigned lane) {
    Warp &w = warps[warp];
    unsigned lanes = w.masks[lane] & w.live;
    if (lanes & ~w.meeting) return;
    for (unsigned left = lanes; left; left &= left - 1) {
        int other = __builtin_ctz(left);
        if (w.masks[other] != w.masks[lane] || w.operations[other] != w.operations[lane]) return;
    }
    w.meeting &= ~lanes;
    w.operations[lane](w.records, lanes);
    release(warp, lanes);
}

void Grid::meet_warp(unsigned mask, WarpOperation operation, void *record) {
    unsigned lane = running % warpSize;
    Warp &warp = warps[running / warpSize];
    if (!(mask >> lane & 1)) fail_in_kernel("the mask %#x of a warp operation leaves out the calling lane", mask);
    warp.masks[lane] = mask;
    warp.operations[lane] = operation;
    warp.records[lane] = record;
    warp.meeting |= 1U << lane;
    settle_meeting(running / warpSize, lane);
    yield(threads[running].context);
}

void Grid::sleep() {
    warps[running / warpSize].sleeping |= 1U << running % warpSize;
    yield(threads[running].context);
}

void Grid::fence_system() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    note_system_fence();
    signalling = running;
}

void Grid::await_predecessor() {
    awaited_predecessor = true;
    while (is_early) sleep();
}

Pipeline &Grid::pipeline() {
    return threads[running].pipeline;
}

Pipeline &running_pipeline() {
    return running_grid->pipeline();
}

const Launch &running_launch() {
    return *running_grid->launch;
}

void meet_block(int line) {
    running_grid->meet_block(line);
}

void meet_warp(unsigned mask, WarpOperation operation, void *record) {
    running_grid->meet_warp(mask, operation, record);
}

void sleep_thread() {
    running_grid->sleep();
}

void fence_system() {
    running_grid->fence_system();
}

void fail_in_kernel(const char *format, ...) { // NOLINT(cert-dcl50-cpp): the compiler checks printf's formats
    char message[768];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    const Launch &launch = running_launch();
    fail("%s on GPU %d, block (%u, %u, %u), thread (%u, %u, %u): %s", launch.kernel->name.c_str(), launch.device,
         blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z, message);
}

} // namespace emulator

void cudaGridDependencySynchronize() {
    emulator::need_architecture_900(__func__);
    emulator::running_grid->await_predecessor();
}

void cudaTriggerProgrammaticLaunchCompletion() {
    emulator::need_architecture_900(__func__);
    emulator::running_grid->triggered = true;
}
