/* How a model's experts are shared among NUMA nodes: evenly for each token, and within each node's memory. */
#include <numaif.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "daemon/placement/host_memory.h"
#include "daemon/placement/layout.h"
#include "daemon/placement/piece_size.h"
#include "daemon/store/store.h"

#undef fail
#include <cmocka.h>

enum { EXPERTS = 128, TOP_K = 8, HIDDEN = 4096, NODES = 8, TOKENS = 200 };

static struct weight weights[EXPERT_MATRICES];
static struct layer layer;
static struct description description = {.layers = 1,
                                         .hidden = HIDDEN,
                                         .routing = {.experts = EXPERTS, .top_k = TOP_K},
                                         .weight_count = EXPERT_MATRICES,
                                         .weights = weights,
                                         .layer = &layer};
static struct plan plan;
static struct error error;

/* One layer with only experts, all in RAM. */
static void lay_out(enum weight_type type, int64_t width, int shards) {
    for (int m = 0; m < EXPERT_MATRICES; m++) {
        bool down = expert_role(m) == W_EXPERT_DOWN;
        weights[m] =
            (struct weight){m, expert_role(m), .type = type, EXPERTS, down ? HIDDEN : width, down ? width : HIDDEN};
        layer.of[expert_role(m)] = &weights[m];
    }
    plan_free(&plan);
    plan = (struct plan){.devices = 1,
                         .shards = shards,
                         .shard = calloc(shards, sizeof *plan.shard),
                         .layer = calloc(1, sizeof *plan.layer)};
    assert_true(layout_allocate(&description, &plan, &error));
    layout_weights(&description, (uint8_t[EXPERTS]){0}, &plan);
}

static int free_plan(void **state) {
    (void)state;
    plan_free(&plan);
    return 0;
}

/* A barrier follows gate/up, and another down, so each takes as long as its busiest shard. */
static double time_over_even_time(void) {
    double taken = 0, even = 0;
    for (int token = 0; token < TOKENS; token++) {
        int64_t bytes[2][NODES] = {0};
        for (int i = 0; i < TOP_K; i++) {
            int expert = (int)(lrand48() % EXPERTS);
            for (const struct weight *w = weights; w < weights + EXPERT_MATRICES; w++)
                for (int s = 0; s < plan.shards; s++) {
                    const struct piece *piece = plan_pieces(&plan, w, expert) + s;
                    bytes[w->role == W_EXPERT_DOWN][s] += piece_size(w, piece->rows, piece->cols);
                }
        }
        for (int step = 0; step < 2; step++) {
            int64_t busiest = 0;
            for (int s = 0; s < plan.shards; s++) {
                busiest = max64(busiest, bytes[step][s]);
                even += (double)bytes[step][s] / plan.shards;
            }
            taken += (double)busiest;
        }
    }
    return taken / even;
}

static void a_token_keeps_all_nodes_equally_busy(void **state) {
    (void)state;
    static const struct {
        enum weight_type type;
        int64_t width;
    } experts[] = {{TYPE_Q4_K, 768}, {TYPE_Q4_K, 1536},  {TYPE_IQ2_XXS, 2048},
                   {TYPE_FP8, 1536}, {TYPE_MXFP4, 2880}, {TYPE_IQ4_NL, 1408}};
    srand48(1);
    for (size_t e = 0; e < sizeof experts / sizeof *experts; e++)
        for (int shards = 2; shards <= NODES; shards += 2) {
            lay_out(experts[e].type, experts[e].width, shards);
            assert_in_range((int)(1000 * time_over_even_time()), 999, 1040);
        }
}

static void a_width_that_divides_evenly_needs_no_other_nodes_results(void **state) {
    (void)state;
    lay_out(TYPE_Q4_K, 2048, 4);
    assert_int_equal(layout_group_shards(&layer, 4), 1);
    lay_out(TYPE_Q4_K, 1536, 8);
    assert_int_equal(layout_group_shards(&layer, 8), 4);
}

static int64_t bound[NODES];

/* In place of libnuma's, since this machine may have one node. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
long mbind(void *start, unsigned long bytes, int mode, const unsigned long *nodes, unsigned long max_node,
           unsigned flags) {
    (void)start, (void)max_node, (void)flags;
    assert_int_equal(mode, MPOL_BIND);
    bound[__builtin_ctzl(*nodes)] += (int64_t)bytes;
    return 0;
}

static void a_small_nodes_shard_spills_only_what_it_must(void **state) {
    (void)state;
    srand48(2);
    int spilt = 0;
    for (int trial = 0; trial < 40; trial++) {
        int count = 2 + (int)(lrand48() % (NODES - 1)), shard_nodes[NODES];
        lay_out(TYPE_Q4_K, 1536, count);
        struct numa_node nodes[NODES] = {0};
        int64_t store_bytes = plan.device[DEVICE_HOST].weights, all = 0;
        for (int n = 0; n < count; n++) {
            nodes[n] = (struct numa_node){n, 1, plan.shard[n].size * (20 + lrand48() % 200) / 100};
            all += nodes[n].available;
            shard_nodes[n] = plan.shard[n].node = n;
            bound[n] = 0;
        }
        nodes[0].available += max64(store_bytes - all, 0);
        struct problem problem = {.options = &(struct placement_options){0},
                                  .topology = &(struct topology){.node_count = count, .nodes = nodes},
                                  .shards = count,
                                  .shard_nodes = shard_nodes};
        assert_int_equal(host_memory_of_shards(&problem), max64(all, store_bytes));
        host_memory_finish(&problem, &plan);
        struct store *store = store_create(&plan, 0, &error);
        assert_non_null(store);
        store_destroy(store);
        for (int n = 0; n < count; n++) {
            assert_in_range(bound[n], min64(plan.shard[n].size, nodes[n].available * 15 / 16),
                            nodes[n].available + SHARD_UNIT);
            store_bytes -= bound[n];
            spilt += bound[n] < plan.shard[n].size;
        }
        assert_int_equal(store_bytes, 0);
    }
    assert_true(spilt > 20);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_keeps_all_nodes_equally_busy),
        cmocka_unit_test(a_width_that_divides_evenly_needs_no_other_nodes_results),
        cmocka_unit_test(a_small_nodes_shard_spills_only_what_it_must),
    };
    return cmocka_run_group_tests(tests, NULL, free_plan);
}
