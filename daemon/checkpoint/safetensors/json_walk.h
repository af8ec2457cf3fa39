/* A walk through the JSON that lists a checkpoint's tensors. As a tree, 200,000 of them would take seconds to build.
 *
 * After the first mistake, every call does nothing, so a caller checks once, with walk_end. */
#pragma once

#include <stdint.h>

#include "daemon/checkpoint/metadata.h"
#include "proto/support/error.h"

struct json_walk {
    char *text; /* with a NUL after it. Strings are decoded in place */
    int64_t length, at;
    bool opened; /* the last thing read was an opening bracket */
    bool failed;
};

/* Reads "{" or "[". If something else is next, this is false, and reads nothing. */
bool walk_enter(struct json_walk *walk, char bracket);

/* Each moves to the next value within, or else past the closing bracket and is false. */
bool walk_member(struct json_walk *walk, struct metadata_text *key);
bool walk_item(struct json_walk *walk);

/* Each reads a value, and is false if it was of another kind. A string gets a NUL after it; a size is not negative. */
bool walk_string(struct json_walk *walk, struct metadata_text *string);
bool walk_size(struct json_walk *walk, int64_t *size);
void walk_skip(struct json_walk *walk);

/* Whether all of the text was read, with no mistake. `what` names it in the error. */
bool walk_end(struct json_walk *walk, const char *what, struct error *error);
