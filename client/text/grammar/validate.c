/* Checks a finished value against a JSON Schema, also for the keywords that masks cannot enforce. */
#include <float.h>
#include <math.h>
#include <stdio.h>

#include "client/text/grammar/schema.h"

enum { MAX_VALIDATION_DEPTH = 400 };

struct validation {
    struct schema_reader reader; /* its grammar only keeps a failure of the check itself */
    struct json_object *schema;  /* which has the keyword that was last broken */
    const char *keyword;
};

static bool broken(struct validation *validation, struct json_object *schema, const char *name) {
    validation->schema = schema;
    validation->keyword = name;
    return false;
}

static bool is_valid(struct validation *validation, struct json_object *schema, struct json_object *value);

/* Under a keyword's own schema, which may be absent or `false`. */
static bool is_valid_under(struct validation *validation, struct json_object *part, const char *name,
                           struct json_object *schema, struct json_object *value) {
    if (json_object_is_type(schema, json_type_boolean))
        return json_object_get_boolean(schema) || broken(validation, part, name);
    return is_valid(validation, schema, value);
}

static bool fits_count(struct validation *validation, struct json_object *part, const char *min, const char *max,
                       size_t count) {
    if (has_keyword(part, min) && (double)count < json_object_get_double(keyword(part, min)))
        return broken(validation, part, min);
    return !has_keyword(part, max) || (double)count <= json_object_get_double(keyword(part, max)) ||
           broken(validation, part, max);
}

static bool check_number(struct validation *validation, struct json_object *part, struct json_object *value) {
    const char *name = schema_broken_bound(part, value);
    if (name) return broken(validation, part, name);
    if (!has_keyword(part, "multipleOf")) return true;
    long double number = schema_number_of(value), factor = schema_number_of(keyword(part, "multipleOf"));
    /* 0.3 is a multiple of 0.1, though their doubles are not. */
    long double tolerance = factor == floorl(factor) ? 0 : 4 * DBL_EPSILON * fabsl(number);
    return fabsl(remainderl(number, factor)) <= tolerance || broken(validation, part, "multipleOf");
}

static bool check_string(struct validation *validation, struct json_object *part, struct span text) {
    struct schema_reader *reader = &validation->reader;
    size_t length = 0;
    for (size_t at = 0; at < text.length; at += character_length(text.bytes[at])) length++;
    if (!fits_count(validation, part, "minLength", "maxLength", length)) return false;
    if (has_keyword(part, "pattern") && !schema_search(reader, json_text(keyword(part, "pattern")), text))
        return broken(validation, part, "pattern");
    return schema_fits_format(reader, part, text) || broken(validation, part, "format");
}

static bool check_array(struct validation *validation, struct json_object *part, struct json_object *array) {
    size_t count = json_count(array), contained = 0;
    bool unique = json_object_get_boolean(keyword(part, "uniqueItems"));
    for (size_t i = 0; i < count; i++) {
        struct json_object *item = json_object_array_get_idx(array, i);
        if (!is_valid_under(validation, part, "items", schema_of_item(part, i), item)) return false;
        contained += has_keyword(part, "contains") && is_valid(validation, keyword(part, "contains"), item);
        for (size_t at = 0; unique && at < i && schema_step(&validation->reader, at % 16 == 0); at++)
            if (schema_same_value(json_object_array_get_idx(array, at), item))
                return broken(validation, part, "uniqueItems");
    }
    if (!fits_count(validation, part, "minItems", "maxItems", count)) return false;
    if (!has_keyword(part, "contains")) return true;
    if (!contained && !has_keyword(part, "minContains")) return broken(validation, part, "contains");
    return fits_count(validation, part, "minContains", "maxContains", contained);
}

static bool has_members(struct json_object *object, struct json_object *names) {
    for (size_t i = 0; i < json_count(names); i++)
        if (!has_keyword(object, json_text(json_object_array_get_idx(names, i)).bytes)) return false;
    return true;
}

static bool check_member(struct validation *validation, struct json_object *part, const char *name,
                         struct json_object *member) {
    struct json_object *listed = keyword(keyword(part, "properties"), name);
    struct lh_table *patterns = json_object_get_object(keyword(part, "patternProperties"));
    bool matched = listed;
    for (struct lh_entry *entry = patterns ? patterns->head : NULL; entry; entry = entry->next) {
        if (!schema_search(&validation->reader, span_of(lh_entry_k(entry)), span_of(name))) continue;
        if (!is_valid_under(validation, part, "patternProperties", lh_entry_v(entry), member)) return false;
        matched = true;
    }
    const char *source = matched ? "properties" : "additionalProperties";
    if (!is_valid_under(validation, part, source, matched ? listed : keyword(part, source), member)) return false;
    if (!has_keyword(part, "propertyNames")) return true;
    struct json_object *key = json_object_new_string(name);
    if (!key) (void)grammar_fail(validation->reader.grammar, "out of memory");
    bool valid = is_valid_under(validation, part, "propertyNames", keyword(part, "propertyNames"), key);
    json_object_put(key);
    return valid;
}

static bool check_object(struct validation *validation, struct json_object *part, struct json_object *object) {
    static const char *const dependents[] = {"dependencies", "dependentRequired", "dependentSchemas"};
    if (!has_members(object, keyword(part, "required"))) return broken(validation, part, "required");
    json_object_object_foreach(object, name, member) {
        if (!check_member(validation, part, name, member)) return false;
        for (size_t i = 0; i < sizeof dependents / sizeof *dependents; i++) {
            struct json_object *needs = keyword(keyword(part, dependents[i]), name);
            bool is_list = json_object_is_type(needs, json_type_array);
            if (!(is_list ? has_members(object, needs) : is_valid(validation, needs, object)))
                return broken(validation, part, dependents[i]);
        }
    }
    return fits_count(validation, part, "minProperties", "maxProperties", (size_t)json_object_object_length(object));
}

static size_t count_valid(struct validation *validation, struct json_object *schemas, struct json_object *value) {
    size_t count = 0;
    for (size_t i = 0; i < json_count(schemas); i++)
        count += is_valid(validation, json_object_array_get_idx(schemas, i), value);
    return count;
}

static bool check_part(struct validation *validation, struct json_object *part, struct json_object *value) {
    struct demands alone = {.types = TYPE_ANY, .count = 1, .parts = {part}};
    if (!schema_lists(&validation->reader, &alone, value))
        return broken(validation, part, has_keyword(part, "const") ? "const" : "enum");
    if (has_keyword(part, "anyOf") && !count_valid(validation, keyword(part, "anyOf"), value))
        return broken(validation, part, "anyOf");
    if (has_keyword(part, "oneOf") && count_valid(validation, keyword(part, "oneOf"), value) != 1)
        return broken(validation, part, "oneOf");
    if (has_keyword(part, "not") && is_valid(validation, keyword(part, "not"), value))
        return broken(validation, part, "not");
    if (has_keyword(part, "if")) {
        const char *branch = is_valid(validation, keyword(part, "if"), value) ? "then" : "else";
        if (!is_valid_under(validation, part, branch, keyword(part, branch), value)) return false;
    }
    unsigned type = schema_type_of(value);
    if (type & TYPE_NUMBER) return check_number(validation, part, value);
    if (type == TYPE_STRING) return check_string(validation, part, json_text(value));
    if (type == TYPE_ARRAY) return check_array(validation, part, value);
    return type != TYPE_OBJECT || check_object(validation, part, value);
}

static bool is_valid(struct validation *validation, struct json_object *schema, struct json_object *value) {
    struct schema_reader *reader = &validation->reader;
    struct demands demands = NO_DEMANDS;
    demands_add(reader, &demands, schema);
    if (reader->depth == MAX_VALIDATION_DEPTH)
        (void)grammar_fail(reader->grammar, "the schema nests more than %d deep", MAX_VALIDATION_DEPTH);
    bool valid =
        !reader->grammar->failed && (schema_type_of(value) & demands.types || broken(validation, schema, "type"));
    reader->depth++;
    for (int i = 0; valid && i < demands.count; i++) valid = check_part(validation, demands.parts[i], value);
    reader->depth--;
    return valid;
}

bool schema_validate(struct json_object *schema, struct json_object *value, struct error *error) {
    struct grammar failure = {0};
    struct validation validation = {.reader = {.grammar = &failure, .root = schema}};
    bool valid = is_valid(&validation, schema, value);
    if (failure.failed) return fail(error, "cannot be checked: %s", failure.error.message);
    return valid || fail(error, "does not meet \"%s\" at %s of its schema", validation.keyword,
                         schema_place(schema, validation.schema).text);
}
