/* Reading a request's JSON, with failures that name the member at fault. A member that is null counts as absent. */
#pragma once

#include "client/text/chat/chat.h"
#include "client/text/json/read.h"
#include "proto/support/json.h"

void failure_set(struct chat_failure *failure, enum kmoe_result result, const char *parameter);

/* All are false, for `return`. */
#define fail_with(failure, result, parameter, ...)                                                                     \
    (error_set(&(failure)->error, __VA_ARGS__), failure_set(failure, result, parameter), false)
#define refuse(failure, parameter, ...) fail_with(failure, KMOE_INVALID_ARGUMENT, parameter, __VA_ARGS__)
#define lack_memory(failure) fail_with(failure, KMOE_FAILED, "", "out of memory")

bool check_type(struct json_object *value, const char *path, enum json_type type, struct chat_failure *failure);

/* `*value` is NULL if the member is absent, which only the second refuses. */
bool member_get(struct json_object *object, const char *parent, const char *key, enum json_type type,
                struct json_object **value, struct chat_failure *failure);
bool member_need(struct json_object *object, const char *parent, const char *key, enum json_type type,
                 struct json_object **value, struct chat_failure *failure);

/* These leave `*value` alone if the member is absent. */
bool member_flag(struct json_object *object, const char *parent, const char *key, bool *value,
                 struct chat_failure *failure);
bool member_real(struct json_object *object, const char *key, double min, double max, float *value,
                 struct chat_failure *failure);
bool member_whole(struct json_object *object, const char *key, double min, double max, int64_t *value,
                  struct chat_failure *failure);

/* A new object with the same members, but for those that are null. The values are shared. */
struct json_object *json_shallow_copy(struct json_object *object);
