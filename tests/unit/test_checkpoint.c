/* The header parsers and the families on damaged files: each is refused with a message, or described soundly. */
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/checkpoint/faults.h"
#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/index.h"
#include "daemon/checkpoint/mixers/mixers.h"
#include "daemon/checkpoint/preflight.h"
#include "kernels/arithmetic.h"
#include "tests/unit/sound.h"

#undef fail
#include <cmocka.h>

#define MODELS "tests/fixtures/models/"

enum { MUTATIONS = 1000 };

static struct error error;
static char folder[] = "/tmp/kmoe-checkpoint-XXXXXX";
static unsigned short seed[3];
static FILE *discarded; /* takes the log, where thousands of faults are listed */

/* A fixture's file, and its copy in `folder`, which a test damages. */
struct fixture_copy {
    char *path, *bytes;
    int64_t size;
    int descriptor;
};

static void put(const struct fixture_copy *copy, int64_t offset, const void *bytes, int64_t size) {
    assert_int_equal(pwrite(copy->descriptor, bytes, size, offset), size);
}

static struct fixture_copy copy_in(const char *from, const char *name) {
    struct fixture_copy copy = {.path = path_join(folder, name)};
    assert_true(file_read_text(from, name, &copy.bytes, &copy.size, &error));
    assert_non_null(copy.bytes);
    copy.descriptor = open(copy.path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    put(&copy, 0, copy.bytes, copy.size);
    return copy;
}

static void copy_remove(struct fixture_copy *copy) {
    close(copy->descriptor);
    unlink(copy->path);
    free(copy->path);
    free(copy->bytes);
}

static int64_t below(int64_t limit) {
    return nrand48(seed) % limit;
}

static bool accepted(void) {
    error.message[0] = '\0';
    struct description description;
    FILE *original = stderr;
    stderr = discarded;
    struct checkpoint *checkpoint = preflight(folder, NULL, &description, NULL, &error);
    bool ok = checkpoint;
    stderr = original;
    if (ok) {
        assert_true(description_is_sound(checkpoint, &description));
        description_free(&description);
    } else if (!strstr(error.message, folder) || strpbrk(error.message, "\n\r\033")) {
        fail_msg("\"%s\" is not one line that names the file", error.message);
    }
    checkpoint_close(checkpoint);
    return ok;
}

static int64_t header_bytes(void) {
    struct checkpoint *checkpoint = checkpoint_open(folder, CHECKPOINT_WEIGHTS, &error);
    assert_non_null(checkpoint);
    int64_t start = INT64_MAX;
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) start = min64(start, checkpoint->tensors[i].offset);
    checkpoint_close(checkpoint);
    return start;
}

/* One byte short, then cuts all through the first `header` bytes, at each of the first hundred. */
static void refuse_each_cut(const struct fixture_copy *copy, int64_t header) {
    assert_true(accepted());
    for (int64_t size = copy->size - 1; size >= 0; size = min64(header, size - 1 - (size > 100 ? below(60) : 0))) {
        assert_int_equal(ftruncate(copy->descriptor, size), 0);
        if (accepted()) fail_msg("%s passes with %ld bytes", copy->path, (long)size);
    }
    put(copy, 0, copy->bytes, copy->size);
}

static void damage_binary(const struct fixture_copy *copy, int64_t at) {
    static const uint64_t edges[] = {0, 1, 2, 9, 12, 255, 1 << 24, INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX};
    uint64_t value = below(2) ? edges[below(sizeof edges / sizeof *edges)] : (uint8_t)copy->bytes[at] ^ 1U << below(8);
    put(copy, at, &value, 1 << below(4));
}

/* Mostly changes a digit, so that the text stays JSON and reaches the checks behind the parser. */
static void damage_text(const struct fixture_copy *copy, int64_t at) {
    int64_t digit = at + (int64_t)strcspn(copy->bytes + at, "0123456789");
    if (below(4) && digit < copy->size)
        put(copy, digit, &"0123456789-.e "[below(14)], 1);
    else
        put(copy, at, &"\"{}[]:,\\\n\033x"[below(12)], 1);
}

static void survive_mutations(const struct fixture_copy *copy, int64_t header,
                              void (*damage)(const struct fixture_copy *, int64_t)) {
    int passed = 0;
    for (int i = 0; i < MUTATIONS; i++) {
        for (int64_t n = below(2); n >= 0; n--) damage(copy, below(header));
        passed += accepted();
        put(copy, 0, copy->bytes, min64(header + 4096, copy->size));
    }
    assert_in_range(passed, 1, MUTATIONS - 1);
}

static void a_damaged_gguf_file_is_refused_or_sound(void **state) {
    struct fixture_copy file = copy_in(*state, "model.gguf");
    int64_t header = header_bytes();
    survive_mutations(&file, header, damage_binary);
    refuse_each_cut(&file, header);
    copy_remove(&file);
}

static void a_damaged_folder_is_refused_or_sound(void **state) {
    struct fixture_copy config = copy_in(*state, "config.json"), weights = copy_in(*state, "model.safetensors");
    int64_t header = header_bytes();
    survive_mutations(&config, config.size, damage_text);
    survive_mutations(&weights, header, damage_text);
    refuse_each_cut(&weights, header);
    config.size = strrchr(config.bytes, '}') + 1 - config.bytes;
    refuse_each_cut(&config, config.size);
    copy_remove(&config);
    copy_remove(&weights);
}

static void a_file_that_changes_after_its_header_is_read_is_refused(void **state) {
    (void)state;
    struct fixture_copy file = copy_in(MODELS "qwen3-moe-q4_k_m", "model.gguf");
    struct checkpoint *checkpoint = checkpoint_open(folder, CHECKPOINT_WEIGHTS, &error);
    char magic[4];
    assert_true(checkpoint_read(checkpoint, 0, 0, magic, sizeof magic, &error));
    assert_memory_equal(magic, "GGUF", sizeof magic);
    put(&file, file.size, "more", 4);
    assert_false(checkpoint_read(checkpoint, 0, 0, magic, sizeof magic, &error));
    assert_non_null(strstr(error.message, "changed after its header was read"));
    checkpoint_close(checkpoint);
    copy_remove(&file);
}

static void a_parts_name_gives_the_others(void **state) {
    (void)state;
    struct part_name part;
    const char *path = "a-1-of-2.d/model-00007-of-000163.safetensors";
    assert_true(part_name_parse(path, &part));
    assert_int_equal(part.number, 7);
    assert_int_equal(part.count, 163);
    char *other = part_name_path(path, &part, 12);
    assert_string_equal(other, "a-1-of-2.d/model-00012-of-000163.safetensors");
    free(other);
    static const char *const whole[] = {"m.gguf", "a-1-of-2.d/m", "-of-2.gguf", "m-3-of-2.gguf", "m-0-of-2.gguf", "."};
    for (size_t i = 0; i < sizeof whole / sizeof *whole; i++) assert_false(part_name_parse(whole[i], &part));
}

static void an_excerpt_is_one_short_line_of_whole_characters(void **state) {
    (void)state;
    assert_string_equal(excerpt_of("a\nb\033[0m\0c", 9).text, "a?b?[0m?c");
    char long_text[300];
    for (size_t i = 0; i < sizeof long_text; i++) long_text[i] = "€"[i % 3];
    struct excerpt cut = excerpt_of(long_text, sizeof long_text);
    assert_string_equal(cut.text + strlen(cut.text) - strlen("€..."), "€...");
}

/* No family has both, so the layer is made by hand. A search without forms finds no tensor, and misses none. */
static void values_from_keys_need_a_key_norm_for_each_head(void **state) {
    (void)state;
    struct layer layer = {
        .mixer = {
            .kind = MIXER_GQA, .heads = 2, .kv_heads = 2, .key_dim = 8, .value_dim = 8, .values_from_keys = true}};
    struct description d = {.layers = 1, .layer = &layer, .hidden = 16};
    struct blueprint b = {.description = &d, .checkpoint = &(struct checkpoint){0}, .head_norms = NORMS_FOR_EACH_HEAD};
    struct faults faults = {.quiet = true};
    struct search search = {.blueprint = &b, .faults = &faults};
    gqa_spec.add_weights(&search, 0);
    assert_int_equal(faults.count, 0);
    b.head_norms = NORMS_OVER_ALL_HEADS;
    gqa_spec.add_weights(&search, 0);
    assert_int_equal(faults.count, 1);
    assert_non_null(strstr(faults.first.message, "a key norm for each head"));
}

#define ON_MODEL(test, model)                                                                                          \
    { #test ": " model, test, NULL, NULL, (void *)(MODELS model) }

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_MODEL(a_damaged_gguf_file_is_refused_or_sound, "deepseek-v3-q4_k_m"),
        ON_MODEL(a_damaged_gguf_file_is_refused_or_sound, "qwen3-moe-q4_k_m"),
        ON_MODEL(a_damaged_folder_is_refused_or_sound, "deepseek-v2-lite"),
        ON_MODEL(a_damaged_folder_is_refused_or_sound, "granite-moe"),
        cmocka_unit_test(a_file_that_changes_after_its_header_is_read_is_refused),
        cmocka_unit_test(values_from_keys_need_a_key_norm_for_each_head),
        cmocka_unit_test(a_parts_name_gives_the_others),
        cmocka_unit_test(an_excerpt_is_one_short_line_of_whole_characters),
    };
    discarded = fopen("/dev/null", "we");
    if (!discarded || !mkdtemp(folder)) return 1;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    rmdir(folder);
    fclose(discarded);
    return failed;
}
