/* Whether a daemon's model is the one that is at a path now, by the inodes, sizes, times and content of its files. */
#include "client/cli/local/served.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <fts.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "client/cli/hub/hub.h"
#include "client/cli/terminal.h"
#include "proto/support/content_hash.h"
#include "proto/support/sidecar.h"

struct comparison {
    const Kmoe__Model *model;
    bool gguf;
    size_t root_length;  /* of the path of the folder that the daemon read, with its last slash */
    struct path folder;  /* that holds the named model */
    int64_t started;     /* the daemon, in nanoseconds since 1970 */
    struct path differs; /* the first file that does */
};

static int64_t nanoseconds(struct statx_timestamp time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + time.tv_nsec);
}

static bool examine(const char *path, struct statx *info) {
    return !statx(AT_FDCWD, path, 0, STATX_BASIC_STATS | STATX_BTIME, info);
}

static bool has_same_content(const char *path, const Kmoe__ModelFile *file) {
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) return false;
    uint64_t hash = content_hash(descriptor, (int64_t)file->size);
    close(descriptor);
    return hash && hash == file->content_hash;
}

/* A new file often gets the inode of a deleted one, and on exFAT and CIFS a file may get a new inode at any time. An
 * image such as SquashFS has made-up times in whole seconds, and the same inodes for another model of that shape. */
static bool is_same_file(struct comparison *c, const char *path, size_t index) {
    const Kmoe__ModelFile *file = c->model->files[index];
    struct statx info;
    c->differs = path_of("%s", path);
    if (!examine(path, &info) || info.stx_size != file->size || nanoseconds(info.stx_mtime) != file->modified_ns)
        return false;
    if (nanoseconds(info.stx_ctime) == file->changed_ns) {
        struct statx at_its_path;
        bool same_inode =
            info.stx_ino == file->inode || (examine(file->path, &at_its_path) && at_its_path.stx_ino == info.stx_ino);
        return same_inode && (info.stx_ctime.tv_nsec || has_same_content(path, file));
    }
    if (info.stx_ino != file->inode || (info.stx_mask & STATX_BTIME && nanoseconds(info.stx_btime) > file->changed_ns))
        return false;
    return has_same_content(path, file);
}

/* The file's path within the served model's folder. */
static const char *name_within(const struct comparison *c, const Kmoe__ModelFile *file) {
    return file->path + c->root_length;
}

/* In a folder of GGUF files, the daemon also opens any that may be a sidecar. */
static bool is_part_of_model(const struct comparison *c, const char *name) {
    return !c->gguf || !strcmp(name, basename(c->model->path)) || !fnmatch("*-[0-9]*-of-[0-9]*", name, 0);
}

static bool was_read(const struct comparison *c, const char *name) {
    for (size_t i = 0; i < c->model->n_files; i++)
        if (!strcmp(name_within(c, c->model->files[i]), name)) return true;
    return false;
}

/* Whether a file that the daemon did not read would make kmoed take the folder for another model now. */
static bool is_foreign(const struct comparison *c, const char *path, const char *name) {
    if (c->gguf)
        return !strchr(name, '/') &&
               (gguf_role_of(name) >= GGUF_ROLE_UNSURE || (*name != '.' && has_suffix(name, ".safetensors")));
    /* One that was there at the start is of no use to kmoed. A chmod leaves its folder's time alone. */
    struct statx file, folder;
    return hub_is_checkpoint_file(name) && !statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_CTIME, &file) &&
           examine(path_folder(path).text, &folder) && nanoseconds(file.stx_ctime) > c->started &&
           nanoseconds(folder.stx_mtime) > c->started;
}

static bool has_no_foreign_file(struct comparison *c) {
    FTS *walk = fts_open((char *[]){c->folder.text, NULL}, FTS_LOGICAL, NULL);
    bool none = walk != NULL;
    for (FTSENT *entry; none && (entry = fts_read(walk));) {
        if (entry->fts_info == FTS_D && entry->fts_level > 1) fts_set(walk, entry, FTS_SKIP);
        if (entry->fts_info != FTS_F) continue;
        const char *name = entry->fts_path + strlen(c->folder.text);
        name += strspn(name, "/");
        c->differs = path_of("%s", entry->fts_path);
        none = was_read(c, name) || !is_foreign(c, entry->fts_path, name);
    }
    if (walk) fts_close(walk);
    return none;
}

static bool has_same_files(struct comparison *c) {
    for (size_t i = 0; i < c->model->n_files; i++) {
        const Kmoe__ModelFile *file = c->model->files[i];
        const char *name = name_within(c, file);
        if (is_part_of_model(c, name) && !is_same_file(c, path_of("%s/%s", c->folder.text, name).text, i)) return false;
    }
    return true;
}

static bool is_folder(const char *path) {
    struct stat info;
    return !stat(path, &info) && S_ISDIR(info.st_mode);
}

static bool compare(struct comparison *c, const char *path) {
    c->folder = is_folder(path) ? path_of("%s", path) : path_folder(path);
    if (is_folder(path)) return has_same_files(c) && has_no_foreign_file(c);
    if (c->gguf && c->model->n_files == 1) return is_same_file(c, path, 0);
    return c->gguf && is_part_of_model(c, basename(path)) && was_read(c, basename(path)) && has_same_files(c);
}

/* Whether the file that differs is one that the daemon read, or has joined those. */
static bool differs_in_place(const struct comparison *c) {
    struct path named, served;
    return *c->differs.text && realpath(c->folder.text, named.text) &&
           realpath(path_of("%.*s", (int)c->root_length, c->model->files[0]->path).text, served.text) &&
           !strcmp(named.text, served.text) && (!c->gguf || was_read(c, basename(c->differs.text)));
}

bool is_served(const char *path, const Kmoe__Status *status, struct error *error) {
    const Kmoe__Model *model = status->model;
    struct terminal_excerpt name = excerpt(model->name);
    if (status->vocab_only) return fail(error, "a daemon already serves the tokenizer of %s alone", name.text);
    if (!model->n_files) return fail(error, "a daemon already serves %s, and does not say from which files", name.text);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct comparison c = {.model = model, .gguf = true, .root_length = SIZE_MAX};
    c.started = now.tv_sec * 1000000000 + now.tv_nsec - (int64_t)(status->uptime_seconds * 1e9);
    for (size_t i = 0; i < model->n_files; i++) {
        const char *file = model->files[i]->path;
        c.gguf &= !has_suffix(file, ".safetensors");
        c.root_length = MIN(c.root_length, (size_t)(basename(file) - file));
    }
    if (compare(&c, path)) return true;
    if (differs_in_place(&c))
        return fail(error, "a daemon already serves %s as it was before %s changed", name.text, c.differs.text);
    return fail(error, "a daemon already serves %s, from %s", name.text, excerpt(model->path).text);
}
