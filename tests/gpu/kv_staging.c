/* Staging of KV pages in RAM: every byte of the staging and of RAM, against a list of the rows that should move. */
#include "kernels/cuda/kv_staging.h"

#include <stdlib.h>
#include <string.h>

#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

/* Sequences 0 and 1 share their first three pages, of which page 1 is in a frame. Sequence 2 does not select yet. */
enum { SLOTS = 8, TOKENS = 9, ENTRIES = 10, TOP_K = 5, PITCH = 16384, BYTES = SLOTS * PITCH, MARK_WORDS = 5 };
static const int32_t places[] = {~3, 0, ~0, ~5, ~1, ~7, ~2}, pages[ENTRIES] = {0, 1, 2, 3, 4, 0, 1, 2, 5, 6};
static const int32_t first_page[TOKENS] = {0, 0, 0, 0, 0, 5, 5, 5, 9};
static const int32_t position[TOKENS] = {253, 254, 255, 256, 257, 198, 199, 200, 3};

struct sparse_kind {
    struct key_lists lists;
    int ratio; /* of the indexer's keys */
    struct staged_part part[STAGED_PARTS];
};

struct staging_case {
    const struct sparse_kind *kind;
    struct gpu_kv_staging job;
    uint8_t *expected; /* of the staging */
    bool *is_staged;   /* by byte */
};

static void scramble(uint8_t *bytes) {
    for (int i = 0; i < BYTES; i++) bytes[i] = (uint8_t)noise_bits();
}

/* Copies the row that ends at a position of the token's sequence, unless it is `done`. */
static void copy_row(const struct staged_part *part, int head, int token, int at, const uint8_t *from, uint8_t *to,
                     bool *done) {
    int place = places[pages[first_page[token] + at / LIST_PAGE]];
    if (place >= 0 || (at + 1) % part->ratio) return;
    int64_t start = (int64_t)~place * PITCH + part->offset + head * part->head_bytes +
                    at % LIST_PAGE / part->ratio * part->row_bytes;
    if (!done[start]) memcpy(to + start, from + start, part->row_bytes);
    done[start] = true;
}

static void expect_staged(struct staging_case *c, int part, int first_head, int heads, int token, int at) {
    for (int head = first_head; head < first_head + heads && head < c->kind->part[part].heads; head++)
        copy_row(&c->kind->part[part], head, token, at, c->job.ram, c->expected, c->is_staged);
}

static void stage_pages(struct staging_case *c) {
    for (int token = 0; token < TOKENS; token++) {
        if (token && first_page[token] == first_page[token - 1]) continue;
        for (int at = 0; at < position[token]; at++)
            for (int part = 0; part < STAGED_PARTS; part++)
                if (part == PART_INDEX || at / LIST_PAGE == position[token] / LIST_PAGE)
                    expect_staged(c, part, 0, 2, token, at);
    }
    gpu_stage_pages(queue, &c->job, ENTRIES);
    assert_memory_equal(from_gpu(c->job.staged, BYTES), c->expected, BYTES);
}

/* Selections are rising, and lie in the shared pages, where different tokens' often meet. */
static void stage_selections(struct staging_case *c) {
    const struct key_lists *lists = &c->kind->lists;
    int count = lists->per_head ? 2 : 1, size = lists->block ? lists->block : lists->ratio;
    int32_t selected[TOKENS * 2 * TOP_K];
    for (int i = 0; i < TOKENS * count * TOP_K; i++) {
        int token = i / TOP_K / count, range = 3 * LIST_PAGE / size / TOP_K;
        selected[i] = i % TOP_K * range + noise_below(range);
        for (int at = selected[i] * size; token + 1 < TOKENS && at < (selected[i] + 1) * size; at++)
            for (int part = PART_KEYS; part <= PART_VALUES; part++)
                expect_staged(c, part, i / TOP_K % count, 2 / count, token, at);
    }
    struct gpu_attention attention = {.heads = {.kv_heads = c->kind->part[PART_KEYS].heads, .step = c->job.step},
                                      .runs = TOKENS,
                                      .lists = *lists,
                                      .selected = on_gpu(selected, 4L * TOKENS * count * TOP_K)};
    gpu_stage_selected(queue, &c->job, &attention);
    assert_memory_equal(from_gpu(c->job.staged, BYTES), c->expected, BYTES);
}

static void write_back(struct staging_case *c) {
    uint8_t *expected = memcpy(keep(aligned_bytes(BYTES)), c->job.ram, BYTES);
    bool *done = keep(aligned_bytes(BYTES));
    for (const struct staged_part *part = c->kind->part; part < c->kind->part + STAGED_PARTS; part++)
        for (int i = 0; i < part->heads * TOKENS; i++)
            copy_row(part, i / TOKENS, i % TOKENS, position[i % TOKENS], c->expected, expected, done);
    gpu_write_back_rows(queue, &c->job);
    rig_finish();
    assert_memory_equal(c->job.ram, expected, BYTES);
}

/* RAM changes after each launch, so a row that is fetched again shows. */
static void moves_each_wanted_row_once(void **state) {
    const struct sparse_kind *kind = *state;
    uint32_t marks[SLOTS * MARK_WORDS] = {0};
    struct staging_case c = {.kind = kind, .expected = memset(keep(aligned_bytes(BYTES)), 0xFF, BYTES)};
    c.job =
        (struct gpu_kv_staging){.step = {.position = on_gpu(position, sizeof position),
                                         .first_page = on_gpu(first_page, sizeof first_page),
                                         .pages = on_gpu(pages, sizeof pages),
                                         .page_map.places = on_gpu(places, sizeof places)},
                                .tokens = TOKENS,
                                .ram = pinned(BYTES),
                                .staged = on_gpu(NULL, BYTES),
                                .ram_pitch = PITCH,
                                .staged_pitch = PITCH,
                                .marks = on_gpu(marks, sizeof marks),
                                .mark_words = MARK_WORDS,
                                .writes = true,
                                .attending = TOKENS,
                                .scans = true,
                                .index = {.top_k = TOP_K, .block = kind->lists.block, .per_head = kind->lists.per_head},
                                .ratio = kind->ratio};
    memcpy(c.job.part, kind->part, sizeof kind->part);
    for (c.job.round = 1; c.job.round <= 2; c.job.round++) {
        c.is_staged = keep(aligned_bytes(BYTES));
        for (int chunk = 0; chunk < 2; chunk++) {
            scramble(c.job.ram);
            stage_pages(&c);
            scramble(c.job.ram);
            stage_selections(&c);
        }
        write_back(&c);
    }
}

int main(void) {
    static struct sparse_kind tokens_in_q8 = {
        {.top_k = TOP_K, .block = 1}, 1, {[PART_KEYS] = {0, 56, 0, 1, 1}, [PART_INDEX] = {4096, 32, 0, 1, 1}}};
    static struct sparse_kind blocks = {
        {.top_k = TOP_K, .block = 4, .tail = TAIL_KEPT},
        4,
        {{0, 32, 3072, 2, 1}, {2048, 16, 3072, 2, 1}, {6144, 32, 0, 1, 4}, {8192, 64, 0, 1, 1}}};
    static struct sparse_kind blocks_of_each_head = {
        {.top_k = TOP_K, .block = 12, .tail = TAIL_SCORED, .per_head = true},
        1,
        {{0, 32, 4096, 2, 1}, {2048, 32, 4096, 2, 1}, {8192, 16, 0, 1, 1}}};
    static struct sparse_kind entries = {{.window = 20, .ratio = 6, .top_k = TOP_K},
                                         6,
                                         {[PART_KEYS] = {0, 1024, 0, 1, 6}, [PART_INDEX] = {12288, 32, 0, 1, 6}}};
    const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(moves_each_wanted_row_once, &tokens_in_q8),
                                       cmocka_unit_test_prestate(moves_each_wanted_row_once, &blocks),
                                       cmocka_unit_test_prestate(moves_each_wanted_row_once, &blocks_of_each_head),
                                       cmocka_unit_test_prestate(moves_each_wanted_row_once, &entries)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
