/* Writes tokens to a stream as text. The stream keeps any error for whoever flushes it. */
#include "client/cli/output.h"

#include <unistd.h>

bool output_open(struct text_output *output, const struct kmoe_tokenizer *tokenizer, unsigned flags, FILE *stream,
                 struct error *error) {
    *output = (struct text_output){kmoe_decoder_open(tokenizer, flags), stream, false};
    return output->decoder || fail_memory(error);
}

static void write_text(struct text_output *output, const char *text, size_t length) {
    if (!length) return;
    fwrite(text, 1, length, output->stream);
    output->mid_line = text[length - 1] != '\n';
}

void output_token(struct text_output *output, int32_t id) {
    size_t length;
    const char *text = kmoe_decode(output->decoder, id, &length);
    write_text(output, text, length);
}

void output_close(struct text_output *output) {
    if (!output->decoder) return;
    size_t length;
    const char *text = kmoe_decode_end(output->decoder, &length);
    write_text(output, text, length);
    if (output->mid_line && isatty(fileno(output->stream))) fputc('\n', output->stream);
    kmoe_decoder_close(output->decoder);
    output->decoder = NULL;
}
