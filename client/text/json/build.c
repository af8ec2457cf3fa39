/* Short ways to build JSON. */
#include "client/text/json/build.h"

#include <stdarg.h>
#include <utf8proc.h>

struct json_object *json_extend(struct json_object *object, ...) {
    va_list arguments;
    va_start(arguments, object);
    for (const char *name; (name = va_arg(arguments, const char *));) {
        struct json_object *value = va_arg(arguments, struct json_object *);
        if (!object || json_object_object_add(object, name, value)) json_object_put(value);
    }
    va_end(arguments);
    return object;
}

struct json_object *json_push(struct json_object *array, struct json_object *value) {
    if (!array || json_object_array_add(array, value)) json_object_put(value);
    return array;
}

struct json_object *json_span(struct span text) {
    return json_object_new_string_len(text.length ? text.bytes : "", (int)text.length);
}

struct json_object *json_string(const char *text) {
    char *copy = strdup(text);
    if (!copy) return NULL;
    for (char *at = copy, *end = copy + strlen(copy); at < end;) {
        utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)at, end - at, &(utf8proc_int32_t){0});
        if (length < 1) *at = '?';
        at += length < 1 ? 1 : length;
    }
    struct json_object *string = json_object_new_string(copy);
    free(copy);
    return string;
}

struct span json_written(struct json_object *value) {
    size_t length;
    const char *text = json_object_to_json_string_length(value, JSON_C_TO_STRING_NOSLASHESCAPE, &length);
    return text ? (struct span){text, length} : span_of("null");
}

/* json-c writes a number as the text that it was made with, whatever that is. */
struct json_object *json_frozen(struct json_object *value, size_t *length) {
    struct span text = json_written(value);
    *length = text.length;
    struct json_object *frozen = json_object_new_double_s(0, text.bytes);
    json_object_put(value);
    return frozen;
}
