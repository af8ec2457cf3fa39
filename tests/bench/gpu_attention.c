/* Times attention, in decode and for a slice of a prompt at several depths, and linear attention. */
#include "tests/bench/gpu_timing.h"

/* The scratch that a large model's plan has. */
enum { SPAN_ROWS = 32768, SPAN_FLOATS = 8 << 20, EXPANDED_VALUES = 32 << 20, INDEXER_TOKENS = 32 };

enum attention_kind { DENSE_ATTENTION, EXPANDED_MLA, SPARSE_ATTENTION, INDEXER };

struct attention_shape {
    const char *name;
    enum attention_kind kind;
    struct gpu_heads heads;
    int window, top_k;
    int ratio; /* of compressed attention: the tokens in each entry */
};

#define MLA                                                                                                            \
    { .heads = 128, .kv_heads = 1, .key_dim = 192, .value_dim = 128, .latent_dim = 512, .rope_dims = 64 }
static const struct attention_shape SHAPES[] = {
    {"GQA, Qwen3-235B", DENSE_ATTENTION, .heads = {64, 4, 128, .value_dim = 128}},
    {"GQA, Qwen3-235B, q8_0 cache", DENSE_ATTENTION, .heads = {64, 4, 128, .value_dim = 128, .cache_type = CACHE_Q8}},
    {"GQA, GLM-4.7", DENSE_ATTENTION, .heads = {96, 8, 128, .value_dim = 128}},
    {"GQA, Qwen3.5", DENSE_ATTENTION, .heads = {16, 2, 256, .value_dim = 256}},
    {"GQA, gpt-oss", DENSE_ATTENTION, .heads = {64, 8, 64, .value_dim = 64}},
    {"window of 128, gpt-oss", DENSE_ATTENTION, .heads = {64, 8, 64, .value_dim = 64}, .window = 128},
    {"MLA absorbed, DeepSeek-V3", DENSE_ATTENTION, .heads = MLA},
    {"MLA expanded, DeepSeek-V3", EXPANDED_MLA, .heads = MLA},
    {"sparse MLA, DeepSeek-V3.2", SPARSE_ATTENTION, .heads = MLA, .top_k = 2048},
    {"its indexer", INDEXER, .heads = {64, 1, .key_dim = 128}, .top_k = 2048},
    {"compressed, DeepSeek-V4", SPARSE_ATTENTION, .heads = {64, 1, 512, .value_dim = 512, .compressed = true},
     .window = 128, .top_k = 512, .ratio = 4}};

/* `tokens` consecutive tokens of one sequence, of which the first is at `depth`. */
struct attention_case {
    struct attention_shape shape;
    int tokens, depth;
    struct gpu_expanded_attention job; /* other kinds take what they need of it */
    struct gpu_selection selection;
    int64_t row_bytes; /* of a token in the cache */
};

static int key_values(const struct gpu_heads *h) {
    return h->latent_dim ? h->latent_dim + h->rope_dims : h->key_dim;
}

static struct gpu_step step_of(const struct attention_case *c) {
    int pages = (int)ceil_div(c->depth + c->tokens, ATTENTION_PAGE);
    int32_t *positions = keep(aligned_bytes(4L * c->tokens));
    struct gpu_step step = {.first_page = on_gpu(positions, 4L * c->tokens),
                            .pages = on_gpu(keep(noise_order(pages)), 4L * pages),
                            .cos_sin = bench.inputs.floats};
    for (int t = 0; t < c->tokens; t++) positions[t] = c->depth + t;
    step.position = on_gpu(positions, 4L * c->tokens);
    step.window_pages = step.pages;
    return step;
}

/* Each token has its own keys, from all over its past. */
static void select_keys(struct attention_case *c) {
    struct gpu_attention *job = &c->job.attention;
    const struct attention_shape *s = &c->shape;
    job->lists = (struct key_lists){
        .row_bytes = c->row_bytes, .window = s->window, .ratio = s->ratio, .top_k = s->top_k, .block = !s->ratio};
    int32_t *selected = keep(aligned_bytes(4L * c->tokens * s->top_k));
    for (int64_t t = 0; t < c->tokens; t++) {
        int gap = list_choices(&job->lists, c->depth + (int)t) / s->top_k;
        for (int i = 0; gap && i < s->top_k; i++) selected[t * s->top_k + i] = i * gap + noise_below(gap);
    }
    job->selected = on_gpu(selected, 4L * c->tokens * s->top_k);
    job->runs = c->tokens;
    job->run_tokens = 1;
    job->window = job->keys = 0;
}

static void prepare_expansion(struct attention_case *c) {
    const struct gpu_heads *h = &c->shape.heads;
    int plain = h->key_dim - h->rope_dims;
    c->job.position = c->depth;
    c->job.key_absorb =
        (struct gpu_target){.panel_bytes = panel_bytes(TYPE_Q8_0, plain), .type = TYPE_Q8_0, .rows = h->latent_dim};
    c->job.value_up = (struct gpu_target){
        .panel_bytes = panel_bytes(TYPE_Q8_0, h->latent_dim), .type = TYPE_Q8_0, .rows = h->value_dim};
    c->job.key_absorb_bytes = matrix_bytes(TYPE_Q8_0, h->latent_dim, plain);
    c->job.value_up_bytes = matrix_bytes(TYPE_Q8_0, h->value_dim, h->latent_dim);
    c->job.key_absorb.panels = unread_bytes(h->heads * c->job.key_absorb_bytes);
    c->job.value_up.panels = unread_bytes(h->heads * c->job.value_up_bytes);
    c->job.scratch.row_values = sized(EXPANDED_VALUES, 1 << 18);
    c->job.scratch.rows = on_gpu(NULL, 2 * c->job.scratch.row_values);
    c->job.scratch.weights = on_gpu(NULL, 2L * h->heads * (plain + h->value_dim) * h->latent_dim);
    c->job.scratch.log_sums = on_gpu(NULL, 4L * c->tokens * h->heads);
}

static void prepare_indexer(struct attention_case *c) {
    const struct gpu_heads *h = &c->job.attention.heads;
    struct indexer_shape shape = {.top_k = c->shape.top_k, .heads = h->heads, .dim = h->key_dim, .block = 1};
    c->selection = (struct gpu_selection){.step = h->step,
                                          .shape = shape,
                                          .ratio = 1,
                                          .shared = c->tokens > 1,
                                          .queries = bench.inputs.floats,
                                          .weights = bench.inputs.floats,
                                          .weight_stride = h->heads,
                                          .rope_dims = 64,
                                          .scores = bench.outputs,
                                          .score_stride = indexer_score_floats(&shape, 1, c->depth + c->tokens),
                                          .selected = on_gpu(NULL, 4L * INDEXER_TOKENS * shape.top_k)};
}

static void launch_case(void *context, int number) {
    (void)number;
    struct attention_case *c = context;
    struct gpu_attention *job = &c->job.attention;
    job->lists.recent = job->lists.entries = job->heads.cache =
        unread_bytes(round_up(c->depth + c->tokens, ATTENTION_PAGE) * c->row_bytes);
    if (c->shape.kind == EXPANDED_MLA) {
        gpu_attend_expanded(queue, &c->job);
    } else if (c->shape.kind == INDEXER) {
        struct gpu_selection part = c->selection;
        part.keys = job->heads.cache;
        for (int first = 0; first < c->tokens; first += INDEXER_TOKENS) {
            part.step.position = job->heads.step.position + first;
            part.tokens = (int)min64(INDEXER_TOKENS, c->tokens - first);
            gpu_indexer_top_k(queue, &part);
        }
    } else {
        gpu_attend(queue, job);
    }
}

static int keys_seen(const struct attention_case *c, int position) {
    if (c->shape.kind == SPARSE_ATTENTION) return list_max_length(&c->job.attention.lists, position);
    if (c->shape.kind == INDEXER) return indexer_scan_count(&c->selection.shape, 1, position);
    return c->shape.window ? (int)min64(position + 1, c->shape.window) : position + 1;
}

/* Those of the form that runs, without masked scores. */
static double operations_of(const struct attention_case *c) {
    const struct gpu_heads *h = &c->shape.heads;
    bool absorbed = h->latent_dim && c->shape.kind != EXPANDED_MLA;
    double each = absorbed ? key_values(h) + h->latent_dim : h->key_dim + h->value_dim, sum = 0;
    for (int t = 0; t < c->tokens; t++) sum += each * keys_seen(c, c->depth + t);
    if (c->shape.kind == EXPANDED_MLA) sum += (each - h->rope_dims) * h->latent_dim * (c->depth + c->tokens);
    return 2 * sum * h->heads;
}

static void time_case(struct attention_shape shape, int tokens, int depth) {
    static float *span_outputs, *span_log_sums;
    if (!span_outputs) span_outputs = on_gpu(NULL, 4L * SPAN_FLOATS), span_log_sums = on_gpu(NULL, 4L * SPAN_ROWS);
    struct attention_case c = {.shape = shape, .tokens = tokens, .depth = depth};
    struct gpu_heads h = shape.heads;
    bool one_row = h.latent_dim || h.compressed || shape.kind == INDEXER;
    c.row_bytes = (int64_t)h.kv_heads * (cache_row_bytes(h.cache_type, key_values(&h)) +
                                         (one_row ? 0 : cache_row_bytes(h.cache_type, h.value_dim)));
    h.query = bench.inputs.floats;
    h.step = step_of(&c);
    int values = h.latent_dim && shape.kind != EXPANDED_MLA ? h.latent_dim : h.value_dim;
    c.job.attention = (struct gpu_attention){.heads = h,
                                             .runs = 1,
                                             .run_tokens = tokens,
                                             .scale = 0.1F,
                                             .out = bench.outputs,
                                             .span_rows = min64(SPAN_ROWS, SPAN_FLOATS / max64(values, 1)),
                                             .span_outputs = span_outputs,
                                             .span_log_sums = span_log_sums,
                                             .window = shape.window};
    if (shape.kind == SPARSE_ATTENTION) select_keys(&c);
    if (shape.kind == EXPANDED_MLA) prepare_expansion(&c);
    if (shape.kind == INDEXER) prepare_indexer(&c);
    if (shape.kind == DENSE_ATTENTION && tokens > 1) c.job.attention.keys = keys_seen(&c, depth + tokens - 1);
    double seconds = seconds_each(launch_case, &c);
    if (tokens == 1)
        printf(" %9.1f %8.0f%%", seconds * 1e6,
               100.0 * keys_seen(&c, depth) * (double)c.row_bytes / seconds / bench.bandwidth);
    else
        printf(" %9.0f %9.1f", seconds * 1e6, operations_of(&c) / seconds / 1e12);
}

static void time_shapes(int tokens, const int depths[3]) {
    printf("\n%-30s", tokens == 1 ? "Attention in decode" : "Attention in prefill");
    for (int i = 0; i < 3; i++) printf("  %4d at depth %-5d", tokens, depths[i]);
    printf("\n%30s", "");
    for (int i = 0; i < 3; i++) printf(" %9s %9s", "us", tokens == 1 ? "bandwidth" : "TFLOP/s");
    printf("\n");
    for (int i = 0; i < COUNT_OF(SHAPES); i++) {
        struct attention_shape s = SHAPES[i];
        if (tokens == 1 && s.kind == EXPANDED_MLA) continue;
        s.heads.heads = sized(s.heads.heads, 2);
        s.heads.kv_heads = sized(s.heads.kv_heads, 1);
        s.window = sized(s.window, 16);
        s.top_k = sized(s.top_k, 8);
        printf("%-30s", s.name);
        for (int d = 0; d < 3; d++) time_case(s, tokens, depths[d]);
        printf("\n");
    }
}

void time_attention(void) {
    time_shapes(1, (int[]){sized(512, 8), sized(16384, 32), sized(65536, 70)});
    time_shapes(sized(1024, 9), (int[]){0, sized(16384, 32), sized(65536, 70)});
}

static void launch_linear(void *job, int number) {
    (void)number;
    struct gpu_gdn_operands *own = job;
    own->states = unread_bytes(4 * own->state_stride);
    gpu_gated_delta_net(queue, own);
}

static double time_linear(struct delta_shape shape, int tokens) {
    const float *noise = bench.inputs.floats;
    int32_t *slots = keep(aligned_bytes(4L * tokens));
    float *scales = keep(aligned_bytes(4L * shape.value_heads));
    for (int head = 0; head < shape.value_heads; head++) scales[head] = -1;
    struct gpu_gdn_operands job = {.shape = shape,
                                   .step.state_from = on_gpu(slots, 4),
                                   .runs = 1,
                                   .run_tokens = tokens,
                                   .rows = noise,
                                   .taps = {noise, noise, noise},
                                   .decay_bias = noise,
                                   .decay_scale = on_gpu(scales, 4L * shape.value_heads),
                                   .norm = noise,
                                   .epsilon = 1e-6F,
                                   .state_stride = shape.value_heads * delta_head_floats(&shape),
                                   .out = bench.outputs};
    for (int t = 0; t + 1 < tokens; t++) slots[t] = -1;
    job.step.state_to = on_gpu(slots, 4L * tokens);
    return seconds_each(launch_linear, &job);
}

void time_linear_attention(void) {
    static const struct {
        const char *name;
        struct delta_shape shape;
    } shapes[] = {{"Gated DeltaNet, 32 heads", {16, 32, 128, 128, 4, .tiled = true}},
                  {"Gated DeltaNet, 64 heads", {16, 64, 128, 128, 4, .tiled = true}},
                  {"KDA, 64 heads", {64, 64, 128, 128, 4, .sigmoid_gate = true, .decay_rank = 128, .lower_bound = -5}}};
    const int tokens[] = {1, GPU_FEW_TOKENS, sized(1024, 20)};
    printf("\n%-30s", "Linear attention, us");
    for (int t = 0; t < COUNT_OF(tokens); t++) printf(" %6d tokens", tokens[t]);
    printf("\n");
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        struct delta_shape shape = shapes[i].shape;
        shape.key_heads = sized(shape.key_heads, 1);
        shape.value_heads = sized(shape.value_heads, 1);
        printf("%-30s", shapes[i].name);
        for (int t = 0; t < COUNT_OF(tokens); t++) printf(" %13.1f", time_linear(shape, tokens[t]) * 1e6);
        printf("\n");
    }
}
