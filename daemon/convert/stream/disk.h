/* Writing files and folders, with errors that say how to go on. */
#pragma once

#include <stdint.h>

#include "proto/support/error.h"

/* From errno: "cannot ACTION PATH: ...". */
void disk_explain(struct error *error, const char *action, const char *path);
#define disk_fail(error, action, path) (disk_explain(error, action, path), false)

bool disk_write(int descriptor, const char *path, int64_t offset, const void *data, int64_t size, struct error *error);
bool disk_sync(int descriptor, const char *path, struct error *error);

/* Each is for the folder that holds `path`. The first two make or look for the folders above it too. */
bool disk_make_folder(const char *path, struct error *error);
bool disk_check_room(const char *path, int64_t needed, struct error *error);
void disk_sync_folder(const char *path);
