/* An output file as a ZIP archive without compression, of any size and number of entries. */
#pragma once

#include "daemon/convert/stream/output.h"

struct zip {
    struct output *output;
    int64_t entries;
    struct bytes directory, echoes;
};

/* `segment` has all but its offset and the place of its CRC. Returns that offset. */
int64_t zip_add(struct zip *zip, const char *name, struct segment segment);

/* Appends the directory, and frees the rest. */
void zip_finish(struct zip *zip);

/* A literal segment for `bytes`, with these echoes, unless they are NULL. Frees both. */
struct segment literal_of(struct output *output, struct bytes *bytes, struct bytes *echoes);
