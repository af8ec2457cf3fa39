/* The members of a ZIP archive that are stored without compression, as torch.save writes them. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

struct zip_reader {
    const struct checkpoint_file *file;
    int descriptor;
    uint8_t *directory; /* the central one, for the caller to free */
    int64_t directory_bytes;
};

struct zip_member {
    int64_t offset, bytes; /* of its data, which lie within the file */
};

/* Takes a reader with its file and descriptor. Errors here do not name the file. */
bool zip_read_directory(struct zip_reader *zip, struct error *error);

/* `name` is without the archive's top folder, which may have any name. */
bool zip_find_member(const struct zip_reader *zip, const char *name, struct zip_member *member, struct error *error);
