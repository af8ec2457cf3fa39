/* Runs finished jobs again, with a comparison in place of the write. */
#include "daemon/convert/stream/recheck.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "daemon/checkpoint/files.h"
#include "daemon/convert/stream/disk.h"
#include "daemon/convert/stream/progress.h"
#include "kernels/arithmetic.h"

struct recheck {
    const char *path;
    int descriptor;
    struct progress progress;
    struct position reached;
    const struct segment *_Atomic differing;
};

/* Literals are in the layout's digest, but for the CRCs of bytes that are compared here. */
static bool compare_job(void *context, struct convert_job *job, struct workbench *bench, struct error *error) {
    struct recheck *recheck = context;
    if (job->segment->kind == SEGMENT_LITERAL) return true;
    const uint8_t *bytes = job_encode(job, bench, error);
    if (!bytes) return false;
    if (job->segment->crc_at) job->crc = crc32_z(0, bytes, job->size);
    uint8_t written[32 << 10];
    for (int64_t done = 0; done < job->size; done += sizeof written) {
        int64_t size = min64(sizeof written, job->size - done);
        if (!file_read_at(recheck->descriptor, recheck->path, job->offset + done, written, size, error)) return false;
        if (memcmp(written, bytes + done, size) == 0) continue;
        recheck->differing = job->segment;
        return fail(error, "%s differs", recheck->path);
    }
    return true;
}

static bool note_reached(void *context, const struct position *position, struct error *error) {
    (void)error;
    struct recheck *recheck = context;
    recheck->reached = *position;
    progress_show(&recheck->progress, position->offset);
    posix_fadvise(recheck->descriptor, 0, position->offset, POSIX_FADV_DONTNEED);
    return true;
}

bool recheck_output(const struct checkpoint *source, const struct output *output, const char *path, int threads,
                    struct position *position, int64_t end, const struct segment **differing, struct error *error) {
    struct recheck recheck = {path, open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW),
                              .progress = progress_start(end, position->offset)};
    if (recheck.descriptor < 0) return disk_fail(error, "read", path);
    struct stage stage = {.context = &recheck, .work = compare_job, .tick = note_reached, .end = end};
    bool ok = pipeline_run(source, output, *position, threads, &stage, error);
    close(recheck.descriptor);
    *differing = recheck.differing;
    if (ok) *position = recheck.reached;
    return ok || *differing;
}
