/* Checks a schema's keywords, and gathers the schemas that bear on one value. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>

#include "client/text/grammar/schema.h"

enum { MAX_STEPS = 4 << 20 };

enum keyword_shape {
    REFUSED,
    ANYTHING,
    SCHEMA,
    ITEMS,
    SCHEMAS,
    NAMED_SCHEMAS,
    LIST,
    NAMES,
    TEXT,
    NUMBER,
    BOUND,
    COUNT,
    FLAG
};

enum { DEFERRED = TYPE_ANY + 1 }; /* masks pass it over, and validate.c checks it */

static const char *const shape_faults[] = {
    [REFUSED] = "kmoe does not support it; remove it",
    [SCHEMA] = "it must be a schema",
    [ITEMS] = "it must be a schema",
    [SCHEMAS] = "it must be a list of schemas",
    [NAMED_SCHEMAS] = "it must be an object of schemas",
    [LIST] = "it must be a list",
    [NAMES] = "it must be a list of strings",
    [TEXT] = "it must be a string",
    [NUMBER] = "it must be a number",
    [BOUND] = "it must be a number",
    [COUNT] = "it must be a whole number, not below 0",
    [FLAG] = "it must be true or false",
};

/* Every keyword that asserts something. As the specification says, any other is a note. */
static const struct keyword {
    const char *name;
    enum keyword_shape shape;
    unsigned types; /* that it is about, or DEFERRED */
} keywords[] = {
    {"type", ANYTHING, 0},
    {"const", ANYTHING, 0},
    {"enum", LIST, 0},
    {"$ref", TEXT, 0},
    {"allOf", SCHEMAS, 0},
    {"anyOf", SCHEMAS, 0},
    {"oneOf", SCHEMAS, 0},
    {"minimum", NUMBER, TYPE_NUMBER},
    {"maximum", NUMBER, TYPE_NUMBER},
    {"exclusiveMinimum", BOUND, TYPE_NUMBER},
    {"exclusiveMaximum", BOUND, TYPE_NUMBER},
    {"multipleOf", NUMBER, TYPE_NUMBER},
    {"minLength", COUNT, TYPE_STRING},
    {"maxLength", COUNT, TYPE_STRING},
    {"pattern", TEXT, TYPE_STRING},
    {"format", TEXT, TYPE_STRING},
    {"items", ITEMS, TYPE_ARRAY},
    {"prefixItems", SCHEMAS, TYPE_ARRAY},
    {"additionalItems", SCHEMA, TYPE_ARRAY},
    {"minItems", COUNT, TYPE_ARRAY},
    {"maxItems", COUNT, TYPE_ARRAY},
    {"uniqueItems", FLAG, TYPE_ARRAY},
    {"properties", NAMED_SCHEMAS, TYPE_OBJECT},
    {"required", NAMES, TYPE_OBJECT},
    {"additionalProperties", SCHEMA, TYPE_OBJECT},
    {"propertyNames", SCHEMA, TYPE_OBJECT},
    {"minProperties", COUNT, TYPE_OBJECT},
    {"maxProperties", COUNT, TYPE_OBJECT},
    {"not", SCHEMA, DEFERRED},
    {"if", SCHEMA, DEFERRED},
    {"then", SCHEMA, DEFERRED},
    {"else", SCHEMA, DEFERRED},
    {"contains", SCHEMA, DEFERRED},
    {"minContains", COUNT, DEFERRED},
    {"maxContains", COUNT, DEFERRED},
    {"patternProperties", NAMED_SCHEMAS, DEFERRED | TYPE_OBJECT},
    {"dependencies", ANYTHING, DEFERRED},
    {"dependentRequired", ANYTHING, DEFERRED},
    {"dependentSchemas", NAMED_SCHEMAS, DEFERRED},
    {"unevaluatedItems", REFUSED, 0},
    {"unevaluatedProperties", REFUSED, 0},
    {"$dynamicRef", REFUSED, 0},
    {"$recursiveRef", REFUSED, 0},
};
enum { KEYWORDS = sizeof keywords / sizeof *keywords };

/* Leaves the way from `within` to `wanted` in place[length ..]. */
static bool find_place(struct json_object *within, struct json_object *wanted, char *place, size_t length) {
    if (within == wanted) return true;
    for (size_t i = 0; i < json_count(within); i++) {
        snprintf(place + length, MAX_PLACE_LENGTH - length, "/%zu", i);
        if (find_place(json_object_array_get_idx(within, i), wanted, place, strlen(place))) return true;
    }
    if (!json_object_is_type(within, json_type_object)) return false;
    json_object_object_foreach(within, name, member) {
        snprintf(place + length, MAX_PLACE_LENGTH - length, "/%s", name);
        if (find_place(member, wanted, place, strlen(place))) return true;
    }
    return false;
}

struct schema_place schema_place(struct json_object *root, struct json_object *schema) {
    struct schema_place place = {"#"};
    find_place(root, schema, place.text, 1);
    return place;
}

grammar_rule schema_refuse(struct schema_reader *reader, struct json_object *schema, const char *name,
                           const char *reason) {
    return grammar_fail(reader->grammar, "cannot enforce \"%s\" at %s of the schema: %s", name,
                        schema_place(reader->root, schema).text, reason);
}

bool schema_step(struct schema_reader *reader, size_t steps) {
    if ((reader->steps += (long)steps) > MAX_STEPS)
        (void)grammar_fail(reader->grammar, "the schema has too many combinations to enforce; simplify it");
    return !reader->grammar->failed;
}

unsigned schema_type_of(struct json_object *value) {
    static const unsigned types[] = {
        [json_type_null] = TYPE_NULL,    [json_type_boolean] = TYPE_BOOLEAN, [json_type_double] = TYPE_FRACTION,
        [json_type_int] = TYPE_INTEGER,  [json_type_object] = TYPE_OBJECT,   [json_type_array] = TYPE_ARRAY,
        [json_type_string] = TYPE_STRING};
    unsigned type = types[json_object_get_type(value)];
    double number = type == TYPE_FRACTION ? json_object_get_double(value) : 0.5;
    return number == floor(number) ? TYPE_INTEGER : type;
}

static bool has_shape(struct schema_reader *reader, struct json_object *value, enum keyword_shape shape) {
    unsigned type = schema_type_of(value);
    schema_step(reader, 1);
    if (shape == ITEMS) shape = type == TYPE_ARRAY ? SCHEMAS : SCHEMA;
    if (shape == SCHEMAS || shape == NAMES) {
        for (size_t i = 0; i < json_count(value); i++)
            if (!has_shape(reader, json_object_array_get_idx(value, i), shape == NAMES ? TEXT : SCHEMA)) return false;
    } else if (shape == NAMED_SCHEMAS && type == TYPE_OBJECT) {
        json_object_object_foreach(value, name, member) {
            if (!name || !has_shape(reader, member, SCHEMA)) return false;
        }
    }
    static const unsigned types[] = {[ANYTHING] = TYPE_ANY,
                                     [SCHEMA] = TYPE_OBJECT | TYPE_BOOLEAN,
                                     [SCHEMAS] = TYPE_ARRAY,
                                     [NAMED_SCHEMAS] = TYPE_OBJECT,
                                     [LIST] = TYPE_ARRAY,
                                     [NAMES] = TYPE_ARRAY,
                                     [TEXT] = TYPE_STRING,
                                     [NUMBER] = TYPE_NUMBER,
                                     [BOUND] = TYPE_NUMBER | TYPE_BOOLEAN,
                                     [COUNT] = TYPE_INTEGER,
                                     [FLAG] = TYPE_BOOLEAN};
    return type & types[shape] && (shape != COUNT || json_object_get_double(value) >= 0);
}

static unsigned named_type(struct schema_reader *reader, struct json_object *schema, struct json_object *name) {
    static const char *const names[] = {"null", "boolean", "integer", "number", "string", "array", "object"};
    for (unsigned i = 0; i < sizeof names / sizeof *names; i++)
        if (!strcmp(json_text(name).bytes, names[i])) return 1U << i == TYPE_FRACTION ? TYPE_NUMBER : 1U << i;
    schema_refuse(reader, schema, "type", "it must be null, boolean, integer, number, string, array or object");
    return 0;
}

static unsigned named_types(struct schema_reader *reader, struct json_object *schema) {
    struct json_object *names = keyword(schema, "type");
    if (!json_count(names)) return has_keyword(schema, "type") ? named_type(reader, schema, names) : TYPE_ANY;
    unsigned types = 0;
    for (size_t i = 0; i < json_count(names) && schema_step(reader, 1); i++)
        types |= named_type(reader, schema, json_object_array_get_idx(names, i));
    return types;
}

/* A reference is a JSON pointer in the fragment of an address, so it may hold escapes such as %20. */
static struct json_object *follow(struct schema_reader *reader, struct json_object *schema) {
    struct span reference = json_text(keyword(schema, "$ref"));
    struct json_object *target = NULL;
    char pointer[1024];
    size_t length = 0;
    for (const char *at = reference.bytes; *at && length + 1 < sizeof pointer; at++) {
        bool escape = *at == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2]);
        pointer[length++] = escape ? (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16) : *at;
        at += escape ? 2 : 0;
    }
    pointer[length] = '\0';
    reader->has_reference = true;
    if (*reference.bytes != '#' || (pointer[1] && pointer[1] != '/'))
        schema_refuse(reader, schema, "$ref", "it must point into this schema, as \"#/$defs/name\" does");
    else if (json_pointer_get(reader->root, pointer + 1, &target) || !has_shape(reader, target, SCHEMA))
        schema_refuse(reader, schema, "$ref", "there is no schema where it points");
    return target;
}

void demands_add(struct schema_reader *reader, struct demands *demands, struct json_object *schema) {
    if (!schema || !schema_step(reader, 8)) return;
    if (!json_object_is_type(schema, json_type_object)) {
        if (!json_object_get_boolean(schema)) demands->types = 0;
        return;
    }
    for (int i = 0; i < demands->count; i++)
        if (demands->parts[i] == schema) return;
    if (demands->count == MAX_PARTS) {
        (void)grammar_fail(reader->grammar, "more than %d schemas bear on one value; simplify them", MAX_PARTS);
        return;
    }
    demands->parts[demands->count++] = schema;
    struct json_object *value;
    for (const struct keyword *known = keywords; known < keywords + KEYWORDS; known++) {
        if (!json_object_object_get_ex(schema, known->name, &value)) continue;
        if (!has_shape(reader, value, known->shape))
            schema_refuse(reader, schema, known->name, shape_faults[known->shape]);
        if (known->types & DEFERRED) schema_defer(reader);
    }
    demands->types &= named_types(reader, schema);
    const char *id = json_text(keyword(schema, "$id")).bytes;
    if (schema != reader->root && *id && *id != '#') reader->inner_id = schema;
    if (has_keyword(schema, "$ref")) demands_add(reader, demands, follow(reader, schema));
    if (reader->inner_id && reader->has_reference)
        schema_refuse(reader, reader->inner_id, "$id", "it would change where each \"$ref\" points; remove it");
    value = keyword(schema, "allOf");
    for (size_t i = 0; i < json_count(value); i++) demands_add(reader, demands, json_object_array_get_idx(value, i));
}

struct json_object *demands_find(const struct demands *demands, const char *name) {
    for (int i = 0; i < demands->count; i++)
        if (has_keyword(demands->parts[i], name)) return demands->parts[i];
    return NULL;
}

void demands_counts(const struct demands *demands, const char *min_keyword, const char *max_keyword, int *min,
                    int *max) {
    double low = 0, high = MAX_COUNT;
    for (int i = 0; i < demands->count; i++) {
        struct json_object *part = demands->parts[i];
        if (has_keyword(part, min_keyword)) low = fmax(low, json_object_get_double(keyword(part, min_keyword)));
        if (has_keyword(part, max_keyword)) high = fmin(high, json_object_get_double(keyword(part, max_keyword)));
    }
    *min = (int)fmin(low, MAX_COUNT);
    *max = high < MAX_COUNT ? (int)high : -1;
}

unsigned demands_written_types(const struct demands *demands) {
    if (demands->types != TYPE_ANY || demands_find(demands, "type")) return demands->types;
    unsigned types = 0;
    for (const struct keyword *known = keywords; known < keywords + KEYWORDS; known++)
        if (known->types && demands_find(demands, known->name)) types |= known->types & TYPE_ANY;
    return types ? types : TYPE_ANY;
}
