/* The names in a --cache-dir folder, for kmoed and for kmoe cache. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* All that kmoe keeps is in this subfolder, so the folder that the user names may hold other things. */
#define CACHE_SUBFOLDER "kv"
#define PARTIAL_SUFFIX ".partial"

enum { DISK_KEY_BYTES = 32 };

/* A cryptographic digest of all that decides a record's bytes: two records with one key are interchangeable. */
struct disk_key {
    uint8_t bytes[DISK_KEY_BYTES];
};

struct record_name {
    char text[2 * DISK_KEY_BYTES + 32];
};

/* KEY.kv, with the key in hexadecimal. */
struct record_name record_name_of(const struct disk_key *key);
/* While it is being written: KEY.NONCE.partial. */
struct record_name record_partial_name(const struct disk_key *key, uint64_t nonce);

struct record_file {
    struct disk_key key;
    bool partial;
    int64_t bytes; /* -1 if it is absent, or is no regular file */
    int64_t used;  /* its mtime, in nanoseconds since 1970 */
};

/* `folder` is a descriptor of the subfolder. False for a name that is not one of those above. */
bool record_file_stat(int folder, const char *name, struct record_file *file);

/* Calls `visit` for each of those files that is there. False, with errno, if the folder cannot be read or `visit`
 * returns false. */
bool cache_folder_list(int folder, bool (*visit)(void *context, const char *name, const struct record_file *file),
                       void *context);
