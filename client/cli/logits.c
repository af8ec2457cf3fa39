/* kmoe logits: writes rows of logits as a NumPy file. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/command.h"
#include "client/cli/input.h"
#include "client/cli/writing.h"

enum { NPY_PREAMBLE_BYTES = 10, NPY_HEADER_BYTES = 128 };

struct logits_options {
    char *tokens, *output;
    bool last;
};

struct npy_writer {
    const char *path;
    struct replacement file; /* unless the stream is standard output */
    FILE *stream;
    size_t rows;
    bool started;
    struct error *error;
};

static bool write_failed(const struct npy_writer *writer) {
    return fail(writer->error, "cannot write %s: %s", writer->path, strerror(errno));
}

static bool writer_open(struct npy_writer *writer) {
    writer->stream = stdout;
    if (!strcmp(writer->path, "-")) return true;
    if (!replacement_open(&writer->file, writer->path, 0666)) return write_failed(writer);
    replacement_sweep(&writer->file);
    writer->stream = writer->file.stream;
    return true;
}

static bool writer_close(struct npy_writer *writer, bool whole) {
    if (!writer->file.stream) return whole;
    return replacement_close(&writer->file, whole) || (whole && write_failed(writer));
}

static bool write_row(void *context, size_t position, const float *logits, size_t vocabulary) {
    (void)position;
    struct npy_writer *writer = context;
    if (!writer->started) {
        char shape[NPY_HEADER_BYTES];
        snprintf(shape, sizeof shape, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu), }", writer->rows,
                 vocabulary);
        int length = NPY_HEADER_BYTES - NPY_PREAMBLE_BYTES;
        fprintf(writer->stream, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, length, 0, length - 1, shape);
        writer->started = true;
    }
    return fwrite(logits, sizeof *logits, vocabulary, writer->stream) == vocabulary || write_failed(writer);
}

static int write_logits(const struct invocation *call, const struct id_list *tokens) {
    const struct logits_options *options = call->options;
    struct npy_writer writer = {
        .path = options->output, .rows = options->last ? 1 : tokens->count, .error = call->error};
    cancel_on_signals(call->client);
    bool whole = writer_open(&writer) && !exit_status(call, kmoe_logits(call->client, tokens->ids, tokens->count,
                                                                        options->last, write_row, &writer));
    return writer_close(&writer, whole) ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run_logits(const struct invocation *call) {
    const struct logits_options *options = call->options;
    if (!options->tokens || !options->output)
        return usage_error(call, "logits needs --tokens 1,2,3 and --output FILE.npy");
    struct id_list tokens = {0};
    int status = ids_read(options->tokens, &tokens, call->error);
    if (!status && !tokens.count) status = usage_error(call, "the list is empty; give at least one id");
    if (status)
        error_prefix(call->error, "--tokens");
    else
        status = write_logits(call, &tokens);
    free(tokens.ids);
    return status;
}

#define OPTION(member) offsetof(struct logits_options, member)
static const struct option_spec table[] = {
    {"tokens", OPTION_TEXT, OPTION(tokens), "IDS", .help = "Token ids, as in 1,2,3, or @FILE. No token is added"},
    {"output", OPTION_PATH, OPTION(output), "FILE", .help = "Gets float32 [tokens, vocabulary]; - is standard output",
     .letter = 'o'},
    {"last", OPTION_FLAG, OPTION(last), .help = "Only the last position's row"},
    {0},
};

const struct command logits_command = {
    .name = "logits",
    .synopsis = "--tokens IDS --output FILE.npy [--last]",
    .summary = "Write the logits at each position as a NumPy file",
    .options = table,
    .options_size = sizeof(struct logits_options),
    .run = run_logits,
};
