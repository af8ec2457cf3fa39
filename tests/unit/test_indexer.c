/* Sparse attention (DSA) on the CPU: compressed KV, the indexer's scores and top-k, and attention to those keys. */
#include "kernels/cpu/select.h"
#include "kernels/kv_compression.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"
#include "tests/unit/tables.h"

enum { PAGES = 8, POSITIONS = PAGES * LIST_PAGE };

static uint8_t *noise_entries(enum cache_type type, int ratio, int width) {
    int64_t rows = (int64_t)PAGES * entries_in_page(ratio);
    uint8_t *entries = aligned_bytes(rows * cache_row_bytes(type, width));
    noise_cache_rows(type, entries, rows, width);
    return entries;
}

static void every_entry_has_a_row_of_its_own_in_its_last_tokens_page(void **state) {
    (void)state;
    static const int32_t pages[PAGES] = {0, 1, 2, 3, 4, 5, 6, 7};
    for (int ratio = 1; ratio < 200; ratio++)
        for (int entry = 0; entry < entry_count(ratio, POSITIONS - 1); entry++) {
            int64_t row = entry_row(ratio, pages, entry);
            assert_int_equal(row / entries_in_page(ratio), ((entry + 1) * ratio - 1) / LIST_PAGE);
            assert_true(!entry || row > entry_row(ratio, pages, entry - 1));
        }
}

static void indexer_scores_agree(void **state) {
    (void)state;
    for (int i = 0; i < 16; i++) {
        struct scan scan = {
            .heads = i ? 1 + noise_below(70) : 64, .dim = i ? 2 + noise_below(60) : 128, .ratio = 1 + i % 4};
        scan.first = noise_below(20), scan.count = 1 + noise_below(100);
        scan.queries = noise_floats((int64_t)scan.heads * scan.dim, 1);
        scan.weights = noise_floats(scan.heads, 1);
        scan.keys = noise_entries(CACHE_F16, scan.ratio, scan.dim);
        scan.pages = noise_order(PAGES);
        scan.scratch = noise_floats(scan_scratch_floats(scan.heads, scan.dim), NAN);
        float *expected = scan.scores = noise_floats(scan.count, NAN);
        SCALAR->scan(&scan);
        EACH_TABLE(table) {
            NAME_CASE("%s, %d heads of %d, %d entries", table->name, scan.heads, scan.dim, scan.count);
            scan.scores = noise_floats(scan.count, NAN);
            table->scan(&scan);
            assert_within(scan.scores, expected, scan.count, 1e-4);
            free(scan.scores);
        }
        free(expected), free((void *)scan.queries), free((void *)scan.weights), free((void *)scan.keys);
        free((void *)scan.pages), free(scan.scratch);
    }
}

/* With many ties, near ties, both zeros and infinities. */
static void top_k_takes_the_first_of_equals(void **state) {
    (void)state;
    for (int i = 0; i < 200; i++) {
        int count = 2 + noise_below(300), top_k = 1 + noise_below(count - 1), taken = 0;
        float *scores = noise_floats(count, i % 4 ? 1 : 1e30F);
        for (int e = 0; e < count; e++)
            scores[e] = i % 4 == 1 ? rintf(2 * scores[e]) : i % 4 == 2 ? 1 + scores[e] * 1e-5F : scores[e] * 1e9F;
        int32_t *selected = aligned_bytes(4L * top_k);
        cpu_select_best(scores, count, top_k, selected);
        for (int e = 0; e < count; e++) {
            int ahead = 0;
            for (int other = 0; other < count; other++)
                ahead += scores[other] > scores[e] || (scores[other] == scores[e] && other < e);
            if (ahead < top_k) assert_int_equal(selected[taken++], e);
        }
        free(scores), free(selected);
    }
}

static float reference_compression(const struct compressor *p, int entry, int channel) {
    double total = 0, weighted = 0;
    for (int t = compressor_entry_start(p, entry); t < (entry + 1) * p->ratio; t++) {
        int column = channel + (p->overlaps && t / p->ratio == entry ? p->width : 0);
        double weight = exp((double)p->gates[t * p->stride + column] + p->bias[t % p->ratio * p->stride + column]);
        total += weight, weighted += weight * p->values[t * p->stride + column];
    }
    return (float)(weighted / total);
}

static void compression_does_not_depend_on_where_passes_end(void **state) {
    (void)state;
    enum { TOKENS = 90, WIDTH = 3 };
    static const int32_t zeros[TOKENS];
    for (int i = 0; i < 40; i++) {
        struct compressor whole = {
            .ratio = 1 + noise_below(20), .width = WIDTH, .overlaps = i % 2, .stride = WIDTH << i % 2};
        float *noise = noise_floats(whole.stride * 3 * TOKENS, 8), states[6 * WIDTH];
        whole.values = noise, whole.gates = noise + TOKENS * whole.stride,
        whole.bias = whole.gates + TOKENS * whole.stride;
        for (int first = 0, count; first < TOKENS; first += count) {
            int32_t position[TOKENS], to[TOKENS];
            struct compressor p = whole;
            count = p.tokens = (int)min64(1 + noise_below(i + 1), TOKENS - first);
            for (int t = 0; t < count; t++) position[t] = first + t, to[t] = t + 1 < count ? -1 : 0;
            p.values += first * p.stride, p.gates += first * p.stride;
            p.states = states, p.position = position, p.first_page = p.state_from = zeros, p.state_to = to;
            for (int channel = 0; channel < WIDTH; channel++) {
                for (int t = p.ratio - 1 - first % p.ratio; t < count; t += p.ratio)
                    assert_within(&(float){compressor_result(&p, compressor_run_start(&p, t), t, channel)},
                                  &(float){reference_compression(&whole, position[t] / p.ratio, channel)}, 1, 2e-5);
                compressor_save(&p, 0, channel);
            }
        }
        free(noise);
    }
}

static void sparse_attention_agrees(void **state) {
    (void)state;
    for (int i = 0; i < 16; i++) {
        int width = 32 * (1 + i % 2), heads = 1 + noise_below(40), position = noise_below(POSITIONS);
        enum cache_type type = noise_below(2);
        struct key_lists lists = {.row_bytes = cache_row_bytes(type, width),
                                  .window = 1 + noise_below(150),
                                  .ratio = 1 + i % 4,
                                  .top_k = i % 3 * 32};
        lists.recent = noise_entries(type, 1, width), lists.entries = noise_entries(type, lists.ratio, width);
        int32_t *pages = noise_order(PAGES), *selected = noise_order(entry_count(lists.ratio, position));
        float *expected = noise_floats((int64_t)heads * width, NAN), *got = noise_floats((int64_t)heads * width, NAN);
        int length = list_length(&lists, position);
        struct attention a = {.tokens = 1,
                              .heads = heads,
                              .key_dim = width,
                              .value_dim = width,
                              .scale = 0.2F,
                              .queries = {noise_floats((int64_t)heads * width, 3), 0, width},
                              .type = type,
                              .end_key = length,
                              .position = length - 1,
                              .outputs = {expected, 0, width},
                              .scratch = aligned_bytes(4 * attention_scratch_floats(width, width)),
                              .lists = &lists,
                              .list_token = {position, pages, pages, selected}};
        SCALAR->attend(&a);
        a.outputs.values = got;
        EACH_TABLE(table) {
            NAME_CASE("%s, %d heads, %d keys at %d", table->name, heads, length, position);
            table->attend(&a);
            assert_close(got, expected, (int64_t)heads * width, table->bf16_attention_rows ? 1.5e-2 : 2e-5);
        }
        free((void *)lists.recent), free((void *)lists.entries), free(pages), free(selected), free(expected), free(got);
        free(a.queries.values), free(a.scratch);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_entry_has_a_row_of_its_own_in_its_last_tokens_page),
        cmocka_unit_test(indexer_scores_agree),
        cmocka_unit_test(top_k_takes_the_first_of_equals),
        cmocka_unit_test(compression_does_not_depend_on_where_passes_end),
        cmocka_unit_test(sparse_attention_agrees),
    };
    return cmocka_run_group_tests(tests, list_tables, NULL);
}
