/* Reading a request's JSON, with failures that name the member at fault. */
#include "client/text/chat/fields.h"

#include <math.h>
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

struct field_path place_of_item(const char *parent, size_t index) {
    struct field_path place;
    snprintf(place.text, sizeof place.text, "%s[%zu]", parent, index);
    return place;
}

struct field_path place_of_member(const char *parent, const char *key) {
    struct field_path place;
    snprintf(place.text, sizeof place.text, "%s%s%s", parent, *parent ? "." : "", key);
    return place;
}

/* A message may quote a user's text, and cut it in the middle of a character. */
void failure_set(struct chat_failure *failure, enum kmoe_result result, const char *parameter) {
    failure->result = result;
    snprintf(failure->parameter, sizeof failure->parameter, "%s", parameter);
    for (char *rest = failure->error.message; *(rest += utf8_valid_length(span_of(rest)));) *rest = '?';
}

static const char *type_name(enum json_type type) {
    static const char *const names[] = {
        [json_type_null] = "null",      [json_type_boolean] = "true or false", [json_type_double] = "a number",
        [json_type_int] = "a number",   [json_type_object] = "an object",      [json_type_array] = "a list",
        [json_type_string] = "a string"};
    return names[type];
}

bool check_type(struct json_object *value, const char *place, enum json_type type, struct chat_failure *failure) {
    enum json_type given = json_object_get_type(value);
    return given == type || (type == json_type_double && given == json_type_int) ||
           refuse(failure, place, "%s must be %s, and is %s", place, type_name(type), type_name(given));
}

bool field_get(struct json_object *object, const char *parent, const char *key, enum json_type type,
               struct json_object **value, struct chat_failure *failure) {
    *value = json_object_object_get(object, key);
    return !*value || check_type(*value, place_of_member(parent, key).text, type, failure);
}

bool field_need(struct json_object *object, const char *parent, const char *key, enum json_type type,
                struct json_object **value, struct chat_failure *failure) {
    if (!field_get(object, parent, key, type, value, failure)) return false;
    struct field_path place = place_of_member(parent, key);
    return *value || refuse(failure, place.text, "%s is missing; it must be %s", place.text, type_name(type));
}

bool field_flag(struct json_object *object, const char *parent, const char *key, bool *value,
                struct chat_failure *failure) {
    struct json_object *member;
    if (!field_get(object, parent, key, json_type_boolean, &member, failure)) return false;
    if (member) *value = json_object_get_boolean(member);
    return true;
}

static bool get_number(struct json_object *object, const char *key, double least, double most,
                       struct json_object **member, struct chat_failure *failure) {
    if (!field_get(object, "", key, json_type_double, member, failure)) return false;
    double number = json_object_get_double(*member);
    return !*member || (number >= least && number <= most) ||
           refuse(failure, key, "%s is %.10g, and must be from %.10g to %.10g", key, number, least, most);
}

bool field_real(struct json_object *object, const char *key, double least, double most, float *value,
                struct chat_failure *failure) {
    struct json_object *member;
    if (!get_number(object, key, least, most, &member, failure)) return false;
    if (member) *value = (float)json_object_get_double(member);
    return true;
}

bool field_whole(struct json_object *object, const char *key, double least, double most, int64_t *value,
                 struct chat_failure *failure) {
    struct json_object *member;
    if (!get_number(object, key, least, most, &member, failure)) return false;
    double number = json_object_get_double(member);
    if (number != floor(number)) return refuse(failure, key, "%s is %.10g, and must be a whole number", key, number);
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
