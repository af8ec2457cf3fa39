/* The journal's file. It has a fixed size, so a full disk does not keep it from being brought up to date.
 *
 * Version 1. Numbers are little-endian and have 64 bits.
 *     0          MAGIC, padded to 24 bytes; the version; the number of source files; a digest of the output's layout;
 *                the options, as text
 *     512, 1024  the two latest marks up to which the output is on the disk. Each has a serial number, a file, an
 *                offset, NF4's running sum, ZIP's running CRC, and an XXH3 of those
 *     1536       the mark up to which it is written, with a digest of the boot and the mount for a serial number. It
 *                counts only while they last
 *     2048       for each source file, an XXH3 of its size, times and inode. If its times are whole seconds, as in a
 *                SquashFS image, also of a sample of each tensor
 *
 * A mark is all the state there is: what a format learns only later, such as a ZIP entry's CRC, has a place of fixed
 * size, and is copied from the output itself. A kill loses the jobs in hand. A power cut also loses what the disk had
 * not yet taken, which is at most 256 MiB. */
#include "daemon/convert/stream/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/checkpoint/files.h"
#include "daemon/convert/stream/disk.h"
#include "daemon/store/file_sample.h"

#define MAGIC "kmoe-convert journal\n"
/* STATX_MNT_ID_UNIQUE. Before Linux 6.8, the answer is an id that a later mount may get again. */
#define WANT_MOUNT_ID (STATX_MNT_ID | 0x4000U)

enum { VERSION = 1, SECTOR = 512 };
/* Saves take turns, so that one that is torn leaves the other. */
enum { MARK_SAVED = 0, MARK_CACHED = 2, MARK_COUNT };

struct journal_mark {
    uint64_t tag; /* saved: counts the saves. Cached: names the page cache */
    int64_t file, offset;
    double sum;
    uint64_t crc;
    uint64_t check; /* of the fields above */
};

struct journal_header {
    char magic[24];
    int64_t version, source_count;
    uint64_t layout;
    char options[JOURNAL_OPTIONS_BYTES];
    union {
        struct journal_mark mark;
        char sector[SECTOR];
    } marks[MARK_COUNT];
};

_Static_assert(offsetof(struct journal_header, marks) == SECTOR, "each mark has a sector of its own");

static uint64_t check_of(const struct journal_mark *mark) {
    return XXH3_64bits(mark, offsetof(struct journal_mark, check));
}

static struct journal_mark mark_of(struct resume_point place, uint64_t tag) {
    struct journal_mark mark = {tag, place.file, place.position.offset, place.position.sum, place.position.crc, 0};
    mark.check = check_of(&mark);
    return mark;
}

static struct resume_point place_of(const struct journal_mark *mark) {
    return (struct resume_point){mark->file, {mark->offset, mark->sum, (uint32_t)mark->crc}};
}

static bool is_sound(const struct journal_mark *mark) {
    return mark->check == check_of(mark) && mark->file >= 0 && mark->offset >= 0;
}

static uint64_t stamp_of(const struct checkpoint *source, int index) {
    const struct checkpoint_file *file = &source->files[index];
    int64_t fields[] = {file->size, file->modified, file->changed, (int64_t)file->inode};
    return file_sample_if_needed(source, index, XXH3_64bits(fields, sizeof fields));
}

/* What is written and not yet on the disk lasts as long as this boot and this mount. */
static uint64_t name_cache(int descriptor) {
    char boot[36];
    struct statx status;
    int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    bool known = file >= 0 && read(file, boot, sizeof boot) == sizeof boot &&
                 statx(descriptor, "", AT_EMPTY_PATH, WANT_MOUNT_ID | STATX_INO, &status) == 0;
    if (file >= 0) close(file);
    return known ? XXH3_64bits_withSeed(boot, sizeof boot, status.stx_mnt_id << 32 ^ status.stx_ino) : 0;
}

static bool read_marks(struct journal *journal, const struct journal_header *head) {
    const struct journal_mark *saved = NULL, *cached = &head->marks[MARK_CACHED].mark;
    for (int i = MARK_SAVED; i < MARK_CACHED; i++)
        if (is_sound(&head->marks[i].mark) && (!saved || head->marks[i].mark.tag > saved->tag))
            saved = &head->marks[i].mark;
    if (!saved) return false;
    journal->saves = saved->tag;
    journal->saved = place_of(saved);
    bool further = is_sound(cached) && journal->cache && cached->tag == journal->cache && cached->file == saved->file &&
                   cached->offset > saved->offset;
    journal->cached = place_of(further ? cached : saved);
    return true;
}

/* One that is short or blank was cut off as it was made, before any work. */
static bool read_journal(struct journal *journal, int64_t size, struct error *error) {
    struct journal_header head;
    if (size < (int64_t)sizeof head) return true;
    if (!file_read_at(journal->descriptor, journal->path, 0, &head, sizeof head, error)) return false;
    if (!*head.magic) return true;
    journal->state = JOURNAL_UNREADABLE;
    if (memcmp(head.magic, MAGIC, sizeof MAGIC) != 0 || head.version != VERSION || head.source_count < 1 ||
        head.source_count > MAX_FILES || !read_marks(journal, &head))
        return true;
    int64_t stamp_bytes = head.source_count * (int64_t)sizeof *journal->stamps;
    if (size != (int64_t)sizeof head + stamp_bytes) return true;
    journal->stamps = malloc(stamp_bytes);
    if (!journal->stamps) return fail_memory(error);
    journal->state = JOURNAL_READ;
    journal->layout = head.layout;
    journal->source_count = head.source_count;
    memcpy(journal->options, head.options, sizeof head.options - 1);
    return file_read_at(journal->descriptor, journal->path, sizeof head, journal->stamps, stamp_bytes, error);
}

/* A file system without locks is used without. */
static bool lock(struct journal *journal, struct stat *status, struct error *error) {
    bool taken = flock(journal->descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (fstat(journal->descriptor, status) != 0) return disk_fail(error, "read", journal->path);
    journal->cache = name_cache(journal->descriptor);
    return (!taken && status->st_nlink) ||
           fail(error, "another kmoe-convert is writing this output, and holds %s; let it finish, or stop it",
                journal->path);
}

bool journal_open(struct journal *journal, char *path, struct error *error) {
    *journal = (struct journal){.path = path, .descriptor = path ? open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW) : -1};
    if (!path) return fail_memory(error);
    if (journal->descriptor < 0) return errno == ENOENT || errno == ENOTDIR || disk_fail(error, "open", path);
    struct stat status;
    return lock(journal, &status, error) && read_journal(journal, status.st_size, error);
}

bool journal_knows_source(const struct journal *journal, const struct checkpoint *source, int file) {
    return file < journal->source_count && journal->stamps[file] == stamp_of(source, file);
}

bool journal_claim(struct journal *journal, struct error *error) {
    if (journal->descriptor >= 0) return true;
    struct stat status;
    journal->descriptor = open(journal->path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    return journal->descriptor >= 0 ? lock(journal, &status, error) : disk_fail(error, "create", journal->path);
}

static bool put(const struct journal *journal, int64_t offset, const void *data, int64_t size, struct error *error) {
    return disk_write(journal->descriptor, journal->path, offset, data, size, error);
}

static bool put_mark(const struct journal *journal, uint64_t slot, struct journal_mark mark, struct error *error) {
    return put(journal, (int64_t)(1 + slot) * SECTOR, &mark, sizeof mark, error);
}

/* A journal that is there must never pair new stamps with a place that was reached under the old ones. A new one gets
 * its head last, and is blank until then. */
bool journal_begin(struct journal *journal, const struct checkpoint *source, uint64_t layout, const char *options,
                   struct resume_point place, struct error *error) {
    bool same =
        journal->state == JOURNAL_READ && journal->layout == layout && journal->source_count == source->file_count;
    if (!same && ftruncate(journal->descriptor, 0) != 0) return disk_fail(error, "write", journal->path);
    if (!same && !put(journal, 0, &(struct journal_header){0}, sizeof(struct journal_header), error)) return false;
    if (!put_mark(journal, MARK_CACHED, (struct journal_mark){0}, error) || !journal_save(journal, place, error) ||
        !journal_save(journal, place, error))
        return false;
    struct bytes stamps = {0};
    for (int i = 0; i < source->file_count; i++) bytes_add_number(&stamps, (int64_t)stamp_of(source, i), 8);
    struct journal_header head = {MAGIC, VERSION, source->file_count, .layout = layout};
    strncpy(head.options, options, sizeof head.options - 1);
    bool ok = (!stamps.failed || fail_memory(error)) && put(journal, sizeof head, stamps.data, stamps.size, error) &&
              disk_sync(journal->descriptor, journal->path, error) && put(journal, 0, &head, SECTOR, error);
    bytes_free(&stamps);
    return ok;
}

bool journal_note(const struct journal *journal, struct resume_point place, struct error *error) {
    return put_mark(journal, MARK_CACHED, mark_of(place, journal->cache), error);
}

bool journal_save(struct journal *journal, struct resume_point place, struct error *error) {
    journal->saves++;
    return put_mark(journal, MARK_SAVED + journal->saves % 2, mark_of(place, journal->saves), error) &&
           disk_sync(journal->descriptor, journal->path, error);
}

bool journal_remove(const struct journal *journal, struct error *error) {
    return unlink(journal->path) == 0 || disk_fail(error, "remove", journal->path);
}

void journal_close(struct journal *journal) {
    if (journal->descriptor >= 0) close(journal->descriptor);
    free(journal->stamps);
    free(journal->path);
}
