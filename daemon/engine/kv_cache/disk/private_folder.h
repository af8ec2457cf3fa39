/* Makes the subfolder of --cache-dir that holds the records, and keeps other users out of it. */
#pragma once

#include "proto/support/error.h"

/* Returns its descriptor. On failure, returns -1 and sets errno too. */
int private_folder_open(const char *cache_dir, struct error *error);
