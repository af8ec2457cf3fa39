/* A value in a request's body, with the path by which an error names it. */
#include "client/gateway/field.h"

#include <stdarg.h>
#include <stdio.h>

static struct json_field field_at(struct json_object *value, struct json_path path) {
    struct json_field field = {.value = value};
    memcpy(field.path, path.text, sizeof field.path);
    return field;
}

/* Completes a fault whose message is set. It is false. */
static bool reject(const struct json_field *field, struct fault *fault, const char *code) {
    snprintf(fault->parameter, sizeof fault->parameter, "%s", field->path);
    fault->status = 400;
    fault->code = code;
    return false;
}

struct json_field field_member(const struct json_field *object, const char *name) {
    return field_at(json_member(object->value, name), json_path_member(object->path, name));
}

struct json_field field_item(const struct json_field *array, size_t index) {
    return field_at(json_object_array_get_idx(array->value, index), json_path_item(array->path, index));
}

void field_blame(const struct json_field *field, struct fault *fault, const char *code, const char *format, ...) {
    char rest[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest, sizeof rest, format, arguments);
    va_end(arguments);
    error_set(&fault->error, "%s %s", field->path, rest);
    reject(field, fault, code);
}

bool field_require(const struct json_field *field, enum json_type type, struct fault *fault) {
    return json_check_type(field->value, field->path, type, &fault->error) ||
           reject(field, fault, field->value ? "invalid_type" : "missing_required_parameter");
}

bool field_allow(const struct json_field *field, enum json_type type, struct fault *fault) {
    return !field->value || field_require(field, type, fault);
}

bool field_flag(const struct json_field *object, const char *name, bool *value, struct fault *fault) {
    struct json_field field = field_member(object, name);
    if (!field_allow(&field, json_type_boolean, fault)) return false;
    if (field.value) *value = json_object_get_boolean(field.value);
    return true;
}

bool field_whole(const struct json_field *object, const char *name, int min, int max, int *value, struct fault *fault) {
    struct json_field field = field_member(object, name);
    if (!field.value) return true;
    if (!json_check_number(field.value, field.path, min, max, true, &fault->error))
        return reject(&field, fault, "invalid_value");
    *value = (int)json_object_get_double(field.value);
    return true;
}

bool field_string(const struct json_field *object, const char *name, struct json_object **value, struct fault *fault) {
    struct json_field field = field_member(object, name);
    *value = field.value;
    return field_require(&field, json_type_string, fault);
}

static bool changes_nothing(struct json_object *value, double neutral) {
    if (json_is_number(value)) return json_object_get_double(value) == neutral;
    if (json_object_is_type(value, json_type_object)) return !json_object_object_length(value);
    return !json_count(value) && !json_object_get_boolean(value);
}

bool field_refuse_members(const struct json_field *object, const struct unsupported *table, struct fault *fault) {
    for (; table->name; table++) {
        struct json_field field = field_member(object, table->name);
        if (changes_nothing(field.value, table->neutral)) continue;
        field_blame(&field, fault, "unsupported_parameter", "is not supported; %s", table->remedy);
        return false;
    }
    return true;
}
