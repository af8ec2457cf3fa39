/* The output's files on the disk. Each is NAME.partial until all are whole. */
#pragma once

#include "daemon/convert/stream/conversion.h"

struct destination_file {
    char *path, *partial;
    int64_t size;
};

struct destination {
    const struct conversion *conversion;
    int count;
    struct destination_file *files;
    int64_t size;    /* of all */
    uint64_t layout; /* a digest of all that decides their bytes, but for the source's weights */
};

/* Lays out each file in turn. Call destination_free either way. */
bool destination_survey(struct destination *destination, const struct conversion *conversion, struct error *error);
void destination_free(struct destination *destination);

/* -1 if there is no such file. */
int64_t size_on_disk(const char *path);

/* Refuses finished output unless it may `overwrite` it, and a file of the source in any case. */
bool destination_check(const struct destination *destination, bool overwrite, struct error *error);

/* Whether the disk has room for all that the partial files do not yet take. */
bool destination_check_room(const struct destination *destination, struct error *error);

/* Each removes files of this output and of any other such output in its place. */
bool destination_clear_partial(const struct destination *destination, struct error *error);
bool destination_clear_finished(const struct destination *destination, struct error *error);

/* Renames those that are still partial. */
bool destination_name(const struct destination *destination, struct error *error);
