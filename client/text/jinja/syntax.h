/* A template's tree, and the parser that makes it. */
#pragma once

#include "client/text/jinja/lexer.h"

/* The comments name the members that each kind uses. */
enum node_kind {
    NODE_CONSTANT,  /* value */
    NODE_NAME,      /* name */
    NODE_LIST,      /* items */
    NODE_TUPLE,     /* items */
    NODE_DICT,      /* items: a key, its value, and so on */
    NODE_ATTRIBUTE, /* subject.name */
    NODE_ITEM,      /* subject[other] */
    NODE_SLICE,     /* subject[items], of which there are three */
    NODE_CALL,      /* subject(items) */
    NODE_FILTER,    /* subject | name(items); with no subject, it filters a block's text */
    NODE_TEST,      /* subject is name(items) */
    NODE_KEYWORD,   /* among arguments or parameters: name=subject */
    NODE_SPREAD,    /* among arguments: *subject, or with OPERATOR_POWER **subject */
    NODE_NOT,       /* subject */
    NODE_AND,       /* subject, other */
    NODE_OR,        /* subject, other */
    NODE_BINARY,    /* subject operator other; with no subject, a sign */
    NODE_COMPARE,   /* subject, and items that each have an operator and an other */
    NODE_CHOICE,    /* subject if condition else other */

    NODE_PRINT,  /* subject */
    NODE_DO,     /* subject */
    NODE_IF,     /* items, each with a condition, unless it is the else, and a body */
    NODE_FOR,    /* for target in subject if condition, body, else other; `value` is true if it is recursive */
    NODE_SET,    /* target = subject */
    NODE_BLOCK,  /* body's text through the filters in subject, if any, to target or else to the output */
    NODE_MACRO,  /* name(items), body */
    NODE_CALLER, /* the call in subject, with the macro in other as its caller */
    NODE_WITH,   /* items, which are sets, and body */
    NODE_BREAK,
    NODE_CONTINUE,
};

enum operator_kind {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_JOIN,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR,
    OPERATOR_REMAINDER,
    OPERATOR_POWER,
    OPERATOR_EQUAL,
    OPERATOR_UNEQUAL,
    OPERATOR_LESS,
    OPERATOR_AT_MAX,
    OPERATOR_GREATER,
    OPERATOR_AT_MIN,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
};

extern const char *const operator_spellings[];

struct syntax_node {
    enum node_kind kind;
    enum operator_kind operation;
    int line;
    struct value value;
    const struct text *name;
    const struct syntax_node *subject, *other, *condition, *target;
    const struct syntax_node *items, *body; /* each a chain, linked by `next` */
    const struct syntax_node *next;
};

struct syntax {
    struct work *work;
    const struct lexer_token *token;
    bool in_loop;
};

/* parse_expression.c. A word is a name or an operator. */
struct syntax_node *node_create(struct syntax *syntax, enum node_kind kind);
/* Puts the node at the end of a chain, and returns the new end. */
const struct syntax_node **node_link(const struct syntax_node **end, struct syntax_node *node);
bool token_is(const struct lexer_token *token, const char *word);
bool syntax_take(struct syntax *syntax, const char *word);
void syntax_expect(struct syntax *syntax, const char *word);
_Noreturn void syntax_unexpected(struct syntax *syntax, const char *expected);
const struct text *parse_name(struct syntax *syntax);
struct syntax_node *parse_expression(struct syntax *syntax);
/* One expression, or several with commas as a tuple. Without `choices`, it stops at an `if`. */
struct syntax_node *parse_tuple(struct syntax *syntax, bool choices);
/* One filter, after its bar. */
struct syntax_node *parse_filter(struct syntax *syntax, const struct syntax_node *subject);

/* parse_statement.c */
const struct syntax_node *parse_template(struct work *work, const struct lexer_token *tokens);
