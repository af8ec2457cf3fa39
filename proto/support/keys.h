/* Files of CURVE keys. Each line is "public KEY" or "secret KEY", perhaps with a note after it, or a comment from "#".
 */
#pragma once

#include "proto/support/error.h"

enum { KEY_LETTERS = 40 }; /* of ZeroMQ's Z85 */

struct key {
    char text[KEY_LETTERS + 1];
};

struct key_list {
    int count;
    struct key *keys; /* for the caller to free, even after a failure */
};

bool keys_read_public(const char *path, struct key_list *list, struct error *error);

/* For a file with one key. A secret one must not be open to all users. */
bool key_read_public(const char *path, struct key *key, struct error *error);
bool key_read_secret(const char *path, struct key *key, struct error *error);
