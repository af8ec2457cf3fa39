/* Times a GPU's kernels on the shapes of published models.
 *
 * Each figure is one launch's share of a graph of many, as in a decode step. Every launch reads weights of its own, so
 * that the GPU's cache holds none of them. */
#include "proto/support/clock.h"
#include "tests/bench/gpu_timing.h"

/* The GPU sends a row, and the host answers with one at once. */
static void time_hand_over(int64_t floats) {
    struct mailbox *up = pinned(4 * floats + (int64_t)sizeof *up), *down = pinned(4 * floats + (int64_t)sizeof *down);
    const uint64_t zero = 0, *ticket = on_gpu(&zero, sizeof zero);
    start_graph();
    for (int i = 1; i <= MAX_LAUNCHES; i++) {
        gpu_send(queue, up, ticket, i, bench.outputs, floats);
        gpu_receive(queue, down, ticket, i, bench.outputs, floats, true);
    }
    cudaGraphExec_t graph = end_graph();
    double best = INFINITY, start = 0;
    for (int try = 0; try < sized(TRIES, 1); try++) {
        up->ticket = down->ticket = 0;
        gpu_note(queue, cudaGraphLaunch(graph, queue->stream));
        for (uint64_t i = 1; i <= MAX_LAUNCHES && queue->error == cudaSuccess; i++) {
            while (__atomic_load_n(&up->ticket, __ATOMIC_ACQUIRE) < i) continue;
            if (i == 1) start = clock_seconds();
            memcpy(mailbox_floats(down), mailbox_floats(up), 4 * floats);
            __atomic_store_n(&down->ticket, i, __ATOMIC_RELEASE);
        }
        best = fmin(best, clock_seconds() - start);
        rig_finish();
    }
    cudaGraphExecDestroy(graph);
    printf("A hand-over of %lld floats takes %.1f us, as half of a round trip.\n", (long long)floats,
           best / (MAX_LAUNCHES - 1) / 2 * 1e6);
}

static void time_transfers(void) {
    printf("\n");
    time_hand_over(2048);
    time_hand_over(7168);
}

static const struct {
    const char *name;
    void (*time)(void);
} PARTS[] = {{"gemv", time_decode_matmuls},
             {"gemm", time_gemms},
             {"attention", time_attention},
             {"linear", time_linear_attention},
             {"transfer", time_transfers}};

int main(int argc, char **argv) {
    bool small = false;
    unsigned chosen = 0;
    for (int i = 1; i < argc; i++) {
        int part = 0;
        while (part < COUNT_OF(PARTS) && strcmp(argv[i], PARTS[part].name) != 0) part++;
        if (part < COUNT_OF(PARTS)) {
            chosen |= 1U << part;
        } else if (strcmp(argv[i], "--small") == 0) {
            small = true;
        } else {
            fprintf(stderr, "usage: gpu_kernels [--small] [gemv|gemm|attention|linear|transfer]...\n");
            return 2;
        }
    }
    bench_open(small);
    printf("The GPU's memory has a bandwidth of %.0f GB/s.\n", bench.bandwidth / 1e9);
    for (int part = 0; part < COUNT_OF(PARTS); part++)
        if (!chosen || chosen >> part & 1) PARTS[part].time();
    return rig_clear(NULL);
}
