/* Sizes, kmoed's command line, and its configuration file as people save it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/options.h"
#include "proto/support/size.h"

#undef fail
#include <cmocka.h>

static struct daemon_options options;
static struct error error;
static char folder[] = "/tmp/kmoe-options-XXXXXX";
static char config_path[64];

/* The words of `line` are the arguments. */
static bool parse(const char *line) {
    char text[512], *arguments[32], *rest;
    snprintf(text, sizeof text, "%s", line);
    int count = 0;
    for (char *word = strtok_r(text, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) arguments[count++] = word;
    daemon_options_free(&options);
    return daemon_options_read(&options, count, arguments, &error);
}

static bool parse_config(const char *text, size_t size, const char *flags) {
    FILE *file = fopen(config_path, "we");
    assert_non_null(file);
    assert_int_equal(fwrite(text, 1, size, file), size);
    fclose(file);
    char line[256];
    snprintf(line, sizeof line, "%s --config %s", flags, config_path);
    return parse(line);
}

static void assert_error_has(const char *part) {
    if (!strstr(error.message, part)) fail_msg("\"%s\" lacks \"%s\"", error.message, part);
}

static void sizes_are_powers_of_1024(void **state) {
    (void)state;
    static const struct {
        const char *text;
        int64_t bytes;
    } good[] = {{"0", 0},          {"4096", 4096},          {"1K", KIB},        {"512mb", 512 * MIB},
                {"64G", 64 * GIB}, {"1.5 GiB", 1536 * MIB}, {"2T", 2048 * GIB}, {".5k", 512}};
    for (size_t i = 0; i < sizeof good / sizeof *good; i++) {
        int64_t bytes = -1;
        assert_true(size_parse(good[i].text, &bytes, &error));
        assert_int_equal(bytes, good[i].bytes);
    }
    static const char *const bad[] = {"", "G", "-1G", "1.5", "1,5G", "0x10", "1e9", "inf", "12X", "1GG", "9999999P"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        int64_t bytes;
        assert_false(size_parse(bad[i], &bytes, &error));
        assert_error_has(bad[i]);
    }
}

static void a_printed_size_reads_back(void **state) {
    (void)state;
    assert_string_equal(size_format(135).text, "135 bytes");
    assert_string_equal(size_format(GIB - 1).text, "1.0 GiB");
    srand48(1);
    for (int i = 0; i < 1000; i++) {
        int64_t bytes = (KIB + lrand48() % MIB) << lrand48() % 36, read;
        assert_true(size_parse(size_format(bytes).text, &read, &error));
        assert_in_range(llabs(read - bytes), 0, bytes / 20);
    }
}

static void defaults_leave_the_choice_to_the_planner(void **state) {
    (void)state;
    assert_true(parse("-m x"));
    assert_int_equal(options.placement.gpus, GPUS_ALL);
    assert_int_equal(options.placement.threads | options.placement.context | options.placement.vram_count, 0);
    assert_int_equal(options.placement.ram, 0);
    assert_int_equal(options.hot_experts, HOT_EXPERTS_LEARN);
    assert_true(parse("--help"));
}

static void flags_reach_their_members(void **state) {
    (void)state;
    assert_true(parse("--model=a --threads 3 --ctx=64 --cache_tokens 640 --chunk 5 --sequences 7 --shards 2 --gpus 0 "
                      "--vram 24G,1.5G --ram 1T --rules r --hot-experts Frozen --deferred-experts 4 --no-graphs"));
    const struct placement_options *placement = &options.placement;
    const int64_t got[] = {placement->threads,   placement->context, placement->cache_tokens, placement->chunk,
                           placement->sequences, placement->shards,  placement->gpus,         placement->vram_count,
                           placement->vram[0],   placement->vram[1], placement->ram,          options.deferred_experts};
    const int64_t wanted[] = {3, 64, 640, 5, 7, 2, 0, 2, 24 * GIB, 1536 * MIB, 1024 * GIB, 4};
    assert_memory_equal(got, wanted, sizeof wanted);
    assert_string_equal(placement->rules, "r");
    assert_int_equal(options.hot_experts, HOT_EXPERTS_FROZEN);
    assert_true(options.no_graphs);
}

static void wrong_usage_names_the_flag_and_the_value(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "--model PATH"},
        {"model.gguf", "\"model.gguf\" is not an option"},
        {"-m x --thread 2", "unknown option --thread"},
        {"-m x --threads", "--threads needs a value"},
        {"-m x --threads 0", "--threads: 0 is too small"},
        {"-m x --ctx 99999999999999999999", "--ctx: 99999999999999999999 is too large"},
        {"-m x --ctx 32,768", "--ctx: \"32,768\" is not a whole number"},
        {"-m x --gpus 9", "the most is 8"},
        {"-m x --ram 120", "--ram is 120 bytes"},
        {"-m x --vram 22,5G", "--vram is 22 bytes"},
        {"-m x --vram 24G,", "--vram: \"\" is not a size"},
        {"-m x --vram 1G,1G,1G,1G,1G,1G,1G,1G,1G", "more than 8"},
        {"-m x --hot-experts on", "learn, frozen or off"},
        {"-m x --cache-type q4_0", "f16 or q8_0"},
        {"-m x --cache-disk 8G", "name one with --cache-dir"},
        {"-m x --cache-dir d --cache-disk 64", "--cache-disk is 64 bytes"},
        {"-m x --quant int3", "int4, int8, Q2_K"},
        {"-m x --rope-scaling yarn", "--rope-scale 4"},
        {"-m x --rope-scaling 4", "write yarn, linear, none"},
        {"-m x --rope-scale 4", "go with --rope-scaling"},
        {"-m x --rope-scaling {\"factor\":4}", "no \"rope_type\""},
        {"-m x --rope-scaling {rope_type:yarn}", "--rope-scaling is not valid JSON"},
        {"-m x --json", "--plan"},
        {"-m x --plan --vocab-only", "no --plan"},
        {"--config /nonexistent/kmoed.conf", "/nonexistent/kmoed.conf: No such file"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        assert_false(parse(cases[i][0]));
        assert_error_has(cases[i][1]);
    }
}

static void a_file_means_the_same_however_it_is_saved(void **state) {
    (void)state;
    static const char *const texts[] = {
        "model = /m/a b#1\ncache-tokens = 4096\nvram = 24G,8G\nno-graphs = true\n",
        "model=/m/a b#1\ncache-tokens=4096\nvram=24G,8G\nno-graphs=1",
        "\xef\xbb\xbfmodel = /m/a b#1\r\ncache-tokens = 4096\r\n\r\nvram = 24G, 8G\r\nno-graphs = Yes\r\n",
        "model = /m/a b#1\rcache-tokens = 4096\rvram = 24 GiB , 8gb\rno-graphs = ON\r",
        "# notes\n; more\n\tmodel\t=\t\"/m/a b#1\" # it\n  cache_tokens = 4096 # x\n--vram = '24G,8G'\nno-graphs=on \n",
        "Model = /m/a b#1\nCACHE_TOKENS = 4096\nVRAM = 24G,8G\nNo-Graphs = TRUE\n",
        "model\302\240= /m/a b#1\302\240\ncache-tokens =\302\2404096\nvram = 24G,8G\nno-graphs = true\n",
    };
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        if (!parse_config(texts[i], strlen(texts[i]), "")) fail_msg("file %zu: %s", i, error.message);
        assert_string_equal(options.model, "/m/a b#1");
        assert_int_equal(options.placement.cache_tokens, 4096);
        assert_int_equal(options.placement.vram_count, 2);
        assert_int_equal(options.placement.vram[1], 8 * GIB);
        assert_true(options.no_graphs);
    }
}

static void the_command_line_wins_and_paths_follow_the_file(void **state) {
    (void)state;
    const char text[] = "model = models/a\nrules = ~/r.yaml\nthreads = 2\nctx = 100\nverbose = true\n";
    setenv("HOME", "/home/user", 1);
    assert_true(parse_config(text, strlen(text), "--threads 5 --verbose=false"));
    assert_int_equal(options.placement.threads, 5);
    assert_int_equal(options.placement.context, 100);
    assert_false(options.verbose);
    char path[128];
    snprintf(path, sizeof path, "%s/models/a", folder);
    assert_string_equal(options.model, path);
    assert_string_equal(options.placement.rules, "/home/user/r.yaml");
}

static void a_mistake_in_a_file_is_named_by_line(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"model = a\r\n\r\ntreads = 2\r\n", "line 3: unknown key \"treads\""},
        {"model: a\n", "line 1: \"model: a\" has no \"=\""},
        {"model = a\nctx = 1\nctx = 2\n", "line 3: ctx is already set on line 2"},
        {"model =\n", "line 1: model has no value"},
        {"model = \"a\n", "line 1: the value opens with \""},
        {"model = \xe2\x80\x9c/a\xe2\x80\x9d\n", "line 1: the value is in curly quotes"},
        {"model = a\nthreads = many\n", "line 2: threads: \"many\""},
        {"model = a\nplan = true\n", "line 2: plan works only on the command line"},
        {"# model = a\n", "names no model"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        assert_false(parse_config(cases[i][0], strlen(cases[i][0]), ""));
        assert_error_has(cases[i][1]);
        assert_error_has(config_path);
    }
    assert_false(parse_config("\xff\xfem\0o\0", 6, ""));
    assert_error_has("save it as UTF-8");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_powers_of_1024),
        cmocka_unit_test(a_printed_size_reads_back),
        cmocka_unit_test(defaults_leave_the_choice_to_the_planner),
        cmocka_unit_test(flags_reach_their_members),
        cmocka_unit_test(wrong_usage_names_the_flag_and_the_value),
        cmocka_unit_test(a_file_means_the_same_however_it_is_saved),
        cmocka_unit_test(the_command_line_wins_and_paths_follow_the_file),
        cmocka_unit_test(a_mistake_in_a_file_is_named_by_line),
    };
    if (!mkdtemp(folder)) return 1;
    snprintf(config_path, sizeof config_path, "%s/kmoed.conf", folder);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    daemon_options_free(&options);
    unlink(config_path);
    rmdir(folder);
    return failed;
}
