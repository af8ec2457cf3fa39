/* ZFS's cache of files (the ARC), which it gives up on demand, but which Linux counts as used memory. */
#pragma once

#include <stdint.h>

/* The bytes that the ARC would give up; 0 without ZFS. `root` goes before /proc. */
int64_t zfs_reclaimable_bytes(const char *root);
