/* The folder's files. They are the only shared state, and each appears by a rename, so daemons need no lock between
 * them. No file is synced: the checksum finds one that a power cut has torn. */
#include "daemon/engine/kv_cache/disk/record_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "daemon/engine/kv_cache/disk/private_folder.h"
#include "kernels/arithmetic.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

/* The folder stops growing when its file system has only this much left, or this share if that is less. */
#define KEPT_FREE_BYTES (4 * GIB)
enum { KEPT_FREE_DIVISOR = 20 };

enum { CHANGES_AT_ONCE = 64 };
/* A request touches its records as it begins and as it ends. So they are stored after its first token, and often once.
 */
#define USE_DELAY_SECONDS 0.25

struct folder_listing {
    int descriptor;
    struct record_file *files;
    size_t count, room;
};

/* A writer holds a lock on its file, which ends with its process. */
static void remove_if_abandoned(int folder, const char *name) {
    int file = openat(folder, name, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    if (file < 0) return;
    if (flock(file, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) unlinkat(folder, name, 0);
    close(file);
}

static bool list_file(void *context, const char *name, const struct record_file *file) {
    struct folder_listing *listing = context;
    if (file->partial) {
        remove_if_abandoned(listing->descriptor, name);
        return true;
    }
    if (listing->count == listing->room) {
        struct record_file *files = reallocarray(listing->files, 2 * listing->room + 64, sizeof *files);
        if (!files) return false;
        listing->files = files;
        listing->room = 2 * listing->room + 64;
    }
    listing->files[listing->count++] = *file;
    return true;
}

static bool scan(struct record_folder *folder, struct error *error) {
    struct folder_listing listing = {.descriptor = folder->descriptor};
    bool ok = cache_folder_list(folder->descriptor, list_file, &listing) ||
              fail(error, "cannot list %s/" CACHE_SUBFOLDER ": %s", folder->path, strerror(errno));
    if (ok) record_index_replace(&folder->index, listing.files, listing.count);
    free(listing.files);
    return ok;
}

static void watch(struct record_folder *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" CACHE_SUBFOLDER, folder->path);
    if (folder->events < 0) folder->events = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    uint32_t events = IN_MOVE | IN_DELETE | IN_ATTRIB | IN_CLOSE_WRITE;
    if (folder->events < 0 || inotify_add_watch(folder->events, path, events) < 0)
        log_warning("cannot watch %s (%s), so records that another daemon adds count only from the next start; raise "
                    "the limits in /proc/sys/fs/inotify",
                    path, strerror(errno));
}

/* At the start, and again if the subfolder has been removed. Returns 0 or an errno. */
static int attach(struct record_folder *folder, struct error *error) {
    int descriptor = private_folder_open(folder->path, error);
    if (descriptor < 0) return errno;
    if (folder->descriptor < 0) {
        folder->descriptor = descriptor;
    } else {
        dup3(descriptor, folder->descriptor, O_CLOEXEC); /* a reader may be using that number */
        close(descriptor);
    }
    watch(folder);
    return scan(folder, error) ? 0 : EIO;
}

static void evict_down_to(struct record_folder *folder, int64_t bytes) {
    for (struct disk_key key; record_index_evict(&folder->index, bytes, &key);)
        unlinkat(folder->descriptor, record_name_of(&key).text, 0);
}

static bool is_full(int cause) {
    return cause == ENOSPC || cause == EDQUOT;
}

static char *absolute_path(const char *path) {
    char *start = *path == '/' ? NULL : getcwd(NULL, 0), *whole;
    int length = asprintf(&whole, "%s%s%s", start ? start : "", start ? "/" : "", path);
    free(start);
    return length < 0 ? NULL : whole;
}

bool record_folder_open(struct record_folder *folder, const char *path, int64_t max_bytes, struct error *error) {
    *folder = (struct record_folder){absolute_path(path), max_bytes, .descriptor = -1, .events = -1};
    record_index_init(&folder->index);
    if (!folder->path) return fail_memory(error);
    if (getrandom(&folder->nonce, sizeof folder->nonce, GRND_NONBLOCK) < 0) folder->nonce = (uint64_t)getpid() << 40;
    int cause = attach(folder, error);
    if (is_full(cause)) log_warning("%s", error->message);
    evict_down_to(folder, max_bytes);
    return !cause || is_full(cause);
}

void record_folder_close(struct record_folder *folder) {
    if (folder->descriptor >= 0) close(folder->descriptor);
    if (folder->events >= 0) close(folder->events);
    record_index_free(&folder->index);
    free(folder->path);
}

/* An event only says which file to look at, so this daemon's own events and their order do no harm. */
static void take_events(struct record_folder *folder) {
    _Alignas(struct inotify_event) char buffer[16384];
    for (ssize_t length; folder->events >= 0 && (length = read(folder->events, buffer, sizeof buffer)) > 0;) {
        for (const char *at = buffer; at < buffer + length;) {
            const struct inotify_event *event = (const struct inotify_event *)at;
            struct record_file file;
            struct error error;
            if (event->mask & IN_Q_OVERFLOW && !scan(folder, &error)) log_warning("%s", error.message);
            if (event->len && record_file_stat(folder->descriptor, event->name, &file) && !file.partial)
                record_index_note(&folder->index, &file);
            at += sizeof *event + event->len;
        }
    }
}

/* With the mtime alone, inotify would report a write, and not IN_ATTRIB. */
static void store_use(const struct record_folder *folder, const struct record_file *file) {
    struct timespec used = {file->used / 1000000000, file->used % 1000000000}, times[] = {used, used};
    utimensat(folder->descriptor, record_name_of(&file->key).text, times, AT_SYMLINK_NOFOLLOW);
}

bool record_folder_update(struct record_folder *folder, bool last) {
    bool with_uses = last || (folder->uses_due > 0 && clock_seconds() >= folder->uses_due);
    take_events(folder);
    int count = 0;
    for (struct record_file file; count < CHANGES_AT_ONCE && record_index_take_change(&folder->index, with_uses, &file);
         count++)
        if (file.bytes < 0)
            unlinkat(folder->descriptor, record_name_of(&file.key).text, 0);
        else
            store_use(folder, &file);
    evict_down_to(folder, folder->max_bytes - folder->partial_bytes);
    if (!record_index_has_changes(&folder->index))
        folder->uses_due = 0;
    else if (folder->uses_due == 0)
        folder->uses_due = clock_seconds() + USE_DELAY_SECONDS;
    return count == CHANGES_AT_ONCE;
}

int record_folder_open_file(struct record_folder *folder, const struct disk_key *key, int64_t bytes) {
    int file = openat(folder->descriptor, record_name_of(key).text, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    struct stat status;
    if (file < 0 || (fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_size == bytes)) return file;
    close(file);
    errno = EBADMSG;
    return -1;
}

/* What the folder may take now. On a disk that is nearly full, a new record takes the place of old ones. */
static int64_t current_limit(struct record_folder *folder) {
    struct statvfs disk;
    if (fstatvfs(folder->descriptor, &disk) != 0 || !disk.f_blocks) return folder->max_bytes;
    int64_t kept_free = min64(KEPT_FREE_BYTES, (int64_t)(disk.f_blocks / KEPT_FREE_DIVISOR * disk.f_frsize));
    int64_t spare = max64((int64_t)(disk.f_bavail * disk.f_frsize) - kept_free, 0);
    return min64(folder->max_bytes, record_index_bytes(&folder->index, NULL) + folder->partial_bytes + spare);
}

static int create_partial(struct record_folder *folder, struct partial_record *partial) {
    if (folder->descriptor < 0) return ENOENT;
    int64_t room = current_limit(folder) - partial->file.bytes;
    if (room < 0) return partial->file.bytes > folder->max_bytes ? E2BIG : ENOSPC;
    if (room < folder->partial_bytes) return EAGAIN;
    evict_down_to(folder, room - folder->partial_bytes);
    partial->name = record_partial_name(&partial->file.key, folder->nonce++);
    partial->descriptor = openat(folder->descriptor, partial->name.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    return partial->descriptor < 0 ? errno : 0;
}

int record_folder_begin(struct record_folder *folder, struct partial_record *partial) {
    struct error error;
    int cause = create_partial(folder, partial);
    if (cause == ENOENT && !(cause = attach(folder, &error))) cause = create_partial(folder, partial);
    if (cause) return cause;
    flock(partial->descriptor, LOCK_EX | LOCK_NB);
    folder->partial_bytes += partial->file.bytes;
    /* The file then lies in one piece, and the free space is known at once. */
    if (fallocate(partial->descriptor, 0, 0, partial->file.bytes) == 0 || !is_full(errno)) return 0;
    return record_folder_end(folder, partial, errno);
}

int record_folder_end(struct record_folder *folder, struct partial_record *partial, int cause) {
    int subfolder = folder->descriptor;
    if (!cause && renameat(subfolder, partial->name.text, subfolder, record_name_of(&partial->file.key).text) != 0)
        cause = errno;
    if (cause) unlinkat(subfolder, partial->name.text, 0);
    close(partial->descriptor);
    folder->partial_bytes -= partial->file.bytes;
    /* A quota does not show in the free space. This makes room for the next record. */
    if (is_full(cause)) evict_down_to(folder, record_index_bytes(&folder->index, NULL) - partial->file.bytes);
    if (cause) return cause;
    record_index_add(&folder->index, &partial->file);
    store_use(folder, &partial->file);
    return 0;
}
