/* What the commands that take text share. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/input.h"

#define LITERAL_OPTION(offset)                                                                                         \
    { "literal", OPTION_FLAG, offset, .help = "The name of a control token, such as <|im_end|>, is plain text" }

struct text_source {
    const char *text; /* or NULL, to read */
    const char *path; /* NULL is standard input */
    bool unix_lines;  /* a file's CR LF and CR become LF */
};

/* Replaces `list` with the text's tokens; `flags` are kmoe_tokenize's. Returns an exit status. */
int text_tokenize(const struct invocation *call, struct kmoe_tokenizer *tokenizer, struct text_source source,
                  unsigned flags, struct id_list *list);
