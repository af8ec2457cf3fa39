/* kmoe logits: writes rows of logits as a NumPy file. */
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/command.h"
#include "client/cli/input.h"
#include "client/cli/places.h"

enum { NPY_PREAMBLE_BYTES = 10, NPY_HEADER_BYTES = 128 };

struct logits_options {
    char *tokens, *output;
    bool last;
};

struct npy_writer {
    const char *path;
    struct path partial; /* the file's name until it is whole; "" for what is written in place, such as a pipe */
    struct path target;  /* its name after that, with links followed */
    FILE *stream;
    size_t rows;
    bool started;
    struct error *error;
};

static bool write_failed(const struct npy_writer *writer) {
    return fail(writer->error, "cannot write %s: %s", writer->path, strerror(errno));
}

/* These lead to a file that the caller holds open, and it would not see one that was renamed over it. */
static bool names_descriptor(const char *path) {
    return !fnmatch("/dev/std*", path, 0) || !fnmatch("/dev/fd/*", path, 0) || !fnmatch("/proc/*/fd/*", path, 0);
}

/* The name is random, since process ids repeat in containers, and a killed run leaves its file. */
static bool open_partial(struct npy_writer *writer, const struct stat *old) {
    uint32_t noise;
    writer->target = path_of("%s", writer->path);
    if ((old && !realpath(writer->path, writer->target.text)) || getrandom(&noise, sizeof noise, 0) < 0) return false;
    writer->partial = path_of("%s.partial-%08" PRIx32, writer->target.text, noise);
    writer->stream = fopen(writer->partial.text, "wbxe");
    if (writer->stream && old) fchmod(fileno(writer->stream), old->st_mode & ACCESSPERMS); /* FAT has no modes */
    return writer->stream != NULL;
}

static bool writer_open(struct npy_writer *writer) {
    if (!strcmp(writer->path, "-")) {
        writer->stream = stdout;
        return true;
    }
    struct stat info;
    if (lstat(writer->path, &info)) return open_partial(writer, NULL) || write_failed(writer);
    if (!names_descriptor(writer->path) && !stat(writer->path, &info) && S_ISREG(info.st_mode))
        return open_partial(writer, &info) || write_failed(writer);
    writer->stream = fopen(writer->path, "wbe");
    return writer->stream || write_failed(writer);
}

static bool writer_close(struct npy_writer *writer, bool whole) {
    if (writer->stream && writer->stream != stdout && fclose(writer->stream) && whole) whole = write_failed(writer);
    if (!writer->stream || !*writer->partial.text) return whole;
    if (whole && rename(writer->partial.text, writer->target.text)) whole = write_failed(writer);
    if (!whole) unlink(writer->partial.text);
    return whole;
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
