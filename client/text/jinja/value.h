/* A template's values, which behave as Python's do. */
#pragma once

#include "client/text/jinja/text.h"

/* Wide enough for both ends of JSON's usual 64-bit ranges. */
__extension__ typedef __int128 whole;

enum value_kind {
    VALUE_ABSENT, /* an argument that was not given */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_GENERATOR, /* always true, and reading it uses it up */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
};

struct value {
    enum value_kind kind;
    bool markup; /* a string marked safe, to which `+` adds only escaped text */
    union {
        whole integer; /* also a boolean */
        double real;
        const struct text *text; /* also the name of what is undefined, or NULL */
        struct list *list;       /* of a dict or namespace: a key, its value, the next key and so on */
        struct loop *loop;
        const struct macro *macro;
        const struct function *function;
    };
};

struct list {
    struct value *items;
    size_t count, room;
};

#define NONE ((struct value){.kind = VALUE_NONE})

static inline struct value undefined_value(const struct text *name) {
    return (struct value){.kind = VALUE_UNDEFINED, .text = name};
}
static inline struct value boolean_value(bool truth) {
    return (struct value){.kind = VALUE_BOOLEAN, .integer = truth};
}
static inline struct value integer_value(whole integer) {
    return (struct value){.kind = VALUE_INTEGER, .integer = integer};
}
static inline struct value real_value(double real) {
    return (struct value){.kind = VALUE_REAL, .real = real};
}
static inline struct value string_value(const struct text *text) {
    return (struct value){.kind = VALUE_STRING, .text = text};
}
static inline struct value built_value(struct work *work, struct text_builder *builder) {
    return string_value(builder_text(work, builder));
}
static inline struct value literal_value(struct work *work, const char *ascii) {
    return string_value(text_of(work, span_of(ascii), false));
}

static inline bool is_whole(struct value value) {
    return value.kind == VALUE_BOOLEAN || value.kind == VALUE_INTEGER;
}
static inline bool is_number(struct value value) {
    return is_whole(value) || value.kind == VALUE_REAL;
}
static inline bool is_listed(struct value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_GENERATOR;
}
/* An argument that is there, and is not None. */
static inline bool is_given(struct value value) {
    return value.kind != VALUE_ABSENT && value.kind != VALUE_NONE;
}
static inline double real_of(struct value number) {
    return number.kind == VALUE_REAL ? number.real : (double)number.integer;
}

/* An empty one, of any kind that has a `list`. */
struct value list_value(struct work *work, enum value_kind kind);
struct value pair_value(struct work *work, struct value first, struct value second);
void list_add(struct work *work, struct list *list, struct value item);

/* The place of the key's value, or NULL. */
struct value *dict_find(struct work *work, const struct list *dict, struct value key);
void dict_set(struct work *work, struct list *dict, struct value key, struct value value);
/* A list of (key, value). */
struct value dict_pairs(struct work *work, const struct list *dict);

/* Python's name for its type. */
const char *value_type(struct value value);
bool value_true(struct value value);
bool value_equal(struct work *work, struct value left, struct value right);
/* Below, at or above zero. */
int value_compare(struct work *work, struct value left, struct value right);
bool value_contains(struct work *work, struct value container, struct value item);
size_t value_length(struct work *work, struct value value);
/* What a loop over it meets. The caller does not change the items. */
struct list value_items(struct work *work, struct value value);

/* These fail on a value of another kind. `what` names the value in the message. */
void need_defined(struct work *work, struct value value);
const struct text *need_text(struct work *work, struct value value, const char *what);
/* Clamped to 62 bits, so that sums of two cannot overflow. */
int64_t need_count(struct work *work, struct value value, const char *what);

/* import.c: a copy that borrows the strings. */
struct value value_from_json(struct work *work, struct json_object *json);

/* print.c: Python's str, repr and json.dumps, and HTML's escapes. */
const struct text *value_text(struct work *work, struct value value);
void put_value(struct work *work, struct text_builder *out, struct value value);
void put_repr(struct work *work, struct text_builder *out, struct value value);
struct value value_escaped(struct work *work, struct value value);

struct json_style {
    const struct text *indent; /* NULL for one line */
    const struct text *comma, *colon;
    bool ascii, sorted;
};
void put_json(struct work *work, struct text_builder *out, struct value value, const struct json_style *style,
              int level);

/* A string as it is, nothing for none or undefined, and any other value as JSON. */
const struct text *value_plain_text(struct work *work, struct value value);

/* A stable sort of `items` by `keys`, which both move. */
void values_sort(struct work *work, struct value *items, struct value *keys, size_t count, bool reverse);
