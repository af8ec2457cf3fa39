/* Reads the fields of parsed JSON, for the daemon and the clients. As in json-c, a member that is null is absent. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>

#include "proto/support/error.h"

/* NULL unless `object` is an object with that member. */
static inline struct json_object *json_member(const struct json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

static inline bool json_is_number(const struct json_object *value) {
    return json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
}

/* Lenient readers, for files: a member of another type counts as absent, and gives NULL or the fallback. */
struct json_object *json_typed(const struct json_object *object, const char *key, enum json_type type);
bool json_flag(const struct json_object *object, const char *key, bool fallback);
/* A string that holds a NUL gives the fallback too. */
const char *json_string_or(const struct json_object *object, const char *key, const char *fallback);

/* Where a value is in its document, as in "messages[2].content". A long one is cut short. */
struct json_path {
    char text[96];
};

/* `parent` is "" at the top. */
struct json_path json_path_member(const char *parent, const char *key);
struct json_path json_path_item(const char *parent, size_t index);

/* Strict checks, for requests. Each error begins with `path`. json_type_double stands for any number. */
bool json_check_type(const struct json_object *value, const char *path, enum json_type type, struct error *error);
bool json_check_number(const struct json_object *value, const char *path, double min, double max, bool whole,
                       struct error *error);
