/* Reads or writes whole files through io_uring with O_DIRECT, or as nearly so as the host allows. One thread calls all
 * of this. */
#pragma once

#include <liburing.h>

struct file_ring {
    struct io_uring ring;
    bool has_ring, use_ring;
};

struct whole_file {
    int descriptor;
    bool writes;
    struct iovec *vectors; /* aligned for O_DIRECT; they are used up */
    int vector_count;
    int64_t bytes;
    int cause; /* once it has ended: 0 or an errno */
};

/* For at most `depth` files at once. */
void file_ring_init(struct file_ring *ring, int depth);
/* With none in flight. */
void file_ring_free(struct file_ring *ring);

/* Returns whether it is in flight. Otherwise it has ended. */
bool file_ring_start(struct file_ring *ring, struct whole_file *file);
/* One that has ended, or NULL. It does not wait. */
struct whole_file *file_ring_take(struct file_ring *ring);

/* For poll: readable once file_ring_take has one. -1 without io_uring. */
static inline int file_ring_descriptor(const struct file_ring *ring) {
    return ring->has_ring ? ring->ring.ring_fd : -1;
}
