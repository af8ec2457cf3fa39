/* Tells files apart where their times cannot. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

/* No program can set a file's time of status change, so that time and the inode stand for its content. But an image,
 * such as SquashFS or EROFS, has made-up times in whole seconds, and the same inodes for another model of that shape.
 * For a file with such a time, this mixes samples of its bytes into `digest`. For any other it returns `digest`. */
uint64_t file_sample_if_needed(const struct checkpoint *checkpoint, int file, uint64_t digest);
