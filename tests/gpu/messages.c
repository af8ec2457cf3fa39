/* Messages between a GPU and the host, on both sides of the size at which they take two kernels, and in 16 bits. */
#include <sched.h>

#include "kernels/cpu/half_rows.h"
#include "kernels/cuda/half_rows.h"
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

/* Each row has another size, and one value far above the rest. What follows the values is like a token's experts. */
static float *rows_of_every_size(struct half_rows shape) {
    static const float sizes[] = {1, 0, 1e-33F, 1e30F, 65504, 3e-5F};
    float *rows = keep(noise_floats(shape.rows * shape.stride, 1));
    for (int64_t r = 0; r < shape.rows; r++) {
        float *row = rows + r * shape.stride;
        row[(r * 37 + shape.width - 1) % shape.width] = r % 2 ? 20000 : -20000;
        for (int64_t i = 0; i < shape.width; i++) row[i] *= sizes[r % COUNT_OF(sizes)];
        for (int64_t i = shape.width; i < shape.stride; i++) memcpy(row + i, &(int32_t){(int32_t)(r + i)}, 4);
    }
    return rows;
}

/* Half a unit in the last place of FP16, or for the least values, of its subnormals. */
static void assert_rounded(struct half_rows shape, const float *got, const float *rows, float times) {
    for (int64_t r = 0; r < shape.rows; r++, got += shape.stride, rows += shape.stride) {
        float largest = 0;
        for (int64_t i = 0; i < shape.width; i++) largest = fmaxf(largest, fabsf(rows[i]));
        for (int64_t i = 0; i < shape.width; i++)
            assert_true(fabsf(got[i] - times * rows[i]) <= fabsf(rows[i]) * 0x1.01p-11F + largest * 0x1p-39F);
        assert_memory_equal(got + shape.width, rows + shape.width, 4 * (shape.stride - shape.width));
    }
}

static void there_and_back(const struct cpu_kernels *kernels, struct half_rows shape) {
    NAME_CASE("%s, %lld values of %lld", kernels->name, (long long)shape.width, (long long)shape.stride);
    bool add = shape.stride == shape.width;
    int64_t bytes = 4 * shape.stride * shape.rows, packed_stride = half_rows_stride(shape);
    float *rows = rows_of_every_size(shape), *on_host = from_gpu(on_gpu(rows, bytes), bytes);
    float *up = pinned(4 * packed_stride * shape.rows), *down = pinned(4 * packed_stride * shape.rows);
    for (int64_t r = 0; r < shape.rows; r++)
        half_row_pack(kernels, shape, rows + r * shape.stride, down + r * packed_stride);
    float *values = on_gpu(rows, bytes), *imported = on_gpu(add ? rows : NULL, bytes);
    gpu_export_half_rows(queue, &shape, values, up);
    gpu_import_half_rows(queue, &shape, down, imported, add);
    assert_rounded(shape, from_gpu(imported, bytes), rows, add ? 2 : 1);
    if (!add) memset(on_host, 0xFF, bytes);
    for (int64_t r = 0; r < shape.rows; r++)
        half_row_unpack(kernels, shape, up + r * packed_stride, on_host + r * shape.stride, add);
    assert_rounded(shape, on_host, rows, add ? 2 : 1);
}

static void half_rows_keep_11_bits_at_any_size(void **state) {
    (void)state;
    static const struct half_rows shapes[] = {
        {7, 8, 8}, {7, 40, 48}, {6, 2880, 2880}, {6, 7168, 7184}, {2, 8456, 8496}};
    for (int table = 0; cpu_kernels_at(table); table++)
        for (int i = 0; i < COUNT_OF(shapes); i++) there_and_back(cpu_kernels_at(table), shapes[i]);
}

static void a_value_that_is_not_finite_is_not_hidden(void **state) {
    (void)state;
    const struct half_rows shape = {2, 16, 16};
    const float rows[32] = {[3] = INFINITY, [16 + 9] = NAN};
    float *up = pinned(8 * half_rows_stride(shape)), packed[16], got[16];
    gpu_export_half_rows(queue, &shape, on_gpu(rows, sizeof rows), up);
    rig_finish();
    for (int64_t r = 0; r < shape.rows; r++) {
        half_row_unpack(cpu_kernels_choose(NULL), shape, up + r * half_rows_stride(shape), got, false);
        assert_true(isnan(got[3]) && isnan(got[9]));
        half_row_pack(cpu_kernels_choose(NULL), shape, rows + r * shape.stride, packed);
        half_row_unpack(cpu_kernels_choose(NULL), shape, packed, got, false);
        assert_true(isnan(got[3]) && isnan(got[9]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(messages_of_any_size),
                                       cmocka_unit_test(half_rows_keep_11_bits_at_any_size),
                                       cmocka_unit_test(a_value_that_is_not_finite_is_not_hidden)};
    return cmocka_run_group_tests(tests, rig_open, rig_clear);
}
