/* Inside a grammar: its rules, and the calls that only its own files use. */
#pragma once

#include "client/text/grammar/grammar.h"

enum rule_kind {
    RULE_CHOICE,   /* children[first .. first + count) */
    RULE_SEQUENCE, /* likewise */
    RULE_REPEAT,   /* the rule `first`, from `min` to `max` times */
    RULE_LITERAL,  /* bytes[first .. first + count) */
    RULE_BYTE,     /* one of the set of 256 bits at bytes[first] */
    RULE_TOKEN,    /* the id `first` */
    RULE_TEXT,     /* UTF-8 without the stop at bytes[first .. first + count) */
    RULE_STRING,   /* from `min` to `max` characters, as they stand between JSON's quotes */
};

struct rule {
    uint8_t kind;
    bool possible; /* some reply matches it. Set by grammar_finish */
    int32_t first, count;
    int32_t min, max; /* a negative `max` is no limit */
};

enum { NEVER, NOTHING };                              /* two rules that every grammar has */
enum { MAX_COUNT = 1 << 24, MAX_STOP_LENGTH = 1024 }; /* a larger `max` is no limit, since no reply is so long */

struct grammar {
    struct array rules, children, bytes;
    grammar_rule root, space;
    bool failed;
    bool partial; /* it allows values that their schemas do not */
    struct error error;
};

/* Keeps the first failure, and is NEVER. */
#define grammar_fail(grammar, ...)                                                                                     \
    ((grammar)->failed ? NEVER : (error_set(&(grammar)->error, __VA_ARGS__), (grammar)->failed = true, NEVER))

#define RULES(...) (const grammar_rule[]){__VA_ARGS__}, sizeof((grammar_rule[]){__VA_ARGS__}) / sizeof(grammar_rule)
#define SEQUENCE(grammar, ...) grammar_sequence(grammar, RULES(__VA_ARGS__))
#define CHOICE(grammar, ...) grammar_choice(grammar, RULES(__VA_ARGS__))
#define OPTIONAL(grammar, rule) CHOICE(grammar, NOTHING, rule)

/* array_append, with a failure kept in the grammar. */
bool grammar_append(struct grammar *grammar, struct array *array, const void *items, size_t count, size_t size);
/* A list of rules that grows, and then becomes one rule and is freed. */
void grammar_collect(struct grammar *grammar, struct array *rules, grammar_rule rule);
grammar_rule grammar_collected(struct grammar *grammar, struct array *rules, enum rule_kind kind);

grammar_rule grammar_bytes(struct grammar *grammar, struct span bytes);
grammar_rule grammar_byte_set(struct grammar *grammar, const uint8_t set[32]);
grammar_rule grammar_byte_range(struct grammar *grammar, int low, int high);
grammar_rule grammar_string(struct grammar *grammar, int min, int max);

/* For a rule that holds itself. It must read something before it does. */
grammar_rule grammar_declare(struct grammar *grammar);
void grammar_define(struct grammar *grammar, grammar_rule declared, grammar_rule rule);

/* characters.c */

enum { LAST_CHARACTER = 0x10ffff };

struct character_range {
    int32_t low, high;
};

/* Any character that is in one of the ranges, or with `negated` in none. The ranges are sorted in place. With no
 * `stop` it is spelled as in a JSON string, and in one way only. With one it is bare, and not the first of `stop`. */
grammar_rule grammar_characters(struct grammar *grammar, struct character_range *ranges, size_t count, bool negated,
                                const char *stop);

/* A member's name that is none of these, which are sorted in place. A bare one is a word. */
grammar_rule grammar_other_name(struct grammar *grammar, const char **names, size_t count, bool bare);

/* pattern.c. A string of a bounded length in which a regular expression is found. Returns NULL, or why the expression
 * cannot be enforced. */
const char *grammar_pattern(struct grammar *grammar, struct span pattern, int min, int max, const char *stop,
                            grammar_rule *rule);

/* numbers.c */

enum { MAX_MULTIPLE = 1000 };

struct number_bound {
    long double value; /* which holds any double and any 64-bit integer */
    bool exclusive;
};

struct number_range {
    struct number_bound low, high;
    int multiple; /* 0 if fractions are allowed, and 1 for any integer */
};

grammar_rule grammar_number(struct grammar *grammar, const struct number_range *range);
