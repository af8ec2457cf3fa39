/* Which of the GGUF files in a folder or a repository are models, and which are sidecars: multimodal projectors,
 * importance matrices, and draft models for speculative decoding. */
#pragma once

#include <stdbool.h>

/* A later one is the better candidate. */
enum gguf_role {
    GGUF_ROLE_NONE,    /* not a GGUF file, or hidden */
    GGUF_ROLE_SIDECAR, /* taken only when it is named in full */
    GGUF_ROLE_UNSURE,  /* models and sidecars both have such names, as X-imatrix.gguf and X-MTP-Q8_0.gguf */
    GGUF_ROLE_MODEL,
};

/* `path` is relative to the folder or the repository. */
enum gguf_role gguf_role_of(const char *path);

struct quant_label {
    char text[48]; /* as in UD-Q4_K_XL, or "" */
    int start;     /* in the path; without a label, where its extension or its part's number begins */
};

/* The last one in the path, since a file's name says more than its folder's. */
struct quant_label gguf_quant_label(const char *path);

/* Whether this is the name of a file that may hold a model's drafter, or of the first part of one. */
bool gguf_may_draft(const char *path);
/* Likewise for a folder of those, without its path. */
bool is_drafter_folder(const char *name);
/* Likewise for a file with an MTP layer. */
bool gguf_may_be_mtp(const char *path);

/* How well such a file's name suits a model's; higher is better. */
int mtp_file_rank(const char *model, const char *path);

struct plain_name {
    char text[256];
};

/* A model's name in lower case, without punctuation and without the words that mark a drafter. */
struct plain_name plain_model_name(const char *name, int length);
