/* Times a GPU's link, its GEMV and its GEMM, before there is a plan or a model. */
#include <math.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/backend/cuda/cuda.h"
#include "proto/support/clock.h"

enum {
    MAX_WEIGHT_BYTES = 512 << 20, /* several times any GPU's L2 cache */
    MAX_COPY_BYTES = 64 << 20,
    MAX_COLS = 4096,
    MAX_TOKENS = 2048,
    MAX_GEMM_ROWS = 16384,
    MAX_SIZE = 12,
    TRIES = 3,
    FILLER = 0x33, /* whatever kind of number these bytes are read as, it is finite and not subnormal */
};
static const double ENOUGH_SECONDS = 0.002;
static const double ATTENTION_SHARE = 135.0 / 170; /* of the GEMM's rate, as calculated for an RTX 4090 */

struct gpu_timing {
    struct gpu_queue queue;
    cudaEvent_t start, end;
    char *memory, *weights, *pinned;
    int64_t weight_bytes, pinned_bytes, max_tokens;
    float *rows, *out;
    struct gpu_scratch scratch;
};

/* copy, gemv and gemm each queue work that grows with `size`, and return its bytes or operations. */
static double copy(struct gpu_timing *t, int size) {
    int64_t bytes = min64((int64_t)MAX_COPY_BYTES >> (MAX_SIZE - size) / 2, t->pinned_bytes);
    gpu_note(&t->queue, cudaEventRecord(t->start, t->queue.stream));
    gpu_note(&t->queue, cudaMemcpyAsync(t->weights, t->pinned, bytes, cudaMemcpyHostToDevice, t->queue.stream));
    return (double)bytes;
}

/* Returns the rows, of which there are as many as the weights have room for. */
static int multiply(struct gpu_timing *t, int64_t rows, int cols, int tokens) {
    int64_t panel = panel_bytes(TYPE_Q4_K, cols);
    rows = min64(rows, t->weight_bytes / panel * PANEL_ROWS);
    bool few = tokens <= GPU_FEW_TOKENS;
    gpu_prepare(
        &t->queue,
        &(struct gpu_preparation){
            .from = {t->rows, cols, 0}, .rows = tokens, .heads = 1, .cols = cols, .few = few, .to = t->scratch.inputs});
    gpu_note(&t->queue, cudaEventRecord(t->start, t->queue.stream));
    (few ? gpu_gemv : gpu_gemm)(&t->queue, &(struct gpu_matmul){.target = {{.panels = t->weights,
                                                                            .panel_bytes = panel,
                                                                            .type = TYPE_Q4_K,
                                                                            .rows = (int)rows,
                                                                            .out = t->out,
                                                                            .stride = rows}},
                                                                .targets = 1,
                                                                .cols = cols,
                                                                .tokens = tokens,
                                                                .inputs = t->scratch.inputs,
                                                                .float_stride = cols,
                                                                .scale = 1,
                                                                .heads = 1});
    return (int)rows;
}

static double gemv(struct gpu_timing *t, int size) {
    return (double)matrix_bytes(TYPE_Q4_K, multiply(t, 64 << size, MAX_COLS, 1), MAX_COLS);
}

static double gemm(struct gpu_timing *t, int size) {
    int cols = (int)min64(256 << size / 3, MAX_COLS), tokens = (int)min64(32 << size / 2, t->max_tokens);
    return 2.0 * multiply(t, min64(128 << size * 2 / 3, MAX_GEMM_ROWS), cols, tokens) * cols * tokens;
}

/* The work grows until it takes long beside a launch, which also brings an idle GPU and its link up to speed. The best
 * try counts, since the first may load a kernel. */
static double rate_of(struct gpu_timing *t, double (*queue_work)(struct gpu_timing *t, int size)) {
    double work = 0, seconds = 0;
    for (int size = 0; size <= MAX_SIZE && seconds < ENOUGH_SECONDS && t->queue.error == cudaSuccess; size++) {
        seconds = INFINITY;
        for (int try = 0; try < TRIES; try++) {
            float milliseconds = 0;
            work = queue_work(t, size);
            gpu_note(&t->queue, cudaEventRecord(t->end, t->queue.stream));
            gpu_note(&t->queue, cudaEventSynchronize(t->end));
            gpu_note(&t->queue, cudaEventElapsedTime(&milliseconds, t->start, t->end));
            seconds = fmin(seconds, milliseconds / 1e3);
        }
    }
    return work / fmax(seconds, 1e-6);
}

/* Where the driver does not pin shared memory, as on WSL, the store streams no faster than one thread fills the ring.
 */
static double host_copy_limit(const struct gpu_timing *t) {
    void *memory =
        mmap(NULL, t->pinned_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (memory == MAP_FAILED) return INFINITY;
    bool pins = cudaHostRegister(memory, t->pinned_bytes, cudaHostRegisterPortable) == cudaSuccess;
    double seconds = pins ? 0 : INFINITY;
    for (int try = 0; !pins && try < TRIES; try++) {
        double start = clock_seconds();
        memcpy(t->pinned, memory, t->pinned_bytes);
        seconds = fmin(seconds, clock_seconds() - start);
    }
    if (pins) cudaHostUnregister(memory);
    munmap(memory, t->pinned_bytes);
    return seconds > 0 ? (double)t->pinned_bytes / seconds : INFINITY;
}

/* The scratch is that of a model with only a width. */
static int64_t lay_out(struct gpu_timing *t) {
    struct arena arena = {.base = t->memory};
    struct layer layer = {0};
    t->weights = arena_take(&arena, t->weight_bytes);
    t->rows = take_words(&arena, t->max_tokens * MAX_COLS);
    t->out = take_words(&arena, t->max_tokens * MAX_GEMM_ROWS);
    gpu_take_scratch(&arena, &(struct description){.layers = 1, .hidden = MAX_COLS, .layer = &layer},
                     &(struct capacity){.context = 1, .chunk = (int)t->max_tokens, .sequences = 1}, &t->scratch);
    return arena.used;
}

static bool open_timing(struct gpu_timing *t, int device) {
    struct gpu_queue *queue = &t->queue;
    t->weight_bytes = min64(MAX_WEIGHT_BYTES, cuda_info(device)->free_bytes / 4);
    t->pinned_bytes = min64(MAX_COPY_BYTES, t->weight_bytes);
    t->max_tokens = max64(t->weight_bytes / (MAX_WEIGHT_BYTES / MAX_TOKENS), 2L * GPU_FEW_TOKENS);
    int64_t bytes = lay_out(t);
    return gpu_note(queue, cudaSetDevice(cuda_ordinal(device))) && gpu_open_kernels(queue, cuda_ordinal(device)) &&
           gpu_note(queue, cudaStreamCreateWithFlags(&queue->stream, cudaStreamNonBlocking)) &&
           gpu_note(queue, cudaEventCreate(&t->start)) && gpu_note(queue, cudaEventCreate(&t->end)) &&
           gpu_note(queue, cudaHostAlloc((void **)&t->pinned, t->pinned_bytes, cudaHostAllocPortable)) &&
           gpu_note(queue, cudaMalloc((void **)&t->memory, bytes)) && lay_out(t) &&
           gpu_note(queue, cudaMemsetAsync(t->memory, FILLER, bytes, queue->stream));
}

bool cuda_measure(int device, struct gpu_rates *rates, struct error *error) {
    struct gpu_timing t = {0};
    struct gpu_rates found = {.measured = true};
    if (open_timing(&t, device)) {
        found.gemm = rate_of(&t, gemm);
        found.attention = ATTENTION_SHARE * found.gemm;
        found.memory = rate_of(&t, gemv);
        found.link = rate_of(&t, copy);
        found.link = fmin(found.link, host_copy_limit(&t));
    }
    cudaFree(t.memory);
    if (t.pinned) cudaFreeHost(t.pinned);
    if (t.start) cudaEventDestroy(t.start);
    if (t.end) cudaEventDestroy(t.end);
    if (t.queue.stream) cudaStreamDestroy(t.queue.stream);
    cudaGetLastError();
    if (t.queue.error != cudaSuccess) return fail(error, "%s", cudaGetErrorString(t.queue.error));
    *rates = found;
    return true;
}
