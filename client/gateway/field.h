/* A value in a request's body, with the path by which an error names it. */
#pragma once

#include "client/gateway/fault.h"

struct json_field {
    struct json_object *value;           /* borrowed; NULL if it is absent or null */
    char path[sizeof(struct json_path)]; /* as in "messages[2].content" */
};

struct json_field field_member(const struct json_field *object, const char *name);
struct json_field field_item(const struct json_field *array, size_t index);

/* A fault with status 400, whose message is the path, a space and the rest. All are false. */
void field_blame(const struct json_field *field, struct fault *fault, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
#define refuse_invalid(field, fault, ...) (field_blame(field, fault, "invalid_value", __VA_ARGS__), false)
#define refuse_unsupported(field, fault, ...) (field_blame(field, fault, "unsupported_value", __VA_ARGS__), false)

bool field_require(const struct json_field *field, enum json_type type, struct fault *fault);
/* Likewise, but it may be absent. */
bool field_allow(const struct json_field *field, enum json_type type, struct fault *fault);

/* These read a member of `object`. The first two leave `*value` alone if it is absent. */
bool field_flag(const struct json_field *object, const char *name, bool *value, struct fault *fault);
bool field_whole(const struct json_field *object, const char *name, int min, int max, int *value, struct fault *fault);
bool field_string(const struct json_field *object, const char *name, struct json_object **value, struct fault *fault);

/* A member that would change the result, and that nothing here implements. A table ends with a NULL name. */
struct unsupported {
    const char *name, *remedy;
    double neutral; /* the number that changes nothing; nor do false, "", [] and {} */
};

bool field_refuse_members(const struct json_field *object, const struct unsupported *table, struct fault *fault);
