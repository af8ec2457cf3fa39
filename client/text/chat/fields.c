/* Reading a request's JSON, with failures that name the member at fault. */
#include "client/text/chat/fields.h"

#include <stdio.h>

#include "client/text/chat/text.h"
#include "client/text/tokenizer.h"

struct json_object *chat_parse(struct span text, struct chat_failure *failure) {
    if (text.length >= 3 && !memcmp(text.bytes, "\xef\xbb\xbf", 3)) text = span_slice(text, 3, text.length);
    struct json_object *request;
    if (!json_read(text, &request, &failure->error))
        error_prefix(&failure->error, "the request is not valid JSON");
    else if (json_object_is_type(request, json_type_object))
        return request;
    else
        error_set(&failure->error, "the request must be a JSON object");
    failure_set(failure, KMOE_INVALID_ARGUMENT, "");
    json_object_put(request);
    return NULL;
}

/* A message may quote a user's text, and cut it in the middle of a character. */
void failure_set(struct chat_failure *failure, enum kmoe_result result, const char *parameter) {
    failure->result = result;
    snprintf(failure->parameter, sizeof failure->parameter, "%s", parameter);
    for (char *rest = failure->error.message; *(rest += utf8_valid_length(span_of(rest)));) *rest = '?';
}

/* Completes a failure whose message is set. It is false. */
static bool reject(struct chat_failure *failure, const char *path) {
    failure_set(failure, KMOE_INVALID_ARGUMENT, path);
    return false;
}

bool check_type(struct json_object *value, const char *path, enum json_type type, struct chat_failure *failure) {
    return json_check_type(value, path, type, &failure->error) || reject(failure, path);
}

bool member_get(struct json_object *object, const char *parent, const char *key, enum json_type type,
                struct json_object **value, struct chat_failure *failure) {
    *value = json_object_object_get(object, key);
    return !*value || check_type(*value, json_path_member(parent, key).text, type, failure);
}

bool member_need(struct json_object *object, const char *parent, const char *key, enum json_type type,
                 struct json_object **value, struct chat_failure *failure) {
    *value = json_member(object, key);
    return check_type(*value, json_path_member(parent, key).text, type, failure);
}

bool member_flag(struct json_object *object, const char *parent, const char *key, bool *value,
                 struct chat_failure *failure) {
    struct json_object *member;
    if (!member_get(object, parent, key, json_type_boolean, &member, failure)) return false;
    if (member) *value = json_object_get_boolean(member);
    return true;
}

bool member_real(struct json_object *object, const char *key, double min, double max, float *value,
                 struct chat_failure *failure) {
    struct json_object *member = json_member(object, key);
    if (member && !json_check_number(member, key, min, max, false, &failure->error)) return reject(failure, key);
    if (member) *value = (float)json_object_get_double(member);
    return true;
}

bool member_whole(struct json_object *object, const char *key, double min, double max, int64_t *value,
                  struct chat_failure *failure) {
    struct json_object *member = json_member(object, key);
    if (member && !json_check_number(member, key, min, max, true, &failure->error)) return reject(failure, key);
    if (member) *value = json_object_get_int64(member);
    return true;
}

struct json_object *json_shallow_copy(struct json_object *object) {
    struct json_object *copy = json_object_new_object();
    if (!copy || !object) return copy;
    size_t bytes = JSON_OBJECT_BYTES;
    json_object_object_foreach(object, key, value) {
        bytes += JSON_MEMBER_BYTES + strlen(key);
        if (value) json_object_object_add(copy, key, json_object_get(value));
    }
    if (memory_take(bytes)) return copy;
    json_object_put(copy);
    return NULL;
}
