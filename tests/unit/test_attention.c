/* Every vector kernel's attention against the scalar one. */
#include "tests/unit/close.h"
#include "tests/unit/noise.h"
#include "tests/unit/tables.h"

/* With `tail_dim`, it is MLA: a value is the start of its key. */
struct scene {
    int tokens, heads, key_dim, value_dim, tail_dim, position;
    enum cache_type type;
    int window;
    bool sinks;
};

/* Pages lie in a random order, and the slots that no token sees hold NaN. */
static struct attention set_stage(const struct scene *s) {
    int64_t end = s->position + s->tokens, pages = ceil_div(end, ATTENTION_PAGE);
    int64_t key_bytes = cache_row_bytes(s->type, s->key_dim),
            value_bytes = s->tail_dim ? 0 : cache_row_bytes(s->type, s->value_dim);
    int64_t page_bytes = ATTENTION_PAGE * (key_bytes + value_bytes), query_width = (int64_t)s->heads * s->key_dim;
    uint8_t *cache = aligned_bytes(pages * page_bytes);
    for (uint8_t *page = cache; page < cache + pages * page_bytes; page += page_bytes) {
        noise_cache_rows(s->type, page, ATTENTION_PAGE, s->key_dim);
        noise_cache_rows(s->type, page + ATTENTION_PAGE * key_bytes, s->tail_dim ? 0 : ATTENTION_PAGE, s->value_dim);
    }
    float *queries = noise_floats(s->tokens * query_width, 4);
    struct attention a = {.tokens = s->tokens,
                          .heads = s->heads,
                          .key_dim = s->key_dim,
                          .value_dim = s->value_dim,
                          .scale = 1 / sqrtf((float)s->key_dim),
                          .queries = {queries, query_width, s->key_dim},
                          .tails = {queries + 1, query_width, s->key_dim},
                          .tail_dim = s->tail_dim,
                          .type = s->type,
                          .keys = cache,
                          .values = s->tail_dim ? cache : cache + ATTENTION_PAGE * key_bytes,
                          .pages = noise_order((int)pages),
                          .page_stride = page_bytes,
                          .key_stride = key_bytes,
                          .value_stride = s->tail_dim ? key_bytes : value_bytes,
                          .end_key = (int)end,
                          .position = s->position,
                          .window = s->window,
                          .sinks = s->sinks ? noise_floats(s->heads, 3) : NULL,
                          .scratch = aligned_bytes(4 * attention_scratch_floats(s->key_dim, s->value_dim))};
    for (int key = 0; key < pages * ATTENTION_PAGE; key++) {
        if (key >= attention_row_start(&a, 0) && key < end) continue;
        memset((uint8_t *)attention_key(&a, key), 0xFF, key_bytes);
        memset((uint8_t *)attention_value(&a, key), 0xFF, value_bytes);
    }
    return a;
}

/* Returns the outputs, and then the logs of the sums. With `cut`, the keys before and after it take a call each. */
static float *attend(const struct cpu_kernels *kernels, struct attention a, int cut) {
    int64_t rows = (int64_t)a.tokens * a.heads, end = a.end_key;
    float *out = noise_floats(rows * (a.value_dim + 1), NAN);
    a.outputs = (struct head_rows){out, (int64_t)a.heads * a.value_dim, a.value_dim};
    a.log_sums = (struct head_rows){out + rows * a.value_dim, a.heads, 1};
    if (cut) {
        a.end_key = cut, a.goes_on = true;
        kernels->attend(&a);
        a.first_key = cut, a.end_key = (int)end, a.resume = true;
    }
    kernels->attend(&a);
    return out;
}

static void check_stage(struct scene s, struct attention a) {
    int64_t rows = (int64_t)s.tokens * s.heads, values = rows * s.value_dim;
    float *expected = attend(SCALAR, a, 0);
    EACH_TABLE(table) {
        for (int cut = 0; cut < min64(a.end_key, s.window ? 1 : ATTENTION_PAGE + 1); cut += ATTENTION_PAGE) {
            NAME_CASE("%s, %d tokens from %d, %d heads of %d and %d, cut at %d, type %d, window %d", table->name,
                      s.tokens, s.position, s.heads, s.key_dim, s.value_dim, cut, s.type, s.window);
            float *got = attend(table, a, cut);
            bool rounded = table->bf16_attention_rows && rows >= table->bf16_attention_rows && a.end_key >= 128;
            assert_close(got, expected, values, rounded ? 1.5e-2 : 2e-5);
            assert_close(got + values, expected + values, rows, rounded ? 5e-3 : 2e-5);
            free(got);
        }
    }
    free(expected), free(a.queries.values), free((void *)a.keys), free((void *)a.pages), free(a.scratch);
    free((void *)a.sinks);
}

static void check(struct scene s) {
    check_stage(s, set_stage(&s));
}

/* Its score is so far above the earlier ones that a weight relative to those is large, or overflows. */
static void one_late_key_takes_all_the_weight(void **state) {
    (void)state;
    for (int score = 16; score <= 256; score *= 2) {
        struct scene s = {20, 2, 64, 64, 0, 300, CACHE_F16, 0, false};
        struct attention a = set_stage(&s);
        for (int key = 0; key < a.end_key; key++)
            *(uint16_t *)attention_key(&a, key) = float_to_half(key == 200 ? (float)score : 0);
        for (int row = 0; row < s.tokens * s.heads; row++)
            *head_row(&a.queries, s.heads, row) = row % 3 ? 0 : 1 / (a.scale * 1.44269504F);
        check_stage(s, a);
    }
}

static void published_heads(void **state) {
    (void)state;
    static const int scenes[][6] = {
        {1, 1, 64, 64, 0, 0},     {1, 3, 64, 64, 0, 63},      {1, 4, 128, 128, 0, 64},  {1, 8, 128, 128, 0, 130},
        {1, 9, 128, 128, 0, 66},  {1, 8, 576, 512, 64, 70},   {1, 17, 576, 512, 64, 5}, {16, 8, 128, 128, 0, 55},
        {128, 1, 192, 128, 0, 0}, {1, 17, 576, 512, 64, 200}, {13, 8, 64, 64, 0, 290},  {100, 1, 192, 128, 0, 130},
        {1, 12, 128, 128, 0, 97}, {1, 16, 576, 512, 64, 201}, {1, 16, 256, 256, 0, 64}, {1, 2, 64, 64, 0, 133},
        {5, 2, 64, 64, 0, 190},   {2, 1, 128, 128, 0, 63},    {3, 5, 64, 64, 0, 126},
    };
    for (int i = 0; i < COUNT_OF(scenes); i++) {
        const int *n = scenes[i];
        check((struct scene){n[0], n[1], n[2], n[3], n[4], n[5], CACHE_F16, 0, false});
        check((struct scene){n[0], n[1], n[2], n[3], n[4], n[5], CACHE_Q8, n[4] ? 0 : n[5] > 130 ? 128 : 60, !n[4]});
    }
}

static void seeded_shapes(void **state) {
    (void)state;
    for (int i = 0; i < 60; i++) {
        int heads = 1 + noise_below(12), unit = i % 2 ? 8 : 32, value_dim = unit * (1 + noise_below(i % 2 ? 6 : 2));
        int tail_dim = unit * noise_below(3);
        check((struct scene){.tokens = i % 3 ? 1 + noise_below(ATTENTION_ROWS / heads) : 1,
                             .heads = heads,
                             .key_dim = tail_dim ? value_dim + tail_dim : unit * (1 + noise_below(i % 2 ? 6 : 2)),
                             .value_dim = value_dim,
                             .tail_dim = tail_dim,
                             .position = i % 4 ? noise_below(140) : 128 + noise_below(200),
                             .type = noise_below(2),
                             .window = noise_below(2) * (1 + noise_below(i % 4 ? 100 : 300)),
                             .sinks = noise_below(2)});
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(published_heads), cmocka_unit_test(seeded_shapes),
                                       cmocka_unit_test(one_late_key_takes_all_the_weight)};
    return cmocka_run_group_tests(tests, list_tables, NULL);
}
