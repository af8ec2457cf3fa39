/* A model's name on the hub, and which of the hub's words are safe in a path. */
#pragma once

#include "proto/support/error.h"

enum { HUB_PATH_ROOM = 512 };

struct hub_name {
    char repository[200];         /* ORG/NAME */
    char folder[216];             /* its name in the cache: models--ORG--NAME */
    char quant[HUB_PATH_ROOM];    /* a quantisation or a GGUF file; "" if none was given */
    char revision[HUB_PATH_ROOM]; /* a branch, a tag or a commit */
};

/* Reads ORG/NAME[@REVISION][:QUANT], an hf:// URI, or the address of a repository's page, folder or file. `revision`
 * may be NULL. */
bool hub_name_parse(const char *text, const char *revision, struct hub_name *name, struct error *error);

/* Whether it is relative, stays within its folder, and can be printed. */
bool hub_path_is_safe(const char *path);

/* Whether it is exactly so many lower-case hexadecimal digits. */
bool hub_is_hash(const char *text, int digits);

bool has_suffix(const char *text, const char *suffix); /* in any case */
