/* The file of expert counts. It is JSON:
 *     {"format": "kmoe-expert-counts", "version": 1, "model": "…", "counts": [[…], …]}
 * with a row for each layer and a number for each expert. */
#include "daemon/placement/expert_counts.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/placement/roles.h"
#include "proto/support/json.h"
#include "proto/support/log.h"

#define FORMAT "kmoe-expert-counts"
#define RANDOM_PART "XXXXXX"
enum { VERSION = 1, MAX_FILE_BYTES = 64 << 20, ABANDONED_SECONDS = 3600 };
static const int64_t MAX_COUNT = INT64_C(1) << 53;

struct model_identity {
    char text[128];
};

/* The shape alone: a model's quantisations and fine-tunes route much alike, and may share a file. */
static struct model_identity identity_of(const struct description *d) {
    struct model_identity identity;
    snprintf(identity.text, sizeof identity.text, "%s-%dx%dx%" PRId64, d->family, d->layers, d->routing.experts,
             d->hidden);
    return identity;
}

/* The name tells apart models of one shape. It comes from the checkpoint, so only its hash goes into a path. */
static char *default_path(const struct description *description) {
    const char *service = getenv("STATE_DIRECTORY"), *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    const char *base = home, *below = "/.local/state/kmoe";
    if (service && *service) {
        base = service;
        below = "";
    } else if (state && *state == '/') {
        base = state;
        below = "/kmoe";
    }
    if (!base || !*base) return NULL;
    char *path = NULL;
    uint32_t hash = XXH32(description->name, strlen(description->name), 0);
    return asprintf(&path, "%s%s/experts-%s-%08" PRIx32 ".json", base, below, identity_of(description).text, hash) < 0
               ? NULL
               : path;
}

static uint64_t sum(const struct expert_counts *counts) {
    uint64_t total = 0;
    for (int64_t slot = 0; slot < expert_slots(counts->description); slot++) total += counts->counts[slot];
    return total;
}

static bool has_text(json_object *root, const char *key, const char *text) {
    return strcmp(json_string_or(root, key, ""), text) == 0;
}

static bool is_array_of(json_object *array, int length) {
    return json_object_is_type(array, json_type_array) && json_object_array_length(array) == (size_t)length;
}

static bool take_rows(struct expert_counts *counts, json_object *rows) {
    const struct description *description = counts->description;
    if (!is_array_of(rows, description->layers)) return false;
    for (int layer = 0; layer < description->layers; layer++) {
        json_object *row = json_object_array_get_idx(rows, layer);
        if (!is_array_of(row, description->routing.experts)) return false;
        for (int expert = 0; expert < description->routing.experts; expert++) {
            json_object *item = json_object_array_get_idx(row, expert);
            int64_t count = json_object_get_int64(item);
            if (!json_object_is_type(item, json_type_int) || count < 0 || count > MAX_COUNT) return false;
            counts->counts[expert_slot(description, layer, expert)] = (uint64_t)count;
        }
    }
    return true;
}

/* NULL, or what is wrong with the file. */
static const char *take_document(struct expert_counts *counts, json_object *root) {
    if (!has_text(root, "format", FORMAT)) return "it is damaged, or not a file of expert counts";
    if (json_object_get_int(json_object_object_get(root, "version")) != VERSION)
        return "another version of kmoe wrote it";
    if (!has_text(root, "model", identity_of(counts->description).text)) return "it is another model's";
    return take_rows(counts, json_object_object_get(root, "counts")) ? NULL : "its counts are damaged";
}

static const char *read_file(struct expert_counts *counts, const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) return errno == ENOENT ? NULL : strerror(errno);
    if (!S_ISREG(status.st_mode) || status.st_size > MAX_FILE_BYTES) return "it is not a file of expert counts";
    if (!status.st_size) return NULL;
    if (access(path, R_OK) != 0) return strerror(errno);
    json_object *root = json_object_from_file(path);
    const char *fault = take_document(counts, root);
    json_object_put(root);
    return fault;
}

bool expert_counts_open(struct expert_counts *counts, const struct description *description, enum hot_experts mode,
                        const char *path, struct error *error) {
    *counts = (struct expert_counts){.description = description};
    if (!description->routing.experts) return true;
    counts->counts = calloc(expert_slots(description), sizeof *counts->counts);
    if (!counts->counts) return fail_memory(error);
    if (mode == HOT_EXPERTS_OFF) return true;
    char *file = path ? strdup(path) : default_path(description);
    if (!file) {
        log_warning("expert counts will not be kept, as HOME is not set; name a file with --expert-counts");
        return true;
    }
    /* A file that cannot be used may be someone's only copy of something else, so it is never replaced. */
    const char *fault = read_file(counts, file);
    if (fault) {
        log_warning("ignoring the expert counts in %s: %s; remove it, or name another with --expert-counts", file,
                    fault);
        memset(counts->counts, 0, expert_slots(description) * sizeof *counts->counts);
    }
    counts->saved = sum(counts);
    if (mode == HOT_EXPERTS_LEARN && !fault)
        counts->path = file;
    else
        free(file);
    return true;
}

static void make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700); /* creating the file reports any failure that matters */
        *slash = '/';
    }
}

/* Removes the files that earlier saves made from this template for mkostemp, and were killed before renaming. A young
 * one may be in use by another daemon that shares the counts. One from the future is older than the clock's setting. */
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

/* Closes the descriptor. */
static bool write_document(const struct expert_counts *counts, int descriptor) {
    const struct description *description = counts->description;
    FILE *file = fdopen(descriptor, "w");
    if (!file) {
        close(descriptor);
        return false;
    }
    fprintf(file, "{\"format\": \"" FORMAT "\", \"version\": %d, \"model\": \"%s\", \"counts\": [", VERSION,
            identity_of(description).text);
    for (int layer = 0; layer < description->layers; layer++) {
        fputs(layer ? ",\n[" : "\n[", file);
        for (int expert = 0; expert < description->routing.experts; expert++)
            fprintf(file, "%s%" PRIu64, expert ? "," : "", counts->counts[expert_slot(description, layer, expert)]);
        fputc(']', file);
    }
    fputs("\n]}\n", file);
    bool written = fflush(file) == 0 && !ferror(file) && fsync(descriptor) == 0;
    return fclose(file) == 0 && written;
}

void expert_counts_save(struct expert_counts *counts) {
    char *temporary = NULL;
    if (!counts->path || sum(counts) == counts->saved) return;
    if (asprintf(&temporary, "%s.partial-" RANDOM_PART, counts->path) < 0) return;
    make_parents(temporary);
    remove_abandoned(temporary);
    int descriptor = mkostemp(temporary, O_CLOEXEC);
    if (descriptor >= 0 && write_document(counts, descriptor) && rename(temporary, counts->path) == 0) {
        counts->saved = sum(counts);
    } else {
        log_warning("cannot keep the expert counts in %s: %s; name another file with --expert-counts", counts->path,
                    strerror(errno));
        if (descriptor >= 0) unlink(temporary);
        free(counts->path);
        counts->path = NULL;
    }
    free(temporary);
}

void expert_counts_close(struct expert_counts *counts) {
    free(counts->counts);
    free(counts->path);
    *counts = (struct expert_counts){0};
}
