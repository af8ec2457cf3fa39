/* Whole files through io_uring. preadv or pwritev does again any that the ring refuses or leaves short. */
#include "daemon/engine/kv_cache/disk/file_ring.h"

#include <fcntl.h>
#include <string.h>

#include "proto/support/log.h"

static void give_up_ring(struct file_ring *ring, int cause) {
    log_debug("the KV cache's folder does without io_uring: %s", strerror(cause));
    ring->use_ring = false;
}

void file_ring_init(struct file_ring *ring, int depth) {
    int result = io_uring_queue_init(depth, &ring->ring, 0);
    ring->has_ring = ring->use_ring = result == 0;
    if (result != 0) give_up_ring(ring, -result);
}

void file_ring_free(struct file_ring *ring) {
    if (ring->has_ring) io_uring_queue_exit(&ring->ring);
}

static bool is_direct(const struct whole_file *file) {
    int flags = fcntl(file->descriptor, F_GETFL);
    return flags >= 0 && flags & O_DIRECT;
}

static void use_up(struct whole_file *file, size_t bytes) {
    for (; file->vector_count && bytes >= file->vectors->iov_len; file->vectors++, file->vector_count--)
        bytes -= file->vectors->iov_len;
    if (bytes) *file->vectors = (struct iovec){(char *)file->vectors->iov_base + bytes, file->vectors->iov_len - bytes};
}

/* Returns 0 or an errno. Some file systems accept O_DIRECT and then fail, and it cannot reach all pinned memory. */
static int transfer_plainly(struct whole_file *file) {
    for (int64_t done = 0; done < file->bytes;) {
        ssize_t moved = (file->writes ? pwritev : preadv)(file->descriptor, file->vectors, file->vector_count, done);
        int cause = moved ? errno : EIO;
        if (moved > 0) {
            done += moved;
            use_up(file, moved);
        } else if (cause != EINTR && !(is_direct(file) && fcntl(file->descriptor, F_SETFL, 0) == 0)) {
            return cause;
        }
    }
    return 0;
}

static void finish(struct whole_file *file, int64_t result) {
    file->cause = result == file->bytes ? 0 : transfer_plainly(file);
    /* The page cache would hold a second copy of what the RAM tier has. */
    if (!is_direct(file)) posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_DONTNEED);
}

bool file_ring_start(struct file_ring *ring, struct whole_file *file) {
    if (fcntl(file->descriptor, F_SETFL, O_DIRECT) != 0) fcntl(file->descriptor, F_SETFL, 0); /* no O_NONBLOCK */
    if (ring->use_ring) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&ring->ring);
        io_uring_prep_rw(file->writes ? IORING_OP_WRITEV : IORING_OP_READV, entry, file->descriptor, file->vectors,
                         file->vector_count, 0);
        io_uring_sqe_set_data(entry, file);
        int taken = io_uring_submit(&ring->ring);
        if (taken == 1) return true;
        give_up_ring(ring, taken < 0 ? -taken : EAGAIN); /* the entry stays in a queue that is never submitted again */
    }
    finish(file, -1);
    return false;
}

struct whole_file *file_ring_take(struct file_ring *ring) {
    struct io_uring_cqe *completion;
    if (!ring->has_ring || io_uring_peek_cqe(&ring->ring, &completion) != 0) return NULL;
    struct whole_file *file = io_uring_cqe_get_data(completion);
    int result = completion->res;
    io_uring_cqe_seen(&ring->ring, completion);
    finish(file, result);
    return file;
}
