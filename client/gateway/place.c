/* A value in a request's body, with the path by which an error names it. */
#include "client/gateway/place.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

struct json_field place_member(const struct json_field *object, const char *name) {
    struct json_field place = {.value = json_member(object->value, name)};
    snprintf(place.path, sizeof place.path, "%s%s%s", object->path, *object->path ? "." : "", name);
    return place;
}

struct json_field place_item(const struct json_field *array, size_t index) {
    struct json_field place = {.value = json_object_array_get_idx(array->value, index)};
    snprintf(place.path, sizeof place.path, "%s[%zu]", array->path, index);
    return place;
}

void place_blame(const struct json_field *place, struct fault *fault, const char *code, const char *format, ...) {
    char rest[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest, sizeof rest, format, arguments);
    va_end(arguments);
    snprintf(fault->parameter, sizeof fault->parameter, "%s", place->path);
    (void)refuse(fault, 400, code, "%s %s", place->path, rest);
}

static const char *type_name(enum json_type type) {
    static const char *const names[] = {
        [json_type_null] = "null",      [json_type_boolean] = "true or false", [json_type_double] = "a number",
        [json_type_int] = "a number",   [json_type_object] = "an object",      [json_type_array] = "an array",
        [json_type_string] = "a string"};
    return names[type];
}

bool place_require(const struct json_field *place, enum json_type type, struct fault *fault) {
    if (json_object_is_type(place->value, type)) return true;
    if (place->value)
        place_blame(place, fault, "invalid_type", "must be %s, not %s", type_name(type),
                    type_name(json_object_get_type(place->value)));
    else
        place_blame(place, fault, "missing_required_parameter", "is missing; give %s", type_name(type));
    return false;
}

bool place_allow(const struct json_field *place, enum json_type type, struct fault *fault) {
    return !place->value || place_require(place, type, fault);
}

bool place_flag(const struct json_field *object, const char *name, bool *value, struct fault *fault) {
    struct json_field place = place_member(object, name);
    if (!place_allow(&place, json_type_boolean, fault)) return false;
    if (place.value) *value = json_object_get_boolean(place.value);
    return true;
}

static bool is_number(struct json_object *value) {
    return json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
}

bool place_whole(const struct json_field *object, const char *name, int least, int most, int *value,
                 struct fault *fault) {
    struct json_field place = place_member(object, name);
    if (!place.value) return true;
    double number = is_number(place.value) ? json_object_get_double(place.value) : NAN;
    if (!(number >= least && number <= most) || number != floor(number))
        return refuse_invalid(&place, fault, "must be a whole number from %d to %d, not %.40s", least, most,
                              json_written(place.value).bytes);
    *value = (int)number;
    return true;
}

bool place_string(const struct json_field *object, const char *name, struct json_object **value, struct fault *fault) {
    struct json_field place = place_member(object, name);
    *value = place.value;
    return place_require(&place, json_type_string, fault);
}

static bool changes_nothing(struct json_object *value, double neutral) {
    if (is_number(value)) return json_object_get_double(value) == neutral;
    if (json_object_is_type(value, json_type_object)) return !json_object_object_length(value);
    return !json_count(value) && !json_object_get_boolean(value);
}

bool place_refuse_members(const struct json_field *object, const struct unsupported *table, struct fault *fault) {
    for (; table->name; table++) {
        struct json_field place = place_member(object, table->name);
        if (changes_nothing(place.value, table->neutral)) continue;
        place_blame(&place, fault, "unsupported_parameter", "is not supported; %s", table->remedy);
        return false;
    }
    return true;
}
