/* A GPU's sparse attention against the scalar kernels: the indexer's scores, its top-k, and the attention. */
#include "kernels/cpu/select.h"
#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { PAGES = 11, TOKENS = 3, RUN = 19, SCORES = PAGES * LIST_PAGE };

/* The first has too few keys to need a top-k. */
static const int32_t positions[TOKENS] = {2, 383, SCORES - 5}, first_pages[RUN];

static struct gpu_step step_on_gpu(const int32_t *pages, const int32_t *position, int tokens) {
    return (struct gpu_step){.position = on_gpu(position, 4L * tokens),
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

/* Some of `count`, rising, with the last among them. */
static void noise_choice(int32_t *chosen, int top_k, int count) {
    for (int i = 0; i < top_k; i++) {
        int first = i * (count - 1) / top_k, end = (i + 1) * (count - 1) / top_k;
        chosen[i] = i + 1 == top_k ? count - 1 : first + noise_below(max64(end - first, 1));
    }
}

/* Compares one token's scores with the scalar scan's, and its choices with what the CPU makes of the GPU's scores. */
static void check_token(const struct gpu_selection *job, struct scan scan, int position, float *scores,
                        const int32_t *candidates, const int32_t *selected) {
    const struct indexer_shape *shape = &job->shape;
    int32_t best[SCORES], blocks[SCORES];
    memcpy(blocks, candidates, 4L * shape->candidates.top_k);
    scan.count = indexer_scan_count(shape, job->ratio, position), scan.end = position + 1;
    scan.candidates = indexer_reads_candidates(shape, job->ratio, position) ? candidates : NULL;
    cpu_kernels_at(0)->scan(&scan);
    for (int64_t list = 0; scan.count && list < indexer_lists(shape); list++) {
        float *got = scores + list * job->score_stride;
        assert_close(got, scan_scores(&scan, 0, list), ceil_div(scan.count, indexer_score_group(shape)), 2e-3);
        memset(blocks, 0xFF, shape->candidates.use == CANDIDATES_WRITTEN ? sizeof blocks : 0);
        cpu_select_entries(shape, job->ratio, position, got, blocks, best);
        assert_memory_equal(selected + list * shape->top_k, best, shape->top_k * sizeof *best);
        if (indexer_has_candidates(shape, job->ratio, position))
            assert_memory_equal(candidates, blocks, shape->candidates.top_k * sizeof *best);
    }
}

/* With one head, half of the scores are zero. Without a weight_stride, the queries have a norm in place of weights. */
static void check_selection(struct gpu_selection job) {
    const struct indexer_shape *shape = &job.shape;
    NAME_CASE("%d heads of %d, the best %d", shape->heads, shape->dim, shape->top_k);
    int64_t tokens = job.tokens = job.shared ? RUN : TOKENS, width = (int64_t)shape->heads * shape->dim;
    int64_t lists = indexer_lists(shape), blocks = shape->candidates.top_k, angles = max64(job.rope_dims, 1);
    int32_t position[RUN], *candidates = keep(aligned_bytes(4 * (tokens * blocks + 1)));
    for (int t = 0; t < tokens; t++) {
        position[t] = job.shared ? 250 + t : positions[t];
        if (blocks)
            noise_choice(candidates + t * blocks, (int)blocks,
                         (int)ceil_div(entry_count(job.ratio, position[t]), shape->candidates.size));
    }
    float *queries = keep(noise_floats(tokens * width, 1)), *weights = keep(noise_floats(tokens * shape->heads, 1));
    float *cos_sin = keep(noise_floats(tokens * angles, 1)), *norm = keep(noise_floats(shape->dim, 1));
    job.score_stride = indexer_score_floats(shape, job.ratio, SCORES), job.cos_sin_stride = angles;
    struct scan scan = {.tokens = 1,
                        .heads = shape->heads,
                        .dim = shape->dim,
                        .pages = keep(noise_order(PAGES)),
                        .ratio = job.ratio,
                        .candidate_block = shape->candidates.size,
                        .group = shape->per_head ? indexer_score_group(shape) : 0,
                        .scores = keep(noise_floats(lists * SCORES, NAN)),
                        .score_stride = SCORES};
    noise_pages(CACHE_F16, job.ratio, shape->dim, &scan.keys, &job.keys);
    job.step = step_on_gpu(scan.pages, position, job.tokens);
    job.step.cos_sin = on_gpu(cos_sin, 4 * tokens * angles);
    job.queries = on_gpu(queries, 4 * width * tokens);
    job.weights = job.weight_stride ? on_gpu(weights, 4 * tokens * shape->heads) : NULL;
    job.query_norm = job.weight_stride ? NULL : on_gpu(norm, 4L * shape->dim);
    job.scores = on_gpu(NULL, 4 * tokens * lists * job.score_stride);
    job.selected = on_gpu(NULL, 4 * tokens * lists * shape->top_k);
    job.candidates = on_gpu(candidates, 4 * (tokens * blocks + 1));
    gpu_indexer_top_k(queue, &job);
    float *scores = from_gpu(job.scores, 4 * tokens * lists * job.score_stride);
    const int32_t *selected = from_gpu(job.selected, 4 * tokens * lists * shape->top_k);
    candidates = from_gpu(job.candidates, 4 * (tokens * blocks + 1));
    for (int64_t t = 0; t < tokens; t++) {
        for (float *query = queries + t * width; query < queries + (t + 1) * width; query += shape->dim) {
            if (job.query_norm) cpu_kernels_at(0)->rms_norm(query, norm, 0, query, shape->dim);
            cpu_kernels_at(0)->rotate(query + job.first_rotated, cos_sin + t * angles, job.rope_dims / 2,
                                      shape->interleaved);
        }
        scan.queries = queries + t * width, scan.weights = job.weights ? weights + t * shape->heads : NULL;
        check_token(&job, scan, position[t], scores + t * lists * job.score_stride, candidates + t * blocks,
                    selected + t * lists * shape->top_k);
    }
    rig_clear(NULL);
}

static void selections(void **state) {
    (void)state;
    check_selection((struct gpu_selection){.shape = {.top_k = 40, .heads = 64, .dim = 128, .interleaved = true},
                                           .weight_stride = 64,
                                           .ratio = 4,
                                           .first_rotated = 64,
                                           .rope_dims = 64});
    check_selection((struct gpu_selection){
        .shape = {.top_k = 382, .heads = 19, .dim = 24}, .weight_stride = 19, .ratio = 1, .rope_dims = 16});
    check_selection((struct gpu_selection){
        .shape = {.top_k = 300, .heads = 1, .dim = 8}, .weight_stride = 1, .ratio = 1, .rope_dims = 8});
    check_selection((struct gpu_selection){.shape = {.top_k = 9, .heads = 3, .dim = 256}, .ratio = 4, .rope_dims = 64});
}

static void selections_of_a_run(void **state) {
    (void)state;
    check_selection((struct gpu_selection){
        .shape = {.top_k = 64, .heads = 4, .dim = 32}, .ratio = 4, .shared = true, .rope_dims = 8});
    check_selection((struct gpu_selection){
        .shape = {.top_k = 20, .heads = 20, .dim = 16}, .weight_stride = 20, .ratio = 4, .shared = true});
    check_selection((struct gpu_selection){.shape = {.top_k = 20, .heads = 7, .dim = 136}, .ratio = 8, .shared = true});
}

/* One part has several tiles and look-ups of addresses. With the least shared memory, wide keys have one buffer. */
static void selections_on_a_small_gpu(void **state) {
    (void)state;
    struct gpu_queue real = *queue;
    queue->multiprocessors = 1, queue->shared_bytes = 64 * 1024;
    check_selection((struct gpu_selection){.shape = {.top_k = 9, .heads = 17, .dim = 256}, .ratio = 1});
    check_selection((struct gpu_selection){
        .shape = {.top_k = 30, .heads = 64, .dim = 128}, .weight_stride = 64, .ratio = 2, .shared = true});
    check_selection((struct gpu_selection){
        .shape = {.top_k = 30, .heads = 16, .dim = 8}, .weight_stride = 16, .ratio = 1, .shared = true});
    for (int block = 1; block <= 8; block *= 2)
        check_selection((struct gpu_selection){
            .shape = {.top_k = 5, .heads = 9, .dim = 8, .block = block, .per_head = true}, .ratio = 1, .shared = true});
    *queue = real;
}

static void selections_of_blocks(void **state) {
    (void)state;
    for (int shared = 0; shared < 2; shared++) {
        check_selection((struct gpu_selection){
            .shape = {.top_k = 4, .heads = 4, .dim = 32, .block = 32, .per_head = true, .local_blocks = 1},
            .ratio = 1,
            .shared = shared,
            .rope_dims = 16});
        check_selection((struct gpu_selection){
            .shape = {.top_k = 7, .heads = 3, .dim = 8, .block = 12, .per_head = true}, .ratio = 1, .shared = shared});
        check_selection((struct gpu_selection){
            .shape = {.top_k = 20, .heads = 2, .dim = 16, .candidates = {CANDIDATES_WRITTEN, 9, 8}},
            .weight_stride = 2,
            .ratio = 1,
            .shared = shared});
    }
    check_selection(
        (struct gpu_selection){.shape = {.top_k = 20, .heads = 2, .dim = 16, .candidates = {CANDIDATES_READ, 9, 8}},
                               .weight_stride = 2,
                               .ratio = 2});
}

/* With lists of blocks there are two KV heads, which have values. */
static void check_sparse_attention(int group, int width, enum cache_type type, struct key_lists lists) {
    NAME_CASE("%d heads of %d, window %d, ratio %d, blocks of %d", group, width, lists.window, lists.ratio,
              lists.block);
    enum { SPANS = 3 };
    int kv_heads = lists.block ? 2 : 1, heads = kv_heads * group;
    int64_t rows = (int64_t)TOKENS * heads, row_bytes = lists.row_bytes = cache_row_bytes(type, width);
    float *queries = keep(noise_floats(rows * width, 3)), *sinks = lists.block ? NULL : keep(noise_floats(heads, 2)),
          *expected = keep(noise_floats(rows * width, 0));
    int32_t *pages = keep(noise_order(PAGES)), selected[TOKENS * SCORES] = {0};
    for (int i = 0; i < TOKENS * kv_heads; i++)
        noise_choice(selected + list_selection_at(&lists, i / kv_heads, kv_heads, i % kv_heads), lists.top_k,
                     list_choices(&lists, positions[i / kv_heads]) - i % 2);
    int64_t cache_rows = 2L * kv_heads * SCORES;
    uint8_t *cache = keep(aligned_bytes(cache_rows * row_bytes));
    noise_cache_rows(type, cache, cache_rows, width);
    struct gpu_attention job = {.heads = {.heads = heads,
                                          .kv_heads = kv_heads,
                                          .key_dim = width,
                                          .value_dim = width,
                                          .cache_type = type,
                                          .cache = on_gpu(cache, cache_rows * row_bytes),
                                          .step = step_on_gpu(pages, positions, TOKENS),
                                          .query = on_gpu(queries, 4 * rows * width),
                                          .compressed = !lists.block},
                                .runs = TOKENS,
                                .run_tokens = 1,
                                .scale = 0.1F,
                                .out = on_gpu(NULL, 4 * rows * width),
                                .span_rows = rows * SPANS,
                                .span_outputs = on_gpu(NULL, 4 * rows * SPANS * width),
                                .span_log_sums = on_gpu(NULL, 4 * rows * SPANS),
                                .sinks = sinks ? on_gpu(sinks, 4L * heads) : NULL,
                                .lists = lists,
                                .selected = on_gpu(selected, sizeof selected)};
    if (!lists.block) noise_pages(type, 1, width, &lists.recent, &job.lists.recent);
    if (!lists.block) noise_pages(type, lists.ratio, width, &lists.entries, &job.lists.entries);
    struct gpu_queue real = *queue;
    queue->multiprocessors = 128;
    gpu_attend(queue, &job);
    queue->multiprocessors = real.multiprocessors;
    for (int64_t i = 0; i < (int64_t)TOKENS * kv_heads; i++) {
        struct key_list_token token = {positions[i / kv_heads], pages, pages,
                                       selected +
                                           list_selection_at(&lists, i / kv_heads, kv_heads, (int)(i % kv_heads))};
        const uint8_t *keys = cache + i % kv_heads * 2 * LIST_PAGE * row_bytes;
        struct attention a = {.tokens = 1,
                              .heads = group,
                              .key_dim = width,
                              .value_dim = width,
                              .scale = job.scale,
                              .queries = {queries + i * group * width, 0, width},
                              .type = type,
                              .keys = keys,
                              .values = keys + LIST_PAGE * row_bytes,
                              .pages = pages,
                              .page_stride = 2L * kv_heads * LIST_PAGE * row_bytes,
                              .key_stride = row_bytes,
                              .value_stride = row_bytes,
                              .end_key = list_length(&lists, &token),
                              .position = list_length(&lists, &token) - 1,
                              .sinks = sinks,
                              .outputs = {expected + i * group * width, 0, width},
                              .scratch = keep(aligned_bytes(4L * width))};
        attention_use_list(&a, &lists, &token, keep(aligned_bytes(SCORES * sizeof(struct kv_row))));
        cpu_kernels_at(0)->attend(&a);
    }
    assert_close(from_gpu(job.out, 4 * rows * width), expected, rows * width, 4e-3);
    rig_clear(NULL);
}

static void sparse_attention_cases(void **state) {
    (void)state;
    check_sparse_attention(3, 512, CACHE_F16, (struct key_lists){.window = 128, .ratio = 4, .top_k = 40});
    check_sparse_attention(20, 40, CACHE_Q8, (struct key_lists){.window = 9, .ratio = 128});
    check_sparse_attention(12, 256, CACHE_F16, (struct key_lists){.top_k = 20, .block = 4, .tail = TAIL_KEPT});
    check_sparse_attention(3, 40, CACHE_Q8, (struct key_lists){.top_k = 30, .block = 5, .tail = TAIL_DROPPED});
    check_sparse_attention(16, 32, CACHE_Q8,
                           (struct key_lists){.top_k = 2, .block = 160, .tail = TAIL_SCORED, .per_head = true});
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(selections), cmocka_unit_test(selections_of_a_run),
                                       cmocka_unit_test(selections_on_a_small_gpu),
                                       cmocka_unit_test(selections_of_blocks),
                                       cmocka_unit_test(sparse_attention_cases)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
