/* JSON as a template's values. */
#include "client/text/jinja/value.h"
#include "client/text/json/read.h"
#include "client/text/tokenizer.h"

static char trust_mark, text_mark;

struct json_object *jinja_trusted_string(const char *text) {
    struct json_object *string = json_object_new_string(text);
    if (string) json_object_set_userdata(string, &trust_mark, NULL);
    return string;
}

struct json_object *jinja_text(void) {
    struct json_object *list = json_object_new_array_ext(1);
    if (list) json_object_set_userdata(list, &text_mark, NULL);
    return list;
}

bool jinja_is_text(struct json_object *value) {
    return json_object_is_type(value, json_type_array) && json_object_get_userdata(value) == &text_mark;
}

static struct value import_pieces(struct work *work, struct json_object *json) {
    const struct text *text = text_of(work, span_of(""), false);
    for (size_t i = 0; i < json_count(json); i++)
        text = text_join(work, text, value_plain_text(work, value_from_json(work, json_object_array_get_idx(json, i))));
    return string_value(text);
}

static struct value import_text(struct work *work, struct span text, bool trusted) {
    if (utf8_valid_length(text) < text.length) work_fail(work, "a string for the template is not UTF-8");
    return string_value(text_of(work, text, trusted));
}

static struct value import_members(struct work *work, struct json_object *json) {
    bool object = json_object_is_type(json, json_type_object);
    struct value result = list_value(work, object ? VALUE_DICT : VALUE_LIST);
    work_enter(work);
    if (object) {
        json_object_object_foreach(json, key, member) {
            list_add(work, result.list, import_text(work, span_of(key), false));
            list_add(work, result.list, value_from_json(work, member));
        }
    }
    for (size_t i = 0; i < json_count(json); i++)
        list_add(work, result.list, value_from_json(work, json_object_array_get_idx(json, i)));
    work_leave(work);
    return result;
}

struct value value_from_json(struct work *work, struct json_object *json) {
    switch (json_object_get_type(json)) {
    case json_type_null:
        return NONE;
    case json_type_boolean:
        return boolean_value(json_object_get_boolean(json));
    case json_type_double:
        return real_value(json_object_get_double(json));
    case json_type_int:
        return integer_value(json_object_get_int64(json) < 0 ? (whole)json_object_get_int64(json)
                                                             : (whole)json_object_get_uint64(json));
    case json_type_string:
        return import_text(work, json_text(json), json_object_get_userdata(json) == &trust_mark);
    default:
        return (jinja_is_text(json) ? import_pieces : import_members)(work, json);
    }
}
