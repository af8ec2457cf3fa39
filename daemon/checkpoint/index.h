/* Building the index of a checkpoint: what the readers of its two formats share. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

/* Appends a file, and takes `path`, which is NULL if memory was short. */
bool index_add_file(struct checkpoint *checkpoint, char *path, struct error *error);

/* Appends a file of another checkpoint, as it was when that read its header. */
bool index_copy_file(struct checkpoint *checkpoint, const struct checkpoint_file *file, struct error *error);

/* Appends `tensor`, under a copy of `name`. */
bool index_add_tensor(struct checkpoint *checkpoint, const struct tensor *tensor, struct metadata_text name,
                      struct error *error);

/* Sets tensor->bytes from its shape. False if its rows are not whole blocks, or its size is past any file's. */
bool index_measure(struct tensor *tensor, int64_t block_values, int64_t block_bytes);

/* Whether a file is as long as its header says. */
bool index_check_length(const struct checkpoint_file *file, int64_t needed, struct error *error);

/* Sorts the tensors, and refuses two of one name. */
void index_finish(struct checkpoint *checkpoint, struct faults *faults);

/* Among the tensors from `first` on, which are those of the last file. */
void index_check_overlaps(struct checkpoint *checkpoint, int64_t first, struct faults *faults);

/* Records why a file could not be read whole. */
void index_refuse_file(struct checkpoint *checkpoint, const struct error *error, struct faults *faults);

/* A name of the form STEM-00002-of-00003.EXTENSION. */
struct part_name {
    int stem_length;
    int number, count; /* from 1 */
    int number_digits;
    const char *tail; /* from "-of-" */
};

bool part_name_parse(const char *path, struct part_name *part);

/* The path of another part, for the caller to free. */
char *part_name_path(const char *path, const struct part_name *part, int number);

/* Sizes and offsets from a header stay below this, so that sums of a few cannot overflow. */
#define MAX_CHECKPOINT_FILE_BYTES ((int64_t)1 << 56)
