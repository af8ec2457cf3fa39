/* The reader of JSON fields: the lenient fallbacks, and the strict checks' messages. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/support/json.h"

#undef fail
#include <cmocka.h>

static const char DOCUMENT[] =
    "{\"n\": 3, \"half\": 0.5, \"text\": \"a\", \"cut\": \"a\\u0000b\", \"no\": false, \"null\": null}";

static void another_type_gives_the_fallback(void **state) {
    (void)state;
    struct json_object *root = json_tokener_parse(DOCUMENT);
    assert_string_equal(json_string_or(root, "text", "?"), "a");
    static const char *const others[] = {"n", "cut", "null", "absent"};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++) {
        assert_string_equal(json_string_or(root, others[i], "?"), "?");
        assert_true(json_flag(root, others[i], true));
    }
    assert_false(json_flag(root, "no", true));
    assert_null(json_typed(NULL, "n", json_type_int));
    json_object_put(root);
}

static void a_check_names_the_path_and_the_remedy(void **state) {
    (void)state;
    struct json_object *root = json_tokener_parse(DOCUMENT);
    struct error error;
    struct json_path path = json_path_member(json_path_item(json_path_member("", "a").text, 2).text, "b");
    assert_false(json_check_type(json_member(root, "null"), path.text, json_type_array, &error));
    assert_string_equal(error.message, "a[2].b is missing; give an array");
    assert_false(json_check_number(json_member(root, "text"), "x", 0, 3, false, &error));
    assert_string_equal(error.message, "x must be a number, not a string");
    assert_false(json_check_number(json_member(root, "half"), "x", 0, 3, true, &error));
    assert_string_equal(error.message, "x must be a whole number from 0 to 3, not 0.5");
    assert_false(json_check_number(json_member(root, "n"), "x", 0, 2, false, &error));
    assert_true(json_check_number(json_member(root, "n"), "x", 3, 3, true, &error));
    assert_true(json_check_number(json_member(root, "half"), "x", 0, 1, false, &error));
    json_object_put(root);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(another_type_gives_the_fallback),
                                       cmocka_unit_test(a_check_names_the_path_and_the_remedy)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
