/* Hashes of samples of a served model's files. A chmod or a new link moves a file's ctime, and so does a rewrite that
 * puts the mtime back; only the content tells them apart. */
#pragma once

#include "proto/kmoe.pb-c.h"

/* Hashes the files that are still as the daemon read them, into the state folder, unless that has been done. */
void samples_record(const Kmoe__Model *model);

enum sample_match { SAMPLE_UNKNOWN, SAMPLE_SAME, SAMPLE_DIFFERENT };

/* Compares the file at `path` with what was recorded of model->files[index]. */
enum sample_match samples_compare(const Kmoe__Model *model, size_t index, const char *path);
