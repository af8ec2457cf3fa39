/* What the parts of the reply parser share. */
#pragma once

#include "client/text/chat/parser.h"
#include "client/text/chat/text.h"

/* A state of the parser reads on from parser_rest, and returns false if it must wait for more. */
typedef bool parser_state(struct parser *parser);

/* The way through one JSON value. */
struct scanner {
    size_t depth;
    bool quoted, escaped;
};

struct parser {
    struct parser_setup setup;
    struct coded_mark marks[MARK_COUNT];
    parser_state *state;
    bool stopped;

    struct array pending; /* text that has not been read, from `at` on */
    size_t at;

    /* While it is unsure, what is read is kept, and becomes content if it turns out to be nothing else. */
    bool unsure;
    struct array kept;

    struct array blanks; /* white space that is given out only if more text follows */
    bool trims;          /* white space is dropped until some text comes */
    bool reasoned, called, has_content;
    bool after_call; /* no text has followed the last call */

    /* The call that is being read. */
    struct array piece;         /* its name, or a key or a value */
    struct array early;         /* arguments that came before the name */
    struct json_object *schema; /* of its parameters; borrowed */
    bool wrapped, has_arguments;
    struct scanner scanner;
    int member;     /* which member of a call's object `piece` is the value of */
    unsigned types; /* that a tagged value may have */
};

enum { FOUND_NOTHING_YET = -1, FOUND_OTHER = -2 };

#define MARKS(...)                                                                                                     \
    (const enum mark[]) {                                                                                              \
        __VA_ARGS__, MARK_COUNT                                                                                        \
    }

/* parser.c */
struct span parser_rest(const struct parser *parser);
struct span parser_take(struct parser *parser, size_t length);
void parser_append(struct parser *parser, struct array *text, struct span more);
/* Reads up to the first of these marks and past it, or as far as is safe. Returns the mark, or FOUND_NOTHING_YET. */
int parser_read_to(struct parser *parser, const enum mark *marks, struct span *before);
/* Passes white space, and tells which of these marks comes next, without reading it. */
int parser_peek(struct parser *parser, const enum mark *marks);
/* Likewise, and reads it. */
int parser_expect(struct parser *parser, const enum mark *marks);
/* Gives out the text without its control bytes. */
void parser_emit(struct parser *parser, enum chat_event_kind kind, struct span text);
/* Both are true, for `return`. The second gives out what was kept. */
bool parser_enter(struct parser *parser, parser_state *state);
bool parser_give_up(struct parser *parser);
parser_state read_content, read_header;

/* parser_calls.c */
/* False, with no event, if the name cannot be a tool's. */
bool parser_announce(struct parser *parser, struct span name);
parser_state read_between_calls, read_arguments, read_object_key;

/* parser_tags.c */
parser_state read_tags;
void parser_end_tags(struct parser *parser);
