/* The memory of the timings of a GPU's kernels, and the timing of a graph. */
#include "tests/bench/gpu_timing.h"

#include "proto/support/clock.h"

enum { NOISE_BYTES = 1 << 20 };

struct gpu_bench bench;

static struct {
    char *start;
    int64_t bytes, used;
} pool;

static void *quiet_noise(int mebibytes) {
    uint32_t *words = keep(aligned_bytes(NOISE_BYTES));
    for (int i = 0; i < NOISE_BYTES / 4; i++) words[i] = noise_bits() & 0xB3FFB3FF;
    char *memory = on_gpu(NULL, (int64_t)mebibytes * NOISE_BYTES);
    for (int64_t i = 0; i < mebibytes; i++)
        gpu_note(queue,
                 cudaMemcpyAsync(memory + i * NOISE_BYTES, words, NOISE_BYTES, cudaMemcpyHostToDevice, queue->stream));
    rig_finish();
    return memory;
}

void bench_open(bool small) {
    int kilohertz = 0, bits = 0;
    rig_open(NULL);
    gpu_note(queue, cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0));
    gpu_note(queue, cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, 0));
    bench.small = small;
    bench.bandwidth = 2e3 * kilohertz * bits / 8;
    pool.start = quiet_noise(sized(2000, 4));
    pool.bytes = (int64_t)sized(2000, 4) * NOISE_BYTES;
    bench.outputs = quiet_noise(sized(512, 2));
    void *inputs = quiet_noise(sized(256, 2));
    bench.inputs =
        (struct gpu_inputs){.floats = inputs, .levels = inputs, .scales = inputs, .halves = inputs, .factors = inputs};
}

void *unread_bytes(int64_t bytes) {
    if (bytes > pool.bytes) abort();
    if (pool.used + bytes > pool.bytes) pool.used = 0;
    char *start = pool.start + pool.used;
    pool.used += round_up(bytes, PANEL_ALIGNMENT);
    return start;
}

void start_graph(void) {
    gpu_note(queue, cudaStreamBeginCapture(queue->stream, cudaStreamCaptureModeThreadLocal));
}

cudaGraphExec_t end_graph(void) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t runnable = NULL;
    gpu_note(queue, cudaStreamEndCapture(queue->stream, &graph));
    gpu_note(queue, cudaGraphInstantiate(&runnable, graph, 0));
    cudaGraphDestroy(graph);
    rig_finish();
    return runnable;
}

static double best_seconds(void (*launch)(void *, int), void *job, int launches, int repeats, int tries) {
    start_graph();
    for (int i = 0; i < launches; i++) launch(job, i);
    cudaGraphExec_t graph = end_graph();
    double best = INFINITY;
    for (int try = 0; try < tries; try++) {
        double start = clock_seconds();
        for (int i = 0; i < repeats; i++) gpu_note(queue, cudaGraphLaunch(graph, queue->stream));
        rig_finish();
        best = fmin(best, clock_seconds() - start);
    }
    cudaGraphExecDestroy(graph);
    return best / repeats / launches;
}

double seconds_each(void (*launch)(void *job, int number), void *job) {
    enum { REPEATS = 4 };
    const double graph_seconds = 0.01;
    double once = best_seconds(launch, job, 1, 1, sized(2, 1));
    if (bench.small) return once;
    int launches = (int)fmin(MAX_LAUNCHES, ceil(graph_seconds / once));
    return best_seconds(launch, job, launches, launches > 1 ? REPEATS : 1, TRIES);
}
