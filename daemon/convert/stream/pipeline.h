/* Runs the jobs of one output file on many threads, and keeps the position up to which all are done. */
#pragma once

#include "daemon/convert/stream/job.h"

/* All that it takes to go on from an offset. */
struct position {
    int64_t offset;
    double sum;   /* of the scales so far, in the last tensor of NF4 */
    uint32_t crc; /* of the bytes so far, in a segment that wants one */
};

struct stage {
    void *context;
    /* On any thread, once a job's reads have ended. */
    bool (*work)(void *context, struct convert_job *job, struct workbench *bench, struct error *error);
    /* Optional. Each time that the position passes a job of this segment, on one thread at a time. */
    bool (*passed)(void *context, const struct segment *segment, const struct position *position, struct error *error);
    /* On the caller's thread, several times a second and at the end, even a failed one. The work runs only a bounded
     * number of bytes ahead of the last of these calls to return. */
    bool (*tick)(void *context, const struct position *position, struct error *error);
    int64_t end; /* if not 0, the offset between two jobs at which the work ends */
};

/* It uses fewer threads where their buffers would take too much memory. */
bool pipeline_run(const struct checkpoint *source, const struct output *output, struct position start, int threads,
                  const struct stage *stage, struct error *error);
