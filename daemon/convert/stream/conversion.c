/* Writing a conversion's files, and keeping its journal. */
#include "daemon/convert/stream/conversion.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
#include <zlib.h>

#include "daemon/checkpoint/files.h"
#include "daemon/convert/stream/disk.h"
#include "daemon/convert/stream/progress.h"
#include "daemon/convert/stream/resume.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

struct output_writer {
    const struct manner *manner;
    struct destination destination;
    struct journal journal;
    struct progress progress;

    int64_t file; /* that is being written */
    const char *path;
    int descriptor;
    int64_t bytes_before, synced; /* of the files before it, and of this one */
    bool sync_failed;
};

bool conversion_lay_out(const struct conversion *conversion, int file, struct output *output, struct error *error) {
    *output = (struct output){0};
    conversion->lay_out(conversion->context, file, output);
    return output_is_whole(output) || fail_memory(error);
}

static bool write_job(void *context, struct convert_job *job, struct workbench *bench, struct error *error) {
    const struct output_writer *writer = context;
    const struct segment *segment = job->segment;
    uint8_t *bytes = job_encode(job, bench, error);
    if (!bytes) return false;
    for (int i = 0; i < segment->echo_count; i++) {
        const struct echo *echo = &BYTES_ITEMS(job->output->echoes, struct echo)[segment->first_echo + i];
        if (!file_read_at(writer->descriptor, writer->path, echo->from, bytes + echo->to, sizeof(uint32_t), error))
            return false;
    }
    if (segment->crc_at) job->crc = crc32_z(0, bytes, job->size);
    return disk_write(writer->descriptor, writer->path, job->offset, bytes, job->size, error);
}

static bool note_position(void *context, const struct segment *segment, const struct position *position,
                          struct error *error) {
    const struct output_writer *writer = context;
    if (segment->crc_at && position->offset == segment->offset + segment->size &&
        !disk_write(writer->descriptor, writer->path, segment->crc_at, &position->crc, sizeof position->crc, error))
        return false;
    return journal_note(&writer->journal, (struct resume_point){writer->file, *position}, error);
}

/* What is on the disk leaves the page cache, which would otherwise fill the machine's memory. */
static bool save_position(void *context, const struct position *position, struct error *error) {
    struct output_writer *writer = context;
    progress_show(&writer->progress, writer->bytes_before + position->offset);
    if (position->offset == writer->synced) return true;
    writer->sync_failed = !disk_sync(writer->descriptor, writer->path, error);
    if (writer->sync_failed) return false;
    posix_fadvise(writer->descriptor, 0, position->offset, POSIX_FADV_DONTNEED);
    writer->synced = position->offset;
    return journal_save(&writer->journal, (struct resume_point){writer->file, *position}, error);
}

static bool write_file(struct output_writer *writer, struct resume_point place, struct error *error) {
    const struct conversion *conversion = writer->destination.conversion;
    writer->file = place.file;
    writer->path = writer->destination.files[place.file].partial;
    writer->synced = place.position.offset;
    if (!disk_make_folder(writer->path, error)) return false;
    writer->descriptor = open(writer->path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (writer->descriptor < 0) return disk_fail(error, "create", writer->path);
    posix_fadvise(writer->descriptor, 0, 0, POSIX_FADV_RANDOM); /* for echoes */
    struct output output;
    struct stage stage = {.context = writer, .work = write_job, .passed = note_position, .tick = save_position};
    bool ok = conversion_lay_out(conversion, (int)place.file, &output, error) &&
              (ftruncate(writer->descriptor, place.position.offset) == 0 || disk_fail(error, "write", writer->path)) &&
              pipeline_run(conversion->source, &output, place.position, writer->manner->threads, &stage, error);
    output_free(&output);
    close(writer->descriptor);
    /* The kernel has dropped what it could not write, and says so only once. */
    if (writer->sync_failed) journal_note(&writer->journal, (struct resume_point){0}, &(struct error){""});
    return ok;
}

static int64_t bytes_before(const struct destination *destination, int64_t file) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < file && i < destination->count; i++) bytes += destination->files[i].size;
    return bytes;
}

static bool write_files(struct output_writer *writer, struct resume_point place, struct error *error) {
    const struct destination *destination = &writer->destination;
    writer->bytes_before = bytes_before(destination, place.file);
    writer->progress = progress_start(destination->size, writer->bytes_before + place.position.offset);
    for (; place.file < destination->count; writer->bytes_before += destination->files[place.file - 1].size) {
        if (!write_file(writer, place, error)) return false;
        place = (struct resume_point){place.file + 1, {0}};
        if (!journal_save(&writer->journal, place, error)) return false;
    }
    if (place.file == step_clear(destination) &&
        !(destination_check(destination, writer->manner->overwrite, error) &&
          destination_clear_finished(destination, error) &&
          journal_save(&writer->journal, (struct resume_point){step_name(destination), {0}}, error)))
        return false;
    if (!destination_name(destination, error) || !journal_remove(&writer->journal, error)) return false;
    progress_end(&writer->progress);
    return true;
}

static void print_files(const struct destination *destination) {
    for (int i = 0; i < destination->count; i++)
        printf("%10s  %s\n", size_format(destination->files[i].size).text, destination->files[i].path);
}

static bool check_and_write(struct output_writer *writer, struct error *error) {
    const struct destination *destination = &writer->destination;
    const struct conversion *conversion = destination->conversion;
    const struct manner *manner = writer->manner;
    struct resume_point place;
    if (!resume_find(&writer->journal, destination, manner, &place, error)) return false;
    if (place.file < step_name(destination) &&
        !(destination_check(destination, manner->overwrite, error) && destination_check_room(destination, error)))
        return false;
    int64_t done = bytes_before(destination, place.file) + place.position.offset;
    log_info("%s %s in %d file%s%s", manner->dry_run ? "would write" : "writing", size_format(destination->size).text,
             destination->count, destination->count == 1 ? "" : "s",
             manner->dry_run ? "" : "; if this is stopped, the same command goes on with it");
    if (done) log_info("resuming after the %s that an earlier run wrote", size_format(done).text);
    if (!manner->dry_run &&
        !(disk_make_folder(writer->journal.path, error) && journal_claim(&writer->journal, error) &&
          (done || destination_clear_partial(destination, error)) &&
          journal_begin(&writer->journal, conversion->source, destination->layout, conversion->options, place, error) &&
          write_files(writer, place, error)))
        return false;
    print_files(destination);
    return true;
}

bool conversion_run(const struct conversion *conversion, const struct manner *manner, struct error *error) {
    struct output_writer writer = {.manner = manner};
    struct bytes name = {0};
    bytes_print(&name, "%s.journal", conversion->stem);
    bool ok =
        journal_open(&writer.journal, name.failed ? NULL : path_join(conversion->folder, (char *)name.data), error) &&
        destination_survey(&writer.destination, conversion, error) && check_and_write(&writer, error);
    destination_free(&writer.destination);
    journal_close(&writer.journal);
    bytes_free(&name);
    return ok;
}
