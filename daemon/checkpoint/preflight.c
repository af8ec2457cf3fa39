/* Everything that can be known to be wrong with a model before a weight is read. */
#include "daemon/checkpoint/preflight.h"

#include <string.h>

#include "daemon/checkpoint/draft/draft.h"
#include "daemon/checkpoint/families/families.h"
#include "daemon/checkpoint/opened_files.h"
#include "proto/support/log.h"

struct preflight_request {
    const char *path;
    enum checkpoint_scope scope;
    struct json_object *rope_scaling;
    const char *draft_path; /* with CHECKPOINT_MTP; NULL looks for one beside the model */
    const char **left_out;  /* likewise: gets the name of what drafts, if that is no MTP layer */
};

static void describe(struct checkpoint *checkpoint, const struct preflight_request *request,
                     struct description *description, struct faults *faults) {
    struct error error;
    if (gguf_is_mtp_only(checkpoint)) {
        faults_add(faults,
                   "%s holds only a model's MTP layer; give the model with --model, and this with --draft-model",
                   checkpoint->path);
        return;
    }
    if (request->scope != CHECKPOINT_MTP || faults->count) {
        family_describe(checkpoint, request->rope_scaling, description, faults);
        return;
    }
    /* Drafts change no reply, so their files are not among those by which clients know the model. */
    struct opened_files *record = opened_files_record(NULL);
    struct checkpoint *draft = NULL;
    if (!request->draft_path)
        draft = checkpoint->folder ? draft_find_within(checkpoint) : draft_find_nearby(checkpoint);
    bool ok = !request->draft_path || draft_find_named(checkpoint, request->draft_path, &draft, &error);
    bool apart = draft && !draft_is_mtp(checkpoint, draft);
    if (apart) checkpoint->scope = CHECKPOINT_WEIGHTS;
    if (draft && !apart) ok = draft_join_mtp(checkpoint, draft, &error);
    opened_files_record(record);
    if (ok) family_describe(checkpoint, request->rope_scaling, description, faults);
    opened_files_record(NULL);
    if (apart && !faults->count) ok = drafter_join(checkpoint, description, draft, &error);
    opened_files_record(record);
    if (!ok) faults_add(faults, "%s", error.message);
    if (apart) *request->left_out = "drafter";
    checkpoint_close(draft);
    description->draft_path = checkpoint->draft_path;
    if (checkpoint->draft_path && !description_draft_method(description) && !faults->count)
        faults_add(faults, "%s has no MTP layer that kmoe runs with a %s model", checkpoint->draft_path,
                   description->family);
}

static struct checkpoint *check(const struct preflight_request *request, struct description *description,
                                struct vocabulary *vocabulary, struct error *error) {
    struct faults faults = {.quiet = request->scope == CHECKPOINT_MTP};
    struct vocabulary loaded = {0};
    bool converts = request->scope == CHECKPOINT_WHOLE;
    *description = (struct description){0};
    struct checkpoint *checkpoint = checkpoint_survey(request->path, request->scope, &faults);
    if (checkpoint && (checkpoint->config || checkpoint->metadata.whole)) {
        describe(checkpoint, request, description, &faults);
        if (!converts && !vocabulary_load(checkpoint, description->chat_template, &loaded, error))
            faults_add(&faults, "%s", error->message);
    }
    bool ok = faults_none(&faults, error);
    if (!ok && faults.quiet) *error = faults.first;
    if (!ok && checkpoint && checkpoint->draft_path && !strstr(error->message, checkpoint->draft_path))
        error_prefix(error, "with %s", checkpoint->draft_path);
    if (ok) unused_log(&faults.unused, request->path, converts);
    if (!ok || !vocabulary) vocabulary_free(&loaded);
    if (vocabulary) *vocabulary = loaded;
    if (ok) return checkpoint;
    description_free(description);
    checkpoint_close(checkpoint);
    return NULL;
}

struct checkpoint *preflight(const char *path, struct json_object *rope_scaling, struct description *description,
                             struct vocabulary *vocabulary, struct error *error) {
    return check(&(struct preflight_request){path, CHECKPOINT_WEIGHTS, rope_scaling, NULL, NULL}, description,
                 vocabulary, error);
}

/* A second check without a drafter tells whether the fault is the model's or only the drafter's. */
struct checkpoint *preflight_with_mtp(const char *path, const char *draft_path, struct json_object *rope_scaling,
                                      struct description *description, struct vocabulary *vocabulary,
                                      struct error *error) {
    struct error reason;
    const char *left_out = "MTP layer";
    struct checkpoint *checkpoint =
        check(&(struct preflight_request){path, CHECKPOINT_MTP, rope_scaling, draft_path, &left_out}, description,
              vocabulary, &reason);
    if (checkpoint) return checkpoint;
    checkpoint = preflight(path, rope_scaling, description, vocabulary, error);
    if (checkpoint && !draft_path) log_warning("the %s is left out: %s", left_out, reason.message);
    if (!checkpoint || !draft_path) return checkpoint;
    if (vocabulary) vocabulary_free(vocabulary);
    description_free(description);
    checkpoint_close(checkpoint);
    error_set(error, "cannot use --draft-model: %s", reason.message);
    return NULL;
}

struct checkpoint *preflight_whole(const char *path, struct description *description, struct error *error) {
    return check(&(struct preflight_request){.path = path, .scope = CHECKPOINT_WHOLE}, description, NULL, error);
}
