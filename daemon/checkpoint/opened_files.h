/* A record of each file that a model was read from, as it was when it was first opened. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

struct opened_files {
    int count;
    struct checkpoint_file *files; /* with absolute paths */
};

/* From now on, the checkpoint files that this thread opens go into `record`. NULL ends that. */
void opened_files_record(struct opened_files *record);

/* For the code that opens them. False if memory is short. */
bool opened_files_add(const struct checkpoint_file *file);

void opened_files_free(struct opened_files *record);
