/* The methods of lists, dicts and loops, and the global functions. */
#include <time.h>

#include "client/text/jinja/runtime.h"
#include "client/text/tokenizer.h"

enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */

static struct value count_items(const struct builtin_call *call) {
    size_t count = 0;
    for (size_t i = 0; i < call->self.list->count; i++)
        count += value_equal(call->work, call->self.list->items[i], call->at[0]);
    return integer_value(count);
}

static struct value index_of(const struct builtin_call *call) {
    for (size_t i = 0; i < call->self.list->count; i++)
        if (value_equal(call->work, call->self.list->items[i], call->at[0])) return integer_value(i);
    work_fail(call->work, "the value is not in the list");
}

static struct value copy(const struct builtin_call *call) {
    struct value result = list_value(call->work, call->self.kind);
    for (size_t i = 0; i < call->self.list->count; i++) list_add(call->work, result.list, call->self.list->items[i]);
    return result;
}

const struct builtin sequence_methods[] = {
    {"count", count_items, "value", 0}, {"index", index_of, "value", 0}, {"copy", copy, NULL, 0}, {0}};

static struct value append(const struct builtin_call *call) {
    list_add(call->work, call->self.list, call->at[0]);
    return NONE;
}

static struct value extend(const struct builtin_call *call) {
    struct list more = value_items(call->work, call->at[0]);
    for (size_t i = 0; i < more.count; i++) list_add(call->work, call->self.list, more.items[i]);
    return NONE;
}

static void remove_items(struct work *work, struct list *list, struct value *first, size_t count) {
    size_t after = (size_t)(list->items + list->count - first) - count;
    work_spend(work, after / 8);
    memmove(first, first + count, after * sizeof *first);
    list->count -= count;
}

static struct value pop_item(const struct builtin_call *call) {
    struct list *list = call->self.list;
    int64_t index = call->at[0].kind ? need_count(call->work, call->at[0], "the index") : -1;
    if (index < 0) index += (int64_t)list->count;
    if (index < 0 || (size_t)index >= list->count) work_fail(call->work, "pop is past the end of the list");
    struct value item = list->items[index];
    remove_items(call->work, list, list->items + index, 1);
    return item;
}

const struct builtin list_changes[] = {
    {"append", append, "item", 0}, {"extend", extend, "items", 0}, {"pop", pop_item, "[index]", 0}, {0}};

static struct value get(const struct builtin_call *call) {
    const struct value *found = dict_find(call->work, call->self.list, call->at[0]);
    return found ? *found : call->at[1].kind ? call->at[1] : NONE;
}

static struct value items(const struct builtin_call *call) {
    return dict_pairs(call->work, call->self.list);
}

static struct value keys_or_values(const struct builtin_call *call) {
    struct value result = list_value(call->work, VALUE_LIST);
    for (size_t i = (size_t)call->builtin->variant; i < call->self.list->count; i += 2)
        list_add(call->work, result.list, call->self.list->items[i]);
    return result;
}

const struct builtin dict_methods[] = {
    {"get", get, "key [default]", 0},    {"items", items, NULL, 0}, {"keys", keys_or_values, NULL, 0},
    {"values", keys_or_values, NULL, 1}, {"copy", copy, NULL, 0},   {0},
};

/* Takes what Python's dict() does: dicts or lists of pairs, and names. */
static void merge_into(const struct builtin_call *call, struct list *dict) {
    struct work *work = call->work;
    for (size_t i = 0; i < call->given.positional.count; i++) {
        struct value source = call->given.positional.items[i];
        struct list pairs = value_items(work, source.kind == VALUE_DICT ? dict_pairs(work, source.list) : source);
        for (size_t j = 0; j < pairs.count; j++) {
            struct list pair = value_items(work, pairs.items[j]);
            if (pair.count != 2) work_fail(work, "%s takes pairs, and has %zu values", call->builtin->name, pair.count);
            dict_set(work, dict, pair.items[0], pair.items[1]);
        }
    }
    const struct list *named = &call->given.named;
    for (size_t i = 0; i < named->count; i += 2) dict_set(work, dict, named->items[i], named->items[i + 1]);
}

static struct value update(const struct builtin_call *call) {
    merge_into(call, call->self.list);
    return NONE;
}

static struct value pop_key(const struct builtin_call *call) {
    struct value *found = dict_find(call->work, call->self.list, call->at[0]), value = found ? *found : call->at[1];
    if (!value.kind) work_fail(call->work, "pop has a key that is not in the dict");
    if (found) remove_items(call->work, call->self.list, found - 1, 2);
    return value;
}

static struct value set_default(const struct builtin_call *call) {
    struct value value = get(call);
    dict_set(call->work, call->self.list, call->at[0], value);
    return value;
}

const struct builtin dict_changes[] = {{"update", update, "*", 0},
                                       {"pop", pop_key, "key [default]", 0},
                                       {"setdefault", set_default, "key [default]", 0},
                                       {0}};

static struct value cycle(const struct builtin_call *call) {
    const struct list *choices = &call->given.positional;
    if (!choices->count) work_fail(call->work, "loop.cycle has nothing to cycle through");
    return choices->items[call->self.loop->index % choices->count];
}

static struct value changed(const struct builtin_call *call) {
    struct value now = list_value(call->work, VALUE_TUPLE), before = call->self.loop->last_seen;
    *now.list = call->given.positional;
    call->self.loop->last_seen = now;
    return boolean_value(!value_equal(call->work, before, now));
}

const struct builtin loop_methods[] = {{"cycle", cycle, "*", 0}, {"changed", changed, "*", 0}, {0}};

static struct value make_dict(const struct builtin_call *call) {
    struct value dict = list_value(call->work, call->builtin->variant);
    merge_into(call, dict.list);
    return dict;
}

static struct value range(const struct builtin_call *call) {
    struct work *work = call->work;
    bool has_start = call->at[1].kind;
    int64_t at = has_start ? need_count(work, call->at[0], "a range's start") : 0,
            end = need_count(work, call->at[has_start], "a range's end"),
            step = call->at[2].kind ? need_count(work, call->at[2], "a range's step") : 1;
    if (!step) work_fail(work, "a range's step cannot be zero");
    int64_t count = (end - at + step + (step < 0 ? 1 : -1)) / step;
    if (count > MAX_RANGE) work_fail(work, "a range has more than %d numbers", MAX_RANGE);
    struct value numbers = list_value(work, VALUE_LIST);
    if (count > 0) *numbers.list = (struct list){work_allocate(work, (size_t)count, sizeof numbers), 0, (size_t)count};
    for (; count > 0; count--, at += step) list_add(work, numbers.list, integer_value(at));
    return numbers;
}

static struct value next_separator(const struct builtin_call *call) {
    struct value *pair = call->self.list->items, now = pair[0];
    pair[0] = pair[1];
    return now;
}

static struct value joiner(const struct builtin_call *call) {
    static const struct builtin next = {"joiner", next_separator, NULL, 0};
    struct work *work = call->work;
    struct value pair =
        pair_value(work, literal_value(work, ""), call->at[0].kind ? call->at[0] : literal_value(work, ", "));
    return (struct value){.kind = VALUE_FUNCTION, .function = NEW(work, struct function, &next, pair)};
}

static struct value raise_exception(const struct builtin_call *call) {
    const struct text *message = value_text(call->work, call->at[0]);
    error_set(call->work->error, "%.*s", (int)text_offset(call->work, message, 1000), message->bytes);
    longjmp(call->work->escape, JINJA_RAISED);
}

static struct value strftime_now(const struct builtin_call *call) {
    enum { MAX_LENGTH = 1024 };
    const struct text *given = need_text(call->work, call->at[0], "the format");
    char *format = memcpy(work_allocate(call->work, given->length + 1, 1), given->bytes, given->length);
    char *text = work_allocate(call->work, MAX_LENGTH, 1);
    struct tm now;
    work_spend(call->work, 64);
    struct span result = {text, strftime(text, MAX_LENGTH, format, localtime_r(&(time_t){time(NULL)}, &now))};
    result.length = utf8_valid_length(result);
    return string_value(text_of(call->work, result, false));
}

const struct builtin global_functions[] = {
    {"namespace", make_dict, "*", VALUE_NAMESPACE},
    {"dict", make_dict, "*", VALUE_DICT},
    {"range", range, "start [stop step]", 0},
    {"joiner", joiner, "[sep]", 0},
    {"raise_exception", raise_exception, "message", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
