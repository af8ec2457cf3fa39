/* Messages between a GPU and the host, on both sides of the size at which they take two kernels. */
#include <sched.h>

#include "tests/gpu/rig.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

static void exchange(int64_t count) {
    NAME_CASE("%lld floats", (long long)count);
    const uint64_t base = 1ULL << 40, *ticket = on_gpu(&base, sizeof base);
    struct mailbox *up = pinned(4 * count + (int64_t)sizeof *up), *down = pinned(4 * count + (int64_t)sizeof *down);
    float *sent = keep(noise_floats(count, 1)), *answer = keep(noise_floats(count, 1)),
          *values = on_gpu(sent, 4 * count);
    float *exported = pinned(4 * count);
    down->ticket = base + 1;
    gpu_send(queue, up, ticket, 1, values, count);
    /* A sanitizer finishes each launch before it returns, so the host answers before the GPU asks. */
    while (__atomic_load_n(&up->ticket, __ATOMIC_ACQUIRE) != base + 1) {
        cudaError_t state = cudaStreamQuery(queue->stream);
        assert_true(state == cudaSuccess || state == cudaErrorNotReady);
        sched_yield();
    }
    assert_memory_equal(mailbox_floats(up), sent, 4 * count);
    memcpy(mailbox_floats(down), answer, 4 * count);
    __atomic_store_n(&down->ticket, base + 2, __ATOMIC_RELEASE);
    gpu_receive(queue, down, ticket, 2, values, count, true);
    gpu_export(queue, values, exported, count);
    rig_finish();
    for (int64_t i = 0; i < count; i++) sent[i] += answer[i];
    assert_close(exported, sent, count, 0);
}

static void messages_of_any_size(void **state) {
    (void)state;
    static const int64_t counts[] = {1, 4, 131, 7184, 16384, 16385, 70003};
    for (int i = 0; i < COUNT_OF(counts); i++) exchange(counts[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(messages_of_any_size)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
