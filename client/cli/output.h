/* Writes tokens to a stream as text. */
#pragma once

#include <stdio.h>

#include "client/lib/kmoe.h"
#include "proto/support/error.h"

struct text_output {
    struct kmoe_decoder *decoder; /* NULL unless it is open */
    FILE *stream;                 /* borrowed */
    bool mid_line;
};

/* `flags` are kmoe_decoder_open's. */
bool output_open(struct text_output *output, const struct kmoe_tokenizer *tokenizer, unsigned flags, FILE *stream,
                 struct error *error);
void output_token(struct text_output *output, int32_t id);

/* On a terminal, this ends the line. Anything else gets the text alone. */
void output_close(struct text_output *output);
