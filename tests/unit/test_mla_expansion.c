/* Which runs of MLA a GPU expands. */
#include "daemon/backend/mla_expansion.h"
#include "tests/unit/close.h"

/* DeepSeek-V3 expands a head's key and value in 512 * 256 multiply-adds, and each token then saves 768. */
static void deep_runs_must_repay_the_expansion(void **state) {
    (void)state;
    struct rope rope = {.dims = 64};
    struct mixer_config m = {.kind = MIXER_MLA, .key_dim = 192, .value_dim = 128, .kv_rank = 512, .rope = &rope};
    assert_false(gpu_expands_latents(&m, 63, 0));
    assert_true(gpu_expands_latents(&m, 64, 0));
    assert_false(gpu_expands_latents(&m, 170, 1 << 20));
    assert_true(gpu_expands_latents(&m, 171, 1 << 20));
    m.key_dim = 800;
    assert_false(gpu_expands_latents(&m, 1024, 0));
    m.key_dim = 192, m.kv_rank = 128;
    assert_false(gpu_expands_latents(&m, 1024, 0));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(deep_runs_must_repay_the_expansion)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
