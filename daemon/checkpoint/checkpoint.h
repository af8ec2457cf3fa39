/* A Hugging Face folder or a GGUF model as one index of tensors, read from headers alone. No file stays open. */
#pragma once

#include <stdint.h>

#include "daemon/checkpoint/faults.h"
#include "daemon/checkpoint/metadata.h"
#include "proto/support/error.h"

struct json_object;

/* Past these, a checkpoint is refused. */
enum {
    MAX_HEADER_BYTES = 256 << 20, /* one file's header, or one JSON file */
    MAX_JSON_DEPTH = 64,
    MAX_JSON_OBJECTS = 500000, /* in a file that is read as a tree: any but the lists of tensors */
    MAX_JSON_VALUES = 10000000,
    MAX_FILES = 10000,
    MAX_TENSORS = 2000000,
    MAX_METADATA_KEYS = 65536,
    MAX_METADATA_STRINGS = 8000000,
    MAX_NAME_BYTES = 512,
    MAX_DIMENSIONS = 8,
};

enum checkpoint_kind { CHECKPOINT_HUGGING_FACE, CHECKPOINT_GGUF };

enum checkpoint_scope {
    CHECKPOINT_WEIGHTS, /* all that the model needs to run */
    CHECKPOINT_MTP,     /* and its first layer for multi-token prediction, with no embedding or head of its own */
    CHECKPOINT_WHOLE, /* for a conversion: the layers for multi-token prediction too, and no tensor may be left over */
    CHECKPOINT_VOCABULARY /* only `folder` or `metadata`: no weights, configuration or later parts need exist */
};

static inline bool scope_has_mtp(enum checkpoint_scope scope) {
    return scope == CHECKPOINT_MTP || scope == CHECKPOINT_WHOLE;
}

struct checkpoint_file {
    char *path;
    int64_t size;
    int64_t modified; /* nanoseconds since 1970, when its header was read */
    int64_t changed;  /* likewise for its status, which also shows a write that has put the other time back */
    uint64_t inode;
};

/* The type of a tensor that has no GGUF id. */
#define TENSOR_TYPE_OTHER UINT32_MAX

struct tensor {
    char *name;
    int file;
    uint32_t type;         /* a GGUF id, which format_of may not know */
    const char *type_name; /* as its file's format spells it */
    int64_t offset, bytes; /* within the file */
    int dimensions;
    int64_t shape[MAX_DIMENSIONS]; /* outermost first, as in PyTorch */
};

struct checkpoint {
    enum checkpoint_kind kind;
    enum checkpoint_scope scope;
    char *path;                 /* the folder, or the GGUF's first part */
    char *folder;               /* Hugging Face: where config.json and the tokenizer's files are. GGUF: NULL */
    struct json_object *config; /* Hugging Face: config.json */
    struct metadata metadata;   /* GGUF: the first part's */
    char *draft_path; /* the file or folder that its MTP layers or its drafter are from, if not its own; or NULL */
    int file_count;
    struct checkpoint_file *files;
    int64_t tensor_count;
    struct tensor *tensors; /* sorted by name */
    bool incomplete;        /* a file could not be read, so tensors may be missing */
    bool lacks_drafts;      /* a shard with only layers for multi-token prediction is absent, or outside the scope */
};

/* `path` is a Hugging Face folder, a GGUF file, any part of a split GGUF, or a folder that holds one GGUF model. NULL
 * on failure. */
struct checkpoint *checkpoint_open(const char *path, enum checkpoint_scope scope, struct error *error);
/* Likewise, but it goes on past faulty files, and returns what it could read. NULL if the path holds no model. */
struct checkpoint *checkpoint_survey(const char *path, enum checkpoint_scope scope, struct faults *faults);
void checkpoint_close(struct checkpoint *checkpoint);

/* NULL if absent. */
const struct tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name);

/* The tensor whose name has `last` after the last dot of `name`; NULL if absent. */
const struct tensor *checkpoint_find_sibling(const struct checkpoint *checkpoint, const char *name, const char *last);

/* Reads a few bytes of one file, through the page cache, which then lets them go. */
bool checkpoint_read(const struct checkpoint *checkpoint, int file, int64_t offset, void *bytes, int64_t size,
                     struct error *error);

/* Opens one file for reading, unless it has changed since its header was read. Returns a descriptor, or -1. */
int checkpoint_reopen(const struct checkpoint *checkpoint, int file, struct error *error);
