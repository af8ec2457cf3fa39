/* Everything that can be known to be wrong with a model before a weight is read. */
#include "daemon/checkpoint/preflight.h"

#include "daemon/checkpoint/families/families.h"
#include "proto/support/log.h"

static struct checkpoint *check(const char *path, enum checkpoint_scope scope, struct json_object *rope_scaling,
                                struct description *description, struct vocabulary *vocabulary, struct error *error) {
    struct faults faults = {.quiet = scope == CHECKPOINT_MTP};
    struct vocabulary loaded = {0};
    *description = (struct description){0};
    struct checkpoint *checkpoint = checkpoint_survey(path, scope, &faults);
    if (checkpoint && (checkpoint->config || checkpoint->metadata.whole)) {
        family_describe(checkpoint, rope_scaling, description, &faults);
        if (scope != CHECKPOINT_WHOLE && !vocabulary_load(checkpoint, description->chat_template, &loaded, error))
            faults_add(&faults, "%s", error->message);
    }
    bool ok = faults_none(&faults, error);
    if (ok) unused_log(&faults.unused, path, scope == CHECKPOINT_WHOLE);
    if (!ok || !vocabulary) vocabulary_free(&loaded);
    if (vocabulary) *vocabulary = loaded;
    if (ok) return checkpoint;
    description_free(description);
    checkpoint_close(checkpoint);
    return NULL;
}

struct checkpoint *preflight(const char *path, struct json_object *rope_scaling, struct description *description,
                             struct vocabulary *vocabulary, struct error *error) {
    return check(path, CHECKPOINT_WEIGHTS, rope_scaling, description, vocabulary, error);
}

struct checkpoint *preflight_with_mtp(const char *path, struct json_object *rope_scaling,
                                      struct description *description, struct vocabulary *vocabulary,
                                      struct error *error) {
    struct error reason;
    struct checkpoint *checkpoint = check(path, CHECKPOINT_MTP, rope_scaling, description, vocabulary, &reason);
    if (checkpoint) return checkpoint;
    checkpoint = preflight(path, rope_scaling, description, vocabulary, error);
    if (checkpoint) log_warning("the MTP layer is left out: %s", reason.message);
    return checkpoint;
}

struct checkpoint *preflight_whole(const char *path, struct description *description, struct error *error) {
    return check(path, CHECKPOINT_WHOLE, NULL, description, NULL, error);
}
