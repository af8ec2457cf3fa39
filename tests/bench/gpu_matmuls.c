/* Times GEMV and GEMM, dense, split along K and grouped over experts, on the shapes of published models. */
#include "tests/bench/gpu_timing.h"

/* A round of prefill has ROUND_EXPERTS. SPLIT_FLOATS is the room that a large model's plan gives to split sums. */
enum { TOP_K = 8, ROUND_EXPERTS = 32, SPLIT_FLOATS = 2 << 20 };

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

static const struct bench_shape GPT_OSS_120B[] = {{"query, key, value", TYPE_Q8_0, 5120, 2880, 1, DENSE, 36},
                                                  {"output", TYPE_Q8_0, 2880, 4096, 1, DENSE, 36},
                                                  {"experts' gate, up", TYPE_MXFP4, 5760, 2880, 4, JUST_ROUTED, 36},
                                                  {"experts' down", TYPE_MXFP4, 2880, 2880, 4, ROUTED_EARLIER, 36},
                                                  {"head", TYPE_Q8_0, 201088, 2880, 1, DENSE, 1},
                                                  {0}};

static struct bench_shape sized_shape(const struct bench_shape *real) {
    struct bench_shape s = *real;
    s.rows = sized(s.rows, 32);
    s.cols = sized(s.cols, s.in_a_step ? 512 : 256);
    s.count = sized(s.count, 2);
    return s;
}

static struct gpu_matmul matmul_of(const struct bench_shape *s, int tokens) {
    int heads = s->routed ? 1 : s->count;
    return (struct gpu_matmul){.target = {{.panel_bytes = panel_bytes(s->type, s->cols),
                                           .type = s->type,
                                           .rows = s->rows,
                                           .out = bench.outputs,
                                           .stride = (int64_t)heads * s->rows}},
                               .targets = 1,
                               .cols = s->cols,
                               .tokens = tokens,
                               .inputs = bench.inputs,
                               .float_stride = (int64_t)heads * s->cols,
                               .scale = 1,
                               .heads = heads,
                               .head_bytes = matrix_bytes(s->type, s->rows, s->cols),
                               .head_stride = s->rows,
                               .choices_settled = s->routed == ROUTED_EARLIER};
}

static void launch_matmul(void *job, int number) {
    struct gpu_matmul matmul = *(struct gpu_matmul *)job;
    if (matmul.choices.experts)
        matmul.choices.experts += (int64_t)number * matmul.choices.expert_count;
    else
        matmul.target[0].panels = unread_bytes(matmul.heads * matmul.head_bytes);
    (matmul.tokens > GPU_FEW_TOKENS || matmul.max_tiles ? gpu_gemm : gpu_gemv)(queue, &matmul);
}

static double time_dense(const struct bench_shape *s, int tokens, float *split_sums) {
    struct gpu_matmul matmul = matmul_of(s, tokens);
    matmul.split_sums = split_sums;
    matmul.split_floats = split_sums ? SPLIT_FLOATS : 0;
    return seconds_each(launch_matmul, &matmul);
}

/* Each token takes its experts at random. Every launch has a table of its own. */
static double time_experts(const struct bench_shape *s, int tokens, int experts) {
    struct gpu_matmul matmul = matmul_of(s, 1);
    int64_t pairs = (int64_t)tokens * s->count;
    struct gpu_expert table[MAX_LAUNCHES * ROUND_EXPERTS] = {0};
    for (int i = 0; i < MAX_LAUNCHES * experts; i++) table[i].weights[0] = unread_bytes(matmul.head_bytes);
    int32_t *chosen = keep(aligned_bytes(4 * pairs));
    for (int64_t t = 0; t < tokens; t++) {
        int32_t *order = noise_order(experts);
        memcpy(chosen + t * s->count, order, 4L * s->count);
        free(order);
    }
    matmul.choices = (struct gpu_choices){.chosen = on_gpu(chosen, 4 * pairs),
                                          .stride = s->count,
                                          .tokens = tokens,
                                          .top_k = s->count,
                                          .experts = on_gpu(table, sizeof table),
                                          .expert_count = experts};
    if (tokens > GPU_FEW_TOKENS) {
        matmul.max_tiles = gpu_max_tiles(&matmul.choices, experts, pairs);
        matmul.groups = (struct gpu_groups){.row_of = on_gpu(NULL, 4 * pairs),
                                            .token_of = on_gpu(NULL, 4 * pairs),
                                            .tiles = on_gpu(NULL, matmul.max_tiles * (int64_t)sizeof(struct gpu_tile)),
                                            .totals = on_gpu(NULL, 8)};
        gpu_group(queue, &matmul.choices, &matmul.groups);
    }
    return seconds_each(launch_matmul, &matmul);
}

static void print_shape(const struct bench_shape *s) {
    printf("%-18s %12s %3d x %6d x %5d", s->name, format_of(s->type)->name, s->count, s->rows, s->cols);
}

static void time_gemvs(const char *title, const struct bench_shape *shapes) {
    printf("\n%-51s %8s %8s %9s %11s\n", title, "MB", "us", "bandwidth", "4 tokens us");
    double step_bytes = 0, step_seconds = 0;
    for (; shapes->name; shapes++) {
        struct bench_shape s = sized_shape(shapes);
        double bytes = (double)(s.count * matrix_bytes(s.type, s.rows, s.cols));
        double seconds = s.routed ? time_experts(&s, 1, s.count) : time_dense(&s, 1, NULL);
        print_shape(&s);
        printf(" %8.1f %8.2f %8.0f%%", bytes / 1e6, seconds * 1e6, 100 * bytes / seconds / bench.bandwidth);
        if (!s.routed) printf(" %11.2f", time_dense(&s, 4, NULL) * 1e6);
        printf("\n");
        step_bytes += s.in_a_step * bytes;
        step_seconds += s.in_a_step * seconds;
    }
    if (step_bytes > 0)
        printf("%-51s %8.0f %8.0f %8.0f%%\n", "a decode step's matmuls", step_bytes / 1e6, step_seconds * 1e6,
               100 * step_bytes / step_seconds / bench.bandwidth);
}

static void time_dense_gemms(const char *title, const struct bench_shape *shapes) {
    const int few = sized(32, 9), many = sized(1024, 33);
    float *split_sums = on_gpu(NULL, 4L * SPLIT_FLOATS);
    printf("\n%-51s %6d tokens: TOP/s %6d tokens: us %14s\n", title, many, few, "split-K: us");
    for (; shapes->name; shapes++) {
        struct bench_shape s = sized_shape(shapes);
        if (shapes->count > 1 || s.in_a_step == 1) continue;
        print_shape(&s);
        printf(" %20.1f", 2e-12 * many * s.rows * s.cols / time_dense(&s, many, split_sums));
        printf(" %17.1f", time_dense(&s, few, NULL) * 1e6);
        printf(" %14.1f\n", time_dense(&s, few, split_sums) * 1e6);
    }
}

static void time_grouped_gemms(const struct bench_shape *shapes) {
    const int experts = sized(ROUND_EXPERTS, 2), rows[] = {sized(16, 9), sized(64, 20), sized(512, 33)};
    if (!shapes->in_a_step) return;
    printf("%-51s", "  grouped over experts; rows of each:");
    for (int i = 0; i < COUNT_OF(rows); i++) printf(" %4d: TOP/s bandwidth", rows[i]);
    printf("\n");
    for (; shapes->name; shapes++) {
        struct bench_shape s = sized_shape(shapes);
        if (!s.routed) continue;
        print_shape(&s);
        for (int i = 0; i < COUNT_OF(rows); i++) {
            double seconds = time_experts(&s, rows[i] * experts / s.count, experts) / experts;
            printf(" %11.1f %8.0f%%", 2e-12 * rows[i] * s.rows * s.cols / seconds,
                   100 * (double)matrix_bytes(s.type, s.rows, s.cols) / seconds / bench.bandwidth);
        }
        printf("\n");
    }
}

static void time_all_gemms(const char *title, const struct bench_shape *shapes) {
    time_dense_gemms(title, shapes);
    time_grouped_gemms(shapes);
}

static void for_each_table(void (*time)(const char *title, const struct bench_shape *shapes)) {
    struct bench_shape types[TYPE_ID_LIMIT + 1] = {0}, *next = types;
    for (FOR_EACH_TYPE(type)) *next++ = (struct bench_shape){"", type, 7168, 16384, 1, DENSE, 0};
    time("Qwen3-30B-A3B, Q4_K_M", QWEN3_30B);
    time("DeepSeek-V3, Q4_K_M", DEEPSEEK_V3);
    time("gpt-oss-120b, MXFP4", GPT_OSS_120B);
    time("Each type", types);
}

void time_decode_matmuls(void) {
    for_each_table(time_gemvs);
}

void time_gemms(void) {
    for_each_table(time_all_gemms);
}
