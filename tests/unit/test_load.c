/* The load's pipeline: every value reaches its place in the plan, whatever the shards, nodes and GPUs. */
/* Marker: threads */
#include <fcntl.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/backend/sizing.h"
#include "daemon/checkpoint/preflight.h"
#include "daemon/placement/placement.h"
#include "daemon/server/service.h"
#include "daemon/store/load.h"
#include "daemon/store/reader.h"
#include "kernels/formats/panel.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#undef fail
#include <cmocka.h>

#define MODELS "tests/fixtures/models/"

static struct error error;

struct setup {
    struct checkpoint *checkpoint;
    struct description description;
    struct plan plan;
    struct workers workers;
    struct load load;
    uint8_t *memory[MAX_DEVICES];
    bool broken_gpu;
    int reports;
    struct load_progress last;
};

static bool upload(void *context, int device, int64_t offset, const void *bytes, int64_t size, struct error *failure) {
    const struct setup *s = context;
    if (s->broken_gpu) {
        error_set(failure, "the GPU is gone");
        return false;
    }
    memcpy(s->memory[device] + offset, bytes, size);
    return true;
}

static void note_progress(void *context, const struct load_progress *progress) {
    struct setup *s = context;
    assert_in_range(progress->bytes_done, s->last.bytes_done, s->reports++ ? progress->bytes_total : 0);
    s->last = *progress;
}

static void prepare(struct setup *s, const char *model, int shards, int gpus) {
    *s = (struct setup){0};
    s->checkpoint = preflight(model, NULL, &s->description, NULL, &error);
    struct placement_request request = {
        .backends = &cpu_and_cuda_sizing,
        .description = &s->description,
        .options = {.threads = 3, .shards = shards, .context = 64, .gpus = gpus},
        .gpu_count = gpus,
        .gpu_offers = {{"first", 8 * GIB, false}, {"second", 8 * GIB, false}},
    };
    if (!s->checkpoint || !placement_decide(&request, &s->plan, &s->workers, &error)) fail_msg("%s", error.message);
    /* As on a machine with two nodes. The store binds neither. */
    for (int i = 0; i < s->plan.shards; i++) s->plan.shard[i].node = -1 - i % 2;
    struct store *store = store_create(&s->plan, 0, &error);
    assert_non_null(store);
    s->memory[DEVICE_HOST] = store->base;
    for (int device = 1; device < s->plan.devices; device++) s->memory[device] = malloc(s->plan.device[device].weights);
    s->load = (struct load){s->checkpoint, &s->description, &s->plan,      &s->workers, store,
                            .context = s,  upload,          note_progress, NULL};
}

static void release(struct setup *s) {
    for (int device = 1; device < s->plan.devices; device++) free(s->memory[device]);
    store_destroy(s->load.store);
    workers_free(&s->workers);
    plan_free(&s->plan);
    description_free(&s->description);
    checkpoint_close(s->checkpoint);
}

/* `values` is the matrix as its file has it. Only a transposed block type is encoded anew, and so rounded. */
static void check_piece(const struct setup *s, const struct weight *weight, const struct source *source,
                        const float *values, const struct piece *piece) {
    struct matrix matrix = {s->memory[piece->device] + piece->offset, weight->type, piece->rows, piece->cols, 0};
    float *row = calloc(weight->cols, sizeof *row), largest = 0;
    for (int64_t i = 0; i < weight->rows * weight->cols; i++) largest = fmaxf(largest, fabsf(values[i]));
    float slack = source->transposed && format_of(source->type)->block_values > 1 ? largest / 200 : 0;
    for (int64_t r = 0; piece->cols && r < piece->rows; r++) {
        if (weight->vector)
            memcpy(row, matrix.panels, weight->cols * sizeof *row);
        else
            matrix_decode_row(&matrix, r, row);
        for (int64_t c = 0; c < piece->cols; c++) {
            int64_t y = piece->first_row + r, x = piece->first_col + c;
            float wanted = values[source->transposed ? x * weight->rows + y : y * weight->cols + x];
            if (!(fabsf(row[c] - wanted) <= slack))
                fail_msg("%s differs at (%ld, %ld)", weight->name, (long)y, (long)x);
        }
    }
    free(row);
}

static void check_weight(const struct setup *s, const struct weight *weight) {
    int64_t count = weight->rows * weight->cols;
    float *values = calloc(count, sizeof *values);
    void *bytes = calloc(count, sizeof *values);
    for (int64_t m = 0; m < weight->count; m++) {
        const struct source *source = &weight->sources[m];
        int64_t size = format_row_bytes(source->type, count), placed = 0;
        assert_true(checkpoint_read(s->checkpoint, source->file, source->offset, bytes, size, &error));
        format_of(source->type)->decode(bytes, values, count);
        const struct piece *pieces = plan_pieces(&s->plan, weight, m);
        for (int i = 0; i < s->plan.shards; i++) {
            check_piece(s, weight, source, values, &pieces[i]);
            placed += pieces[i].rows * pieces[i].cols;
        }
        if (weight->role != W_K_EXPAND) assert_int_equal(placed, count);
    }
    free(bytes);
    free(values);
}

static void every_value_reaches_its_piece(void **state) {
    static const struct { int shards, gpus; } machines[] = {{1, 0}, {3, 0}, {8, 0}, {2, 2}};
    for (size_t i = 0; i < sizeof machines / sizeof *machines; i++) {
        struct setup s;
        prepare(&s, *state, machines[i].shards, machines[i].gpus);
        assert_true(load_weights(&s.load, &error));
        assert_true(store_protect(s.load.store, &error));
        for (int w = 0; w < s.description.weight_count; w++) check_weight(&s, &s.description.weights[w]);
        assert_true(s.reports >= 2 && s.last.bytes_per_second > 0 && s.last.seconds_left == 0);
        assert_int_equal(s.last.bytes_done, s.last.bytes_total);
        release(&s);
    }
}

static void a_failed_upload_or_a_cancel_ends_the_load(void **state) {
    (void)state;
    struct setup s;
    prepare(&s, MODELS "qwen3-moe", 2, 1);
    s.broken_gpu = true;
    assert_false(load_weights(&s.load, &error));
    assert_string_equal(error.message, "the GPU is gone");
    release(&s);

    prepare(&s, MODELS "qwen3-moe", 2, 0);
    atomic_bool cancel = true;
    s.load.cancel = &cancel;
    assert_false(load_weights(&s.load, &error));
    assert_string_equal(error.message, "the load was cancelled");
    release(&s);
}

static void the_store_cannot_change_size(void **state) {
    (void)state;
    struct setup s;
    prepare(&s, MODELS "llama", 1, 0);
    const struct store *store = s.load.store;
    assert_int_equal((uintptr_t)store->base % HUGE_PAGE_BYTES, 0);
    assert_int_equal(ftruncate(store->descriptor, store->size - 1), -1);
    assert_int_equal(ftruncate(store->descriptor, store->size + 1), -1);
    release(&s);
}

static char log_text[2048];
static FILE *real_stderr;

static void capture_log(void) {
    real_stderr = stderr;
    stderr = fmemopen(log_text, sizeof log_text - 1, "w");
    log_set_level(LOG_LEVEL_INFO);
}

static void release_log(void) {
    log_set_level(LOG_LEVEL_ERROR);
    fclose(stderr);
    stderr = real_stderr;
}

static void progress_is_shown_with_its_rate_and_the_time_left(void **state) {
    (void)state;
    struct load_reporter reporter = {0};
    capture_log();
    service_loading(&reporter, &(struct load_progress){10 * GIB, 135 * GIB, 5, 2 * GIB, 62.4});
    release_log();
    assert_non_null(strstr(log_text, "loading: 10.0 GiB of 135.0 GiB, 2.0 GiB/s, 1:02 left"));
}

static bool read_extent(struct reader *reader, const struct extent *extent, uint8_t *buffer) {
    struct request request = {.extent = extent, .buffer = buffer}, *ended = NULL;
    bool done, ok = reader_start(reader, &request, &done, &error);
    while (ok && !done && !ended) ok = reader_wait(reader, 0.1, &ended, &error);
    return ok;
}

static bool direct_read_fails(const char *path, uint8_t *buffer) {
    int descriptor = open(path, O_RDONLY | O_DIRECT | O_CLOEXEC);
    bool fails = descriptor < 0 || read(descriptor, buffer, READ_ALIGNMENT) < 0;
    if (descriptor >= 0) close(descriptor);
    return fails;
}

/* An odd address makes the kernel accept O_DIRECT and then refuse the read, as some file systems do for any. */
static void where_a_direct_read_fails_the_bytes_are_the_same_with_one_warning(void **state) {
    (void)state;
    static _Alignas(READ_ALIGNMENT) uint8_t buffer[3 * READ_ALIGNMENT], wanted[READ_ALIGNMENT + 100];
    const char *path = MODELS "qwen3-moe-q4_k_m/model.gguf";
    if (!direct_read_fails(path, buffer + 1)) skip();
    struct checkpoint *checkpoint = checkpoint_open(path, CHECKPOINT_WEIGHTS, &error);
    struct reader *reader = reader_create(checkpoint, 4);
    capture_log();
    bool same = true;
    for (int64_t i = 0; i < 3; i++) {
        struct extent extent = {.offset = i * READ_ALIGNMENT, .bytes = sizeof wanted};
        same &= read_extent(reader, &extent, buffer + 1) &&
                checkpoint_read(checkpoint, 0, extent.offset, wanted, sizeof wanted, &error) &&
                memcmp(buffer + 1, wanted, sizeof wanted) == 0;
    }
    release_log();
    assert_true(same);
    assert_non_null(strstr(log_text, "warning: O_DIRECT does not work for"));
    assert_ptr_equal(strchr(log_text, '\n'), log_text + strlen(log_text) - 1);
    reader_destroy(reader);
    checkpoint_close(checkpoint);
}

static void a_file_that_ends_early_is_named(void **state) {
    (void)state;
    static _Alignas(READ_ALIGNMENT) uint8_t buffer[2 * READ_ALIGNMENT];
    struct checkpoint *checkpoint = checkpoint_open(MODELS "llama", CHECKPOINT_WEIGHTS, &error);
    assert_non_null(checkpoint);
    struct reader *reader = reader_create(checkpoint, 4);
    struct extent extent = {.offset = checkpoint->files[0].size / READ_ALIGNMENT * READ_ALIGNMENT,
                            .bytes = sizeof buffer};
    assert_false(read_extent(reader, &extent, buffer));
    assert_non_null(strstr(error.message, "model.safetensors became shorter"));
    reader_destroy(reader);
    checkpoint_close(checkpoint);
}

#define ON_MODEL(test, model)                                                                                          \
    { #test ": " model, test, NULL, NULL, (void *)(model) }

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_MODEL(every_value_reaches_its_piece, MODELS "deepseek-v3"),
        ON_MODEL(every_value_reaches_its_piece, MODELS "deepseek-v3-q4_k_m"),
        ON_MODEL(every_value_reaches_its_piece, MODELS "granite-moe"),
        ON_MODEL(every_value_reaches_its_piece, UNPACKED "models/qwen3-moe-wide-experts/model.gguf"),
        cmocka_unit_test(a_failed_upload_or_a_cancel_ends_the_load),
        cmocka_unit_test(the_store_cannot_change_size),
        cmocka_unit_test(progress_is_shown_with_its_rate_and_the_time_left),
        cmocka_unit_test(where_a_direct_read_fails_the_bytes_are_the_same_with_one_warning),
        cmocka_unit_test(a_file_that_ends_early_is_named),
    };
    unsetenv("NOTIFY_SOCKET");
    log_set_level(LOG_LEVEL_ERROR);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
