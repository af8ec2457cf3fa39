/* Finding a model's drafter: in the folder that --draft-model names, or beside the model. */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/checkpoint/draft/draft.h"
#include "daemon/checkpoint/families/families.h"
#include "daemon/checkpoint/files.h"
#include "proto/support/log.h"
#include "proto/support/sidecar.h"

/* What shows that a file is the model's. A later one counts for more. */
enum draft_evidence { EVIDENCE_NONE, EVIDENCE_REPOSITORY, EVIDENCE_METADATA };

/* More than any mtp_file_rank. An MTP layer is the cheapest drafter, and a whole model the dearest. */
enum { KIND_RANK = 1 << 16 };

struct draft_search {
    const struct checkpoint *model;
    bool named; /* by the user, so it needs no evidence */
    bool quiet; /* the folder is not the model's own, so files for other models are to be expected */
    struct checkpoint *best;
    enum draft_evidence evidence;
    int rank;
    struct error refusal; /* of the last file that was refused, if `named` */
};

/* The file itself stays unresolved, since in the hub's cache it is a link to a blob. */
static struct file_path folder_of(const char *path) {
    struct file_path given = path_parent(path), resolved;
    return realpath(given.text, resolved.text) ? resolved : given;
}

/* The length of CACHE/models--ORG--NAME/snapshots in a folder's path, or 0. */
static int snapshots_length(const char *folder) {
    const char *entry = strstr(folder, "/models--"), *end = entry ? strchr(entry + 1, '/') : NULL;
    return end && !strncmp(end, "/snapshots/", strlen("/snapshots/")) ? (int)(end - folder + strlen("/snapshots")) : 0;
}

/* Text that only files from one repository share: its place in the hub's cache, or the commit that
 * "hf download --local-dir" has noted for the file. Empty if neither is known. */
static struct file_path repository_of(const char *path) {
    struct file_path folder = folder_of(path), repository = {""};
    snprintf(repository.text, sizeof repository.text, "%.*s", snapshots_length(folder.text), folder.text);
    for (int length = (int)strlen(folder.text); !*repository.text && length > 0; length--) {
        if (folder.text[length] && folder.text[length] != '/') continue;
        char note[3 * PATH_MAX];
        snprintf(note, sizeof note, "%.*s/.cache/huggingface/download%s/%s.metadata", length, folder.text,
                 folder.text + length, basename(path));
        FILE *file = fopen(note, "re");
        if (!file) continue;
        if (fscanf(file, "%40[0-9a-f]", repository.text) != 1) *repository.text = '\0';
        fclose(file);
    }
    return repository;
}

/* A folder is where its config.json is. */
static struct file_path repository_of_checkpoint(const struct checkpoint *checkpoint) {
    struct file_path file;
    snprintf(file.text, sizeof file.text, "%s%s", checkpoint->folder ? checkpoint->folder : checkpoint->path,
             checkpoint->folder ? "/config.json" : "");
    return repository_of(file.text);
}

static enum draft_evidence evidence_for(const struct checkpoint *model, const struct checkpoint *draft) {
    if (draft_names_model(model, draft)) return EVIDENCE_METADATA;
    struct file_path repository = repository_of_checkpoint(model);
    bool same = *repository.text && !strcmp(repository.text, repository_of_checkpoint(draft).text);
    return same ? EVIDENCE_REPOSITORY : EVIDENCE_NONE;
}

static void consider(struct draft_search *search, const char *path) {
    struct checkpoint *draft = draft_open(path, &search->refusal);
    bool fits = draft && draft_fits(search->model, draft, &search->refusal);
    /* A whole model may have MTP in its name too, and drafts by itself only if it is named. */
    bool mtp = draft && draft_is_mtp(search->model, draft), small_model = fits && !mtp && !family_is_drafter(draft);
    bool whole =
        draft && gguf_role_of(path) != GGUF_ROLE_SIDECAR && !gguf_is_mtp_only(draft) && !family_is_drafter(draft);
    if (small_model && !search->named)
        fits = fail(&search->refusal, "%s is a model of its own, which drafts only if --draft-model names it", path);
    enum draft_evidence evidence = fits ? evidence_for(search->model, draft) : EVIDENCE_NONE;
    int rank = mtp_file_rank(search->model->path, path) + (mtp ? 2 : small_model ? 0 : 1) * KIND_RANK;
    if (search->named ? fits : evidence && !whole) {
        if (!search->best || evidence > search->evidence || (evidence == search->evidence && rank > search->rank)) {
            checkpoint_close(search->best);
            search->best = draft;
            search->evidence = evidence;
            search->rank = rank;
            return;
        }
    } else if (!search->named && !whole && fits) {
        log_warning("%s is not used, since neither its metadata nor its repository shows that it is this model's %s; "
                    "if it is, name it with --draft-model",
                    path, mtp ? "MTP layer" : "drafter");
    } else if (!search->named && !whole && !search->quiet) {
        log_warning("a file beside the model is not used for drafts: %s", search->refusal.message);
    }
    checkpoint_close(draft);
}

/* Its GGUF files, and those in its folders for drafters. */
static void search_folder(struct draft_search *search, const char *folder, bool descends) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        char *path = path_join(folder, name);
        if (path && descends && is_drafter_folder(name)) search_folder(search, path, false);
        if (path && (search->named ? gguf_role_of(name) != GGUF_ROLE_NONE : gguf_may_draft(path)))
            consider(search, path);
        free(path);
        free(entries[i]);
    }
    free(entries);
}

/* A repository has each quantisation in a folder of its own, or all at its top. */
static void search_around(struct draft_search *search, const char *folder, bool above) {
    search_folder(search, folder, true);
    search->quiet = true;
    if (above && !is_drafter_folder(basename(folder))) search_folder(search, path_parent(folder).text, true);
}

/* A file that was added to the repository later is in the snapshot of a later commit. */
static void search_other_snapshots(struct draft_search *search, const char *folder, int length, const char *within) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%.*s", length, folder);
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%.*s/%s%s", length, folder, entries[i]->d_name, within);
        if (*entries[i]->d_name != '.' && strcmp(path, folder) != 0) search_around(search, path, *within);
        free(entries[i]);
    }
    free(entries);
}

struct checkpoint *draft_find_nearby(const struct checkpoint *model) {
    if (model->kind != CHECKPOINT_GGUF || gguf_has_mtp(model)) return NULL;
    struct draft_search search = {.model = model};
    struct file_path folder = folder_of(model->path);
    int snapshots = snapshots_length(folder.text);
    const char *within = snapshots ? strchrnul(folder.text + snapshots + 1, '/') : folder.text;
    search_around(&search, folder.text, *within);
    if (snapshots && !search.best) search_other_snapshots(&search, folder.text, snapshots, within);
    return search.best;
}

struct checkpoint *draft_find_within(struct checkpoint *model) {
    struct draft_search search = {.model = model};
    if (checkpoint_has_mtp(model)) {
        if (family_is_drafter(model) && !(search.best = draft_take_stages(model, &search.refusal)))
            log_warning("the model's own drafter is not used: %s", search.refusal.message);
        return search.best;
    }
    struct dirent **entries = NULL;
    int count = scandir(model->folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        char *path = is_drafter_folder(name) && strcasecmp(name, "mtp") != 0 ? path_join(model->folder, name) : NULL;
        if (path) consider(&search, path);
        free(path);
        free(entries[i]);
    }
    free(entries);
    return search.best;
}

bool draft_find_named(const struct checkpoint *model, const char *path, struct checkpoint **draft,
                      struct error *error) {
    struct draft_search search = {.model = model, .named = true};
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode)) search_folder(&search, path, true);
    if (!search.best && (!*search.refusal.message || model->kind != CHECKPOINT_GGUF)) consider(&search, path);
    *draft = search.best;
    return search.best || fail(error, "%s; name this model's own MTP file or drafter, or leave the option out",
                               search.refusal.message);
}
