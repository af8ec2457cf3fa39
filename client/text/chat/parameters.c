/* What a tool's schema says of one parameter: whether it has it, and with which types. */
#include "client/text/chat/fields.h"
#include "client/text/chat/parser_state.h"

#define ANY_TYPE (~0U)
enum { MAX_SCHEMA_VISITS = 256 };

/* A search through one tool's schema. */
struct schema_search {
    struct json_object *root;
    int visits;
    bool declared; /* some "properties" has the key */
};

static unsigned named_types(struct json_object *name) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {{"string", JSON_TYPE(string)},
                 {"integer", JSON_TYPE(int) | JSON_TYPE(double)},
                 {"number", JSON_TYPE(int) | JSON_TYPE(double)},
                 {"boolean", JSON_TYPE(boolean)},
                 {"null", JSON_TYPE(null)},
                 {"array", JSON_TYPE(array)},
                 {"object", JSON_TYPE(object)}};
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (span_is(json_text(name), known[i].name)) return known[i].types;
    return ANY_TYPE;
}

unsigned types_of_value(struct json_object *value) {
    unsigned type = 1U << json_object_get_type(value), numbers = JSON_TYPE(int) | JSON_TYPE(double);
    return type & numbers ? numbers : type;
}

static unsigned any_of(struct json_object *list, unsigned types_of(struct json_object *)) {
    unsigned types = 0;
    for (size_t i = 0; i < json_count(list); i++) types |= types_of(json_object_array_get_idx(list, i));
    return types ? types : ANY_TYPE;
}

static unsigned own_types(struct json_object *schema) {
    struct json_object *type = json_object_object_get(schema, "type"), *constant;
    unsigned types = json_count(type) ? any_of(type, named_types) : named_types(type);
    if (json_object_get_boolean(json_object_object_get(schema, "nullable"))) types |= JSON_TYPE(null);
    if (json_object_object_get_ex(schema, "const", &constant)) types &= types_of_value(constant);
    return types & any_of(json_object_object_get(schema, "enum"), types_of_value);
}

/* The types that the schema allows, or with a `key`, that it allows for that member. */
static unsigned allowed_types(struct schema_search *search, struct json_object *schema, const char *key) {
    if (!json_object_is_type(schema, json_type_object) || ++search->visits > MAX_SCHEMA_VISITS) return ANY_TYPE;
    struct json_object *member = json_object_object_get(schema, "additionalProperties"), *listed, *target;
    if (key && json_object_object_get_ex(json_object_object_get(schema, "properties"), key, NULL))
        search->declared = true;
    if (key && json_object_object_get_ex(json_object_object_get(schema, "properties"), key, &listed)) member = listed;
    unsigned types = key ? allowed_types(search, member, NULL) : own_types(schema);
    const char *reference = json_text(json_object_object_get(schema, "$ref")).bytes;
    if (*reference == '#' && !json_pointer_get(search->root, reference + 1, &target))
        types &= allowed_types(search, target, key);
    for (int kind = 0; kind < 3; kind++) {
        struct json_object *list = json_object_object_get(schema, (const char *[]){"allOf", "anyOf", "oneOf"}[kind]);
        unsigned some = 0;
        for (size_t i = 0; i < json_count(list) && search->visits <= MAX_SCHEMA_VISITS; i++) {
            unsigned branch = allowed_types(search, json_object_array_get_idx(list, i), key);
            some |= branch;
            if (!kind) types &= branch;
        }
        if (some) types &= some;
    }
    return types;
}

unsigned types_of_parameter(struct json_object *schema, const char *key) {
    return allowed_types(&(struct schema_search){.root = schema}, schema, key);
}

bool is_declared_parameter(struct json_object *schema, const char *key) {
    struct schema_search search = {.root = schema};
    allowed_types(&search, schema, key);
    return search.declared;
}
