/* The layout of huggingface_hub's cache. For a repository's folder, models--ORG--NAME:
 *
 *   FOLDER/blobs/HASH               a whole file; HASH.incomplete while it arrives
 *   FOLDER/snapshots/COMMIT/PATH    a relative link to its blob; without links, the file itself
 *   FOLDER/refs/REVISION            the commit, with no newline
 *   FOLDER/.no_exist/COMMIT/PATH    empty: the commit has no such file
 *   .locks/FOLDER/HASH.lock         held with flock by whoever downloads that blob
 */
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <stdio.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/hub/session.h"
#include "client/cli/writing.h"
#include "proto/support/size.h"

#define ELSEWHERE "; HF_HUB_CACHE can name another place"

static struct path in_repository(const struct hub *hub, const char *folder, const char *name) {
    return path_of("%s/%s/%s/%s", hub->cache.text, hub->name->folder, folder, name);
}

struct path cache_blob(const struct hub *hub, const struct hub_file *file, const char *suffix) {
    return in_repository(hub, "blobs", path_of("%s%s", file->hash, suffix).text);
}

struct path cache_lock(const struct hub *hub, const struct hub_file *file) {
    return path_of("%s/.locks/%s/%s.lock", hub->cache.text, hub->name->folder, file->hash);
}

struct path cache_snapshot(const struct hub *hub, const char *path) {
    return in_repository(hub, "snapshots", path ? path_of("%s/%s", hub->commit, path).text : hub->commit);
}

static bool has_size(const char *path, int64_t size) {
    struct stat info;
    return !stat(path, &info) && S_ISREG(info.st_mode) && info.st_size == size;
}

struct path cache_whole_file(const struct hub *hub, const struct hub_file *file) {
    struct path blob = cache_blob(hub, file, "");
    return has_size(blob.text, file->size) ? blob : cache_snapshot(hub, file->path);
}

/* In this order, since another pull may be moving the blob into the snapshot. */
bool cache_has(const struct hub *hub, const struct hub_file *file) {
    return has_size(cache_blob(hub, file, "").text, file->size) ||
           has_size(cache_snapshot(hub, file->path).text, file->size);
}

static bool fail_to_write(const char *path, struct error *error) {
    return fail(error, "cannot write %s: %s" ELSEWHERE, path, strerror(errno));
}

static bool write_file(const char *path, const char *text, struct error *error) {
    struct replacement file;
    return make_parents(path, 0777, error) &&
           ((replacement_open(&file, path, 0666) && replacement_close(&file, fputs(text, file.stream) >= 0)) ||
            fail_to_write(path, error));
}

bool cache_prepare(const struct hub *hub, struct error *error) {
    struct error cause;
    if (!make_parents(in_repository(hub, "blobs", "").text, 0777, &cause) ||
        !make_parents(cache_lock(hub, &(struct hub_file){0}).text, 0777, &cause))
        return fail(error, "%s" ELSEWHERE, cause.message);
    struct path tag = path_of("%s/CACHEDIR.TAG", hub->cache.text);
    if (access(tag.text, F_OK))
        write_file(tag.text, "Signature: 8a477f597d28d172789f06886806bc55\n# Backups may leave out this cache.\n",
                   &cause);
    return true;
}

/* Others may be reading, so the link is made under another name and then renamed. */
static bool make_link(const struct hub_file *file, const char *path) {
    struct path target = path_of("../../blobs/%s", file->hash), partial = partial_name(path);
    for (const char *at = file->path; (at = strchr(at, '/')); at++) target = path_of("../%s", target.text);
    if (settings_without_symlinks() || symlink(target.text, partial.text)) return false;
    if (!rename(partial.text, path)) return true;
    unlink(partial.text);
    return false;
}

/* Whether the blob must stay: for another file with the same content, or for another snapshot's link. */
static bool blob_is_shared(const struct hub *hub, const struct hub_file *file) {
    bool shared = false;
    for (size_t i = 0; i < hub->files.count && !shared; i++) {
        const struct hub_file *other = hub_file_at(hub, i);
        shared = other != file && other->wanted && !strcmp(other->hash, file->hash) &&
                 !has_size(cache_snapshot(hub, other->path).text, other->size);
    }
    struct stat info;
    if (shared || (!lstat(cache_blob(hub, file, "").text, &info) && S_ISLNK(info.st_mode))) return true;
    struct path top = in_repository(hub, "snapshots", "");
    FTS *walk = fts_open((char *[]){top.text, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    for (const FTSENT *entry; walk && !shared && (entry = fts_read(walk));) {
        struct path target = {""};
        shared = entry->fts_info == FTS_SL && readlink(entry->fts_path, target.text, sizeof target.text - 1) > 0 &&
                 has_suffix(target.text, file->hash);
    }
    if (walk) fts_close(walk);
    return shared;
}

static bool copy_file(const char *from, const char *to) {
    int source = open(from, O_RDONLY | O_CLOEXEC);
    if (source < 0) return false;
    struct replacement file;
    bool ok = replacement_open(&file, to, 0666);
    ssize_t sent = 0;
    if (ok) replacement_sweep(&file);
    while (ok && (sent = sendfile(fileno(file.stream), source, NULL, GIB)) > 0) continue;
    ok = ok && replacement_close(&file, sent == 0);
    close(source);
    return ok;
}

/* exFAT and CIFS have no links. huggingface_hub then puts the file itself in the snapshot, and so does this. */
bool cache_link(const struct hub *hub, const struct hub_file *file, struct error *error) {
    struct path path = cache_snapshot(hub, file->path), blob = cache_blob(hub, file, "");
    if (has_size(path.text, file->size)) return true;
    if (!make_parents(path.text, 0777, error)) return false;
    if (make_link(file, path.text)) return true;
    struct stat old;
    if (!lstat(path.text, &old) && S_ISLNK(old.st_mode)) unlink(path.text); /* a copy would be written through it */
    if (blob_is_shared(hub, file) ? copy_file(blob.text, path.text) : !rename(blob.text, path.text)) return true;
    fail_to_write(path.text, error);
    return has_size(path.text, file->size); /* another pull may have moved it first */
}

static bool read_ref(const struct hub *hub, char commit[41]) {
    if (hub_is_hash(hub->name->revision, 40)) return snprintf(commit, 41, "%s", hub->name->revision);
    FILE *file = fopen(in_repository(hub, "refs", hub->name->revision).text, "re");
    if (!file) return false;
    bool found = fgets(commit, 41, file) && hub_is_hash(commit, 40);
    fclose(file);
    return found;
}

bool cache_read_ref(struct hub *hub) {
    return read_ref(hub, hub->commit);
}

bool cache_write_ref(const struct hub *hub, struct error *error) {
    char known[41];
    return (read_ref(hub, known) && !strcmp(known, hub->commit)) ||
           write_file(in_repository(hub, "refs", hub->name->revision).text, hub->commit, error);
}

static struct path absence_of(const struct hub *hub, const char *path) {
    return in_repository(hub, ".no_exist", path_of("%s/%s", hub->commit, path).text);
}

void cache_note_absent(const struct hub *hub, const char *path) {
    struct error ignored;
    write_file(absence_of(hub, path).text, "", &ignored);
}

bool cache_knows_absent(const struct hub *hub, const char *path) {
    return !access(absence_of(hub, path).text, F_OK);
}
