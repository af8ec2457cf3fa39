/* Reads the fields of parsed JSON. */
#include "proto/support/json.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

struct json_object *json_typed(const struct json_object *object, const char *key, enum json_type type) {
    struct json_object *member = json_member(object, key);
    return json_object_is_type(member, type) ? member : NULL;
}

bool json_flag(const struct json_object *object, const char *key, bool fallback) {
    struct json_object *member = json_typed(object, key, json_type_boolean);
    return member ? json_object_get_boolean(member) : fallback;
}

const char *json_string_or(const struct json_object *object, const char *key, const char *fallback) {
    struct json_object *member = json_typed(object, key, json_type_string);
    const char *text = json_object_get_string(member);
    return member && strlen(text) == (size_t)json_object_get_string_len(member) ? text : fallback;
}

struct json_path json_path_member(const char *parent, const char *key) {
    struct json_path path;
    snprintf(path.text, sizeof path.text, "%s%s%s", parent, *parent ? "." : "", key);
    return path;
}

struct json_path json_path_item(const char *parent, size_t index) {
    struct json_path path;
    snprintf(path.text, sizeof path.text, "%s[%zu]", parent, index);
    return path;
}

static const char *type_name(enum json_type type) {
    static const char *const names[] = {
        [json_type_null] = "null",      [json_type_boolean] = "true or false", [json_type_double] = "a number",
        [json_type_int] = "a number",   [json_type_object] = "an object",      [json_type_array] = "an array",
        [json_type_string] = "a string"};
    return names[type];
}

bool json_check_type(const struct json_object *value, const char *path, enum json_type type, struct error *error) {
    if (type == json_type_double ? json_is_number(value) : json_object_is_type(value, type)) return true;
    if (!value) return fail(error, "%s is missing; give %s", path, type_name(type));
    return fail(error, "%s must be %s, not %s", path, type_name(type), type_name(json_object_get_type(value)));
}

bool json_check_number(const struct json_object *value, const char *path, double min, double max, bool whole,
                       struct error *error) {
    if (!json_check_type(value, path, json_type_double, error)) return false;
    double number = json_object_get_double(value);
    if (number >= min && number <= max && (!whole || number == floor(number))) return true;
    return fail(error, "%s must be a %snumber from %.10g to %.10g, not %.15g", path, whole ? "whole " : "", min, max,
                number);
}
