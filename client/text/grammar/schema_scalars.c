/* A schema's strings, numbers and listed values. */
#include <math.h>

#include "client/text/grammar/schema.h"

/* The 29th of February comes only in leap years, and there is no year 0. */
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define HEX "[0-9a-fA-F]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,29}[a-zA-Z0-9])?"
#define HOST LABEL "(\\." LABEL "){0,4}"
#define ATOM "[\\w%+-]{1,20}"
#define IN_PATH "([\\w.~!$&'()*+,;=:@-]|%" HEX HEX ")"
#define IN_QUERY "(" IN_PATH "|[/?])*"
#define URI                                                                                                            \
    "[a-z][a-z0-9+.-]{0,15}:(//" HOST "(:\\d{1,4})?|" IN_PATH "+)(/" IN_PATH "*)*(\\?" IN_QUERY ")?(#" IN_QUERY ")?"
#define HOURS "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"

static const struct format {
    const char *name;
    const char *pattern;   /* NULL if any string will do */
    long double low, high; /* of a number, unless they are equal */
} formats[] = {
    {"date", "^" DATE "$", 0, 0},
    {"time", "^" TIME "$", 0, 0},
    {"date-time", "^" DATE "T" TIME "$", 0, 0},
    {"duration", "^P(\\d+W|" HOURS "|(\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(" HOURS ")?)$", 0, 0},
    {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$", 0, 0},
    {"email", "^" ATOM "(\\." ATOM "){0,2}@" LABEL "\\." HOST "$", 0, 0},
    {"hostname", "^" HOST "$", 0, 0},
    {"ipv4", "^" OCTET "(\\." OCTET "){3}$", 0, 0},
    {"ipv6",
     "^(" GROUP "(:" GROUP "){7}|::" GROUPS(6) "|" GROUPS(0) "::" GROUPS(5) "|" GROUPS(1) "::" GROUPS(4) "|" GROUPS(
         2) "::" GROUPS(3) "|" GROUPS(3) "::" GROUPS(2) "|" GROUPS(4) "::" GROUPS(1) "|" GROUPS(5) "::" GROUPS(0) ")$",
     0, 0},
    {"uri", "^" URI "$", 0, 0},
    {"password", NULL, 0, 0},
    {"float", NULL, 0, 0},
    {"double", NULL, 0, 0},
    {"int32", NULL, INT32_MIN, INT32_MAX},
    {"int64", NULL, INT64_MIN, INT64_MAX},
    {"uint8", NULL, 0, UINT8_MAX},
    {"uint16", NULL, 0, UINT16_MAX},
    {"uint32", NULL, 0, UINT32_MAX},
    {"uint64", NULL, 0, UINT64_MAX},
    {"uint", NULL, 0, UINT64_MAX},
};

/* Without a "format", one that asks for nothing. */
static struct format format_of(struct schema_reader *reader, struct json_object *schema) {
    if (!has_keyword(schema, "format")) return (struct format){0};
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (!strcmp(json_text(keyword(schema, "format")).bytes, formats[i].name)) return formats[i];
    schema_refuse(reader, schema, "format",
                  "the formats are date, time, date-time, duration, uuid, email, hostname, ipv4, ipv6 and uri; use "
                  "\"pattern\" for another");
    return (struct format){0};
}

struct string_shape {
    int least, most;
    struct span pattern;
    struct json_object *schema; /* that has the pattern, or NULL */
    const char *keyword;
};

static void set_pattern(struct schema_reader *reader, struct string_shape *shape, struct json_object *schema,
                        const char *name, struct span pattern) {
    if (shape->schema && strcmp(shape->pattern.bytes, pattern.bytes) != 0)
        schema_refuse(reader, schema, name, "a string may have only one \"pattern\" or \"format\"");
    shape->pattern = pattern;
    shape->schema = schema;
    shape->keyword = name;
}

static struct string_shape string_shape(struct schema_reader *reader, const struct demands *demands) {
    struct string_shape shape = {0};
    demands_counts(demands, "minLength", "maxLength", &shape.least, &shape.most);
    for (int i = 0; i < demands->count; i++) {
        struct json_object *part = demands->parts[i];
        const char *pattern = format_of(reader, part).pattern;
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
    if (shape.schema) {
        const char *fault = grammar_pattern(grammar, shape.pattern, shape.least, shape.most, stop, &rule);
        if (fault) return schema_refuse(reader, shape.schema, shape.keyword, fault);
    } else if (!stop) {
        rule = grammar_string(grammar, shape.least, shape.most);
    } else if (shape.least || shape.most >= 0) {
        /* A bare string cannot be counted and searched for the stop at once, so it does without "</". */
        struct character_range slash = {'/', '/'};
        grammar_rule one = grammar_characters(grammar, NULL, 0, true, stop);
        grammar_rule two = SEQUENCE(grammar, grammar_bytes(grammar, (struct span){stop, 1}),
                                    grammar_characters(grammar, &slash, 1, true, stop));
        bool pairs = shape.most < 0 && stop[0] && stop[1] == '/';
        rule = grammar_repeat(grammar, pairs ? CHOICE(grammar, one, two) : one, shape.least, shape.most);
    } else {
        rule = grammar_text(grammar, stop);
    }
    return SEQUENCE(grammar, quote, rule, quote);
}

static long double number_of(struct json_object *value) {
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
    if (inclusive) tighten(bound, sign, number_of(inclusive), flag && json_object_get_boolean(exclusive));
    if (exclusive && !flag) tighten(bound, sign, number_of(exclusive), true);
}

static struct number_range number_range(struct schema_reader *reader, const struct demands *demands) {
    struct number_range range = {{-INFINITY, false}, {INFINITY, false}, !(demands->types & TYPE_FRACTION)};
    for (int i = 0; i < demands->count; i++) {
        struct json_object *part = demands->parts[i];
        add_bound(&range.low, 1, keyword(part, "minimum"), keyword(part, "exclusiveMinimum"));
        add_bound(&range.high, -1, keyword(part, "maximum"), keyword(part, "exclusiveMaximum"));
        struct format format = format_of(reader, part);
        if (format.low != format.high) {
            tighten(&range.low, 1, format.low, false);
            tighten(&range.high, -1, format.high, false);
        }
        if (!has_keyword(part, "multipleOf")) continue;
        double factor = json_object_get_double(keyword(part, "multipleOf"));
        int step = range.multiple ? range.multiple : 1, common = step;
        while (common <= LARGEST_MULTIPLE && fmod(common, factor) != 0) common += step;
        if (factor < 1 || factor != floor(factor) || common > LARGEST_MULTIPLE)
            schema_refuse(reader, part, "multipleOf", "it must be a whole number from 1 to 1000");
        else
            range.multiple = common;
    }
    return range;
}

grammar_rule schema_number(struct schema_reader *reader, const struct demands *demands) {
    struct number_range range = number_range(reader, demands);
    return reader->grammar->failed ? NEVER : grammar_number(reader->grammar, &range);
}

/* Unlike json-c's own, this takes 1 and 1.0 as the same. */
static bool same_value(struct json_object *left, struct json_object *right) {
    if (schema_type_of(left) != schema_type_of(right)) return false;
    if (schema_type_of(left) & TYPE_NUMBER) return number_of(left) == number_of(right);
    if (schema_type_of(left) == TYPE_ARRAY) {
        bool same = json_count(left) == json_count(right);
        for (size_t i = 0; same && i < json_count(left); i++)
            same = same_value(json_object_array_get_idx(left, i), json_object_array_get_idx(right, i));
        return same;
    }
    if (schema_type_of(left) != TYPE_OBJECT) return json_object_equal(left, right);
    json_object_object_foreach(left, name, member) {
        if (!has_keyword(right, name) || !same_value(member, keyword(right, name))) return false;
    }
    return json_object_object_length(left) == json_object_object_length(right);
}

/* `own` is a list that is known to hold the value. */
static bool is_listed(struct schema_reader *reader, const struct demands *demands, struct json_object *value,
                      struct json_object *own) {
    for (int i = 0; i < demands->count; i++) {
        struct json_object *part = demands->parts[i], *list = keyword(part, "enum");
        if (has_keyword(part, "const") && !same_value(keyword(part, "const"), value)) return false;
        bool found = !list || list == own;
        for (size_t at = 0; !found && at < json_count(list) && schema_step(reader, 1); at++)
            found = same_value(json_object_array_get_idx(list, at), value);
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
        struct number_range range = number_range(reader, demands);
        long double number = number_of(value);
        return (range.low.exclusive ? number > range.low.value : number >= range.low.value) &&
               (range.high.exclusive ? number < range.high.value : number <= range.high.value) &&
               (!range.multiple || fmodl(number, range.multiple) == 0);
    }
    static const char *const reason = "it cannot be checked beside \"enum\" or \"const\"; remove it";
    if (type == TYPE_STRING) {
        struct string_shape shape = string_shape(reader, demands);
        if (shape.schema) schema_refuse(reader, shape.schema, shape.keyword, reason);
        struct span text = json_text(value);
        int64_t length = 0;
        for (size_t at = 0; at < text.length; at += character_length(text.bytes[at])) length++;
        return length >= shape.least && (shape.most < 0 || length <= shape.most);
    }
    static const char *const of_objects[] =
        {"properties", "required", "additionalProperties", "propertyNames", "minProperties", "maxProperties", NULL},
                             *const of_arrays[] = {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", NULL};
    if (!(type & (TYPE_ARRAY | TYPE_OBJECT))) return true;
    for (const char *const *name = type == TYPE_ARRAY ? of_arrays : of_objects; *name; name++)
        if (demands_find(demands, *name)) schema_refuse(reader, demands_find(demands, *name), *name, reason);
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
