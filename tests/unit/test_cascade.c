/* The CPU's attention for a batch whose sequences share KV pages, against each token on its own. */
/* Marker: threads */
#include "daemon/backend/cpu/state.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { MAX_SEQUENCES = 6, MAX_TOKENS = 32, MAX_HEADS = 24, TABLE = 24, KEY_DIM = 64, KV_HEADS = 2, WORKERS = 3 };

/* A sequence has `common` pages of its `family`, then its own, and `tokens` from `position` on. */
struct sequence {
    int family, common, position, tokens;
};

static const struct cpu_kernels *tested;
static atomic_long keys_read;

static void count_and_attend(const struct attention *a) {
    keys_read += attention_row_end(a, a->tokens * a->heads - 1) - attention_row_start(a, 0);
    tested->attend(a);
}

static void attend(const struct step *step, const struct attention_operands *operands, bool one_by_one) {
    static float span_outputs[HOST_SPANS * MAX_HEADS * KEY_DIM], span_log_sums[HOST_SPANS * MAX_HEADS];
    static atomic_int spans_left[HOST_SPANS * MAX_HEADS];
    struct worker_place places[WORKERS] = {{.cpu = -1}, {.cpu = -1}, {.cpu = -1}};
    struct query_block blocks[MAX_TOKENS];
    struct cpu_kernels counting = *tested;
    counting.attend = count_and_attend;
    atomic_bool abandon = false;
    struct error error;
    int64_t floats = attention_scratch_floats(KEY_DIM, KEY_DIM);
    struct cpu cpu = {.kernels = &counting,
                      .pool = pool_create(&(struct workers){WORKERS, places, true, 0}, 1, &error),
                      .scratch = {.span_outputs = span_outputs,
                                  .span_log_sums = span_log_sums,
                                  .spans_left = spans_left,
                                  .worker_floats = floats,
                                  .of_workers = aligned_bytes(4L * WORKERS * floats)},
                      .step = step,
                      .blocks = blocks};
    assert_non_null(cpu.pool);
    cpu.setup.abandon = &abandon;
    struct attention_operands o = *operands;
    keys_read = 0;
    for (int t = 0; t < step->tokens; t += o.range.count) {
        o.range = (struct token_range){t, one_by_one ? 1 : step->tokens, t};
        cpu_attend(&cpu.backend, &o);
    }
    pool_destroy(cpu.pool);
    free(cpu.scratch.of_workers);
}

/* With `is_mla`, queries are absorbed, and so are read from where the outputs go. Returns the keys that the batch has
 * read of each KV head. */
static int64_t check(const struct sequence *sequences, int count, int heads, bool is_mla) {
    int32_t pages[MAX_SEQUENCES * TABLE], positions[MAX_TOKENS], first_pages[MAX_TOKENS];
    struct step step = {.sequences = count, .position = positions, .first_page = first_pages, .pages = pages};
    for (int s = 0; s < count; s++) {
        for (int i = 0; i < TABLE; i++)
            pages[s * TABLE + i] = (i < sequences[s].common ? MAX_SEQUENCES + sequences[s].family : s) * TABLE + i;
        for (int t = 0; t < sequences[s].tokens; t++, step.tokens++)
            positions[step.tokens] = sequences[s].position + t, first_pages[step.tokens] = s * TABLE;
    }
    enum { ROW = 2 * KEY_DIM, ROWS = (MAX_SEQUENCES + 2) * TABLE * PAGE_TOKENS * 2 * KV_HEADS };
    static uint8_t keys[ROWS * ROW];
    if (!keys[1]) noise_cache_rows(CACHE_F16, keys, ROWS, KEY_DIM);
    int64_t head_bytes = (is_mla ? 1L : 2L) * PAGE_TOKENS * ROW;
    struct layer_cache cache = {.type = CACHE_F16,
                                .kv_heads = is_mla ? 1 : KV_HEADS,
                                .key_dim = KEY_DIM,
                                .value_dim = is_mla ? KEY_DIM / 2 : KEY_DIM,
                                .page = {ROW, is_mla ? 0 : ROW, head_bytes, KV_HEADS * head_bytes},
                                .keys = keys};
    int64_t values = (int64_t)step.tokens * heads * cache.value_dim;
    float *got = noise_floats(values, 4), *expected = memcpy(aligned_bytes(4 * values), got, 4 * values);
    struct attention_operands o = {.heads = heads,
                                   .queries = noise_floats((int64_t)step.tokens * heads * KEY_DIM, 4),
                                   .query_width = KEY_DIM,
                                   .absorbed = is_mla,
                                   .scale = 0.25F,
                                   .cache = &cache,
                                   .out = expected};
    attend(&step, &o, true);
    o.out = got;
    attend(&step, &o, false);
    assert_close(got, expected, values, tested->bf16_attention_rows ? 1.5e-2 : 2e-5);
    free(got), free(expected), free(o.queries);
    return keys_read / cache.kv_heads;
}

static void a_common_prefix_is_read_once(void **state) {
    (void)state;
    tested = cpu_kernels_choose(NULL);
    NAME_CASE("%s", tested->name);
    const struct sequence agents[] = {{0, 16, 1100, 1}, {0, 16, 1024, 3}, {0, 18, 1400, 1}, {0, 20, 1300, 1}};
    assert_int_equal(check(agents, 4, 4, false), 1101 + 1027 + 1401 + 1301 - 3 * 1024);
    const struct sequence pairs[] = {{0, 8, 600, 1}, {0, 8, 700, 1}, {1, 12, 800, 1}, {1, 12, 900, 1}, {0, 0, 500, 1}};
    assert_int_equal(check(pairs, 5, 16, false), 601 + 701 - 512 + 801 + 901 - 768 + 501);
    const struct sequence strangers[] = {{0, 3, 600, 1}, {0, 3, 700, 1}};
    assert_int_equal(check(strangers, 2, 4, false), 601 + 701);
}

static void seeded_batches(void **state) {
    (void)state;
    for (int i = 0; i < 24; i++) {
        struct sequence sequences[MAX_SEQUENCES];
        int count = 2 + noise_below(MAX_SEQUENCES - 1), heads = KV_HEADS * (1 + noise_below(MAX_HEADS / KV_HEADS));
        for (int s = 0; s < count; s++) {
            int common = noise_below(12), tokens = noise_below(2) ? 1 : 1 + noise_below(MAX_TOKENS / MAX_SEQUENCES);
            sequences[s] = (struct sequence){!noise_below(5), common, noise_below(1 + i % 2 * 300), tokens};
            sequences[s].position += noise_below(6) ? common * PAGE_TOKENS : 0;
        }
        tested = cpu_kernels_choose(i % 4 < 2 || !cpu_kernels_at(1) ? NULL : cpu_kernels_at(1)->isa);
        NAME_CASE("%s, batch %d", tested->name, i);
        check(sequences, count, heads, i % 3 == 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_common_prefix_is_read_once),
                                       cmocka_unit_test(seeded_batches)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
