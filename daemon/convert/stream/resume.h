/* Where a conversion goes on from. */
#pragma once

#include "daemon/convert/stream/destination.h"
#include "daemon/convert/stream/journal.h"

/* The two steps after the last file. */
static inline int64_t step_clear(const struct destination *destination) {
    return destination->count;
}

static inline int64_t step_name(const struct destination *destination) {
    return destination->count + 1;
}

/* The journal's place, or an earlier one where the files no longer bear it out. Work that a changed source or changed
 * options make useless is given up only with --overwrite. All before the place is then on the disk. */
bool resume_find(const struct journal *journal, const struct destination *destination, const struct manner *manner,
                 struct resume_point *place, struct error *error);
