/* The names in a --cache-dir folder, and a listing of its records. */
#include "proto/support/cache_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define RECORD_SUFFIX ".kv"

enum { KEY_DIGITS = 2 * DISK_KEY_BYTES, NONCE_DIGITS = 16 };

static const char digits[] = "0123456789abcdef";

struct record_name record_name_of(const struct disk_key *key) {
    struct record_name name;
    for (int i = 0; i < KEY_DIGITS; i++) name.text[i] = digits[key->bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    memcpy(name.text + KEY_DIGITS, RECORD_SUFFIX, sizeof RECORD_SUFFIX);
    return name;
}

struct record_name record_partial_name(const struct disk_key *key, uint64_t nonce) {
    struct record_name name = record_name_of(key);
    snprintf(name.text + KEY_DIGITS, sizeof name.text - KEY_DIGITS, ".%016" PRIx64 PARTIAL_SUFFIX, nonce);
    return name;
}

static bool parse_name(const char *name, struct record_file *file) {
    if (strspn(name, digits) != KEY_DIGITS) return false;
    for (int i = 0; i < KEY_DIGITS; i++)
        file->key.bytes[i / 2] |= (strchr(digits, name[i]) - digits) << (i % 2 ? 0 : 4);
    const char *rest = name + KEY_DIGITS;
    file->partial =
        *rest == '.' && strspn(rest + 1, digits) == NONCE_DIGITS && !strcmp(rest + 1 + NONCE_DIGITS, PARTIAL_SUFFIX);
    return file->partial || !strcmp(rest, RECORD_SUFFIX);
}

bool record_file_stat(int folder, const char *name, struct record_file *file) {
    *file = (struct record_file){.bytes = -1};
    if (!parse_name(name, file)) return false;
    struct stat status;
    if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(status.st_mode)) return true;
    file->bytes = status.st_size;
    /* A time before 1970, or too late to count in nanoseconds, counts as the oldest. */
    if (status.st_mtime >= 0 && status.st_mtime < (int64_t)1 << 33)
        file->used = status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
    return true;
}

bool cache_folder_list(int folder, bool (*visit)(void *context, const char *name, const struct record_file *file),
                       void *context) {
    int descriptor = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = descriptor < 0 ? NULL : fdopendir(descriptor);
    bool ok = listing;
    while (ok) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry) break;
        struct record_file file;
        if (record_file_stat(folder, entry->d_name, &file) && file.bytes >= 0)
            ok = visit(context, entry->d_name, &file);
    }
    int cause = errno;
    if (listing)
        closedir(listing);
    else if (descriptor >= 0)
        close(descriptor);
    errno = cause;
    return ok && !cause;
}
