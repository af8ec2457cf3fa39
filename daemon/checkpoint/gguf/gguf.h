/* GGUF models, whole or split. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

/* Unlike the parts of a split model, such pieces have no headers of their own. */
#define GGUF_PIECE_PATTERN "*.gguf.part[0-9]*of[0-9]*"

/* Indexes the model that the file at `path` is all or part of. A faulty part is a fault, and no failure. */
bool gguf_open(struct checkpoint *checkpoint, const char *path, enum checkpoint_scope scope, struct faults *faults,
               struct error *error);

/* Reads the header of checkpoint->files[file]: its keys into `metadata`, for metadata_free even after a failure, and
 * its tensors into the checkpoint if the scope has them. */
bool gguf_read_header(struct checkpoint *checkpoint, int file, enum checkpoint_scope scope, struct metadata *metadata,
                      struct error *error);

struct gguf_type {
    uint32_t id;
    const char *name;
    int block_values, block_bytes; /* 0 where kmoe does not know them */
};

/* Types that files may hold, whether or not kmoe has kernels for them. The name is NULL for an unknown id. */
struct gguf_type gguf_type_of(uint32_t id);

/* Whether an id is in the range that only ik_llama.cpp writes. */
bool gguf_type_is_ik(uint32_t id);
