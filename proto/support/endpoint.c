/* Where the daemon listens unless told otherwise, and how a client finds it. */
#include "proto/support/endpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

struct socket_folder {
    char path[480];
};

const char *endpoint_path(const char *endpoint) {
    return strncmp(endpoint, "ipc://", 6) ? NULL : endpoint + 6;
}

/* This user's folders, the preferred one first; returns their number. */
static int user_folders(struct socket_folder folders[2]) {
    int count = 0;
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    struct stat info;
    /* After su, the variable may still name the first user's folder. */
    if (runtime && *runtime == '/' && !stat(runtime, &info) && info.st_uid == geteuid())
        snprintf(folders[count++].path, sizeof folders->path, "%s/kmoe", runtime);
    snprintf(folders[count++].path, sizeof folders->path, "/tmp/kmoe-%u", geteuid());
    return count;
}

/* Whoever can write to the folder can put a socket of their own there, and read the prompts. */
static bool is_private(const struct socket_folder *folder) {
    struct stat info;
    return !lstat(folder->path, &info) && S_ISDIR(info.st_mode) && info.st_uid == geteuid() &&
           !(info.st_mode & (S_IWGRP | S_IWOTH));
}

static struct endpoint endpoint_in(const struct socket_folder *folder) {
    struct endpoint endpoint;
    snprintf(endpoint.text, sizeof endpoint.text, "ipc://%s/kmoed.sock", folder->path);
    return endpoint;
}

bool endpoint_make_default(struct endpoint *endpoint, struct error *error) {
    struct socket_folder folders[2];
    user_folders(folders);
    /* systemd sets this from RuntimeDirectory=. One of another name belongs to some parent process. */
    const char *service = getenv("RUNTIME_DIRECTORY");
    if (service && (!strcmp(basename(service), "kmoe") || !strncmp(basename(service), "kmoe@", 5)))
        snprintf(folders->path, sizeof folders->path, "%s", service);
    if (mkdir(folders->path, 0700) && errno != EEXIST)
        return fail(error, "cannot make %s for the socket: %s; choose another place with --listen", folders->path,
                    strerror(errno));
    if (!is_private(folders))
        return fail(error, "%s is not a folder that only you can write to; remove it, or use --listen", folders->path);
    *endpoint = endpoint_in(folders);
    return true;
}

enum endpoint_state endpoint_probe(const char *endpoint) {
    const char *path = endpoint_path(endpoint);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!path || *path == '@' || strlen(path) >= sizeof address.sun_path) return ENDPOINT_UNKNOWN;
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return ENDPOINT_UNKNOWN;
    int cause = connect(fd, (struct sockaddr *)&address, sizeof address) ? errno : 0;
    close(fd);
    if (cause == 0 || cause == EAGAIN) return ENDPOINT_LIVE;
    return cause == EACCES ? ENDPOINT_DENIED : ENDPOINT_ABSENT;
}

struct lock_path endpoint_lock_path(const char *path) {
    struct lock_path lock;
    snprintf(lock.text, sizeof lock.text, "%s.lock", path);
    return lock;
}

enum endpoint_outlook endpoint_outlook(const char *endpoint) {
    const char *path = endpoint_path(endpoint);
    if (!path) return OUTLOOK_UNKNOWN;
    struct lock_path lock = endpoint_lock_path(path);
    struct stat info;
    if (!lstat(lock.text, &info)) return info.st_size == 1 ? OUTLOOK_STOPPED : OUTLOOK_MAY_RETURN;
    char *name = basename(lock.text);
    *name = '\0';
    return name != lock.text && stat(lock.text, &info) && errno == ENOENT ? OUTLOOK_STOPPED : OUTLOOK_UNKNOWN;
}

/* The mark is a hole of one byte, which needs no room on the disk. A longer file is some other program's. */
void endpoint_mark_stopped(const char *endpoint, bool stopped) {
    const char *path = endpoint_path(endpoint);
    int lock = path ? open(endpoint_lock_path(path).text, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC) : -1;
    if (lock < 0) return;
    struct stat info;
    if (!fstat(lock, &info) && info.st_size == !stopped) (void)!ftruncate(lock, stopped);
    close(lock);
}

enum endpoint_state endpoint_find(struct endpoint *endpoint) {
    struct socket_folder folders[2];
    int count = user_folders(folders);
    for (int i = 0; i < count; i++) {
        *endpoint = endpoint_in(&folders[i]);
        if (is_private(&folders[i]) && endpoint_probe(endpoint->text) == ENDPOINT_LIVE) return ENDPOINT_LIVE;
    }
    enum endpoint_state state = endpoint_probe(SYSTEM_ENDPOINT);
    *endpoint = state == ENDPOINT_ABSENT ? endpoint_in(folders) : (struct endpoint){SYSTEM_ENDPOINT};
    return state;
}
