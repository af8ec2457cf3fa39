/* Operations on rows of activations on a GPU, against the scalar kernels. */
#include <string.h>

#include "kernels/cuda/contracts.h"
#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { ROWS = 3 };

static void geglu(void **state) {
    (void)state;
    enum { COLS = 704, COUNT = ROWS * COLS, BYTES = 4 * COUNT };
    float *gates = keep(noise_floats(COUNT, 4)), *ups = keep(noise_floats(COUNT, 1));
    gates[5] = -3000;
    struct gpu_preparation job = {.from = {on_gpu(gates, BYTES), COLS, 0},
                                  .ups = on_gpu(ups, BYTES),
                                  .gating = GEGLU,
                                  .rows = ROWS,
                                  .heads = 1,
                                  .cols = COLS,
                                  .few = true,
                                  .copy = on_gpu(NULL, BYTES),
                                  .copy_stride = COLS};
    gpu_prepare(queue, &job);
    cpu_kernels_at(0)->swiglu(GEGLU, gates, ups, COUNT);
    assert_close(from_gpu(job.copy, BYTES), gates, COUNT, 1e-5);
}

/* The last value is past the count, and stays. */
static void scale_and_soft_cap(void **state) {
    (void)state;
    enum { COUNT = 601, BYTES = 4 * COUNT };
    float *expected = keep(noise_floats(COUNT, 40)), *values = on_gpu(expected, BYTES);
    gpu_scale(queue, values, on_gpu(&(float){0.7F}, 4), COUNT - 1);
    for (int i = 0; i < COUNT - 1; i++) expected[i] *= 0.7F;
    gpu_soft_cap(queue, values, 30, COUNT - 1);
    cpu_kernels_at(0)->soft_cap(expected, 30, COUNT - 1);
    assert_close(from_gpu(values, BYTES), expected, COUNT, 1e-5);
}

static void a_broken_contract_is_named(void **state) {
    (void)state;
    struct gpu_preparation job = {.from = {on_gpu(NULL, 64), 16, 0}, .rows = 1, .heads = 1, .cols = 16, .few = true};
    assert_null(gpu_prepare_violation(&job));
    job.adds = true;
    job.copy = job.from.values;
    assert_non_null(strstr(gpu_prepare_violation(&job), "job->copy != job->from.values"));
    job.cols = 12;
    assert_non_null(strstr(gpu_prepare_violation(&job), "gpu_is_width(job->cols)"));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(geglu), cmocka_unit_test(scale_and_soft_cap),
                                       cmocka_unit_test(a_broken_contract_is_named)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
