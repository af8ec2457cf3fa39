/* Batches of reads from a checkpoint's files, through io_uring. Each thread has a ring of its own.
 *
 * Unlike the loader's, these go through the page cache: many are small or unaligned, and some are made again for
 * another output file. */
#pragma once

#include <liburing.h>
#include <pthread.h>

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/convert/stream/bytes.h"

/* The files that are open, shared by all threads. Each is opened at its first use. */
struct source_files {
    const struct checkpoint *checkpoint;
    int *descriptors; /* [file_count]; -1 if not open */
    pthread_mutex_t lock;
};

bool sources_init(struct source_files *sources, const struct checkpoint *checkpoint, struct error *error);
/* Returns a descriptor, which stays theirs, or -1. */
int sources_open(struct source_files *sources, int file, struct error *error);
/* Whether the files that were read are still as their headers found them. */
bool sources_unchanged(const struct source_files *sources, struct error *error);
void sources_free(struct source_files *sources);

struct read_batch {
    struct bytes parts, buffer;
    int64_t size;         /* of all parts */
    int64_t pending, got; /* reads in flight, and the bytes that the others brought */
};

void batch_clear(struct read_batch *batch);
/* Returns where in batch.buffer these bytes will be. */
int64_t batch_add(struct read_batch *batch, int file, int64_t offset, int64_t size);
void batch_free(struct read_batch *batch);

struct reads {
    struct source_files *sources;
    struct io_uring ring;
    bool has_ring, use_ring;
    int in_flight;
};

void reads_init(struct reads *reads, struct source_files *sources);
bool reads_start(struct reads *reads, struct read_batch *batch, struct error *error);
bool reads_finish(struct reads *reads, struct read_batch *batch, struct error *error);
/* Waits for the reads in flight, since the kernel writes to their buffers. */
void reads_free(struct reads *reads);
