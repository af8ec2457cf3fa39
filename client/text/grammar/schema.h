/* Inside the reader of JSON Schemas. */
#pragma once

#include <json.h>

#include "client/text/grammar/interner.h"
#include "client/text/grammar/rules.h"
#include "client/text/json/read.h"

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

/* How a value is written: as JSON, with a string bare, or as an object's members in tags. */
enum form { FORM_JSON, FORM_BARE, FORM_TAGGED };

enum { MAX_PARTS = 64, MAX_PLACE_LENGTH = 400 };

/* All the schemas that one value must meet, with each "$ref" and "allOf" followed. */
struct demands {
    unsigned types;
    int count;
    struct json_object *parts[MAX_PARTS];
    uint8_t chosen[MAX_PARTS]; /* a bit for the part's "anyOf" and its "oneOf", once a branch is among the parts */
};

#define NO_DEMANDS ((struct demands){.types = TYPE_ANY})

struct schema_reader {
    struct grammar *grammar;
    struct json_object *root;
    const struct grammar_tags *tags;
    struct interner seen; /* demands, which number `rules` */
    struct array rules;
    int depth;
    long steps;
    bool has_reference;
    struct json_object *inner_id; /* a schema with a base address of its own */
    grammar_rule comma, colon;
};

static inline struct json_object *keyword(struct json_object *schema, const char *name) {
    return json_object_object_get(schema, name);
}

static inline bool has_keyword(struct json_object *schema, const char *name) {
    return json_object_object_get_ex(schema, name, NULL);
}

static inline bool has_syntax(const struct schema_reader *reader, enum argument_syntax syntax) {
    return reader->tags && reader->tags->syntax == syntax;
}

/* A bare string, in the syntax's quotes if it has any. */
static inline grammar_rule schema_quoted(struct schema_reader *reader, grammar_rule bare) {
    if (!has_syntax(reader, SYNTAX_QUOTED)) return bare;
    return SEQUENCE(reader->grammar, reader->tags->quote, bare, reader->tags->quote);
}

/* Notes that the masks allow more than the schema does, so that the finished value needs schema_validate. */
static inline void schema_defer(struct schema_reader *reader) {
    reader->grammar->partial = true;
}

/* schema.c */
grammar_rule schema_rule(struct schema_reader *reader, const struct demands *demands, enum form form);

/* schema_keywords.c */

struct schema_place {
    char text[MAX_PLACE_LENGTH];
};

/* As in "#/properties/a". */
struct schema_place schema_place(struct json_object *root, struct json_object *schema);
/* Fails with the keyword, its place and the reason, and is NEVER. */
grammar_rule schema_refuse(struct schema_reader *reader, struct json_object *schema, const char *name,
                           const char *reason);
/* Counts work against the limit. False once the grammar has failed. */
bool schema_step(struct schema_reader *reader, size_t steps);
/* Checks a schema's keywords and adds it. NULL adds nothing. */
void demands_add(struct schema_reader *reader, struct demands *demands, struct json_object *schema);
/* The first part with the keyword, or NULL. */
struct json_object *demands_find(const struct demands *demands, const char *name);
/* The tightest bounds of a pair such as "minItems" and "maxItems". `max` is -1 for none. */
void demands_counts(const struct demands *demands, const char *min_keyword, const char *max_keyword, int *min,
                    int *max);
/* The types to write: where the schema names none, those that its keywords are about. */
unsigned demands_written_types(const struct demands *demands);
unsigned schema_type_of(struct json_object *value);

/* schema_formats.c */

struct string_format {
    const char *name;
    const char *pattern;   /* NULL if any string will do */
    long double low, high; /* of a number, unless they are equal */
};

/* With no "format", or one that no standard defines, it asks for nothing. */
struct string_format schema_format(struct json_object *schema);
/* Whether the format is "regex", which no pattern describes. */
bool schema_wants_regex(struct json_object *schema);
bool schema_fits_format(struct schema_reader *reader, struct json_object *schema, struct span text);
bool schema_is_pattern(struct span source);
/* Whether the pattern is found in the text. */
bool schema_search(struct schema_reader *reader, struct span source, struct span text);

/* schema_scalars.c */
long double schema_number_of(struct json_object *value);
/* Unlike json-c's own, this takes 1 and 1.0 as the same. */
bool schema_same_value(struct json_object *left, struct json_object *right);
/* The keyword whose bound the number is beyond, or NULL. */
const char *schema_broken_bound(struct json_object *schema, struct json_object *value);
grammar_rule schema_string(struct schema_reader *reader, const struct demands *demands, const char *stop);
grammar_rule schema_number(struct schema_reader *reader, const struct demands *demands);
/* Calls `visit` for each value of the "const" or "enum" that meets the other keywords. False if there is neither. */
bool schema_listed(struct schema_reader *reader, const struct demands *demands,
                   void visit(void *context, struct json_object *value), void *context);
/* Whether each "type", "const" and "enum" allows the value. */
bool schema_lists(struct schema_reader *reader, const struct demands *demands, struct json_object *value);

/* schema_containers.c */
grammar_rule schema_array(struct schema_reader *reader, const struct demands *demands);
grammar_rule schema_object(struct schema_reader *reader, const struct demands *demands, bool tagged);
/* What a member of this name must meet. NULL is any name that is not listed. */
struct demands demands_of_member(struct schema_reader *reader, const struct demands *demands, const char *name);
/* Whether the object that is written may have members that no "properties" or "required" names. */
bool demands_allow_others(const struct demands *demands);

/* A value as JSON, or bare if there is a `stop` and it is a string. */
grammar_rule schema_value(struct schema_reader *reader, struct json_object *value, const char *stop);
