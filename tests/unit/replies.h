/* Runs the reply parser over a text, and writes down what it finds. */
#pragma once

#include "client/text/chat/parser.h"

struct reply_trial {
    const struct dialect *dialect;
    enum opening opening;
    const char *tools; /* JSON, or NULL */
    bool json_content;
    bool controls; /* marks such as <|end|> are control tokens, and the text has them by name */
    bool cut;
    size_t step;   /* characters in each piece that is fed; 0 feeds it whole */
    unsigned seed; /* unless it is 0, each piece has a random number of characters, up to `step` */
};

/* In a text, this stands for nothing, and keeps a name from being a control token. */
enum { TOKEN_BREAK = 1 };

/* As in "[reasoning]Hm.[content]Hi.[call f]{}", with neighbours of a kind joined. The caller frees it. It aborts on an
 * event that breaks chat.h's promises, and on a finished call whose arguments are no JSON object. `text` is UTF-8. */
char *reply_trace(const struct reply_trial *trial, struct span text);

const struct dialect *dialect_named(const char *name);
