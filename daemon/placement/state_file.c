/* Reads and replaces the files of the state directory. */
#include "daemon/placement/state_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "proto/support/json.h"

#define RANDOM_PART "XXXXXX"
enum { MAX_FILE_BYTES = 64 << 20, ABANDONED_SECONDS = 3600 };

const char *state_file_read(const char *path, const struct state_format *format, json_object **root) {
    *root = NULL;
    struct stat status;
    if (stat(path, &status) != 0) return errno == ENOENT ? NULL : strerror(errno);
    if (!S_ISREG(status.st_mode) || status.st_size > MAX_FILE_BYTES) return format->mismatch;
    if (!status.st_size) return NULL;
    if (access(path, R_OK) != 0) return strerror(errno);
    json_object *document = json_object_from_file(path);
    const char *fault = NULL;
    if (strcmp(json_string_or(document, "format", ""), format->name) != 0)
        fault = format->mismatch;
    else if (json_object_get_int(json_member(document, "version")) != format->version)
        fault = "another version of kmoe wrote it";
    if (fault)
        json_object_put(document);
    else
        *root = document;
    return fault;
}

int make_parent_folders(char *path) {
    int cause = 0;
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0700) != 0 && errno != EEXIST && !cause) cause = errno;
        *slash = '/';
    }
    return cause;
}

/* Removes the files that earlier saves made from this template for mkostemp, and were killed before renaming. A young
 * one may be in use by another daemon that shares the file. One from the future is older than the clock's setting. */
static void remove_abandoned(char *template) {
    char *copy = strdup(template);
    DIR *folder = copy ? opendir(dirname(copy)) : NULL;
    free(copy);
    if (!folder) return;
    const char *name = basename(template);
    size_t length = strlen(name);
    for (struct dirent *entry; (entry = readdir(folder));) {
        if (strlen(entry->d_name) != length || strncmp(entry->d_name, name, length - strlen(RANDOM_PART)) != 0)
            continue;
        struct stat status;
        if (fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 &&
            llabs(time(NULL) - status.st_mtime) > ABANDONED_SECONDS)
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
}

bool state_file_write(const char *path, const struct state_format *format,
                      void (*write_members)(const void *context, FILE *file), const void *context) {
    char *temporary = NULL;
    if (asprintf(&temporary, "%s.partial-" RANDOM_PART, path) < 0) return false;
    make_parent_folders(temporary); /* creating the file reports any failure that matters */
    remove_abandoned(temporary);
    int descriptor = mkostemp(temporary, O_CLOEXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    bool written = false;
    if (file) {
        fprintf(file, "{\"format\": \"%s\", \"version\": %d, ", format->name, format->version);
        write_members(context, file);
        fputs("}\n", file);
        written = fflush(file) == 0 && !ferror(file) && fsync(descriptor) == 0;
        written = fclose(file) == 0 && written && rename(temporary, path) == 0;
    }
    int cause = errno;
    if (!file && descriptor >= 0) close(descriptor);
    if (!written && descriptor >= 0) unlink(temporary);
    free(temporary);
    errno = cause;
    return written;
}
