/* Attributes, items and slices. */
#include "client/text/jinja/runtime.h"

static const struct builtin *find_method(struct value subject, const struct text *name) {
    const struct builtin *method;
    switch (subject.kind) {
    case VALUE_STRING:
        return (method = builtin_find(string_methods, name)) ? method : builtin_find(letter_methods, name);
    case VALUE_LIST:
    case VALUE_TUPLE:
        return builtin_find(sequence_methods, name);
    case VALUE_DICT:
        return builtin_find(dict_methods, name);
    case VALUE_LOOP:
        return builtin_find(loop_methods, name);
    default:
        return NULL;
    }
}

static struct value bound(struct work *work, const struct builtin *method, struct value subject) {
    return (struct value){.kind = VALUE_FUNCTION, .function = NEW(work, struct function, method, subject)};
}

static struct value loop_attribute(struct work *work, struct loop *loop, const struct text *name) {
#define IS(word) text_equals(name, span_of(word))
    size_t index = loop->index;
    if (IS("index0") || IS("index")) return integer_value(index + IS("index"));
    if (IS("first")) return boolean_value(!index);
    if (IS("last")) return boolean_value(!loop_has(work, loop, index + 1));
    if (IS("depth0") || IS("depth")) return integer_value(loop->depth + IS("depth"));
    if (IS("previtem") && index) return loop->kept.items[index - 1];
    if (IS("nextitem") && loop_has(work, loop, index + 1)) return loop->kept.items[index + 1];
    if (!IS("length") && !IS("revindex") && !IS("revindex0")) return undefined_value(name);
    loop_has(work, loop, SIZE_MAX);
    return integer_value(loop->kept.count - (IS("length") ? 0 : index + IS("revindex0")));
#undef IS
}

/* A method comes before a key of the same name. */
struct value get_attribute(struct work *work, struct value subject, const struct text *name, bool to_call) {
    need_defined(work, subject);
    const struct builtin *method = find_method(subject, name);
    if (method) return bound(work, method, subject);
    if (subject.kind == VALUE_LIST || subject.kind == VALUE_DICT)
        method = builtin_find(subject.kind == VALUE_LIST ? list_changes : dict_changes, name);
    if (method) return to_call ? bound(work, method, subject) : undefined_value(name);
    if (subject.kind == VALUE_LOOP) return loop_attribute(work, subject.loop, name);
    bool keyed = subject.kind == VALUE_DICT || subject.kind == VALUE_NAMESPACE;
    const struct value *found = keyed ? dict_find(work, subject.list, string_value(name)) : NULL;
    return found ? *found : undefined_value(name);
}

/* A key comes before a method of the same name. */
struct value get_item(struct work *work, struct value subject, struct value key) {
    need_defined(work, subject);
    const struct value *found = subject.kind == VALUE_DICT ? dict_find(work, subject.list, key) : NULL;
    if (found) return *found;
    if (key.kind == VALUE_STRING) return get_attribute(work, subject, key.text, false);
    if (!is_whole(key) || (subject.kind != VALUE_STRING && subject.kind != VALUE_LIST && subject.kind != VALUE_TUPLE))
        return undefined_value(NULL);
    int64_t index = need_count(work, key, "an index");
    if (index < 0) index += (int64_t)value_length(work, subject);
    if (index < 0) return undefined_value(NULL);
    if (subject.kind != VALUE_STRING)
        return (size_t)index < subject.list->count ? subject.list->items[index] : undefined_value(NULL);
    size_t at = text_offset(work, subject.text, (size_t)index);
    if (at == subject.text->length) return undefined_value(NULL);
    return string_value(text_slice(work, subject.text, at, at + character_length(subject.text->bytes[at])));
}

static int64_t slice_bound(struct work *work, struct value given, int64_t length, bool backwards, bool is_end) {
    int64_t min = -backwards, max = length - backwards;
    if (!is_given(given)) return is_end == backwards ? min : max;
    int64_t index = need_count(work, given, "a slice's bound");
    if (index < 0) index += length;
    return index < min ? min : index > max ? max : index;
}

struct value get_slice(struct work *work, struct value subject, const struct value bounds[3]) {
    need_defined(work, subject);
    if (subject.kind != VALUE_STRING && !is_listed(subject))
        work_fail(work, "%s cannot be sliced", value_type(subject));
    int64_t length = (int64_t)value_length(work, subject);
    int64_t step = is_given(bounds[2]) ? need_count(work, bounds[2], "a slice's step") : 1;
    if (!step) work_fail(work, "a slice's step cannot be zero");
    int64_t at = slice_bound(work, bounds[0], length, step < 0, false),
            end = slice_bound(work, bounds[1], length, step < 0, true);
    if (subject.kind == VALUE_STRING && step == 1)
        return string_value(text_slice(work, subject.text, text_offset(work, subject.text, (size_t)at),
                                       text_offset(work, subject.text, (size_t)(end > at ? end : at))));
    struct list items = value_items(work, subject);
    struct value result = list_value(work, subject.kind == VALUE_TUPLE ? VALUE_TUPLE : VALUE_LIST);
    for (; step < 0 ? at > end : at < end; at += step) list_add(work, result.list, items.items[at]);
    return subject.kind == VALUE_STRING ? string_method(work, "join", literal_value(work, ""), result, ABSENT) : result;
}
