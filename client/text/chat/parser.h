/* Splits a reply into reasoning, content and tool calls as it streams. How the text is cut makes no difference, and
 * what looks like a call but names no tool is content. */
#pragma once

#include "client/text/chat/chat.h"
#include "client/text/chat/dialect.h"

/* Where the prompt has left off. */
enum opening {
    OPENING_FRESH,     /* the model may reason first */
    OPENING_REASONING, /* the template has opened the reasoning */
    OPENING_ANSWER,    /* it has closed it too */
    OPENING_CONTINUED, /* in the middle of the content */
};

/* All is borrowed. */
struct parser_setup {
    const struct dialect *dialect;
    const struct controls *controls;
    enum opening opening;
    struct json_object *tools; /* each one's parameters by its name; with NULL, no call is looked for */
    bool json_content;         /* once content has begun, no call follows */
    chat_listener *listener;   /* gets texts and calls, the latter with a name alone */
    void *context;
    struct error *error;
};

struct parser;

/* NULL sets the error. */
struct parser *parser_create(const struct parser_setup *setup);
void parser_free(struct parser *parser);

/* `text` is whole characters, and control bytes. Both are false once the listener has been, or memory has run out. */
bool parser_feed(struct parser *parser, struct span text);
/* `cut` says that the reply met its limit, so that no call is made to look complete. */
bool parser_finish(struct parser *parser, bool cut);

bool parser_is_reasoning(const struct parser *parser);

/* Whether a tool's name may have this byte. */
bool is_name_byte(char byte);
enum { MAX_NAME_LENGTH = 256 };
