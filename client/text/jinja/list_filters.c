/* Filters that go through a list's items. */
#include "client/text/jinja/runtime.h"

/* Follows a path such as "function.name" or "0". */
static struct value follow_or(struct work *work, struct value item, struct value path, struct value fallback) {
    if (!is_given(path)) return item;
    if (path.kind != VALUE_STRING ||
        (!memchr(path.text->bytes, '.', path.text->length) && path.text->length && *path.text->bytes > '9'))
        return get_item(work, item, path);
    struct list parts = *string_method(work, "split", path, literal_value(work, "."), ABSENT).list;
    for (size_t i = 0; i < parts.count; i++) {
        struct value part = parts.items[i];
        if (value_true(string_method(work, "isdigit", part, ABSENT, ABSENT)))
            part = filter_run(work, literal_value(work, "int").text, part, (struct arguments){0});
        item = get_item(work, item, part);
        if (item.kind == VALUE_UNDEFINED && is_given(fallback)) item = fallback;
    }
    return item;
}

static struct value follow(struct work *work, struct value item, struct value path) {
    return follow_or(work, item, path, ABSENT);
}

static struct value key_of(struct work *work, struct value item, struct value path, struct value case_sensitive) {
    struct value key = follow(work, item, path);
    if (key.kind != VALUE_STRING || value_true(case_sensitive)) return key;
    return string_method(work, "lower", key, ABSENT, ABSENT);
}

static struct value copy_of(struct work *work, struct value source, enum value_kind kind) {
    struct list items = value_items(work, source);
    struct value copy = list_value(work, kind);
    for (size_t i = 0; i < items.count; i++) list_add(work, copy.list, items.items[i]);
    return copy;
}

static struct value to_list(const struct builtin_call *call) {
    return copy_of(call->work, call->self, VALUE_LIST);
}

static struct value first(const struct builtin_call *call) {
    if (call->self.kind == VALUE_STRING) return get_item(call->work, call->self, integer_value(0));
    struct list items = value_items(call->work, call->self);
    if (!items.count) return undefined_value(NULL);
    if (call->self.kind == VALUE_GENERATOR)
        *call->self.list = (struct list){items.items + 1, items.count - 1, items.count - 1};
    return items.items[0];
}

static struct value last(const struct builtin_call *call) {
    if (call->self.kind == VALUE_STRING) return get_item(call->work, call->self, integer_value(-1));
    struct list items = value_items(call->work, call->self);
    return items.count ? items.items[items.count - 1] : undefined_value(NULL);
}

static struct value reverse(const struct builtin_call *call) {
    struct value source = call->self.kind == VALUE_STRING ? call->self : to_list(call);
    struct value result = get_slice(call->work, source, (struct value[]){NONE, NONE, integer_value(-1)});
    if (result.kind == VALUE_LIST && call->self.kind != VALUE_GENERATOR) result.kind = VALUE_GENERATOR;
    return result;
}

static struct value pairs_of(const struct builtin_call *call) {
    if (call->self.kind == VALUE_DICT) return dict_pairs(call->work, call->self.list);
    need_defined(call->work, call->self);
    work_fail(call->work, "%s needs a dict, and has %s", call->builtin->name, value_type(call->self));
}

static struct value items_of(const struct builtin_call *call) {
    struct value pairs = call->self.kind == VALUE_UNDEFINED ? list_value(call->work, VALUE_LIST) : pairs_of(call);
    pairs.kind = VALUE_GENERATOR;
    return pairs;
}

static struct value join(const struct builtin_call *call) {
    struct list items = value_items(call->work, call->self);
    struct text_builder *out = builder_create(call->work);
    for (size_t i = 0; i < items.count; i++) {
        if (i) put_value(call->work, out, call->at[0]);
        put_value(call->work, out, follow(call->work, items.items[i], call->at[1]));
    }
    return built_value(call->work, out);
}

static struct value sum(const struct builtin_call *call) {
    struct list items = value_items(call->work, call->self);
    struct value total = call->at[1].kind ? call->at[1] : integer_value(0);
    for (size_t i = 0; i < items.count; i++)
        total = operate(call->work, OPERATOR_ADD, total, follow(call->work, items.items[i], call->at[0]));
    return total;
}

/* The variant is the sign of the order that wins. */
static struct value extreme(const struct builtin_call *call) {
    struct list items = value_items(call->work, call->self);
    struct value best = undefined_value(NULL), best_key = best;
    for (size_t i = 0; i < items.count; i++) {
        struct value key = key_of(call->work, items.items[i], call->at[1], call->at[0]);
        if (i && value_compare(call->work, key, best_key) * call->builtin->variant <= 0) continue;
        best = items.items[i];
        best_key = key;
    }
    return best;
}

static struct value unique(const struct builtin_call *call) {
    struct list items = value_items(call->work, call->self), seen = {0};
    struct value result = list_value(call->work, VALUE_GENERATOR);
    for (size_t i = 0; i < items.count; i++) {
        struct value key = key_of(call->work, items.items[i], call->at[1], call->at[0]);
        if (dict_find(call->work, &seen, key)) continue;
        dict_set(call->work, &seen, key, NONE);
        list_add(call->work, result.list, items.items[i]);
    }
    return result;
}

/* Sorts in place, by paths with commas between them, and returns the keys. */
static struct value *sort_by(struct work *work, struct list *list, struct value by, struct value case_sensitive,
                             bool reversed) {
    struct list paths = by.kind == VALUE_STRING
                            ? *string_method(work, "split", by, literal_value(work, ","), ABSENT).list
                            : (struct list){&by, 1, 1};
    struct value *keys = work_allocate(work, list->count + 1, sizeof *keys);
    for (size_t i = 0; i < list->count; i++) {
        keys[i] = list_value(work, VALUE_LIST);
        for (size_t j = 0; j < paths.count; j++)
            list_add(work, keys[i].list, key_of(work, list->items[i], paths.items[j], case_sensitive));
    }
    values_sort(work, list->items, keys, list->count, reversed);
    return keys;
}

static struct value sort(const struct builtin_call *call) {
    struct value result = to_list(call);
    sort_by(call->work, result.list, call->at[2], call->at[1], value_true(call->at[0]));
    return result;
}

static struct value sort_dict(const struct builtin_call *call) {
    struct value pairs = pairs_of(call);
    bool by_value = value_equal(call->work, call->at[1], literal_value(call->work, "value"));
    sort_by(call->work, pairs.list, integer_value(by_value), call->at[0], value_true(call->at[2]));
    return pairs;
}

static struct value group_by(const struct builtin_call *call) {
    struct work *work = call->work;
    struct value sorted = to_list(call), groups = list_value(work, VALUE_LIST), members = NONE;
    const struct value *keys = sort_by(work, sorted.list, call->at[0], call->at[1], false);
    for (size_t i = 0; i < sorted.list->count; i++) {
        struct value item = sorted.list->items[i];
        if (!i || !value_equal(work, keys[i], keys[i - 1])) {
            members = list_value(work, VALUE_LIST);
            list_add(work, groups.list, pair_value(work, follow(work, item, call->at[0]), members));
        }
        list_add(work, members.list, item);
    }
    return groups;
}

static struct value batch(const struct builtin_call *call) {
    struct work *work = call->work;
    struct list items = value_items(work, call->self);
    int64_t size = need_count(work, call->at[0], "the size");
    if (size < 1) work_fail(work, "a batch's size must be at least 1");
    struct value rows = list_value(work, VALUE_GENERATOR), row = NONE;
    for (size_t i = 0; i < items.count || (is_given(call->at[1]) && i % (size_t)size); i++) {
        if (i % (size_t)size == 0 || row.kind == VALUE_NONE)
            list_add(work, rows.list, row = list_value(work, VALUE_LIST));
        list_add(work, row.list, i < items.count ? items.items[i] : call->at[1]);
    }
    return rows;
}

/* The arguments from the `skipped`th on. */
static struct arguments later_arguments(const struct builtin_call *call, size_t skipped) {
    size_t count = call->given.positional.count - skipped;
    return (struct arguments){{call->given.positional.items + skipped, count, count}, call->given.named};
}

/* As in Jinja, what is false has no items, None too. */
static struct list true_items(const struct builtin_call *call) {
    return value_true(call->self) ? value_items(call->work, call->self) : (struct list){0};
}

static struct value map(const struct builtin_call *call) {
    struct work *work = call->work;
    const struct list *positional = &call->given.positional;
    const struct value *path = dict_find(work, &call->given.named, literal_value(work, "attribute")),
                       *fallback = dict_find(work, &call->given.named, literal_value(work, "default"));
    if (!positional->count && !path) work_fail(work, "map needs a filter's name, or an attribute");
    struct list items = true_items(call);
    struct value result = list_value(work, VALUE_GENERATOR);
    for (size_t i = 0; i < items.count; i++) {
        struct value item = positional->count
                                ? filter_run(work, need_text(work, positional->items[0], "a filter's name"),
                                             items.items[i], later_arguments(call, 1))
                                : follow_or(work, items.items[i], *path, fallback ? *fallback : ABSENT);
        bool lacking = !positional->count && item.kind == VALUE_UNDEFINED && fallback && is_given(*fallback);
        list_add(work, result.list, lacking ? *fallback : item);
    }
    return result;
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static struct value choose(const struct builtin_call *call) {
    struct work *work = call->work;
    const struct list *positional = &call->given.positional;
    size_t test = call->builtin->variant & BY_ATTRIBUTE ? 1 : 0;
    if (positional->count < test) work_fail(work, "%s needs an attribute", call->builtin->name);
    struct list items = true_items(call);
    struct value result = list_value(work, VALUE_GENERATOR);
    for (size_t i = 0; i < items.count; i++) {
        struct value tested = test ? follow(work, items.items[i], positional->items[0]) : items.items[i];
        bool passes = positional->count == test
                          ? value_true(tested)
                          : test_run(work, need_text(work, positional->items[test], "a test's name"), tested,
                                     later_arguments(call, test + 1));
        work_spend(work, 1);
        if (passes != (call->builtin->variant & REJECTS)) list_add(work, result.list, items.items[i]);
    }
    return result;
}

const struct builtin list_filters[] = {
    {"list", to_list, NULL, 0},
    {"items", items_of, NULL, 0},
    {"first", first, NULL, 0},
    {"last", last, NULL, 0},
    {"reverse", reverse, NULL, 0},
    {"join", join, "[d attribute]", 0},
    {"sum", sum, "[attribute start]", 0},
    {"min", extreme, "[case_sensitive attribute]", -1},
    {"max", extreme, "[case_sensitive attribute]", 1},
    {"unique", unique, "[case_sensitive attribute]", 0},
    {"sort", sort, "[reverse case_sensitive attribute]", 0},
    {"dictsort", sort_dict, "[case_sensitive by reverse]", 0},
    {"groupby", group_by, "attribute [case_sensitive]", 0},
    {"batch", batch, "linecount [fill_with]", 0},
    {"map", map, "*", 0},
    {"select", choose, "*", 0},
    {"reject", choose, "*", REJECTS},
    {"selectattr", choose, "*", BY_ATTRIBUTE},
    {"rejectattr", choose, "*", BY_ATTRIBUTE | REJECTS},
    {0},
};
