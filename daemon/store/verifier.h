/* Keeps the disk tier from computing with bytes that differ from those that the daemon started with.
 *
 * A file's times cannot tell a write from chmod, a new link or touch. So a thread takes a checksum of each range that
 * may be read, and once a file's times have moved, each read of it is compared with those. Until a range has its
 * checksum, inotify tells the two apart. */
#pragma once

#include <stdatomic.h>

#include "daemon/store/assemble.h"
#include "daemon/store/reader.h"

struct verifier;

/* For reads of these ranges through `reader`, which it makes hold their files. Create it before this thread is pinned,
 * and destroy it before the reader. */
struct verifier *verifier_create(const struct checkpoint *checkpoint, struct reader *reader,
                                 const struct file_range *ranges, int64_t count, struct error *error);
void verifier_destroy(struct verifier *verifier);

/* Waits until all checksums are taken, but only for some seconds, and not once `cancel` is set. */
void verifier_await(const struct verifier *verifier, const atomic_bool *cancel);

/* After a read of one of the ranges: whether `bytes` may be used. They are NULL if the read has failed. Any thread may
 * call these two. */
bool verifier_check(struct verifier *verifier, struct file_range range, const uint8_t *bytes, struct error *error);

/* False, with the cause and the remedy, while some file is known not to be as it was, or cannot be read. */
bool verifier_is_well(const struct verifier *verifier, struct error *fault);
