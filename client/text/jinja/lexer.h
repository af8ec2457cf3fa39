/* A template's source as tokens, with trim_blocks and lstrip_blocks as transformers sets them. */
#pragma once

#include "client/text/jinja/value.h"

enum token_kind {
    TOKEN_END,
    TOKEN_DATA,
    TOKEN_PRINT_OPEN,
    TOKEN_PRINT_CLOSE,
    TOKEN_TAG_OPEN,
    TOKEN_TAG_CLOSE,
    TOKEN_NAME,
    TOKEN_OPERATOR,
    TOKEN_STRING,
    TOKEN_NUMBER,
};

struct lexer_token {
    enum token_kind kind;
    int line;
    const struct text *spelling;
    struct value value;       /* of a string or number */
    struct lexer_token *next; /* the end's is itself */
};

/* The tokens do not point into `source`. */
const struct lexer_token *lex(struct work *work, struct span source);
