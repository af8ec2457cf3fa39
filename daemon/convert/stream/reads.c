/* Batches of reads through io_uring. pread does any batch that the ring refuses or leaves short. */
#include "daemon/convert/stream/reads.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/checkpoint/files.h"
#include "kernels/arithmetic.h"
#include "proto/support/log.h"

enum { RING_DEPTH = 128 };

struct read_range {
    int file;
    int64_t offset, size, at;
};

bool sources_init(struct source_files *sources, const struct checkpoint *checkpoint, struct error *error) {
    *sources =
        (struct source_files){checkpoint, malloc(checkpoint->file_count * sizeof(int)), PTHREAD_MUTEX_INITIALIZER};
    for (int i = 0; sources->descriptors && i < checkpoint->file_count; i++) sources->descriptors[i] = -1;
    return sources->descriptors || fail_memory(error);
}

int sources_open(struct source_files *sources, int file, struct error *error) {
    pthread_mutex_lock(&sources->lock);
    int descriptor = sources->descriptors[file];
    if (descriptor < 0 && (descriptor = checkpoint_reopen(sources->checkpoint, file, error)) >= 0) {
        fcntl(descriptor, F_SETFL, 0); /* with O_NONBLOCK, the ring would not wait for the disk */
        sources->descriptors[file] = descriptor;
    }
    pthread_mutex_unlock(&sources->lock);
    return descriptor;
}

bool sources_unchanged(const struct source_files *sources, struct error *error) {
    for (int i = 0; i < sources->checkpoint->file_count; i++) {
        const struct checkpoint_file *file = &sources->checkpoint->files[i];
        if (sources->descriptors[i] >= 0 && !file_is_as_indexed(file, sources->descriptors[i]))
            return fail(error, "%s changed after its header was read; let its download or copy finish, and start again",
                        file->path);
    }
    return true;
}

void sources_free(struct source_files *sources) {
    for (int i = 0; sources->descriptors && i < sources->checkpoint->file_count; i++)
        if (sources->descriptors[i] >= 0) close(sources->descriptors[i]);
    free(sources->descriptors);
    sources->descriptors = NULL;
}

void batch_clear(struct read_batch *batch) {
    batch->parts.size = batch->size = batch->got = 0;
}

int64_t batch_add(struct read_batch *batch, int file, int64_t offset, int64_t size) {
    bytes_add(&batch->parts, &(struct read_range){file, offset, size, batch->size}, sizeof(struct read_range));
    batch->size += size;
    return batch->size - size;
}

void batch_free(struct read_batch *batch) {
    bytes_free(&batch->parts);
    bytes_free(&batch->buffer);
}

static void give_up_ring(struct reads *reads, int cause) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&warned))
        log_warning("io_uring is not available (%s), so the source is read with pread; a container's seccomp profile "
                    "or kernel.io_uring_disabled may forbid it",
                    strerror(cause));
    reads->use_ring = false;
}

void reads_init(struct reads *reads, struct source_files *sources) {
    *reads = (struct reads){.sources = sources};
    int result = io_uring_queue_init(RING_DEPTH, &reads->ring, 0);
    reads->has_ring = reads->use_ring = result == 0;
    if (result != 0) give_up_ring(reads, -result);
}

static void reap(struct reads *reads) {
    struct io_uring_cqe *completion;
    while (io_uring_wait_cqe(&reads->ring, &completion) != 0) continue; /* a signal came */
    struct read_batch *batch = io_uring_cqe_get_data(completion);
    batch->got += max64(completion->res, 0);
    batch->pending--;
    reads->in_flight--;
    io_uring_cqe_seen(&reads->ring, completion);
}

/* What the kernel does not take stays in the queue, which is then never submitted again. */
static void submit(struct reads *reads, struct read_batch *batch) {
    int queued = (int)io_uring_sq_ready(&reads->ring), taken = io_uring_submit(&reads->ring);
    if (taken < queued) give_up_ring(reads, taken < 0 ? -taken : EAGAIN);
    batch->pending += max64(taken, 0);
    reads->in_flight += (int)max64(taken, 0);
    while (reads->in_flight > RING_DEPTH) reap(reads);
}

bool reads_start(struct reads *reads, struct read_batch *batch, struct error *error) {
    if (batch->parts.failed || !bytes_scratch(&batch->buffer, batch->size)) return fail_memory(error);
    const struct read_range *parts = BYTES_ITEMS(batch->parts, struct read_range);
    int64_t count = BYTES_COUNT(batch->parts, struct read_range);
    for (int64_t i = 0, descriptor = -1; i < count && reads->use_ring; i++) {
        if (i == 0 || parts[i].file != parts[i - 1].file)
            descriptor = sources_open(reads->sources, parts[i].file, error);
        if (descriptor < 0) return false;
        struct io_uring_sqe *entry = io_uring_get_sqe(&reads->ring);
        io_uring_prep_read(entry, (int)descriptor, batch->buffer.data + parts[i].at, parts[i].size, parts[i].offset);
        io_uring_sqe_set_data(entry, batch);
        if (i == count - 1 || !io_uring_sq_space_left(&reads->ring)) submit(reads, batch);
    }
    return true;
}

bool reads_finish(struct reads *reads, struct read_batch *batch, struct error *error) {
    while (batch->pending) reap(reads);
    for (int64_t i = 0; batch->got < batch->size && i < BYTES_COUNT(batch->parts, struct read_range); i++) {
        const struct read_range *part = &BYTES_ITEMS(batch->parts, struct read_range)[i];
        int descriptor = sources_open(reads->sources, part->file, error);
        if (descriptor < 0 || !file_read_at(descriptor, reads->sources->checkpoint->files[part->file].path,
                                            part->offset, batch->buffer.data + part->at, part->size, error))
            return false;
    }
    return true;
}

void reads_free(struct reads *reads) {
    while (reads->in_flight) reap(reads);
    if (reads->has_ring) io_uring_queue_exit(&reads->ring);
}
