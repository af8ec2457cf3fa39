/* A GPU's sparse attention (DSA) against the scalar kernels: the indexer's scores, its top-k, and the attention. */
#include "kernels/cpu/select.h"
#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { PAGES = 11, TOKENS = 3, SCORES = PAGES * LIST_PAGE };

/* The first has too few keys to need a top-k. */
static const int32_t positions[TOKENS] = {2, 383, SCORES - 5}, first_pages[TOKENS];

static struct gpu_step step_on_gpu(const int32_t *pages) {
    return (struct gpu_step){.position = on_gpu(positions, sizeof positions),
                             .first_page = on_gpu(first_pages, sizeof first_pages),
                             .pages = on_gpu(pages, 4L * PAGES),
                             .window_pages = on_gpu(pages, 4L * PAGES)};
}

/* Writes the same rows to the host and the GPU. */
static void noise_pages(enum cache_type type, int ratio, int width, const uint8_t **host, const uint8_t **device) {
    int64_t rows = (int64_t)PAGES * entries_in_page(ratio), bytes = rows * cache_row_bytes(type, width);
    uint8_t *own = keep(aligned_bytes(bytes));
    noise_cache_rows(type, own, rows, width);
    *host = own, *device = on_gpu(own, bytes);
}

/* With one head, half of the scores are zero. */
static void check_selection(struct gpu_selection job) {
    NAME_CASE("%d heads of %d, the best %d", job.heads, job.dim, job.top_k);
    int64_t width = (int64_t)job.heads * job.dim;
    float *queries = keep(noise_floats(TOKENS * width, 1)),
          *weights = keep(noise_floats((int64_t)TOKENS * job.heads, 1));
    float *cos_sin = keep(noise_floats((int64_t)TOKENS * job.rope_dims, 1)), scores[SCORES];
    struct scan scan = {
        .heads = job.heads, .dim = job.dim, .pages = keep(noise_order(PAGES)), .ratio = job.ratio, .scores = scores};
    noise_pages(CACHE_F16, job.ratio, job.dim, &scan.keys, &job.keys);
    job.step = step_on_gpu(scan.pages);
    job.step.cos_sin = on_gpu(cos_sin, 4L * TOKENS * job.rope_dims);
    job.tokens = TOKENS, job.weight_stride = job.heads, job.cos_sin_stride = job.rope_dims, job.score_stride = SCORES;
    job.queries = on_gpu(queries, 4 * width * TOKENS), job.weights = on_gpu(weights, 4L * TOKENS * job.heads);
    job.scores = on_gpu(NULL, 4L * TOKENS * SCORES), job.selected = on_gpu(NULL, 4L * TOKENS * job.top_k);
    gpu_indexer_top_k(queue, &job);
    const float *got = from_gpu(job.scores, 4L * TOKENS * SCORES);
    const int32_t *selected = from_gpu(job.selected, 4L * TOKENS * job.top_k);
    for (int64_t t = 1; t < TOKENS; t++) {
        for (int64_t head = 0; head < job.heads; head++)
            cpu_kernels_at(0)->rotate(queries + t * width + head * job.dim + job.first_rotated,
                                      cos_sin + t * job.rope_dims, job.rope_dims / 2, job.interleaved);
        scan.queries = queries + t * width, scan.weights = weights + t * job.heads;
        scan.count = entry_count(job.ratio, positions[t]);
        cpu_kernels_at(0)->scan(&scan);
        assert_close(got + t * SCORES, scores, scan.count, 2e-3);
        int32_t best[SCORES];
        cpu_select_best(got + t * SCORES, scan.count, job.top_k, best);
        assert_memory_equal(selected + t * job.top_k, best, job.top_k * sizeof *best);
    }
    rig_clear(NULL);
}

static void selections(void **state) {
    (void)state;
    check_selection((struct gpu_selection){
        .heads = 64, .dim = 128, .ratio = 4, .top_k = 40, .first_rotated = 64, .rope_dims = 64, .interleaved = true});
    check_selection((struct gpu_selection){.heads = 19, .dim = 24, .ratio = 1, .top_k = 382, .rope_dims = 16});
    check_selection((struct gpu_selection){.heads = 1, .dim = 8, .ratio = 1, .top_k = 300, .rope_dims = 8});
}

static void check_sparse_attention(int heads, int width, enum cache_type type, struct key_lists lists) {
    NAME_CASE("%d heads of %d, window %d, ratio %d", heads, width, lists.window, lists.ratio);
    enum { SPANS = 3 };
    int64_t rows = (int64_t)TOKENS * heads;
    lists.row_bytes = cache_row_bytes(type, width);
    float *queries = keep(noise_floats(rows * width, 3)), *sinks = keep(noise_floats(heads, 2)),
          *expected = keep(aligned_bytes(4 * rows * width));
    int32_t *pages = keep(noise_order(PAGES)), selected[TOKENS * SCORES] = {0};
    for (int i = 0; i < TOKENS * lists.top_k; i++)
        selected[i] = noise_below(max64(entry_count(lists.ratio, positions[i / lists.top_k]), 1));
    struct gpu_attention job = {.heads = {.heads = heads,
                                          .kv_heads = 1,
                                          .key_dim = width,
                                          .value_dim = width,
                                          .cache_type = type,
                                          .step = step_on_gpu(pages),
                                          .query = on_gpu(queries, 4 * rows * width),
                                          .compressed = true},
                                .runs = TOKENS,
                                .run_tokens = 1,
                                .scale = 0.1F,
                                .out = on_gpu(NULL, 4 * rows * width),
                                .span_rows = rows * SPANS,
                                .span_outputs = on_gpu(NULL, 4 * rows * SPANS * width),
                                .span_log_sums = on_gpu(NULL, 4 * rows * SPANS),
                                .sinks = on_gpu(sinks, 4L * heads),
                                .lists = lists,
                                .selected = on_gpu(selected, sizeof selected)};
    noise_pages(type, 1, width, &lists.recent, &job.lists.recent);
    noise_pages(type, lists.ratio, width, &lists.entries, &job.lists.entries);
    struct gpu_queue real = *queue;
    queue->multiprocessors = 128;
    gpu_attend(queue, &job);
    queue->multiprocessors = real.multiprocessors;
    for (int64_t t = 0; t < TOKENS; t++) {
        int length = list_length(&lists, positions[t]);
        cpu_kernels_at(0)->attend(
            &(struct attention){.tokens = 1,
                                .heads = heads,
                                .key_dim = width,
                                .value_dim = width,
                                .scale = job.scale,
                                .queries = {queries + t * heads * width, 0, width},
                                .type = type,
                                .end_key = length,
                                .position = length - 1,
                                .sinks = sinks,
                                .outputs = {expected + t * heads * width, 0, width},
                                .scratch = keep(aligned_bytes(4L * width)),
                                .lists = &lists,
                                .list_token = {positions[t], pages, pages, selected + t * lists.top_k}});
    }
    assert_close(from_gpu(job.out, 4 * rows * width), expected, rows * width, 4e-3);
    rig_clear(NULL);
}

static void sparse_attention_cases(void **state) {
    (void)state;
    check_sparse_attention(3, 512, CACHE_F16, (struct key_lists){.window = 128, .ratio = 4, .top_k = 40});
    check_sparse_attention(20, 40, CACHE_Q8, (struct key_lists){.window = 9, .ratio = 128});
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(selections), cmocka_unit_test(sparse_attention_cases)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
