/* The reply parser's states for arguments that are written as tags. A value is bare text, so the tool's schema says
 * whether 12 is a number or a string, unless the tag does. */
#include <json.h>

#include "client/text/chat/fields.h"
#include "client/text/chat/parser_state.h"

#define TYPE(name) (1U << json_type_##name)
#define ANY_TYPE (~0U)
enum { MOST_SCHEMA_VISITS = 256 };

/* A search through one tool's schema. */
struct search {
    struct json_object *root;
    int visits;
};

static unsigned named_types(struct json_object *name) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {{"string", TYPE(string)},
                 {"integer", TYPE(int) | TYPE(double)},
                 {"number", TYPE(int) | TYPE(double)},
                 {"boolean", TYPE(boolean)},
                 {"null", TYPE(null)},
                 {"array", TYPE(array)},
                 {"object", TYPE(object)}};
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (span_is(json_text(name), known[i].name)) return known[i].types;
    return ANY_TYPE;
}

static unsigned value_types(struct json_object *value) {
    unsigned type = 1U << json_object_get_type(value), numbers = TYPE(int) | TYPE(double);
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
    if (json_object_get_boolean(json_object_object_get(schema, "nullable"))) types |= TYPE(null);
    if (json_object_object_get_ex(schema, "const", &constant)) types &= value_types(constant);
    return types & any_of(json_object_object_get(schema, "enum"), value_types);
}

/* The types that the schema allows, or with a `key`, that it allows for that member. */
static unsigned allowed_types(struct search *search, struct json_object *schema, const char *key) {
    if (!json_object_is_type(schema, json_type_object) || ++search->visits > MOST_SCHEMA_VISITS) return ANY_TYPE;
    struct json_object *member = json_object_object_get(schema, "additionalProperties"), *listed, *target;
    if (key && json_object_object_get_ex(json_object_object_get(schema, "properties"), key, &listed)) member = listed;
    unsigned types = key ? allowed_types(search, member, NULL) : own_types(schema);
    const char *reference = json_text(json_object_object_get(schema, "$ref")).bytes;
    if (*reference == '#' && !json_pointer_get(search->root, reference + 1, &target))
        types &= allowed_types(search, target, key);
    for (int kind = 0; kind < 3; kind++) {
        struct json_object *list = json_object_object_get(schema, (const char *[]){"allOf", "anyOf", "oneOf"}[kind]);
        unsigned some = 0;
        for (size_t i = 0; i < json_count(list) && search->visits <= MOST_SCHEMA_VISITS; i++) {
            unsigned branch = allowed_types(search, json_object_array_get_idx(list, i), key);
            some |= branch;
            if (!kind) types &= branch;
        }
        if (some) types &= some;
    }
    return types;
}

/* As it stands between the quotes of a JSON string. */
static void put_escaped(struct parser *parser, struct span text) {
    struct json_object *string = json_object_new_string_len(text.bytes, (int)text.length);
    size_t length = 0;
    const char *quoted =
        string ? json_object_to_json_string_length(string, JSON_C_TO_STRING_NOSLASHESCAPE, &length) : NULL;
    if (quoted)
        parser_emit(parser, CHAT_ARGUMENTS, (struct span){quoted + 1, length - 2});
    else
        parser->stopped = !fail_memory(parser->setup.error);
    json_object_put(string);
}

static void put(struct parser *parser, const char *text) {
    parser_emit(parser, CHAT_ARGUMENTS, span_of(text));
}

/* Some templates show the model True and None, as Python prints them. */
static void put_whole_value(struct parser *parser, struct span text) {
    struct span word = span_trim_start(span_trim_end(text));
    if (span_is(word, "True")) word = span_of("true");
    if (span_is(word, "False")) word = span_of("false");
    if (span_is(word, "None")) word = span_of("null");
    struct json_object *value = NULL;
    if (json_read(word, &value, NULL) && value_types(value) & parser->types & ~TYPE(string)) {
        parser_emit(parser, CHAT_ARGUMENTS, word);
    } else {
        put(parser, "\"");
        put_escaped(parser, text);
        put(parser, "\"");
    }
    json_object_put(value);
}

static bool read_value(struct parser *parser) {
    struct span text;
    bool over = parser_read_to(parser, MARKS(MARK_VALUE_CLOSE, MARK_PADDED_CLOSE), &text) != FOUND_NOTHING_YET;
    if (parser->types == TYPE(string)) {
        put_escaped(parser, text);
        if (over) put(parser, "\"");
    } else {
        parser_append(parser, &parser->piece, text);
        if (over) put_whole_value(parser, text_span(&parser->piece));
    }
    return over && parser_enter(parser, read_tags);
}

static bool read_value_start(struct parser *parser) {
    if (!parser_rest(parser).length) return false;
    parser_take(parser, parser->setup.dialect->marks[MARK_PADDED_CLOSE] && *parser_rest(parser).bytes == '\n');
    if (parser->types == TYPE(string)) put(parser, "\"");
    parser->piece.count = 0;
    return parser_enter(parser, read_value);
}

static bool read_value_open(struct parser *parser) {
    const char *const *marks = parser->setup.dialect->marks;
    int found = marks[MARK_VALUE_OPEN] ? parser_expect(parser, MARKS(MARK_VALUE_OPEN, MARK_JSON_OPEN)) : FOUND_OTHER;
    if (found == FOUND_NOTHING_YET) return false;
    if (marks[MARK_JSON_OPEN] && found == FOUND_OTHER) parser_take(parser, *parser_rest(parser).bytes == '>');
    if (marks[MARK_JSON_OPEN] && found >= 0) parser->types = found == MARK_JSON_OPEN ? ~TYPE(string) : TYPE(string);
    return parser_enter(parser, read_value_start);
}

static bool read_key(struct parser *parser) {
    struct span text;
    bool over = parser_read_to(parser, MARKS(MARK_KEY_CLOSE), &text) != FOUND_NOTHING_YET;
    parser_append(parser, &parser->piece, text);
    if (!over) return false;
    struct span key = text_span(&parser->piece);
    parser->types = allowed_types(&(struct search){.root = parser->schema}, parser->schema, key.bytes);
    put(parser, parser->has_arguments ? ", \"" : "{\"");
    put_escaped(parser, key);
    put(parser, "\": ");
    parser->has_arguments = true;
    return parser_enter(parser, read_value_open);
}

void parser_end_tags(struct parser *parser) {
    put(parser, parser->has_arguments ? "}" : "{}");
}

bool read_tags(struct parser *parser) {
    int found = parser_expect(parser, MARKS(MARK_KEY_OPEN));
    if (found == FOUND_NOTHING_YET) return false;
    parser->piece.count = 0;
    if (found == FOUND_OTHER) parser_end_tags(parser);
    return parser_enter(parser, found == FOUND_OTHER ? read_between_calls : read_key);
}
