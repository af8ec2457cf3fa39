/* The expert cache's policy, on Granite's recorded routing and on seeded moves. KMOE_TRACE names another recording. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/model/cache_policy.h"

enum { EXPERTS = 32, TOP_K = 8, MAX_LAYERS = 24, MAX_SLOTS = MAX_LAYERS * EXPERTS, MAX_WORDS = 1 << 18 };

/* An upload takes about so many misses' time on a desktop, and nearly none on a server. */
static const float DESKTOP_COST = 1.4F, SERVER_COST = 0;

/* A word has a bit for each chosen expert. */
static struct routing_trace {
    int layers, tokens;
    uint32_t words[MAX_WORDS]; /* [tokens][layers] */
} trace;

static struct cache_policy policy;
static struct slot_group group;
static struct slot_move moves[MAX_SLOTS];

static void load_trace(void) {
    FILE *file = fopen(getenv("KMOE_TRACE") ? getenv("KMOE_TRACE") : "tests/fixtures/routing/granite.bin", "rb");
    assert_non_null(file);
    assert_int_equal(fread(&trace.layers, sizeof trace.layers, 1, file), 1);
    assert_in_range(trace.layers, 1, MAX_LAYERS);
    trace.tokens = (int)fread(trace.words, sizeof *trace.words, MAX_WORDS, file) / trace.layers;
    assert_int_equal(fclose(file), 0);
}

static uint32_t even_choices(void) {
    uint32_t word = 0;
    while (__builtin_popcount(word) < TOP_K) word |= 1U << lrand48() % EXPERTS;
    return word;
}

static void note_token(int layer, uint32_t word) {
    float pairs[EXPERTS];
    for (int e = 0; e < EXPERTS; e++) pairs[e] = (float)(word >> e & 1);
    cache_policy_note(&policy, layer, pairs, 1);
}

static int admit(int max_moves) {
    cache_policy_rank(&policy, &group);
    return cache_policy_admit(&policy, &group, max_moves, moves);
}

/* With the most used experts of `counts` in the slots. */
static void start_cache(int layers, int slots, const uint64_t *counts, float cost) {
    assert_true(cache_policy_init(&policy, layers, EXPERTS, TOP_K, counts) && slot_group_init(&group, &policy, slots));
    memset(policy.may_enter, true, (size_t)layers * EXPERTS);
    memset(group.takes_layer, true, layers);
    admit(slots);
    group.upload_cost = cost;
}

static void end_cache(void) {
    slot_group_free(&group);
    cache_policy_free(&policy);
}

static void find_cached(uint32_t cached[MAX_LAYERS]) {
    memset(cached, 0, MAX_LAYERS * sizeof *cached);
    for (const int32_t *expert = group.expert; expert < group.expert + group.count; expert++)
        if (*expert != UNCACHED) cached[*expert / EXPERTS] |= 1U << *expert % EXPERTS;
}

struct replay_result {
    int uses, hits, fixed_hits, uploads;
};

/* Both caches start with what was learnt from the first `learnt` tokens. As in the daemon, a slot is of no use during
 * the token in which it is filled. */
static struct replay_result replay(int slots, int learnt, float cost) {
    uint64_t counts[MAX_SLOTS] = {0};
    for (int i = 0; i < learnt * trace.layers; i++)
        for (int e = 0; e < EXPERTS; e++) counts[i % trace.layers * EXPERTS + e] += trace.words[i] >> e & 1;
    start_cache(trace.layers, slots, counts, cost);
    uint32_t fixed[MAX_LAYERS], cached[MAX_LAYERS];
    find_cached(fixed);
    find_cached(cached);
    struct replay_result result = {0};
    for (int token = learnt % trace.tokens; token < trace.tokens; token++) {
        int count = admit(slots);
        for (const struct slot_move *move = moves; move < moves + count; move++)
            if (move->evicted != UNCACHED) cached[move->evicted / EXPERTS] &= ~(1U << move->evicted % EXPERTS);
        for (int layer = 0; layer < trace.layers; layer++) {
            uint32_t word = trace.words[token * trace.layers + layer];
            result.uses += TOP_K;
            result.hits += __builtin_popcount(word & cached[layer]);
            result.fixed_hits += __builtin_popcount(word & fixed[layer]);
            note_token(layer, word);
        }
        if (count) find_cached(cached);
        result.uploads += count;
    }
    end_cache();
    return result;
}

static void check_sizes(int learnt, float cost) {
    for (int size = 1; size <= EXPERTS; size++) {
        struct replay_result r = replay(size * trace.layers, learnt, cost);
        print_message("%2d of 32: %.2f%% hits, fixed %.2f%%, %.2f%% uploads\n", size, 100.0 * r.hits / r.uses,
                      100.0 * r.fixed_hits / r.uses, 100.0 * r.uploads / r.uses);
        assert_true(r.hits >= r.fixed_hits && 25 * r.uploads <= r.uses);
        if (size >= 4 && size <= 16) assert_true(r.hits - r.fixed_hits > (float)r.uploads * cost + r.uses / 100.0);
    }
}

static void it_beats_a_set_learnt_from_other_subjects(void **unused) {
    (void)unused;
    load_trace();
    check_sizes(trace.tokens * 2 / 5, SERVER_COST);
}

static void it_beats_the_best_fixed_set_in_hindsight(void **unused) {
    (void)unused;
    load_trace();
    check_sizes(trace.tokens, DESKTOP_COST);
}

static void even_routing_causes_next_to_no_uploads(void **unused) {
    (void)unused;
    srand48(1);
    trace.layers = 4, trace.tokens = 2000;
    for (int i = 0; i < trace.layers * trace.tokens; i++) trace.words[i] = even_choices();
    struct replay_result r = replay(8 * trace.layers, 0, DESKTOP_COST);
    assert_true(1000 * r.uploads < r.uses);
}

/* The last layer is not this group's, and expert 0 may not be cached. */
static void moves_keep_each_expert_in_one_open_slot(void **unused) {
    enum { LAYERS = 4, SLOTS = 24 };
    (void)unused;
    srand48(2);
    start_cache(LAYERS, SLOTS, NULL, DESKTOP_COST);
    for (int slot = 0; slot < SLOTS; slot++) cache_policy_put(&policy, &group, slot, UNCACHED);
    group.takes_layer[LAYERS - 1] = policy.may_enter[0] = false;
    int made[3] = {0};
    for (int turn = 0; turn < 600; turn++) {
        int layer = (int)(lrand48() % (LAYERS - 1)), kind = turn % 3, count, open = group.open;
        uint32_t subject = even_choices();
        for (int token = 0; token < 40; token++) note_token(layer, subject), note_token(LAYERS - 1, subject);
        int32_t slots[SLOTS], offered[EXPERTS / 2];
        memcpy(slots, group.expert, sizeof slots);
        for (int i = 0; i < EXPERTS / 2; i++) offered[i] = 2 * i + turn % 2;
        count = kind == 0   ? admit(5)
                : kind == 1 ? cache_policy_resize(&policy, &group, (int)(lrand48() % (SLOTS + 1)), moves)
                            : cache_policy_offer(&policy, &group, layer, offered, EXPERTS / 2, moves);
        made[kind] += count;
        for (const struct slot_move *move = moves; move < moves + count; move++) {
            assert_true(move->slot < group.open && slots[move->slot] == move->evicted);
            assert_true(move->evicted == UNCACHED || policy.score[move->expert] > policy.score[move->evicted]);
            if (kind == 0) assert_true(count <= 5);
            if (kind == 1) assert_true(move->from >= group.open && slots[move->from] == move->expert);
            if (kind == 2) assert_int_equal(move->expert, layer * EXPERTS + offered[move->from]);
            if (kind == 2) assert_true(move->evicted != UNCACHED && move->evicted / EXPERTS == layer);
        }
        for (int slot = group.open; slot < open; slot++) cache_policy_put(&policy, &group, slot, UNCACHED);
        for (int32_t expert = 0; expert < LAYERS * EXPERTS; expert++) {
            int copies = 0;
            for (int slot = 0; slot < SLOTS; slot++) copies += group.expert[slot] == expert;
            assert_int_equal(copies, expert && !policy.may_enter[expert]);
            assert_true(!copies || expert / EXPERTS < LAYERS - 1);
        }
    }
    assert_true(made[0] && made[1] && made[2]);
    end_cache();
}

static void two_groups_that_are_ranked_at_once_take_different_experts(void **unused) {
    enum { SLOTS = 4 };
    (void)unused;
    struct slot_group other;
    start_cache(1, SLOTS, NULL, DESKTOP_COST);
    assert_true(slot_group_init(&other, &policy, SLOTS));
    other.takes_layer[0] = true;
    for (int slot = 0; slot < SLOTS; slot++) cache_policy_put(&policy, &group, slot, UNCACHED);
    note_token(0, 0xFF00);
    note_token(0, 0xFF00);
    cache_policy_rank(&policy, &other);
    assert_int_equal(admit(SLOTS), SLOTS);
    assert_int_equal(cache_policy_admit(&policy, &other, SLOTS, moves), SLOTS);
    uint32_t cached = 0;
    for (int slot = 0; slot < SLOTS; slot++) cached |= 1U << group.expert[slot] | 1U << other.expert[slot];
    assert_int_equal(cached, 0xFF00);
    slot_group_free(&other);
    end_cache();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_beats_a_set_learnt_from_other_subjects),
        cmocka_unit_test(it_beats_the_best_fixed_set_in_hindsight),
        cmocka_unit_test(even_routing_causes_next_to_no_uploads),
        cmocka_unit_test(moves_keep_each_expert_in_one_open_slot),
        cmocka_unit_test(two_groups_that_are_ranked_at_once_take_different_experts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
