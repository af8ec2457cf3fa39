/* The layout of huggingface_hub's cache. For a repository's folder, models--ORG--NAME:
 *
 *   FOLDER/blobs/HASH               a whole file; HASH.incomplete while it arrives
 *   FOLDER/snapshots/COMMIT/PATH    a relative link to its blob
 *   FOLDER/refs/REVISION            the commit, with no newline
 *   FOLDER/.no_exist/COMMIT/PATH    empty: the commit has no such file
 *   .locks/FOLDER/HASH.lock         held with flock by whoever downloads that blob
 */
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/hub/session.h"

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

/* Where links cannot be made, huggingface_hub puts the file itself in the snapshot. */
bool cache_has(const struct hub *hub, const struct hub_file *file) {
    return has_size(cache_snapshot(hub, file->path).text, file->size) ||
           has_size(cache_blob(hub, file, "").text, file->size);
}

/* Others may be reading, so a file or link is made under this name and then renamed. */
static struct path draft_of(const char *path) {
    return path_of("%s/.%d.tmp", path_folder(path).text, getpid());
}

static bool publish(bool drafted, const char *path, struct error *error) {
    if (drafted && !rename(draft_of(path).text, path)) return true;
    error_set(error, "cannot write %s: %s" ELSEWHERE, path, strerror(errno));
    unlink(draft_of(path).text);
    return false;
}

static bool write_file(const char *path, const char *text, struct error *error) {
    if (!make_parents(path, 0777, error)) return false;
    FILE *file = fopen(draft_of(path).text, "we");
    if (file) fputs(text, file);
    return publish(file && !fclose(file), path, error);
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

bool cache_link(const struct hub *hub, const struct hub_file *file, struct error *error) {
    struct path link = cache_snapshot(hub, file->path), target = path_of("../../blobs/%s", file->hash);
    if (has_size(link.text, file->size)) return true;
    for (const char *at = file->path; (at = strchr(at, '/')); at++) target = path_of("../%s", target.text);
    if (!make_parents(link.text, 0777, error)) return false;
    unlink(draft_of(link.text).text);
    return publish(!symlink(target.text, draft_of(link.text).text), link.text, error);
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
