/* Writing files so that a full disk or a kill leaves none cut short under its name. */
#include "client/cli/writing.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_LINKS = 40, RANDOM_DIGITS = 8, MAX_STEM_BYTES = 200 };

bool sync_file(int descriptor) {
    return !fsync(descriptor) || errno == EINVAL || errno == ENOTSUP || errno == ENOSYS;
}

/* The name is random, since process ids repeat in containers. */
struct path partial_name(const char *target) {
    uint32_t noise = 0;
    while (getrandom(&noise, sizeof noise, 0) < 0 && errno == EINTR) continue;
    return path_of("%s/%.*s.partial-%0*" PRIx32, path_folder(target).text, MAX_STEM_BYTES, basename(target),
                   RANDOM_DIGITS, noise);
}

/* These lead to a file that the caller holds open, and it would not see one that was renamed over it. */
static bool names_descriptor(const char *path) {
    return !fnmatch("/dev/std*", path, 0) || !fnmatch("/dev/fd/*", path, 0) || !fnmatch("/proc/*/fd/*", path, 0);
}

/* Unlike realpath, it also follows a link whose file does not exist yet. */
static struct path follow_links(const char *path) {
    struct path at = path_of("%s", path);
    for (int links = 0; links < MAX_LINKS && !names_descriptor(at.text); links++) {
        struct path next = {""};
        if (readlink(at.text, next.text, sizeof next.text - 1) < 0) break;
        at = *next.text == '/' ? next : path_of("%s/%s", path_folder(at.text).text, next.text);
    }
    return at;
}

/* Is false, and keeps errno. */
static bool discard(const char *path) {
    int cause = errno;
    unlink(path);
    errno = cause;
    return false;
}

static FILE *create(const char *path, mode_t mode) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    FILE *stream = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
    if (descriptor >= 0 && !stream) close(descriptor), discard(path);
    return stream;
}

/* A network file system may report a full disk only when the file is synced or closed. */
static bool finish(FILE *stream, bool syncs) {
    bool ok = !fflush(stream) && !ferror(stream) && (!syncs || sync_file(fileno(stream)));
    int cause = errno;
    if (fclose(stream)) return false;
    errno = cause;
    return ok;
}

bool write_new_file(const char *path, mode_t mode, const char *line) {
    FILE *stream = create(path, mode);
    if (!stream) return false;
    fprintf(stream, "%s\n", line);
    return finish(stream, true) || discard(path);
}

bool replacement_open(struct replacement *file, const char *path, mode_t mode) {
    *file = (struct replacement){.target = follow_links(path)};
    struct stat old;
    bool exists = !lstat(file->target.text, &old);
    if (names_descriptor(file->target.text) || (exists && !S_ISREG(old.st_mode)))
        return (file->stream = fopen(path, "wbe")) != NULL;
    file->partial = partial_name(file->target.text);
    if (!(file->stream = create(file->partial.text, exists ? old.st_mode & ACCESSPERMS : mode))) return false;
    if (exists) fchmod(fileno(file->stream), old.st_mode & ACCESSPERMS); /* FAT has no modes */
    flock(fileno(file->stream), LOCK_EX | LOCK_NB);                      /* for replacement_sweep */
    return true;
}

bool replacement_close(struct replacement *file, bool whole) {
    bool in_place = !*file->partial.text;
    whole = finish(file->stream, whole && !in_place) && whole;
    file->stream = NULL;
    if (in_place) return whole;
    return (whole && !rename(file->partial.text, file->target.text)) || discard(file->partial.text);
}

void replacement_sweep(const struct replacement *file) {
    DIR *folder = *file->partial.text ? opendir(path_folder(file->partial.text).text) : NULL;
    if (!folder) return;
    const char *own = basename(file->partial.text);
    size_t stem = strlen(own) - RANDOM_DIGITS;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        const char *name = entry->d_name;
        if (strlen(name) != strlen(own) || strncmp(name, own, stem) != 0 || !strcmp(name, own) ||
            strspn(name + stem, "0123456789abcdef") != RANDOM_DIGITS)
            continue;
        int descriptor = openat(dirfd(folder), name, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (descriptor < 0) continue;
        if (!flock(descriptor, LOCK_EX | LOCK_NB)) unlinkat(dirfd(folder), name, 0);
        close(descriptor);
    }
    closedir(folder);
}
