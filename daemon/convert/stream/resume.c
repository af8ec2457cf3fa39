/* Holding a journal against the source, the options and the files on the disk. */
#include "daemon/convert/stream/resume.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "proto/support/log.h"

static bool refuse_other_layout(const struct journal *journal, const struct conversion *conversion,
                                struct error *error) {
    if (strncmp(journal->options, conversion->options, sizeof journal->options - 1) == 0)
        return fail(error,
                    "the source has changed since the conversion in %s was begun: it has other tensors, settings or "
                    "another tokenizer; put it back to go on, or add --overwrite to start afresh",
                    journal->path);
    for (const char *at = journal->options; *at; at++)
        if ((unsigned char)*at < ' ')
            return fail(error, "%s is damaged; add --overwrite to start afresh", journal->path);
    return fail(error,
                "the options have changed: the conversion in %s was begun as \"%s\"; use those to go on, or add "
                "--overwrite to start afresh",
                journal->path, journal->options);
}

/* A write that failed after a kill is reported here. */
static bool reaches_disk(const char *path, int64_t size) {
    int descriptor = size_on_disk(path) >= size ? open(path, O_WRONLY | O_CLOEXEC | O_NOFOLLOW) : -1;
    bool reached = descriptor >= 0 && fdatasync(descriptor) == 0;
    if (descriptor >= 0) close(descriptor);
    return reached;
}

static struct place place_borne_out(const struct journal *journal, const struct destination *destination) {
    struct place saved = journal->saved;
    for (int64_t i = 0; i < destination->count && i <= saved.file; i++) {
        const struct destination_file *file = &destination->files[i];
        int64_t size = size_on_disk(file->partial);
        if (size < 0 && saved.file == step_name(destination)) size = size_on_disk(file->path);
        if (i < saved.file ? size == file->size
                           : size <= file->size && (size >= saved.position.offset || !saved.position.offset))
            continue;
        log_warning("%s is not as the journal left it, so the work goes on from that file's start", file->partial);
        return (struct place){i, {0}};
    }
    bool cached = saved.file < destination->count &&
                  reaches_disk(destination->files[saved.file].partial, journal->cached.position.offset);
    return cached ? journal->cached : saved;
}

/* The offset of the first segment that needs a changed file, or -1. */
static int64_t first_use(const struct journal *journal, const struct checkpoint *source, const struct output *output) {
    for (int64_t i = 0; i < output_segment_count(output); i++) {
        const struct segment *segment = &output_segments(output)[i];
        for (int64_t v = 0; v < segment->stack.view_count; v++) {
            const struct view *view = &output_views(output, segment)[v];
            if (!journal_knows_source(journal, source, view->file) ||
                (view->scales.type != SCALE_NONE && !journal_knows_source(journal, source, view->scales.file)))
                return segment->offset;
        }
    }
    return -1;
}

static bool step_back(const struct journal *journal, const struct destination *destination, struct place *place,
                      struct error *error) {
    const struct conversion *conversion = destination->conversion;
    for (int i = 0; i < destination->count && i <= place->file; i++) {
        struct output output;
        bool ok = conversion_lay_out(conversion, i, &output, error);
        int64_t offset = ok ? first_use(journal, conversion->source, &output) : -1;
        output_free(&output);
        if (!ok) return false;
        if (offset >= 0 && (i < place->file || offset < place->position.offset))
            *place = (struct place){i, {.offset = offset}};
    }
    return true;
}

bool resume_find(const struct journal *journal, const struct destination *destination, bool overwrite,
                 struct place *place, struct error *error) {
    const struct checkpoint *source = destination->conversion->source;
    *place = (struct place){0};
    if (journal->state == JOURNAL_EMPTY) return true;
    if (journal->state == JOURNAL_UNREADABLE)
        return overwrite ||
               fail(error, "%s is damaged, or is from a later version of kmoe; add --overwrite to start afresh",
                    journal->path);
    if (journal->layout != destination->layout)
        return overwrite || refuse_other_layout(journal, destination->conversion, error);

    *place = place_borne_out(journal, destination);
    int changed = 0;
    while (changed < source->file_count && journal_knows_source(journal, source, changed)) changed++;
    if (changed < source->file_count && !overwrite)
        return fail(
            error,
            "the source file %s has changed since the conversion in %s was begun; add --overwrite to go on from "
            "the first tensor that needs a changed file",
            source->files[changed].path, journal->path);
    if (changed < source->file_count && !step_back(journal, destination, place, error)) return false;
    /* Files that had their names already are no longer there to be written to. */
    if (journal->saved.file == step_name(destination) && place->file != journal->saved.file) *place = (struct place){0};
    return true;
}
