/* A schema's strings, numbers and listed values. */
#include <math.h>

#include "client/text/grammar/schema.h"

struct string_shape {
    int min, max;
    struct span pattern;
    struct json_object *schema; /* that has the pattern, or NULL */
    const char *keyword;
};

#define MALFORMED "it is no regular expression"

static void defer_pattern(struct schema_reader *reader, struct json_object *schema, const char *name,
                          struct span pattern, const char *fault) {
    if (!schema_is_pattern(pattern)) schema_refuse(reader, schema, name, fault);
    schema_defer(reader);
}

/* Masks enforce the first. */
static void set_pattern(struct schema_reader *reader, struct string_shape *shape, struct json_object *schema,
                        const char *name, struct span pattern) {
    if (shape->schema) {
        if (strcmp(shape->pattern.bytes, pattern.bytes) != 0) defer_pattern(reader, schema, name, pattern, MALFORMED);
        return;
    }
    shape->pattern = pattern;
    shape->schema = schema;
    shape->keyword = name;
}

static struct string_shape string_shape(struct schema_reader *reader, const struct demands *demands) {
    struct string_shape shape = {0};
    demands_counts(demands, "minLength", "maxLength", &shape.min, &shape.max);
    for (int i = 0; i < demands->count; i++) {
        struct json_object *part = demands->parts[i];
        const char *pattern = schema_format(part).pattern;
        if (schema_wants_regex(part)) schema_defer(reader);
        if (pattern) set_pattern(reader, &shape, part, "format", span_of(pattern));
        if (has_keyword(part, "pattern"))
            set_pattern(reader, &shape, part, "pattern", json_text(keyword(part, "pattern")));
    }
    return shape;
}

grammar_rule schema_string(struct schema_reader *reader, const struct demands *demands, const char *stop) {
    struct grammar *grammar = reader->grammar;
    struct string_shape shape = string_shape(reader, demands);
    grammar_rule rule, quote = stop ? NOTHING : grammar_literal(grammar, "\"");
    if (!schema_step(reader, shape.pattern.length)) return NEVER;
    /* Patterns and counted strings keep the stop out by doing without its "<". */
    const char *barred = stop && strchr(stop, '<') ? strchr(stop, '<') : stop;
    const char *fault =
        shape.schema ? grammar_pattern(grammar, shape.pattern, shape.min, shape.max, barred, &rule) : NULL;
    if (fault) {
        /* The pattern may be enforced without the lengths, or else the lengths without the pattern. */
        defer_pattern(reader, shape.schema, shape.keyword, shape.pattern, fault);
        fault = grammar_pattern(grammar, shape.pattern, 0, -1, barred, &rule);
    }
    if (shape.schema && !fault) return SEQUENCE(grammar, quote, rule, quote);
    if (!stop) {
        rule = grammar_string(grammar, shape.min, shape.max);
    } else if (shape.min && shape.max < 0 && stop[1] != '/') {
        grammar_rule first = grammar_characters(grammar, NULL, 0, true, stop);
        rule = SEQUENCE(grammar, grammar_repeat(grammar, first, shape.min, shape.min), grammar_text(grammar, stop));
    } else if (shape.min || shape.max >= 0) {
        /* A bare string cannot be counted and searched for the stop at once, so it does without "</". */
        struct character_range slash = {'/', '/'};
        grammar_rule one = grammar_characters(grammar, NULL, 0, true, barred);
        grammar_rule two = SEQUENCE(grammar, grammar_bytes(grammar, (struct span){stop, 1}),
                                    grammar_characters(grammar, &slash, 1, true, stop));
        bool pairs = shape.max < 0 && stop[0] && stop[1] == '/';
        rule = grammar_repeat(grammar, pairs ? CHOICE(grammar, one, two) : one, shape.min, shape.max);
    } else {
        rule = grammar_text(grammar, stop);
        rule =
            SEQUENCE(grammar, rule, grammar_repeat(grammar, SEQUENCE(grammar, reader->tags->inner_stop, rule), 0, -1));
    }
    return SEQUENCE(grammar, quote, rule, quote);
}

long double schema_number_of(struct json_object *value) {
    if (!json_object_is_type(value, json_type_int)) return json_object_get_double(value);
    int64_t integer = json_object_get_int64(value);
    return integer == INT64_MAX ? (long double)json_object_get_uint64(value) : (long double)integer;
}

/* `sign` is 1 for a low bound and -1 for a high one. */
static void tighten(struct number_bound *bound, int sign, long double value, bool exclusive) {
    if (sign * value > sign * bound->value || (value == bound->value && exclusive))
        *bound = (struct number_bound){value, exclusive};
}

/* In draft 4, the exclusive keyword is a flag on the other. */
static void add_bound(struct number_bound *bound, int sign, struct json_object *inclusive,
                      struct json_object *exclusive) {
    bool flag = json_object_is_type(exclusive, json_type_boolean);
    if (inclusive) tighten(bound, sign, schema_number_of(inclusive), flag && json_object_get_boolean(exclusive));
    if (exclusive && !flag) tighten(bound, sign, schema_number_of(exclusive), true);
}

static void add_bounds(struct number_range *range, struct json_object *schema) {
    add_bound(&range->low, 1, keyword(schema, "minimum"), keyword(schema, "exclusiveMinimum"));
    add_bound(&range->high, -1, keyword(schema, "maximum"), keyword(schema, "exclusiveMaximum"));
    struct string_format format = schema_format(schema);
    if (format.low == format.high) return;
    tighten(&range->low, 1, format.low, false);
    tighten(&range->high, -1, format.high, false);
}

const char *schema_broken_bound(struct json_object *schema, struct json_object *value) {
    struct number_range range = {{-INFINITY, false}, {INFINITY, false}, 0};
    add_bounds(&range, schema);
    long double number = schema_number_of(value);
    if (range.low.exclusive ? number <= range.low.value : number < range.low.value)
        return range.low.exclusive ? "exclusiveMinimum" : "minimum";
    if (range.high.exclusive ? number >= range.high.value : number > range.high.value)
        return range.high.exclusive ? "exclusiveMaximum" : "maximum";
    return NULL;
}

static struct number_range number_range(struct schema_reader *reader, const struct demands *demands) {
    struct number_range range = {{-INFINITY, false}, {INFINITY, false}, !(demands->types & TYPE_FRACTION)};
    for (int i = 0; i < demands->count; i++) {
        struct json_object *part = demands->parts[i];
        add_bounds(&range, part);
        if (!has_keyword(part, "multipleOf")) continue;
        double factor = json_object_get_double(keyword(part, "multipleOf"));
        int step = range.multiple ? range.multiple : 1, common = step;
        while (common <= MAX_MULTIPLE && fmod(common, factor) != 0) common += step;
        if (factor <= 0)
            schema_refuse(reader, part, "multipleOf", "it must be above 0");
        else if (factor != floor(factor) || common > MAX_MULTIPLE)
            schema_defer(reader);
        else
            range.multiple = common;
    }
    return range;
}

grammar_rule schema_number(struct schema_reader *reader, const struct demands *demands) {
    struct number_range range = number_range(reader, demands);
    return reader->grammar->failed ? NEVER : grammar_number(reader->grammar, &range);
}

bool schema_same_value(struct json_object *left, struct json_object *right) {
    if (schema_type_of(left) != schema_type_of(right)) return false;
    if (schema_type_of(left) & TYPE_NUMBER) return schema_number_of(left) == schema_number_of(right);
    if (schema_type_of(left) == TYPE_ARRAY) {
        bool same = json_count(left) == json_count(right);
        for (size_t i = 0; same && i < json_count(left); i++)
            same = schema_same_value(json_object_array_get_idx(left, i), json_object_array_get_idx(right, i));
        return same;
    }
    if (schema_type_of(left) != TYPE_OBJECT) return json_object_equal(left, right);
    json_object_object_foreach(left, name, member) {
        if (!has_keyword(right, name) || !schema_same_value(member, keyword(right, name))) return false;
    }
    return json_object_object_length(left) == json_object_object_length(right);
}

/* `own` is a list that is known to hold the value. */
static bool is_listed(struct schema_reader *reader, const struct demands *demands, struct json_object *value,
                      struct json_object *own) {
    for (int i = 0; i < demands->count; i++) {
        struct json_object *part = demands->parts[i], *list = keyword(part, "enum");
        if (has_keyword(part, "const") && !schema_same_value(keyword(part, "const"), value)) return false;
        bool found = !list || list == own;
        for (size_t at = 0; !found && at < json_count(list) && schema_step(reader, 1); at++)
            found = schema_same_value(json_object_array_get_idx(list, at), value);
        if (!found) return false;
    }
    return schema_type_of(value) & demands->types;
}

bool schema_lists(struct schema_reader *reader, const struct demands *demands, struct json_object *value) {
    return is_listed(reader, demands, value, NULL);
}

static bool meets_bounds(struct schema_reader *reader, const struct demands *demands, struct json_object *value) {
    unsigned type = schema_type_of(value);
    if (type & TYPE_NUMBER) {
        for (int i = 0; i < demands->count; i++)
            if (schema_broken_bound(demands->parts[i], value)) return false;
        int multiple = number_range(reader, demands).multiple;
        return !multiple || fmodl(schema_number_of(value), multiple) == 0;
    }
    if (type == TYPE_STRING) {
        struct string_shape shape = string_shape(reader, demands);
        if (shape.schema) defer_pattern(reader, shape.schema, shape.keyword, shape.pattern, MALFORMED);
        struct span text = json_text(value);
        int64_t length = 0;
        for (size_t at = 0; at < text.length; at += character_length(text.bytes[at])) length++;
        return length >= shape.min && (shape.max < 0 || length <= shape.max);
    }
    if (type & (TYPE_ARRAY | TYPE_OBJECT)) schema_defer(reader);
    return true;
}

bool schema_listed(struct schema_reader *reader, const struct demands *demands,
                   void visit(void *context, struct json_object *value), void *context) {
    struct json_object *constant = demands_find(demands, "const");
    struct json_object *list = constant ? NULL : keyword(demands_find(demands, "enum"), "enum");
    for (size_t i = 0; i < (constant ? 1 : json_count(list)) && schema_step(reader, (size_t)demands->count); i++) {
        struct json_object *value = constant ? keyword(constant, "const") : json_object_array_get_idx(list, i);
        if (is_listed(reader, demands, value, list) && meets_bounds(reader, demands, value)) visit(context, value);
    }
    return constant || list;
}
