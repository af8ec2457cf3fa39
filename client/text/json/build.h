/* Short ways to build JSON. Each container takes over the values that it is given, and NULL is JSON's null. */
#pragma once

#include "client/text/json/read.h"
#include "proto/support/json.h"

#define NOTHING ((struct json_object *)NULL)

/* OBJECT("name", value, ...), and the same for an object that exists. Both return the object. */
#define OBJECT(...) json_extend(json_object_new_object(), __VA_ARGS__, (const char *)NULL)
#define EXTEND(object, ...) json_extend(object, __VA_ARGS__, (const char *)NULL)
struct json_object *json_extend(struct json_object *object, ...);

/* Returns the array. */
struct json_object *json_push(struct json_object *array, struct json_object *value);
#define EMPTY_LIST json_object_new_array_ext(1)
#define LIST_OF(value) json_push(EMPTY_LIST, value)

#define WHOLE(number) json_object_new_int64((int64_t)(number))
#define TRUTH(truth) json_object_new_boolean(truth)
#define SHARED(value) json_object_get(value)

/* A string, with "?" for each byte that is not UTF-8, as in a path or in a message that was cut short. */
struct json_object *json_string(const char *text);

/* A string of valid UTF-8. */
struct json_object *json_span(struct span text);

/* A value that is written as `value` is, and takes a twentieth of the memory. It cannot be read. `*length` is its
 * text's. */
struct json_object *json_frozen(struct json_object *value, size_t *length);

/* The value on one line, which lasts as long as the value does. */
struct span json_written(struct json_object *value);

static inline bool json_says(struct json_object *string, const char *word) {
    struct span text = json_text(string);
    return text.length == strlen(word) && !memcmp(text.bytes, word, text.length);
}

/* Of an array of bytes. */
static inline struct span span_of_array(const struct array *bytes) {
    return bytes->count ? (struct span){bytes->items, bytes->count} : span_of("");
}
