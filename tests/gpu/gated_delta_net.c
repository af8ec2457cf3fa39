/* A GPU's Gated DeltaNet, token by token and in chunks, against the scalar kernel. */
#include "kernels/cpu/gated_delta_net.h"

#include "kernels/cuda/ragged.h"
#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { RUNS = 2, TOKENS = 61, SLOTS = 2 * RUNS };

/* Chunks round their operands to FP16, each to within 2^-11. */
static const double STEP_ERROR = 5e-5, CHUNK_ERROR = 4 * 0x1p-11;

/* What a case changes in its noise. */
struct extremes {
    float value_factor;
    float log_decay_factor; /* its logarithm */
    bool one_key;           /* all tokens have the same key, which they overwrite at the full rate */
};

struct delta_trial {
    struct gpu_gdn_operands job;
    const float *rows, *expected;
};

/* Checks tokens from `first` to `end` of each run r, which starts from slot `from_slot` + r. It saves to slot r at its
 * end, and to RUNS + r after `saved` + r tokens. */
static void check_pass(const struct delta_trial *trial, int first, int end, int from_slot, int saved, double error) {
    struct gpu_gdn_operands job = trial->job;
    int64_t stride = delta_row_floats(&job.shape), count = end - first,
            width = (int64_t)job.shape.value_heads * job.shape.value_dim;
    int32_t from[RUNS * TOKENS], to[RUNS * TOKENS];
    float *own = keep(aligned_bytes(4 * stride * RUNS * count));
    for (int run = 0; run < RUNS; run++) {
        int own_first = first + (from_slot ? run : 0);
        memcpy(own + run * count * stride, trial->rows + (run * TOKENS + own_first) * stride, 4 * count * stride);
        for (int t = 0; t < count; t++) {
            from[run * count + t] = first ? from_slot + run : -1;
            to[run * count + t] = t + 1 == count ? run : saved && first + t + 1 == saved + run ? RUNS + run : -1;
        }
    }
    job.step =
        (struct gpu_step){.state_from = on_gpu(from, 4 * count * RUNS), .state_to = on_gpu(to, 4 * count * RUNS)};
    job.run_tokens = (int)count;
    job.rows = on_gpu(own, 4 * stride * RUNS * count);
    job.out = on_gpu(NULL, 4 * width * RUNS * count);
    gpu_gated_delta_net(queue, &job);
    const float *got = from_gpu(job.out, 4 * width * RUNS * count);
    NAME_CASE("heads of %d and %d, %d taps, tokens %d to %d", job.shape.key_dim, job.shape.value_dim, job.shape.taps,
              first, end);
    for (int64_t run = 0; run < RUNS; run++)
        assert_close(got + run * count * width,
                     trial->expected + (run * TOKENS + first + (from_slot ? run : 0)) * width, count * width, error);
}

/* Checks the next counts[r] tokens of each run r, after done[r], in one ragged launch. A run's state is in slot r. */
static void check_ragged_pass(const struct delta_trial *trial, int done[RUNS], const int counts[RUNS]) {
    struct gpu_gdn_operands job = trial->job;
    int64_t stride = delta_row_floats(&job.shape), width = (int64_t)job.shape.value_heads * job.shape.value_dim;
    int32_t from[RUNS * TOKENS], to[RUNS * TOKENS], start[RUNS + 1] = {3};
    float *own = keep(aligned_bytes(4 * stride * RUNS * TOKENS)),
          *expected = keep(aligned_bytes(4 * width * RUNS * TOKENS));
    int64_t tokens = 0;
    for (int run = 0; run < RUNS; run++) {
        int64_t first = run * TOKENS + done[run];
        memcpy(own + tokens * stride, trial->rows + first * stride, 4 * stride * counts[run]);
        memcpy(expected + tokens * width, trial->expected + first * width, 4 * width * counts[run]);
        for (int t = 0; t < counts[run]; t++, tokens++) {
            from[tokens] = done[run] && !t ? run : -1;
            to[tokens] = t + 1 == counts[run] ? run : -1;
        }
        start[run + 1] = start[run] + counts[run];
        done[run] += counts[run];
    }
    job.step = (struct gpu_step){.state_from = on_gpu(from, 4 * tokens), .state_to = on_gpu(to, 4 * tokens)};
    job.rows = on_gpu(own, 4 * stride * tokens);
    job.out = on_gpu(NULL, 4 * width * tokens);
    gpu_gated_delta_net_ragged(queue, &job, (struct gpu_ragged_runs){on_gpu(start, sizeof start), RUNS, (int)tokens});
    NAME_CASE("ragged runs of %d and %d", counts[0], counts[1]);
    assert_close(from_gpu(job.out, 4 * width * tokens), expected, width * tokens, STEP_ERROR);
}

static void apply_extremes(const struct delta_shape *shape, const struct extremes *extremes, float *rows) {
    for (int64_t token = 0; token < (int64_t)RUNS * TOKENS; token++) {
        float *row = rows + token * delta_row_floats(shape);
        for (int head = 0; head < shape->value_heads; head++) {
            struct delta_head h = delta_head_of(shape, head);
            /* From the middle of a chunk, so that the state and the values differ in size. */
            for (int i = 0; extremes->value_factor != 0 && token % TOKENS > 20 && i < shape->value_dim; i++)
                row[h.column[DELTA_VALUE] + i] *= extremes->value_factor;
            if (!extremes->one_key) continue;
            memmove(row + h.column[DELTA_KEY], rows + h.column[DELTA_KEY], 4L * shape->key_dim);
            row[h.rate] = 20;
        }
    }
}

static struct delta_trial make_trial(struct delta_shape shape, struct extremes extremes) {
    int64_t heads = shape.value_heads, stride = delta_row_floats(&shape), width = heads * shape.value_dim;
    int64_t taps = (int64_t)shape.taps * delta_channels(&shape), decays = delta_decays(&shape);
    float *rows = keep(noise_floats(stride * RUNS * TOKENS, 3)),
          *expected = keep(aligned_bytes(4 * width * RUNS * TOKENS));
    float *bias = keep(noise_floats(heads * decays, shape.decay_rank ? 8 : 1)), *scale = keep(noise_floats(heads, 1));
    apply_extremes(&shape, &extremes, rows);
    struct gdn_operands r = {
        .shape = shape,
        .tokens = TOKENS,
        .taps = {keep(noise_floats(taps, 1)), keep(noise_floats(taps, 1)), keep(noise_floats(taps, 1))},
        .norm = keep(noise_floats(shape.value_dim, 2)),
        .epsilon = 1e-3F,
        .out_stride = width,
        .scratch = keep(aligned_bytes(4 * delta_scratch_floats(&shape)))};
    for (r.head = 0; r.head < heads; r.head++) {
        r.decay_bias = bias + r.head * decays;
        r.decay_scale = scale[r.head] = -expf(scale[r.head] + (shape.decay_rank ? 2 : -3) + extremes.log_decay_factor);
        for (int64_t run = 0; run < RUNS; run++) {
            r.rows = rows + run * TOKENS * stride;
            r.out = expected + run * TOKENS * width + (int64_t)r.head * shape.value_dim;
            r.state = keep(aligned_bytes(4 * delta_head_floats(&shape)));
            cpu_kernels_at(0)->gated_delta_net(&r);
        }
    }
    struct gpu_gdn_operands job = {
        .shape = shape,
        .runs = RUNS,
        .taps = {on_gpu(r.taps[0], 4 * taps), on_gpu(r.taps[1], 4 * taps), on_gpu(r.taps[2], 4 * taps)},
        .decay_bias = on_gpu(bias, 4 * heads * decays),
        .decay_scale = on_gpu(scale, 4 * heads),
        .norm = on_gpu(r.norm, 4L * shape.value_dim),
        .epsilon = r.epsilon,
        .state_stride = heads * delta_head_floats(&shape) + 8};
    job.states = on_gpu(NULL, 4 * job.state_stride * SLOTS);
    return (struct delta_trial){job, rows, expected};
}

/* Each kernel goes on in place, from a checkpoint, and from the other's state. */
static void check(struct delta_shape shape) {
    enum { FEW = GPU_FEW_TOKENS };
    struct delta_trial trial = make_trial(shape, (struct extremes){0});
    check_pass(&trial, 0, FEW, 0, 0, STEP_ERROR);
    check_pass(&trial, FEW, 2 * FEW, 0, FEW + 5, STEP_ERROR);
    check_pass(&trial, FEW + 5, FEW + 6, RUNS, 0, STEP_ERROR);
    check_pass(&trial, FEW + 5, 2 * FEW + 6, RUNS, 0, CHUNK_ERROR);
    check_pass(&trial, 0, 51, 0, 21, CHUNK_ERROR);
    check_pass(&trial, 51, TOKENS, 0, 0, CHUNK_ERROR);
    check_pass(&trial, 21, 24, RUNS, 0, CHUNK_ERROR);
    rig_clear(NULL);
}

static const struct delta_shape GATED_DELTA_NET = {1, 1, 128, 128, 4, .tiled = true};
static const struct delta_shape KDA = {
    1, 1, 128, 128, 4, .sigmoid_gate = true, .separate_taps = true, .decay_rank = 128};

static void every_layout_and_width(void **state) {
    (void)state;
    check((struct delta_shape){1, 2, 128, 128, 4, .tiled = true});
    check((struct delta_shape){2, 4, 120, 8, 2, .inputs_by_head = true, .rates_by_head = true, .sigmoid_gate = true});
    check((struct delta_shape){2, 2, 8, 72, 1, .rates_by_head = true});
}

static void kda_with_and_without_a_lower_bound(void **state) {
    (void)state;
    struct delta_shape bounded = KDA;
    bounded.lower_bound = -5;
    check(bounded);
    check((struct delta_shape){2, 4, 40, 8, 3, .separate_taps = true, .decay_rank = 8});
}

static void chunks_take_extreme_values_decays_and_keys(void **state) {
    (void)state;
    static const struct extremes cases[] = {
        {.value_factor = 1e6F}, {.log_decay_factor = 12}, {.log_decay_factor = -20, .one_key = true}};
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        struct delta_trial trial = make_trial(i % 2 ? KDA : GATED_DELTA_NET, cases[i / 2]);
        /* With one key, a chunk's 16 updates cancel, and their errors add up to four times one's. */
        check_pass(&trial, 0, 48, 0, 0, (cases[i / 2].one_key ? 4 : 1) * CHUNK_ERROR);
        rig_clear(NULL);
    }
}

static void a_checkpoint_may_follow_any_token_of_a_chunk(void **state) {
    (void)state;
    struct delta_trial trial =
        make_trial((struct delta_shape){1, 1, 16, 16, 4, .decay_rank = 8}, (struct extremes){.log_decay_factor = -5});
    for (int saved = 1; saved < 18; saved += RUNS) {
        check_pass(&trial, 0, 20, 0, saved, CHUNK_ERROR);
        check_pass(&trial, saved, saved + 4, RUNS, 0, CHUNK_ERROR);
    }
}

/* Some are longer than the tokens that a block convolves at once. */
static void ragged_runs(void **state) {
    (void)state;
    static const int passes[][RUNS] = {{1, 19}, {16, 2}, {3, 8}};
    for (int rank = 0; rank <= 8; rank += 8) {
        struct delta_trial trial =
            make_trial((struct delta_shape){1, 2, 40, 24, 4, .decay_rank = rank}, (struct extremes){0});
        int done[RUNS] = {0};
        for (int i = 0; i < COUNT_OF(passes); i++) check_ragged_pass(&trial, done, passes[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_and_width), cmocka_unit_test(kda_with_and_without_a_lower_bound),
        cmocka_unit_test(chunks_take_extreme_values_decays_and_keys),
        cmocka_unit_test(a_checkpoint_may_follow_any_token_of_a_chunk), cmocka_unit_test(ragged_runs)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
