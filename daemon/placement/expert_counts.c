/* The file of expert counts. It is JSON:
 *     {"format": "kmoe-expert-counts", "version": 1, "model": "…", "counts": [[…], …]}
 * with a row for each layer and a number for each expert. */
#include "daemon/placement/expert_counts.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/placement/roles.h"
#include "daemon/placement/state_file.h"
#include "proto/support/json.h"
#include "proto/support/log.h"

static const struct state_format FORMAT = {"kmoe-expert-counts", 1, "it is damaged, or not a file of expert counts"};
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
char *expert_counts_path(const struct description *description, const char *option) {
    if (option) return strdup(option);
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
static const char *read_file(struct expert_counts *counts, const char *path) {
    json_object *root;
    const char *fault = state_file_read(path, &FORMAT, &root);
    if (root && strcmp(json_string_or(root, "model", ""), identity_of(counts->description).text) != 0)
        fault = "it is another model's";
    else if (root && !take_rows(counts, json_member(root, "counts")))
        fault = "its counts are damaged";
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
    char *file = expert_counts_path(description, path);
    if (!file) {
        log_warning("expert counts will not be kept, as HOME is not set; name a file with --expert-counts");
        return true;
    }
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

static void write_members(const void *context, FILE *file) {
    const struct expert_counts *counts = context;
    const struct description *description = counts->description;
    fprintf(file, "\"model\": \"%s\", \"counts\": [", identity_of(description).text);
    for (int layer = 0; layer < description->layers; layer++) {
        fputs(layer ? ",\n[" : "\n[", file);
        for (int expert = 0; expert < description->routing.experts; expert++)
            fprintf(file, "%s%" PRIu64, expert ? "," : "", counts->counts[expert_slot(description, layer, expert)]);
        fputc(']', file);
    }
    fputs("\n]", file);
}

void expert_counts_save(struct expert_counts *counts) {
    if (!counts->path || sum(counts) == counts->saved) return;
    if (state_file_write(counts->path, &FORMAT, write_members, counts)) {
        counts->saved = sum(counts);
        return;
    }
    log_warning("cannot keep the expert counts in %s: %s; name another file with --expert-counts", counts->path,
                strerror(errno));
    free(counts->path);
    counts->path = NULL;
}

void expert_counts_close(struct expert_counts *counts) {
    free(counts->counts);
    free(counts->path);
    *counts = (struct expert_counts){0};
}
