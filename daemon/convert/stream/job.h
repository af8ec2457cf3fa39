/* A job: a range of one segment, small enough for a thread's buffers whatever the size of its tensor. */
#pragma once

#include "daemon/convert/stream/gather.h"

struct convert_job {
    const struct output *output;
    const struct segment *segment;
    int64_t number;       /* in the order of the file */
    int64_t offset, size; /* in the file */
    int64_t first_value, values;
    double tensor_sum; /* NF4, after the codes: of all scales */
    struct gather gather;

    double sum;   /* result: of the NF4 scales in this job */
    uint32_t crc; /* result: of its bytes, if the segment has a place for one */
};

/* One thread's buffers. */
struct workbench {
    const struct checkpoint *checkpoint;
    struct bytes values, encoded, spare;
};

/* A segment is cut into jobs of this many bytes. It depends on the segment alone, and so do all results. */
int64_t job_step(const struct output *output, const struct segment *segment);

/* About the most memory that a thread takes for a segment's jobs, if it holds the reads of so many. */
int64_t job_memory(const struct output *output, const struct segment *segment, int held);

/* Given the output, segment, offset and size, fills in the range of values and the batch of reads. */
void job_plan(struct convert_job *job);

/* Once the batch is read: the source's values, or the bytes that belong in the file, but for echoes. Each lasts until
 * the workbench's next use. NULL on failure. */
const float *job_decode(const struct convert_job *job, struct workbench *bench, struct error *error);
uint8_t *job_encode(struct convert_job *job, struct workbench *bench, struct error *error);

void workbench_free(struct workbench *bench);
