/* Whether output that an earlier run wrote is what the source gives now. */
#pragma once

#include "daemon/convert/stream/pipeline.h"

/* Makes the bytes from `*position` up to `end` again, and compares them with the file. Sets *differing to a segment
 * that differs, or else to NULL and moves *position to `end`. */
bool recheck_output(const struct checkpoint *source, const struct output *output, const char *path, int threads,
                    struct position *position, int64_t end, const struct segment **differing, struct error *error);
