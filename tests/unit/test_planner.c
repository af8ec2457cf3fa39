/* Plans for seeded models and machines: RAM and VRAM add up, and every value of every weight is held once. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/backend/sizing.h"
#include "daemon/checkpoint/mixers/mixers.h"
#include "daemon/placement/layout.h"
#include "daemon/placement/planner.h"
#include "daemon/placement/workspace.h"
#include "kernels/formats/panel.h"
#include "proto/support/size.h"

#undef fail
#include <cmocka.h>

enum { TRIALS = 300, MAX_LAYERS = 9, MAX_EXPERTS = 24, MAX_SHARDS = 5 };

static struct {
    struct description d;
    struct weight weights[(MAX_LAYERS + 1) * ROLE_COUNT];
    struct layer layers[MAX_LAYERS];
    struct rope rope;
    uint64_t counts[MAX_LAYERS * MAX_EXPERTS];
    struct placement_options options;
    struct pins pins;
    struct numa_node nodes[2];
    struct topology topology;
    int shard_nodes[MAX_SHARDS];
    struct problem problem;
    struct plan plan;
} t;
static struct error error;

static int64_t between(int64_t min, int64_t max) {
    return min + lrand48() % (max - min + 1);
}

static void describe_weight(int layer, enum role role, int64_t count, int64_t rows, int64_t cols) {
    static const enum weight_type types[] = {TYPE_F32, TYPE_BF16, TYPE_Q4_0, TYPE_Q8_0, TYPE_Q4_K, TYPE_Q6_K};
    enum weight_type type = rows == 1 || role == W_ROUTER ? TYPE_F32 : types[between(0, cols % 256 ? 3 : 5)];
    struct weight *weight = &t.weights[t.d.weight_count];
    *weight = (struct weight){t.d.weight_count++, role, layer, rows == 1, .type = type, count, rows, cols};
    (layer < 0 ? t.d.global.of : t.layers[layer].of)[role] = weight;
}

static void add_mlp(int layer, bool routed, int64_t count, int64_t width) {
    describe_weight(layer, routed ? W_EXPERT_GATE : W_GATE, count, width, t.d.hidden);
    describe_weight(layer, routed ? W_EXPERT_UP : W_UP, count, width, t.d.hidden);
    describe_weight(layer, routed ? W_EXPERT_DOWN : W_DOWN, count, t.d.hidden, width);
}

static void describe_layer(int layer, bool sparse, int64_t expert_width) {
    const struct description *d = &t.d;
    const struct mixer_config *m = layer_mixer(d, layer);
    describe_weight(layer, W_ATTENTION_NORM, 1, 1, d->hidden);
    describe_weight(layer, W_Q, 1, (int64_t)m->heads * m->key_dim, d->hidden);
    describe_weight(layer, W_O, 1, d->hidden, (int64_t)m->heads * m->value_dim);
    if (m->kind == MIXER_MLA) {
        describe_weight(layer, W_KV_A, 1, m->kv_rank + m->rope->dims, d->hidden);
        describe_weight(layer, W_K_ABSORB, m->heads, m->kv_rank, m->key_dim - m->rope->dims);
        describe_weight(layer, W_K_EXPAND, m->heads, m->key_dim - m->rope->dims, m->kv_rank);
        describe_weight(layer, W_V_EXPAND, m->heads, m->value_dim, m->kv_rank);
    } else {
        describe_weight(layer, W_K, 1, m->key_dim, d->hidden);
        describe_weight(layer, W_V, 1, m->value_dim, d->hidden);
    }
    t.layers[layer].needs = mixer_spec_of(m->kind)->needs(d, &t.layers[layer]);
    describe_weight(layer, W_FFN_NORM, 1, 1, d->hidden);
    if (!sparse || between(0, 1)) add_mlp(layer, false, 1, 32 * between(1, 64));
    if (!sparse) return;
    describe_weight(layer, W_ROUTER, 1, d->routing.experts, d->hidden);
    add_mlp(layer, true, d->routing.experts, expert_width);
}

static void make_model(void) {
    bool latent = between(0, 1), dense = !between(0, 7);
    t.d = (struct description){.layers = (int)between(1, MAX_LAYERS),
                               .hidden = 256 * between(1, 6),
                               .vocabulary = between(100, 9000),
                               .context = between(100, 50000),
                               .rope_count = 1,
                               .ropes = &t.rope,
                               .routing = {.experts = dense ? 0 : (int)between(2, MAX_EXPERTS), .top_k = dense ? 0 : 2},
                               .weights = t.weights,
                               .layer = t.layers};
    t.rope.dims = 32;
    for (int layer = 0; layer < t.d.layers; layer++)
        t.layers[layer].mixer = (struct mixer_config){.kind = latent ? MIXER_MLA : MIXER_GQA,
                                                      .heads = (int)between(1, 8),
                                                      .kv_heads = 1,
                                                      .key_dim = 96,
                                                      .value_dim = 64,
                                                      .kv_rank = latent ? 256 : 0,
                                                      .rope = &t.rope};
    describe_weight(-1, W_EMBEDDING, 1, t.d.vocabulary, t.d.hidden);
    describe_weight(-1, W_OUTPUT_NORM, 1, 1, t.d.hidden);
    if (between(0, 3)) describe_weight(-1, W_HEAD, 1, t.d.vocabulary, t.d.hidden);
    int64_t first_sparse = dense ? MAX_LAYERS : between(0, 1), width = (between(0, 1) ? 256 : 96) * between(1, 5);
    for (int layer = 0; layer < t.d.layers; layer++) describe_layer(layer, layer >= first_sparse, width);
}

static int64_t model_bytes(void) {
    int64_t bytes = 0;
    for (const struct weight *w = t.weights; w < t.weights + t.d.weight_count; w++)
        bytes += w->count * w->rows * format_row_bytes(w->type, w->cols);
    return bytes;
}

static int clear(void **state) {
    (void)state;
    plan_free(&t.plan);
    pins_free(&t.pins);
    memset(&t, 0, sizeof t);
    return 0;
}

/* A model, on a roomy host with GPUs that hold from none to all of it. */
static void make_problem(int seed) {
    clear(NULL);
    srand48(seed);
    make_model();
    assert_true(pins_create(&t.pins, &t.d, &error));
    for (int64_t slot = 0; slot < expert_slots(&t.d); slot++) t.counts[slot] = between(0, 1000);
    t.nodes[0] = (struct numa_node){.id = 0, .cores = 4, .available = 64 * GIB};
    t.nodes[1] = (struct numa_node){.id = 3, .cores = 4, .available = 64 * GIB};
    t.topology = (struct topology){
        .node_count = 2, .nodes = t.nodes, .available = 128 * GIB, .cgroup.memory_available = INT64_MAX};
    t.options = (struct placement_options){.context = (int)(between(0, 1) * between(1, 4000)),
                                           .chunk = (int)(between(0, 1) * between(1, 300))};
    t.problem = (struct problem){.backends = &cpu_and_cuda_sizing,
                                 .description = &t.d,
                                 .options = &t.options,
                                 .pins = &t.pins,
                                 .expert_counts = between(0, 1) ? t.counts : NULL,
                                 .topology = &t.topology,
                                 .threads = 2,
                                 .shards = (int)between(1, MAX_SHARDS),
                                 .shard_nodes = t.shard_nodes,
                                 .gpus = (int)between(0, between(0, 1) ? 2 : MAX_GPUS)};
    for (int s = 0; s < t.problem.shards; s++) t.shard_nodes[s] = s % 2;
    for (int g = 0; g < t.problem.gpus; g++)
        t.problem.gpu[g] = (struct gpu_budget){MIB + between(0, 32 * MIB + 2 * model_bytes() / t.problem.gpus), MIB};
}

static bool solve(void) {
    plan_free(&t.plan);
    return planner_solve(&t.problem, &t.plan, &error);
}

struct device_range {
    int device;
    int64_t start, end;
};

static int compare_extents(const void *left, const void *right) {
    const struct device_range *a = left, *b = right;
    return a->device != b->device ? a->device - b->device : (a->start > b->start) - (a->start < b->start);
}

/* The pieces of a matrix tile it. Returns the next free extent. */
static struct device_range *check_matrix(const struct weight *weight, int64_t matrix, struct device_range *extent) {
    const struct piece *pieces = plan_pieces(&t.plan, weight, matrix);
    int64_t values = 0;
    for (int s = 0; s < t.plan.shards; s++) {
        const struct piece *p = &pieces[s];
        assert_int_equal(p->device, pieces[0].device);
        if (!p->rows || !p->cols) continue;
        assert_int_equal(p->first_row * p->cols + p->first_col * weight->rows, values);
        assert_true(p->first_row + p->rows <= weight->rows && p->first_col + p->cols <= weight->cols);
        assert_int_equal(p->first_col % format_of(weight->type)->block_values, 0);
        assert_int_equal(p->offset % PANEL_ALIGNMENT, 0);
        values += p->rows * p->cols;
        int64_t bytes = weight->vector ? p->cols * 4 : matrix_bytes(weight->type, p->rows, p->cols);
        *extent = (struct device_range){p->device, p->offset, p->offset + bytes};
        assert_in_range(p->device, 0, t.plan.devices - 1);
        assert_in_range(extent->end, 1, t.plan.device[p->device].weights);
        const struct shard_plan *shard = &t.plan.shard[s];
        if (p->device == DEVICE_HOST)
            assert_true(extent->start >= shard->offset && extent->end <= shard->offset + shard->size);
        extent++;
    }
    bool left_out = weight->role == W_K_EXPAND && pieces[0].device != DEVICE_HOST;
    assert_int_equal(values, left_out ? 0 : weight->rows * weight->cols);
    return extent;
}

static void check_held_once(void) {
    static struct device_range extents[sizeof t.weights / sizeof *t.weights * MAX_EXPERTS * MAX_SHARDS];
    struct device_range *end = extents;
    for (const struct weight *w = t.weights; w < t.weights + t.d.weight_count; w++)
        for (int64_t matrix = 0; matrix < w->count; matrix++) end = check_matrix(w, matrix, end);
    qsort(extents, end - extents, sizeof *extents, compare_extents);
    int64_t held[MAX_DEVICES] = {0};
    for (const struct device_range *e = extents; e < end; e++) {
        if (e > extents && e[-1].device == e->device) assert_true(e[-1].end <= e->start);
        held[e->device] += e->end - e->start + PANEL_ALIGNMENT;
    }
    held[DEVICE_HOST] += (int64_t)t.plan.shards * 2 * MIB;
    for (int device = 0; device < t.plan.devices; device++) assert_true(t.plan.device[device].weights <= held[device]);
}

/* Every KV page has a place, prefill can borrow its staging, and the cached experts lie side by side at the end. */
static void check_pool(int gpu, int64_t cache_bytes) {
    const struct device_plan *p = &t.plan.device[gpu];
    if (p->frame_bytes) assert_int_equal(p->frame_bytes * t.plan.capacity.pages, cache_bytes);
    assert_true(p->frame_bytes ? p->fixed_frames + plan_kv_slots(&t.plan, gpu) >= t.plan.capacity.pages
                               : p->cache == cache_bytes);
    assert_true(plan_lendable_bytes(&t.plan, gpu) >= p->staging);
    static struct device_range slots[MAX_LAYERS * MAX_EXPERTS];
    int count = 0;
    for (int layer = 0; layer < t.d.layers; layer++)
        for (int e = 0; e < layer_experts(&t.d, layer); e++) {
            struct cached_expert slot = plan_cached_expert(&t.plan, &t.d, layer, e);
            if (slot.gpu != gpu) continue;
            assert_int_equal(plan_expert_home(&t.plan, &t.d, layer, e), DEVICE_HOST);
            slots[count++] =
                (struct device_range){gpu, slot.offset, slot.offset + layout_part_bytes(&t.d, layer, PART_EXPERTS)};
        }
    qsort(slots, count, sizeof *slots, compare_extents);
    for (int i = 0; i < count; i++) assert_int_equal(slots[i].end, i + 1 < count ? slots[i + 1].start : p->pool);
    assert_true(!count || slots[0].start >= p->fixed_frames * p->frame_bytes);
}

static void check_within_budgets(void) {
    const struct capacity *capacity = &t.plan.capacity;
    int64_t cache[MAX_DEVICES] = {0};
    assert_true((int64_t)capacity->pages * PAGE_TOKENS >= capacity->context);
    if (t.options.context) assert_int_equal(capacity->context, t.options.context);
    if (t.options.chunk) assert_int_equal(capacity->chunk, t.options.chunk);
    for (int layer = 0; layer < t.d.layers; layer++) {
        const struct layer_plan *place = &t.plan.layer[layer];
        assert_int_equal(plan_pieces(&t.plan, t.layers[layer].of[W_O], 0)->device, place->attention);
        assert_int_equal(plan_pieces(&t.plan, t.layers[layer].of[W_FFN_NORM], 0)->device, place->feed_forward);
        cache[place->attention] +=
            (int64_t)capacity->pages * PAGE_TOKENS * mixer_cache_width(&t.layers[layer].mixer) * 2;
        if (place->prefill != DEVICE_HOST)
            assert_true(t.plan.device[place->prefill].staging >= 2 * layout_part_bytes(&t.d, layer, PART_EXPERTS));
    }
    for (int device = 0; device < t.plan.devices; device++) {
        const struct device_plan *p = &t.plan.device[device];
        if (device == DEVICE_HOST) assert_int_equal(p->cache, cache[device] + plan_pinned_kv_bytes(&t.plan));
        if (device == DEVICE_HOST || !plan_uses(&t.plan, device)) continue;
        check_pool(device, cache[device]);
        const struct gpu_budget *budget = &t.problem.gpu[device - 1];
        int64_t tables = plan_streams(&t.plan) ? t.plan.device[DEVICE_HOST].weights / 512 : 0;
        tables += plan_pinned_kv_bytes(&t.plan) / 512;
        assert_in_range(p->overhead - budget->overhead, tables, 2 * tables);
        int64_t outside = p->frame_bytes ? page_map_bytes(&t.d, capacity) : cache[device];
        assert_true((p->pool ? pool_offset(p) + p->pool : p->weights) + outside +
                        cpu_and_cuda_sizing.gpu_workspace_bytes(&t.d, capacity) + p->overhead <=
                    budget->supply);
    }
    const struct device_plan *host = &t.plan.device[DEVICE_HOST];
    assert_true(device_total(host) <= t.topology.available);
    assert_true(device_total(host) <= t.topology.cgroup.memory_available);
    if (t.options.ram) assert_true(host->weights <= t.options.ram);
    assert_true(host->weights <= t.nodes[0].available + (t.plan.shards > 1 ? t.nodes[1].available : 0));
}

static void every_value_is_held_once_within_the_budgets(void **state) {
    (void)state;
    int divided = 0;
    for (int seed = 0; seed < TRIALS; seed++) {
        make_problem(seed);
        assert_true(solve());
        check_held_once();
        check_within_budgets();
        int64_t on_host = plan_expert_count(&t.plan, &t.d, DEVICE_HOST);
        divided += on_host && t.plan.devices > 1 && plan_expert_count(&t.plan, &t.d, 1);
    }
    assert_true(divided > TRIALS / 10);
}

static void a_tight_host_gives_a_sound_plan_or_a_refusal_that_names_its_limit(void **state) {
    (void)state;
    static const char *const limits[] = {"--ram allows", "control group's memory limit", "NUMA nodes", "available"};
    int refused[4] = {0}, fitted[4] = {0};
    for (int seed = 0; seed < TRIALS; seed++) {
        make_problem(seed);
        int kind = seed % 4;
        int64_t *limit[] = {&t.options.ram, &t.topology.cgroup.memory_available, &t.nodes[0].available,
                            &t.topology.available};
        assert_true(solve());
        const struct device_plan *host = &t.plan.device[DEVICE_HOST];
        int64_t need = kind % 2 ? device_total(host) : host->weights;
        *limit[kind] = need * between(50, 120) / 100;
        if (kind == 2 && t.problem.shards > 1) t.nodes[0].available -= t.nodes[1].available = t.nodes[0].available / 3;
        if (solve()) {
            check_held_once();
            check_within_budgets();
            fitted[kind]++;
        } else {
            assert_non_null(strstr(error.message, limits[kind]));
            assert_non_null(strstr(error.message, "It would fit with"));
            assert_true(*limit[kind] < need);
            refused[kind]++;
        }
    }
    for (int kind = 0; kind < 4; kind++) assert_true(refused[kind] > 5 && fitted[kind] > 5);
}

static void a_model_fits_ram_and_vram_that_just_add_up_to_it(void **state) {
    (void)state;
    int tried = 0;
    for (int seed = 0; seed < TRIALS; seed++) {
        make_problem(seed);
        t.options = (struct placement_options){.context = 64, .cache_tokens = 64, .chunk = 1};
        t.problem.gpus = 0;
        assert_true(solve());
        int64_t whole = t.plan.device[DEVICE_HOST].weights, experts = 0, largest = 0;
        for (int layer = 0; layer < t.d.layers; layer++) {
            int64_t one = layout_part_bytes(&t.d, layer, PART_EXPERTS);
            experts += one * layer_experts(&t.d, layer);
            largest = one > largest ? one : largest;
        }
        if (experts < whole / 2) continue;
        int64_t fixed = cpu_and_cuda_sizing.gpu_workspace_bytes(&t.d, &t.plan.capacity) + MIB, gpu_offers = whole / 2;
        t.problem.gpus = 2;
        t.problem.gpu[0] = (struct gpu_budget){gpu_offers / 4 + fixed, MIB};
        t.problem.gpu[1] = (struct gpu_budget){gpu_offers - gpu_offers / 4 + fixed, MIB};
        /* What can be lost: the end of each GPU, and the rounding of each shard. */
        t.options.ram = whole - gpu_offers + 2 * largest + (t.problem.shards * 2 + 1) * MIB;
        assert_true(solve());
        check_within_budgets();
        tried++;
    }
    assert_true(tried > TRIALS / 3);
}

/* Whether RAM has grown or shrunk meanwhile, as long as the store still fits. */
static void a_restart_plans_for_the_store_that_it_inherits(void **state) {
    (void)state;
    int would_differ = 0;
    for (int seed = 0; seed < TRIALS / 3; seed++) {
        make_problem(seed);
        t.options = (struct placement_options){.context = 512, .cache_tokens = 512, .chunk = 64};
        assert_true(solve());
        int64_t roomy = t.plan.device[DEVICE_HOST].weights;
        t.topology.available = device_total(&t.plan.device[DEVICE_HOST]) * between(100, 108) / 100;
        assert_true(solve());
        int64_t held = t.problem.held_bytes = t.plan.device[DEVICE_HOST].weights;
        t.topology.available *= 2;
        assert_true(solve());
        assert_int_equal(t.plan.device[DEVICE_HOST].weights, held);
        check_within_budgets();
        would_differ += held != roomy;
    }
    assert_true(would_differ > 5);
}

static void maybe_pin(int *pin) {
    if (!between(0, 2)) *pin = (int)between(0, t.problem.gpus);
}

static void assert_kept(int pin, int device) {
    if (pin != DEVICE_ANY) assert_int_equal(device, pin);
}

static void pins_are_kept_or_the_gpu_is_named(void **state) {
    (void)state;
    int kept = 0;
    for (int seed = 0; seed < TRIALS; seed++) {
        make_problem(seed);
        maybe_pin(&t.pins.head);
        maybe_pin(&t.pins.embedding);
        for (struct layer_plan *pin = t.pins.layer; pin < t.pins.layer + t.d.layers; pin++) {
            maybe_pin(&pin->attention);
            maybe_pin(&pin->feed_forward);
            maybe_pin(&pin->prefill);
        }
        for (int64_t slot = 0; slot < expert_slots(&t.d); slot += between(1, 9))
            t.pins.expert[slot] = (uint8_t)between(0, t.problem.gpus);
        if (!solve()) {
            assert_non_null(strstr(error.message, "for what the rules put there"));
            continue;
        }
        check_held_once();
        check_within_budgets();
        assert_kept(t.pins.head, t.plan.head);
        if (!head_is_tied(&t.d)) assert_kept(t.pins.embedding, t.plan.embedding);
        for (int layer = 0; layer < t.d.layers; layer++) {
            assert_kept(t.pins.layer[layer].attention, t.plan.layer[layer].attention);
            assert_kept(t.pins.layer[layer].feed_forward, t.plan.layer[layer].feed_forward);
            for (int e = 0; e < layer_experts(&t.d, layer); e++)
                assert_kept(t.pins.expert[expert_slot(&t.d, layer, e)], plan_expert_device(&t.plan, &t.d, layer, e, 0));
        }
        kept++;
    }
    assert_in_range(kept, TRIALS / 3, TRIALS - 10);
}

static void no_expert_on_the_host_is_used_more_than_one_of_its_layer_on_a_gpu(void **state) {
    (void)state;
    for (int seed = 0; seed < TRIALS; seed++) {
        make_problem(seed);
        t.problem.expert_counts = t.counts;
        assert_true(solve());
        for (int layer = 0; layer < t.d.layers; layer++) {
            uint64_t max_on_host = 0, min_on_gpu = UINT64_MAX;
            for (int e = 0; e < layer_experts(&t.d, layer); e++) {
                uint64_t count = t.counts[expert_slot(&t.d, layer, e)];
                bool host = plan_expert_device(&t.plan, &t.d, layer, e, 0) == DEVICE_HOST;
                if (host && count > max_on_host) max_on_host = count;
                if (!host && count < min_on_gpu) min_on_gpu = count;
            }
            assert_true(max_on_host <= min_on_gpu);
        }
    }
}

/* A role without a part would be left out of every plan. */
static void every_role_has_a_part(void **state) {
    (void)state;
    int of_experts = 0;
    for (enum role role = 0; role < ROLE_COUNT; role++) {
        assert_in_range(role_part(role), PART_EMBEDDING, PART_EXPERTS);
        of_experts += role_part(role) == PART_EXPERTS;
    }
    assert_int_equal(of_experts, EXPERT_WEIGHTS);
    for (int m = 0; m < EXPERT_WEIGHTS; m++) assert_int_equal(role_part(expert_role(m)), PART_EXPERTS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_role_has_a_part),
        cmocka_unit_test(every_value_is_held_once_within_the_budgets),
        cmocka_unit_test(a_tight_host_gives_a_sound_plan_or_a_refusal_that_names_its_limit),
        cmocka_unit_test(a_model_fits_ram_and_vram_that_just_add_up_to_it),
        cmocka_unit_test(a_restart_plans_for_the_store_that_it_inherits),
        cmocka_unit_test(pins_are_kept_or_the_gpu_is_named),
        cmocka_unit_test(no_expert_on_the_host_is_used_more_than_one_of_its_layer_on_a_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, clear);
}
