/* Makes the subfolder of --cache-dir that holds the records, and keeps other users out of it. */
#include "daemon/engine/kv_cache/disk/private_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/placement/state_file.h"
#include "proto/support/cache_folder.h"

/* Has tar --exclude-caches, borg and restic leave the folder out of a backup. Nothing of kmoe's needs it. */
static void tag_as_cache(int folder) {
    int tag = openat(folder, "CACHEDIR.TAG", O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (tag < 0) return;
    if (dprintf(tag, "Signature: 8a477f597d28d172789f06886806bc55\n# kmoed's KV cache; see \"kmoe cache\".\n") < 0)
        unlinkat(folder, "CACHEDIR.TAG", 0);
    close(tag);
}

static bool refuse(const char *path, int cause, struct error *error) {
    const char *remedy = cause == EROFS    ? "under systemd, add the folder to the unit's ReadWritePaths="
                         : cause == EACCES ? "let the daemon's user write there, or name another folder"
                                           : "name another folder";
    error_set(error, "cannot keep the KV cache in %s: %s; %s", path, strerror(cause), remedy);
    errno = cause;
    return false;
}

/* Its owner could read the conversations, and plant records. */
static bool make_private(int folder, const char *path, struct error *error) {
    struct stat status;
    if (fstat(folder, &status) != 0) return refuse(path, errno, error);
    errno = EPERM;
    if (status.st_uid != geteuid())
        return fail(error, "%s belongs to another user (uid %u); give each user a --cache-dir of their own", path,
                    status.st_uid);
    if ((status.st_mode & 0777) != 0700 && (fchmod(folder, 0700) != 0 || fstat(folder, &status) != 0))
        return refuse(path, errno, error);
    if (status.st_mode & 077)
        return fail(error, "the file system of %s cannot keep other users out of it; name another --cache-dir", path);
    return faccessat(folder, ".", W_OK, 0) == 0 || refuse(path, errno, error);
}

static bool make_folder(char *path, struct error *error) {
    int cause = make_parent_folders(path);
    struct stat status;
    if (mkdir(path, 0700) != 0 && errno != EEXIST) return refuse(path, errno == ENOENT && cause ? cause : errno, error);
    errno = ELOOP;
    return lstat(path, &status) != 0 || !S_ISLNK(status.st_mode) ||
           fail(error, "%s is a symbolic link; remove it, and name its target with --cache-dir", path);
}

int private_folder_open(const char *cache_dir, struct error *error) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/" CACHE_SUBFOLDER, cache_dir) >= (int)sizeof path) {
        refuse("that --cache-dir", ENAMETOOLONG, error);
        return -1;
    }
    if (!make_folder(path, error)) return -1;
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0) {
        refuse(path, errno, error);
    } else if (make_private(folder, path, error)) {
        tag_as_cache(folder);
    } else {
        int cause = errno;
        close(folder);
        errno = cause;
        folder = -1;
    }
    return folder;
}
