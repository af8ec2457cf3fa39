/* A template's values, which behave as Python's do. */
#include "client/text/jinja/value.h"

struct value list_value(struct work *work, enum value_kind kind) {
    return (struct value){.kind = kind, .list = work_allocate(work, 1, sizeof(struct list))};
}

struct value pair_value(struct work *work, struct value first, struct value second) {
    struct value pair = list_value(work, VALUE_TUPLE);
    list_add(work, pair.list, first);
    list_add(work, pair.list, second);
    return pair;
}

void list_add(struct work *work, struct list *list, struct value item) {
    work_spend(work, 1);
    if (list->count >= list->room) {
        list->room = 2 * list->count + 2;
        struct value *items = work_allocate(work, list->room, sizeof *items);
        if (list->count) memcpy(items, list->items, list->count * sizeof *items);
        list->items = items;
    }
    list->items[list->count++] = item;
}

struct value *dict_find(struct work *work, const struct list *dict, struct value key) {
    work_spend(work, dict->count / 16);
    for (size_t i = 0; i < dict->count; i += 2) {
        const struct value *other = &dict->items[i];
        if (key.kind == VALUE_STRING && other->kind == VALUE_STRING && key.text->length < 64
                ? text_equals(other->text, text_bytes(key.text))
                : value_equal(work, *other, key))
            return &dict->items[i + 1];
    }
    return NULL;
}

void dict_set(struct work *work, struct list *dict, struct value key, struct value value) {
    struct value *place = dict_find(work, dict, key);
    if (place) {
        *place = value;
        return;
    }
    list_add(work, dict, key);
    list_add(work, dict, value);
}

struct value dict_pairs(struct work *work, const struct list *dict) {
    struct value pairs = list_value(work, VALUE_LIST);
    for (size_t i = 0; i < dict->count; i += 2)
        list_add(work, pairs.list, pair_value(work, dict->items[i], dict->items[i + 1]));
    return pairs;
}

const char *value_type(struct value value) {
    static const char *const names[] = {"nothing", "Undefined", "None", "bool",      "int",  "float", "str",     "list",
                                        "tuple",   "generator", "dict", "namespace", "loop", "macro", "function"};
    return names[value.kind];
}

bool value_true(struct value value) {
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
        return value.integer;
    case VALUE_REAL:
        return value.real != 0;
    case VALUE_STRING:
        return value.text->length;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT:
        return value.list->count;
    default:
        return true;
    }
}

static bool same_members(struct work *work, struct value left, struct value right) {
    bool same = left.list->count == right.list->count, dict = left.kind == VALUE_DICT;
    work_enter(work);
    for (size_t i = dict; same && i < left.list->count; i += 1 + dict) {
        const struct value *other = dict ? dict_find(work, right.list, left.list->items[i - 1]) : &right.list->items[i];
        same = other && value_equal(work, left.list->items[i], *other);
    }
    work_leave(work);
    return same;
}

bool value_equal(struct work *work, struct value left, struct value right) {
    work_spend(work, 1);
    if (is_whole(left) && is_whole(right)) return left.integer == right.integer;
    if (is_number(left) && is_number(right)) return real_of(left) == real_of(right);
    if (left.kind != right.kind) return false;
    if (left.kind <= VALUE_NONE) return true;
    if (left.kind == VALUE_STRING) {
        if (left.text->length == right.text->length) work_spend(work, left.text->length / 256);
        return text_equals(left.text, text_bytes(right.text));
    }
    bool has_members = left.kind == VALUE_LIST || left.kind == VALUE_TUPLE || left.kind == VALUE_DICT;
    return left.list == right.list || (has_members && same_members(work, left, right));
}

#define ORDER(left, right) (((left) > (right)) - ((left) < (right)))

int value_compare(struct work *work, struct value left, struct value right) {
    need_defined(work, left);
    need_defined(work, right);
    work_spend(work, 1);
    if (is_whole(left) && is_whole(right)) return ORDER(left.integer, right.integer);
    if (is_number(left) && is_number(right)) return ORDER(real_of(left), real_of(right));
    if (left.kind == VALUE_STRING && right.kind == VALUE_STRING) {
        size_t common = left.text->length < right.text->length ? left.text->length : right.text->length;
        work_spend(work, common / 256);
        int order = memcmp(left.text->bytes, right.text->bytes, common);
        return order ? order : ORDER(left.text->length, right.text->length);
    }
    if (left.kind != right.kind || !is_listed(left))
        work_fail(work, "%s and %s have no order", value_type(left), value_type(right));
    for (size_t i = 0; i < left.list->count && i < right.list->count; i++) {
        if (value_equal(work, left.list->items[i], right.list->items[i])) continue;
        work_enter(work);
        int order = value_compare(work, left.list->items[i], right.list->items[i]);
        work_leave(work);
        return order;
    }
    return ORDER(left.list->count, right.list->count);
}

/* Templates refuse a message that quotes a control token, and drop all of one up to a </think>, which is right only if
 * the message starts with its reasoning. */
static bool is_quoted_mark(struct work *work, const struct text *text, const struct text *word) {
    if (text_equals(word, span_of("</think>")))
        return text_find(work, text, literal_value(work, "<think>").text, 0) > 2;
    return word->length > 2 && !memcmp(word->bytes, "<|", 2);
}

static bool text_contains(struct work *work, const struct text *text, const struct text *word) {
    bool needs_trust = work->lenient && is_quoted_mark(work, text, word);
    size_t at = text_find(work, text, word, 0);
    while (needs_trust && at != SIZE_MAX && !(text->trust ? text->trust[at] : text->trusted))
        at = text_find(work, text, word, at + 1);
    return at != SIZE_MAX;
}

bool value_contains(struct work *work, struct value container, struct value item) {
    if (container.kind == VALUE_STRING)
        return text_contains(work, container.text, need_text(work, item, "what is looked for in a string"));
    if (container.kind == VALUE_DICT) return dict_find(work, container.list, item);
    struct list items = value_items(work, container);
    for (size_t i = 0; i < items.count; i++) {
        if (!value_equal(work, items.items[i], item)) continue;
        size_t rest = items.count - i - 1;
        if (container.kind == VALUE_GENERATOR) *container.list = (struct list){items.items + i + 1, rest, rest};
        return true;
    }
    return false;
}

size_t value_length(struct work *work, struct value value) {
    if (value.kind == VALUE_STRING) return text_characters(work, value.text, value.text->length);
    if (value.kind == VALUE_DICT) return value.list->count / 2;
    if (is_listed(value)) return value.list->count;
    if (value.kind != VALUE_UNDEFINED) work_fail(work, "%s has no length", value_type(value));
    return 0;
}

struct list value_items(struct work *work, struct value value) {
    struct list items = {0};
    if (is_listed(value)) {
        items = *value.list;
        if (value.kind == VALUE_GENERATOR) *value.list = (struct list){0};
    } else if (value.kind == VALUE_DICT) {
        for (size_t i = 0; i < value.list->count; i += 2) list_add(work, &items, value.list->items[i]);
    } else if (value.kind == VALUE_STRING) {
        for (size_t at = 0, end; at < value.text->length; at = end) {
            end = at + character_length(value.text->bytes[at]);
            list_add(work, &items, string_value(text_slice(work, value.text, at, end)));
        }
    } else if (value.kind != VALUE_UNDEFINED) {
        work_fail(work, "%s has no items to go through", value_type(value));
    }
    return items;
}

void need_defined(struct work *work, struct value value) {
    if (value.kind != VALUE_UNDEFINED) return;
    if (value.text) work_fail(work, "\"%.*s\" is undefined", QUOTED(value.text));
    work_fail(work, "a value is undefined");
}

const struct text *need_text(struct work *work, struct value value, const char *what) {
    need_defined(work, value);
    if (value.kind != VALUE_STRING) work_fail(work, "%s must be str, and is %s", what, value_type(value));
    return value.text;
}

int64_t need_count(struct work *work, struct value value, const char *what) {
    const whole max = (whole)1 << 61;
    need_defined(work, value);
    if (!is_whole(value)) work_fail(work, "%s must be int, and is %s", what, value_type(value));
    return (int64_t)(value.integer > max ? max : value.integer < -max ? -max : value.integer);
}

/* A merge sort, since a comparison may fail and jump out, which qsort does not allow for. */
void values_sort(struct work *work, struct value *items, struct value *keys, size_t count, bool reverse) {
    struct value *merged = work_allocate(work, 2 * count + 1, sizeof *merged);
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t start = 0, to = 0; start < count; start += 2 * width) {
            size_t middle = start + width < count ? start + width : count,
                   end = middle + width < count ? middle + width : count;
            for (size_t left = start, right = middle; to < end; to++) {
                bool takes_right = left == middle || (right < end && value_compare(work, keys[reverse ? left : right],
                                                                                   keys[reverse ? right : left]) < 0);
                size_t from = takes_right ? right++ : left++;
                merged[to] = items[from];
                merged[count + to] = keys[from];
            }
        }
        memcpy(items, merged, count * sizeof *items);
        memcpy(keys, merged + count, count * sizeof *keys);
    }
}
