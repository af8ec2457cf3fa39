/* A cheap hash of a file's content, for ModelFile.content_hash. A chmod or a new link moves a file's ctime, and so does
 * a rewrite that puts the mtime back; only the content tells them apart. */
#pragma once

#include <stdint.h>

/* It covers all of a file of up to 32 MiB, and 17 blocks of a larger one. 0 if the file cannot be read. */
uint64_t content_hash(int descriptor, int64_t size);
