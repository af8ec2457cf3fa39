/* A GPU's RoPE, KV cache writes and attention against the scalar kernels. */
#include "kernels/cuda/ragged.h"
#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { PAGE = ATTENTION_PAGE };

struct gpu_scene {
    struct gpu_heads shape;
    int runs, run_tokens, position; /* each further run starts a third as far on */
    int max_spans, window;
    bool sinks;
    bool values_from_keys; /* and with an RMSNorm of their own */
};

/* With `start`, the runs are ragged, as in struct gpu_ragged_runs, and none has more than the scene's run_tokens. */
static int run_start(const struct gpu_scene *scene, const int32_t *start, int run) {
    return start ? start[run] - start[0] : run * scene->run_tokens;
}

/* A case's data on the host, which the scalar kernels then change. */
struct host_data {
    struct gpu_heads h;
    int64_t tokens, key, value, stored, table;
    int64_t key_bytes, value_bytes, head_bytes, cache_bytes;
    int32_t *position, *first_page;
    float *key_value, *out, *norm, *sinks;
    int window;
};

static uint8_t *head_page(const struct host_data *s, int64_t page, int64_t kv_head) {
    return s->h.cache + (page * s->h.kv_heads + kv_head) * s->head_bytes;
}

/* What lies past a sequence's end in its last page is NaN, and so are the pages behind its window. */
static struct host_data set_stage(const struct gpu_scene *scene, const int32_t *starts) {
    struct host_data s = {.h = scene->shape, .tokens = run_start(scene, starts, scene->runs)};
    s.key = s.h.latent_dim ? s.h.latent_dim + s.h.rope_dims : s.h.key_dim;
    s.value = s.h.latent_dim ? s.h.latent_dim : s.h.value_dim;
    s.stored = s.h.latent_dim ? s.key : s.key + s.value;
    s.table = ceil_div(scene->position + scene->run_tokens, PAGE);
    s.key_bytes = cache_row_bytes(s.h.cache_type, (int)s.key);
    s.value_bytes = cache_row_bytes(s.h.cache_type, (int)(s.stored - s.key));
    s.head_bytes = PAGE * (s.key_bytes + s.value_bytes);
    s.cache_bytes = scene->runs * s.table * s.h.kv_heads * s.head_bytes;
    s.h.cache = keep(aligned_bytes(s.cache_bytes));
    for (uint8_t *head = s.h.cache; head < s.h.cache + s.cache_bytes; head += s.head_bytes) {
        noise_cache_rows(s.h.cache_type, head, PAGE, (int)s.key);
        noise_cache_rows(s.h.cache_type, head + PAGE * s.key_bytes, PAGE, (int)(s.stored - s.key));
    }
    s.window = scene->window;
    s.sinks = scene->sinks ? keep(noise_floats(s.h.heads, 5)) : NULL;
    if (s.sinks) s.sinks[1] = -INFINITY;
    s.h.query = keep(noise_floats(s.tokens * s.h.heads * s.h.key_dim, 4));
    s.key_value = keep(noise_floats(s.tokens * s.h.kv_heads * s.stored, 1));
    s.out = keep(noise_floats(s.tokens * s.h.heads * s.value, 4));
    s.norm = keep(noise_floats(s.key, 2));
    s.h.step.position = s.position = keep(aligned_bytes(4 * s.tokens));
    s.h.step.first_page = s.first_page = keep(aligned_bytes(4 * s.tokens));
    s.h.step.pages = keep(noise_order(scene->runs * (int)s.table));
    s.h.step.cos_sin = keep(noise_floats(s.tokens * s.h.rope_dims, 1));
    for (int run = 0, start = scene->position; run < scene->runs; run++, start /= 3) {
        int first = run_start(scene, starts, run), tokens = run_start(scene, starts, run + 1) - first;
        for (int t = 0; t < tokens; t++) {
            s.position[first + t] = start + t;
            s.first_page[first + t] = run * (int)s.table;
        }
        int64_t last = start + tokens - 1, used = last % PAGE + 1;
        for (int head = 0; head < s.h.kv_heads; head++) {
            uint8_t *page = head_page(&s, s.h.step.pages[run * s.table + last / PAGE], head);
            memset(page + used * s.key_bytes, 0xFF, (PAGE - used) * s.key_bytes);
            memset(page + PAGE * s.key_bytes + used * s.value_bytes, 0xFF, (PAGE - used) * s.value_bytes);
            for (int behind = 0; s.window && behind < (start + 1 - s.window) / PAGE; behind++)
                memset(head_page(&s, s.h.step.pages[run * s.table + behind], head), 0xFF, s.head_bytes);
        }
    }
    return s;
}

static void store_on_host(const struct host_data *s, int64_t t, bool interleaved, bool values_from_keys) {
    const struct cpu_kernels *k = cpu_kernels_at(0);
    const struct gpu_heads *h = &s->h;
    const float *cos_sin = h->step.cos_sin + t * h->rope_dims;
    for (int64_t head = 0; head < h->heads; head++) {
        float *query = h->query + (t * h->heads + head) * h->key_dim;
        if (!h->latent_dim) k->rms_norm(query, s->norm, 0.1F, query, h->key_dim);
        k->rotate(query + (h->latent_dim ? h->key_dim - h->rope_dims : 0), cos_sin, h->rope_dims / 2, interleaved);
    }
    float *row = s->key_value + t * h->kv_heads * s->stored;
    for (int64_t head = 0, slot = s->position[t] % PAGE; head < h->kv_heads; head++) {
        uint8_t *page = head_page(s, h->step.pages[s->first_page[t] + s->position[t] / PAGE], head);
        float *key = row + head * s->key;
        if (values_from_keys) k->rms_norm(key, NULL, 0.1F, row + h->kv_heads * s->key + head * s->value, s->value);
        k->rms_norm(key, s->norm, 0.1F, key, h->latent_dim ? h->latent_dim : h->key_dim);
        k->rotate(key + h->latent_dim, cos_sin, h->rope_dims / 2, interleaved);
        k->to_cache(h->cache_type, key, page + slot * s->key_bytes, s->key);
        if (!h->latent_dim)
            k->to_cache(h->cache_type, row + h->kv_heads * s->key + head * s->value,
                        page + PAGE * s->key_bytes + slot * s->value_bytes, s->value);
    }
}

static void attend_on_host(const struct host_data *s, int64_t t, int64_t head, float scale) {
    const struct gpu_heads *h = &s->h;
    float *query = h->query + (t * h->heads + head) * h->key_dim, *out = s->out + (t * h->heads + head) * s->value;
    const uint8_t *keys = head_page(s, 0, head / (h->heads / h->kv_heads));
    float scratch[1024];
    cpu_kernels_at(0)->attend(&(struct attention){.tokens = 1,
                                                  .heads = 1,
                                                  .key_dim = (int)s->key,
                                                  .value_dim = (int)s->value,
                                                  .scale = scale,
                                                  .queries.values = h->latent_dim ? out : query,
                                                  .tails.values = query + h->key_dim - h->rope_dims,
                                                  .tail_dim = h->latent_dim ? h->rope_dims : 0,
                                                  .type = h->cache_type,
                                                  .keys = keys,
                                                  .values = h->latent_dim ? keys : keys + PAGE * s->key_bytes,
                                                  .pages = h->step.pages + s->first_page[t],
                                                  .page_stride = s->head_bytes * h->kv_heads,
                                                  .key_stride = s->key_bytes,
                                                  .value_stride = h->latent_dim ? s->key_bytes : s->value_bytes,
                                                  .end_key = s->position[t] + 1,
                                                  .position = s->position[t],
                                                  .window = s->window,
                                                  .sinks = s->sinks ? s->sinks + head : NULL,
                                                  .outputs.values = out,
                                                  .scratch = scratch});
}

static struct gpu_heads heads_on_gpu(const struct host_data *s, int runs) {
    struct gpu_heads h = s->h;
    h.cache = on_gpu(s->h.cache, s->cache_bytes);
    h.query = on_gpu(s->h.query, 4 * s->tokens * h.heads * h.key_dim);
    h.step = (struct gpu_step){.position = on_gpu(s->position, 4 * s->tokens),
                               .first_page = on_gpu(s->first_page, 4 * s->tokens),
                               .pages = on_gpu(s->h.step.pages, 4 * s->table * runs),
                               .cos_sin = h.rope_dims ? on_gpu(s->h.step.cos_sin, 4 * s->tokens * h.rope_dims) : NULL};
    return h;
}

static void check(const struct gpu_scene *scene, const int32_t *starts) {
    struct host_data s = set_stage(scene, starts);
    NAME_CASE("%d/%d heads of %d, %d runs of %d at %d, %d spans", s.h.heads, s.h.kv_heads, (int)s.key, scene->runs,
              scene->run_tokens, scene->position, scene->max_spans);
    int64_t rows = s.tokens * s.h.heads, spans = rows * scene->max_spans;
    struct gpu_heads h = heads_on_gpu(&s, scene->runs);
    const float *norm = on_gpu(s.norm, 4 * s.key);
    float *key_value = on_gpu(s.key_value, 4 * s.tokens * h.kv_heads * s.stored);
    int64_t stride = h.kv_heads * s.stored;
    struct gpu_storing storing = {
        .heads = h, .epsilon = 0.1F, .interleaved = scene->position % 2, .tokens = (int)s.tokens};
    storing.queries = (struct gpu_head_operand){
        .rows = {h.query, (int64_t)h.heads * h.key_dim, h.key_dim}, .heads = h.heads, .width = h.key_dim};
    storing.keys = (struct gpu_head_operand){{key_value, stride, s.key},
                                             h.kv_heads,
                                             (int)s.key,
                                             h.latent_dim ? h.latent_dim : h.key_dim,
                                             norm,
                                             h.latent_dim};
    if (h.latent_dim) {
        storing.queries.first_rotated = h.key_dim - h.rope_dims;
    } else {
        storing.queries.normed = h.key_dim, storing.queries.norm = norm;
        storing.values = (struct gpu_head_operand){
            .rows = {key_value + h.kv_heads * s.key, stride, s.value}, .heads = h.kv_heads, .width = h.value_dim};
        if (scene->values_from_keys) storing.values.rows.values = key_value, storing.values.normed = h.value_dim;
    }
    struct gpu_attention job = {h,
                                scene->runs,
                                scene->run_tokens,
                                2 / sqrtf((float)s.key),
                                on_gpu(s.out, 4 * rows * s.value),
                                spans,
                                on_gpu(NULL, 4 * spans * s.value),
                                on_gpu(NULL, 4 * spans),
                                s.window,
                                .sinks = s.sinks ? on_gpu(s.sinks, 4L * h.heads) : NULL,
                                .keys = scene->run_tokens > GPU_FEW_TOKENS ? scene->position + scene->run_tokens : 0};
    gpu_store_kv(queue, &storing);
    if (starts) {
        job.keys = 0;
        gpu_attend_ragged(queue, &job,
                          (struct gpu_ragged_runs){on_gpu(starts, 4L * (scene->runs + 1)), scene->runs, (int)s.tokens});
    } else {
        gpu_attend(queue, &job);
    }

    for (int64_t t = 0; t < s.tokens; t++) store_on_host(&s, t, storing.interleaved, scene->values_from_keys);
    for (int64_t row = 0; row < rows; row++) attend_on_host(&s, row / h.heads, row % h.heads, job.scale);
    assert_close(from_gpu(h.query, 4 * rows * h.key_dim), s.h.query, rows * h.key_dim, 1e-5);
    assert_close(from_gpu(job.out, 4 * rows * s.value), s.out, rows * s.value, 4e-3);
    rig_clear(NULL);
}

/* As on a GPU with room for many blocks, and with the least shared memory of any GPU. */
static void check_on_two_gpus(struct gpu_scene scene, const int32_t *starts) {
    struct gpu_queue real = *queue;
    queue->multiprocessors = 128;
    check(&scene, starts);
    queue->shared_bytes = 64 * 1024;
    scene.max_spans = 1;
    check(&scene, starts);
    *queue = real;
}

static void check_both_ways(struct gpu_scene scene) {
    check_on_two_gpus(scene, NULL);
}

static void sweep(struct gpu_heads shape, int window, bool sinks) {
    static const int steps[][4] = {{1, 1, 0, 4},   {1, 1, 63, 2}, {1, 1, 64, 128},
                                   {3, 1, 401, 3}, {1, 19, 0, 1}, {2, 7, 125, 5}};
    for (int i = 0; i < COUNT_OF(steps); i++)
        check_both_ways(
            (struct gpu_scene){shape, steps[i][0], steps[i][1], steps[i][2], steps[i][3], window, sinks, false});
}

static void grouped_heads(void **state) {
    (void)state;
    sweep((struct gpu_heads){.heads = 8, .kv_heads = 1, .key_dim = 128, .value_dim = 128, .rope_dims = 128}, 0, false);
    sweep(
        (struct gpu_heads){
            .heads = 6, .kv_heads = 2, .key_dim = 72, .value_dim = 40, .rope_dims = 16, .cache_type = CACHE_Q8},
        0, true);
    sweep((struct gpu_heads){.heads = 2, .kv_heads = 2, .key_dim = 8, .value_dim = 8, .rope_dims = 8}, 5, false);
    sweep((struct gpu_heads){.heads = 2, .kv_heads = 1, .key_dim = 8, .value_dim = 8, .rope_dims = 2}, 3, true);
    sweep((struct gpu_heads){.heads = 8, .kv_heads = 1, .key_dim = 64, .value_dim = 64, .rope_dims = 64}, 128, true);
    sweep((struct gpu_heads){.heads = 3, .kv_heads = 1, .key_dim = 256, .value_dim = 256, .rope_dims = 64}, 0, false);
}

/* Gemma 4's full attention. With the least shared memory, a tile of these holds only 16 keys. */
static void wide_heads_with_values_from_keys(void **state) {
    (void)state;
    struct gpu_heads shape = {.heads = 4, .kv_heads = 2, .key_dim = 512, .value_dim = 512, .rope_dims = 512};
    check_both_ways((struct gpu_scene){shape, 1, 1, 100, 4, 0, false, true});
    shape.cache_type = CACHE_Q8;
    check_both_ways((struct gpu_scene){shape, 2, 9, 60, 2, 0, false, true});
}

static void latent_heads(void **state) {
    (void)state;
    sweep((struct gpu_heads){.heads = 3, .kv_heads = 1, .key_dim = 192, .latent_dim = 512, .rope_dims = 64}, 0, false);
    sweep(
        (struct gpu_heads){
            .heads = 70, .kv_heads = 1, .key_dim = 24, .latent_dim = 24, .rope_dims = 8, .cache_type = CACHE_Q8},
        0, false);
}

/* Each kernel, with several blocks of rows and several look-ups of addresses, and where a long run has spans. */
static void long_runs(void **state) {
    (void)state;
    static const int widths[][2] = {{64, 64}, {128, 128}, {192, 128}, {256, 200}, {512, 512}};
    for (int i = 0; i < COUNT_OF(widths); i++) {
        struct gpu_heads shape = {.heads = 5, .kv_heads = 1, .key_dim = widths[i][0], .value_dim = widths[i][1]};
        shape.rope_dims = 8, shape.cache_type = i % 2 ? CACHE_Q8 : CACHE_F16;
        check_both_ways((struct gpu_scene){shape, 1, 14, 270, 3, i == 0 ? 150 : 0, i < 2, false});
    }
    struct gpu_heads shape = {.heads = 3, .kv_heads = 1, .key_dim = 264, .latent_dim = 512, .rope_dims = 256};
    check_both_ways((struct gpu_scene){shape, 1, 12, 130, 2, 0, false, false});
    shape.cache_type = CACHE_Q8;
    check_both_ways((struct gpu_scene){shape, 1, 1, 130, 2, 0, false, false});
    shape = (struct gpu_heads){.heads = 1, .kv_heads = 1, .key_dim = 16, .value_dim = 16, .rope_dims = 8};
    check_both_ways((struct gpu_scene){shape, 1, 200, 3, 4, 0, false, false});
    check_both_ways((struct gpu_scene){shape, 1, 200, 3, 4, 70, true, false});
}

/* Runs of one and of several blocks of rows, the longest that the counts allow, and the most runs. */
static void ragged_runs(void **state) {
    (void)state;
    static const int32_t mixed[] = {5, 6, 16, 19, 20}, lopsided[] = {0, 1, 21};
    int32_t max[GPU_RAGGED_RUNS + 1];
    for (int run = 0; run < COUNT_OF(max); run++) max[run] = run + (run > 30);
    struct gpu_heads shape = {.heads = 8, .kv_heads = 2, .key_dim = 64, .value_dim = 64, .rope_dims = 64};
    check_on_two_gpus((struct gpu_scene){shape, 4, 10, 180, 4, 0, false, false}, mixed);
    check_on_two_gpus((struct gpu_scene){shape, 2, 20, 150, 3, 30, true, false}, lopsided);
    shape = (struct gpu_heads){.heads = 3, .kv_heads = 1, .key_dim = 24, .latent_dim = 24, .rope_dims = 8};
    check_on_two_gpus((struct gpu_scene){shape, 4, 10, 180, 4, 0, false, false}, mixed);
    shape.heads = 1;
    check_on_two_gpus((struct gpu_scene){shape, GPU_RAGGED_RUNS, 2, 100, 2, 0, false, false}, max);
}

/* One matrix for each head, as consecutive panels. */
struct head_stack {
    struct matrix head;
    struct gpu_target on_gpu;
    int64_t head_bytes;
};

static struct head_stack noise_stack(enum weight_type type, int heads, int rows, int cols) {
    int64_t height = round_up(rows, PANEL_ROWS), bytes = matrix_bytes(type, height, cols);
    struct matrix all = noise_matrix(type, heads * height, cols, 0);
    all.rows = rows;
    return (struct head_stack){all,
                               {.panels = on_gpu(keep(all.panels), heads * bytes),
                                .panel_bytes = panel_bytes(type, cols),
                                .type = type,
                                .rows = rows},
                               bytes};
}

static void project_on_host(struct head_stack stack, int64_t head, const float *input, float *out) {
    struct matmul matmul = {
        .matrix = stack.head, .rows = stack.head.rows, .tokens = 1, .form = INPUT_F32, .input = input, .scale = 1};
    matmul.matrix.panels = (const char *)stack.head.panels + head * stack.head_bytes;
    matmul.output = out;
    cpu_kernels_at(0)->matmul[INPUT_F32](&matmul);
}

static float root_mean_square(const float *values, int64_t count) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++) squares += (double)values[i] * values[i];
    return (float)sqrt(squares / (double)count);
}

/* Against attention in the latent space. The scratch has room for `pages` pages of one head. */
static void check_expanded(struct gpu_scene scene, enum weight_type type, int values, int pages) {
    struct host_data s = set_stage(&scene, NULL);
    NAME_CASE("%d heads of %s, %d at %d, room for %d pages", s.h.heads, format_of(type)->name, scene.run_tokens,
              scene.position, pages);
    struct gpu_heads h = heads_on_gpu(&s, 1);
    int plain = h.key_dim - h.rope_dims;
    int64_t rows = s.tokens * h.heads, spans = rows * scene.max_spans,
            room = (int64_t)pages * PAGE * (h.key_dim + values);
    struct head_stack absorb = noise_stack(type, h.heads, h.latent_dim, plain),
                      value_up = noise_stack(TYPE_BF16, h.heads, values, h.latent_dim);
    for (int64_t row = 0; row < rows; row++)
        project_on_host(absorb, row % h.heads, s.h.query + row * h.key_dim, s.out + row * h.latent_dim);
    float size = fmaxf(root_mean_square(s.out, rows * h.latent_dim), 2);
    struct gpu_expanded_attention job = {
        .attention = {h, 1, scene.run_tokens, 3 / (size * sqrtf((float)s.key)), on_gpu(NULL, 4 * rows * values), spans,
                      on_gpu(NULL, 4 * spans * values), on_gpu(NULL, 4 * spans), s.window,
                      .sinks = s.sinks ? on_gpu(s.sinks, 4L * h.heads) : NULL},
        .position = scene.position,
        .key_absorb = absorb.on_gpu,
        .value_up = value_up.on_gpu,
        .key_absorb_bytes = absorb.head_bytes,
        .value_up_bytes = value_up.head_bytes,
        .scratch = {on_gpu(NULL, 2L * h.heads * (plain + values) * h.latent_dim), on_gpu(NULL, 2 * room), room,
                    on_gpu(NULL, 4 * rows)}};
    gpu_attend_expanded(queue, &job);

    float *expected = keep(noise_floats(rows * values, 0));
    for (int64_t row = 0; row < rows; row++) {
        attend_on_host(&s, row / h.heads, row % h.heads, job.attention.scale);
        project_on_host(value_up, row % h.heads, s.out + row * h.latent_dim, expected + row * values);
    }
    assert_close(from_gpu(job.attention.out, 4 * rows * values), expected, rows * values, 4e-3);
    rig_clear(NULL);
}

static void expanded_latents(void **state) {
    (void)state;
    struct gpu_heads shape = {.heads = 2, .kv_heads = 1, .key_dim = 192, .latent_dim = 512, .rope_dims = 64};
    check_expanded((struct gpu_scene){shape, 1, 20, 50, 1, 0, false, false}, TYPE_Q8_0, 128, 4);
    shape = (struct gpu_heads){.heads = 2, .kv_heads = 1, .key_dim = 256, .latent_dim = 72, .cache_type = CACHE_Q8};
    check_expanded((struct gpu_scene){shape, 1, 9, 60, 1, 0, false, false}, TYPE_IQ4_XS, 256, 2);
    /* Groups of heads, and parts of the keys, of which the last are in the future of the first tokens. */
    shape = (struct gpu_heads){.heads = 11, .kv_heads = 1, .key_dim = 16, .latent_dim = 24, .rope_dims = 8};
    check_expanded((struct gpu_scene){shape, 1, 70, 100, 1, 0, true, false}, TYPE_F16, 24, 8);
    shape.heads = 3;
    check_expanded((struct gpu_scene){shape, 1, 70, 200, 1, 40, true, false}, TYPE_F32, 8, 1);
    /* Parts that are cut in spans. */
    shape.heads = 1;
    check_expanded((struct gpu_scene){shape, 1, 17, 700, 4, 0, false, false}, TYPE_BF16, 16, 5);
    shape.heads = 2;
    check_expanded((struct gpu_scene){shape, 1, 17, 300, 4, 0, false, false}, TYPE_BF16, 16, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(grouped_heads), cmocka_unit_test(wide_heads_with_values_from_keys),
        cmocka_unit_test(latent_heads),  cmocka_unit_test(long_runs),
        cmocka_unit_test(ragged_runs),   cmocka_unit_test(expanded_latents)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
