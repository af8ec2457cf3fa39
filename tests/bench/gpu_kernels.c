/* Times a GPU's kernels on the shapes of Qwen3-30B-A3B and DeepSeek-V3.
 *
 * Each figure is one launch's share of a graph of many, as in a decode step. Every launch reads weights of its own, so
 * that the GPU's cache holds none of them. */
#include <stdio.h>

#include "proto/support/clock.h"
#include "tests/gpu/rig.h"
#include "tests/unit/noise.h"

enum { POOL_BYTES = 2000 << 20, LAUNCHES = 48, TRIES = 5, TOP_K = 8, PREFILL_TOKENS = 1024, WIDEST = 16384 };

/* In a pass, the router directly precedes the experts' gate and up, unless the model has shared experts. */
enum routed { DENSE, JUST_ROUTED, ROUTED_EARLIER };

/* `count` is the number of heads, or of a token's experts. */
struct bench_shape {
    const char *name;
    enum weight_type type;
    int rows, cols, count;
    enum routed routed;
    int in_a_step;
};

static const struct bench_shape QWEN3_30B[] = {{"query, key, value", TYPE_Q4_K, 5120, 2048, 1, DENSE, 48},
                                               {"output", TYPE_Q4_K, 2048, 4096, 1, DENSE, 48},
                                               {"router", TYPE_F32, 128, 128, 16, DENSE, 48},
                                               {"experts' gate, up", TYPE_Q4_K, 1536, 2048, TOP_K, JUST_ROUTED, 48},
                                               {"experts' down", TYPE_Q4_K, 2048, 768, TOP_K, ROUTED_EARLIER, 24},
                                               {"experts' down", TYPE_Q6_K, 2048, 768, TOP_K, ROUTED_EARLIER, 24},
                                               {"head", TYPE_Q6_K, 151936, 2048, 1, DENSE, 1},
                                               {0}};

static const struct bench_shape DEEPSEEK_V3[] = {
    {"both latents", TYPE_Q4_K, 2112, 7168, 1, DENSE, 61},
    {"query", TYPE_Q4_K, 24576, 1536, 1, DENSE, 61},
    {"absorbing", TYPE_Q5_0, 512, 128, 128, DENSE, 61},
    {"expanding", TYPE_Q4_K, 128, 512, 128, DENSE, 61},
    {"output", TYPE_Q4_K, 7168, 16384, 1, DENSE, 61},
    {"router", TYPE_F32, 256, 448, 16, DENSE, 58},
    {"shared gate, up", TYPE_Q4_K, 4096, 7168, 1, DENSE, 58},
    {"shared down", TYPE_Q6_K, 7168, 2048, 1, DENSE, 58},
    {"experts' gate, up", TYPE_Q4_K, 4096, 7168, TOP_K, ROUTED_EARLIER, 58},
    {"experts' down", TYPE_Q4_K, 7168, 2048, TOP_K, ROUTED_EARLIER, 29},
    {"experts' down", TYPE_Q6_K, 7168, 2048, TOP_K, ROUTED_EARLIER, 29},
    {"head", TYPE_Q6_K, 129280, 7168, 1, DENSE, 1},
    {0}};

static struct {
    double bandwidth; /* by the memory's clock and width */
    char *pool;
    int64_t used;
    struct gpu_inputs inputs;
    float *floats;
} bench;

static char *unread_bytes(int64_t bytes) {
    if (bench.used + bytes > POOL_BYTES) bench.used = 0;
    char *start = bench.pool + bench.used;
    bench.used += round_up(bytes, PANEL_ALIGNMENT);
    return start;
}

static void start_graph(void) {
    gpu_note(queue, cudaStreamBeginCapture(queue->stream, cudaStreamCaptureModeThreadLocal));
}

static cudaGraphExec_t end_graph(void) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t runnable = NULL;
    gpu_note(queue, cudaStreamEndCapture(queue->stream, &graph));
    gpu_note(queue, cudaGraphInstantiate(&runnable, graph, 0));
    cudaGraphDestroy(graph);
    rig_finish();
    return runnable;
}

/* Ends the graph, which has LAUNCHES of one thing. */
static double seconds_each(void) {
    enum { REPEATS = 4 };
    cudaGraphExec_t graph = end_graph();
    double best = INFINITY;
    for (int try = 0; try < TRIES; try++) {
        double start = clock_seconds();
        for (int i = 0; i < REPEATS; i++) gpu_note(queue, cudaGraphLaunch(graph, queue->stream));
        rig_finish();
        best = fmin(best, clock_seconds() - start);
    }
    cudaGraphExecDestroy(graph);
    return best / REPEATS / LAUNCHES;
}

static double time_matmul(const struct bench_shape *s, int tokens) {
    int64_t bytes = matrix_bytes(s->type, s->rows, s->cols);
    int heads = s->routed ? 1 : s->count;
    struct gpu_matmul matmul = {.target = {{.panel_bytes = panel_bytes(s->type, s->cols),
                                            .type = s->type,
                                            .rows = s->rows,
                                            .out = bench.floats,
                                            .stride = (int64_t)heads * s->rows}},
                                .targets = 1,
                                .cols = s->cols,
                                .tokens = tokens,
                                .inputs = bench.inputs,
                                .float_stride = (int64_t)heads * s->cols,
                                .scale = 1,
                                .heads = heads,
                                .head_bytes = bytes,
                                .head_stride = s->rows,
                                .choices_settled = s->routed == ROUTED_EARLIER};
    struct gpu_expert experts[LAUNCHES * TOP_K];
    for (int i = 0; s->routed && i < COUNT_OF(experts); i++) experts[i] = (struct gpu_expert){{unread_bytes(bytes)}, 0};
    if (s->routed)
        matmul.choices = (struct gpu_choices){on_gpu(keep(noise_order(TOP_K)), 4L * TOP_K),
                                              NULL,
                                              TOP_K,
                                              1,
                                              TOP_K,
                                              on_gpu(experts, sizeof experts),
                                              TOP_K,
                                              .round = 0};
    start_graph();
    for (int i = 0; i < LAUNCHES; i++) {
        matmul.target[0].panels = s->routed ? NULL : unread_bytes(heads * bytes);
        (tokens <= GPU_FEW_TOKENS ? gpu_gemv : gpu_gemm)(queue, &matmul);
        if (s->routed) matmul.choices.experts += TOP_K;
    }
    return seconds_each();
}

static void time_matmuls(const char *title, const struct bench_shape *shapes) {
    printf("\n%-40s %8s %8s %9s %11s %11s\n", title, "MB", "us", "bandwidth", "4 tokens us", "prefill TF/s");
    double step_bytes = 0, step_seconds = 0;
    for (const struct bench_shape *s = shapes; s->name; s++) {
        double bytes = (double)(s->count * matrix_bytes(s->type, s->rows, s->cols)), seconds = time_matmul(s, 1);
        printf("%-18s %4s %3d x %6d x %5d %6.1f %8.2f %8.0f%%", s->name, format_of(s->type)->name, s->count, s->rows,
               s->cols, bytes / 1e6, seconds * 1e6, 100 * bytes / seconds / bench.bandwidth);
        if (!s->routed) printf(" %11.2f", time_matmul(s, 4) * 1e6);
        if (s->count == 1 && s->in_a_step != 1)
            printf(" %11.0f", 2e-12 * PREFILL_TOKENS * s->rows * s->cols / time_matmul(s, PREFILL_TOKENS));
        printf("\n");
        step_bytes += s->in_a_step * bytes;
        step_seconds += s->in_a_step * seconds;
    }
    if (step_bytes > 0)
        printf("%-42s %6.0f %8.0f %8.0f%%\n", "a decode step's matmuls", step_bytes / 1e6, step_seconds * 1e6,
               100 * step_bytes / step_seconds / bench.bandwidth);
}

static void time_types(void) {
    struct bench_shape shapes[TYPE_ID_LIMIT + 1] = {0}, *next = shapes;
    for (FOR_EACH_TYPE(type)) *next++ = (struct bench_shape){"", type, 7168, WIDEST, 1, DENSE, 0};
    time_matmuls("Each type", shapes);
}

static void time_attention(const char *name, struct gpu_heads h, int tokens, int context) {
    int64_t value = h.latent_dim ? h.latent_dim : h.value_dim, key = h.latent_dim ? value + h.rope_dims : h.key_dim;
    int64_t bytes = 2L * context * h.kv_heads * (h.latent_dim ? key : key + value), span_rows = 128L * h.heads;
    int32_t *zeros = keep(aligned_bytes(4L * tokens)), position = context - tokens;
    h.query = bench.inputs.floats;
    h.step =
        (struct gpu_step){.position = on_gpu(&position, 4),
                          .first_page = on_gpu(zeros, 4L * tokens),
                          .pages = on_gpu(keep(noise_order(context / ATTENTION_PAGE)), 4L * context / ATTENTION_PAGE)};
    struct gpu_attention job = {.heads = h,
                                .runs = 1,
                                .run_tokens = tokens,
                                .scale = 0.1F,
                                .out = bench.floats,
                                .span_rows = span_rows,
                                .span_outputs = on_gpu(NULL, 4 * span_rows * value),
                                .span_log_sums = on_gpu(NULL, 4 * span_rows)};
    start_graph();
    for (int i = 0; i < LAUNCHES; i++) {
        job.heads.cache = (uint8_t *)unread_bytes(bytes);
        gpu_attend(queue, &job);
    }
    double seconds = seconds_each(),
           operations = 2.0 * tokens * (context - tokens / 2.0) * h.heads * (double)(key + value);
    printf("%-14s %4d tokens of %6d %10.1f %8.0f%% %8.0f\n", name, tokens, context, seconds * 1e6,
           100 * (double)bytes / seconds / bench.bandwidth, operations / seconds / 1e12);
}

static void time_attentions(void) {
    static const int cases[][2] = {{1, 512}, {1, 4096}, {1, 32768}, {256, 4096}};
    printf("\n%-36s %10s %9s %8s\n", "Attention", "us", "bandwidth", "TF/s");
    for (int i = 0; i < COUNT_OF(cases); i++)
        time_attention("Qwen3-30B", (struct gpu_heads){.heads = 32, .kv_heads = 4, .key_dim = 128, .value_dim = 128},
                       cases[i][0], cases[i][1]);
    for (int i = 0; i < COUNT_OF(cases); i++)
        time_attention(
            "DeepSeek-V3",
            (struct gpu_heads){.heads = 128, .kv_heads = 1, .key_dim = 192, .latent_dim = 512, .rope_dims = 64},
            cases[i][0], cases[i][1]);
}

/* The GPU sends a row, and the host answers with one at once. */
static void time_hand_over(int64_t floats) {
    struct mailbox *up = pinned(4 * floats + (int64_t)sizeof *up), *down = pinned(4 * floats + (int64_t)sizeof *down);
    const uint64_t zero = 0, *ticket = on_gpu(&zero, sizeof zero);
    start_graph();
    for (int i = 1; i <= LAUNCHES; i++) {
        gpu_send(queue, up, ticket, i, bench.floats, floats);
        gpu_receive(queue, down, ticket, i, bench.floats, floats, true);
    }
    cudaGraphExec_t graph = end_graph();
    double best = INFINITY, start = 0;
    for (int try = 0; try < TRIES; try++) {
        up->ticket = down->ticket = 0;
        gpu_note(queue, cudaGraphLaunch(graph, queue->stream));
        for (uint64_t i = 1; i <= LAUNCHES && queue->error == cudaSuccess; i++) {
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
           best / (LAUNCHES - 1) / 2 * 1e6);
}

/* Read as halves or as floats, these bytes are small and finite. */
static void *quiet_noise(int64_t bytes) {
    uint32_t *words = aligned_bytes(bytes);
    for (int64_t i = 0; i < bytes / 4; i++) words[i] = noise_bits() & 0xB3FFB3FF;
    void *memory = on_gpu(words, bytes);
    free(words);
    return memory;
}

int main(void) {
    int kilohertz = 0, bits = 0;
    int64_t values = (int64_t)PREFILL_TOKENS * WIDEST;
    rig_open(NULL);
    gpu_note(queue, cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0));
    gpu_note(queue, cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, 0));
    bench.bandwidth = 2e3 * kilohertz * bits / 8;
    bench.pool = quiet_noise(POOL_BYTES);
    bench.floats = quiet_noise(8 * values);
    char *inputs = quiet_noise(4 * values);
    bench.inputs = (struct gpu_inputs){(void *)inputs, (void *)inputs, (void *)inputs, (void *)inputs, (void *)inputs};
    printf("The GPU's memory has a bandwidth of %.0f GB/s.\n", bench.bandwidth / 1e9);
    time_matmuls("Qwen3-30B-A3B, Q4_K_M", QWEN3_30B);
    time_matmuls("DeepSeek-V3, Q4_K_M", DEEPSEEK_V3);
    time_types();
    time_attentions();
    printf("\n");
    time_hand_over(2048);
    time_hand_over(7168);
    return rig_clear(NULL);
}
