/* One draft model: opening it, checking that it fits the model, and adding its MTP layers to the model's index. */
#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/checkpoint/draft/draft.h"
#include "daemon/checkpoint/families/families.h"
#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/gguf/gguf.h"
#include "daemon/checkpoint/index.h"
#include "daemon/checkpoint/pytorch/pytorch.h"
#include "daemon/checkpoint/safetensors/safetensors.h"
#include "daemon/checkpoint/vocabulary/vocabulary.h"
#include "kernels/arithmetic.h"
#include "proto/support/sidecar.h"

static int is_safetensors(const struct dirent *entry) {
    return !fnmatch("*.safetensors", entry->d_name, FNM_PERIOD);
}

static int is_pickle(const struct dirent *entry) {
    return !fnmatch("pytorch_model*.bin", entry->d_name, 0);
}

/* Such a folder needs no config.json, and its index may list shards that only the whole model has. */
static bool add_folder(struct checkpoint *draft, struct error *error) {
    struct dirent **entries = NULL;
    int count = scandir(draft->path, &entries, is_safetensors, alphasort);
    if (!count) {
        free(entries);
        entries = NULL;
        count = scandir(draft->path, &entries, is_pickle, alphasort);
    }
    bool ok =
        count > 0 || fail(error, "%s holds no drafter: there is no .gguf, .safetensors or pytorch_model.bin file in it",
                          draft->path);
    for (int i = 0; i < count; i++) {
        ok = ok && index_add_file(draft, path_join(draft->path, entries[i]->d_name), error);
        free(entries[i]);
    }
    free(entries);
    return ok && ((draft->folder = strdup(draft->path)) || fail_memory(error)) &&
           file_read_json(draft->path, "config.json", &draft->config, error);
}

static bool open_path(struct checkpoint *draft, const char *path, struct faults *faults, struct error *error) {
    struct stat status;
    bool folder = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    if (!folder && fnmatch("*.safetensors", path, 0)) return gguf_open(draft, path, CHECKPOINT_MTP, faults, error);
    draft->kind = CHECKPOINT_HUGGING_FACE;
    if (!(draft->path = strdup(path))) return fail_memory(error);
    if (!(folder ? add_folder(draft, error) : index_add_file(draft, strdup(path), error))) return false;
    for (int i = 0; i < draft->file_count; i++) {
        int64_t first = draft->tensor_count;
        bool pickled = !fnmatch("*.bin", draft->files[i].path, 0);
        if (!(pickled ? pytorch_read_header : safetensors_read_header)(draft, i, error)) return false;
        if (!pickled) index_check_overlaps(draft, first, faults);
    }
    return true;
}

struct checkpoint *draft_open(const char *path, struct error *error) {
    struct faults faults = {.quiet = true};
    struct checkpoint *draft = calloc(1, sizeof *draft);
    if ((draft || fail_memory(error)) && open_path(draft, path, &faults, error)) {
        index_finish(draft, &faults);
        if (!faults.count) return draft;
        *error = faults.first;
    }
    checkpoint_close(draft);
    return NULL;
}

/* Qwen's folders number their MTP layers apart from the others. */
static bool has_mtp_prefix(const char *name) {
    return name_matches(name, "mtp.* model.mtp.*");
}

/* Where a tensor's name has the number of its layer; NULL if it is in none of the text model's. */
static const char *layer_number(const char *name) {
    if (!name_matches(name, "blk.[0-9]* *model.layers.[0-9]*") || strstr(name, "vision")) return NULL;
    return *name == 'b' ? name + strlen("blk.") : strstr(name, "model.layers.") + strlen("model.layers.");
}

static int64_t layer_of(const char *name) {
    return layer_number(name) ? min64(strtoll(layer_number(name), NULL, 10), MAX_TENSORS) : -1;
}

/* The first layer with an MTP layer's own tensors; -1 if there is none. */
static int64_t first_mtp_layer(const struct checkpoint *checkpoint) {
    int64_t first = -1;
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) {
        const char *name = checkpoint->tensors[i].name;
        if (name_matches(name, "blk.*.nextn.* *.enorm.weight") && (first < 0 || layer_of(name) < first))
            first = layer_of(name);
    }
    return first;
}

/* The layers that have tensors, without the MTP layers. */
static int64_t count_layers(const struct checkpoint *checkpoint) {
    int64_t mtp = first_mtp_layer(checkpoint), count = 0;
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) {
        int64_t layer = layer_of(checkpoint->tensors[i].name);
        if (mtp < 0 || layer < mtp) count = max64(count, layer + 1);
    }
    return count;
}

bool gguf_has_mtp(const struct checkpoint *checkpoint) {
    return checkpoint->kind == CHECKPOINT_GGUF && first_mtp_layer(checkpoint) >= 0;
}

bool gguf_is_mtp_only(const struct checkpoint *checkpoint) {
    return !checkpoint->incomplete && gguf_has_mtp(checkpoint) && !count_layers(checkpoint);
}

static bool has_tensor(const struct checkpoint *checkpoint, const char *patterns) {
    for (int64_t i = 0; i < checkpoint->tensor_count; i++)
        if (name_matches(checkpoint->tensors[i].name, patterns)) return true;
    return false;
}

bool checkpoint_has_mtp(const struct checkpoint *checkpoint) {
    return first_mtp_layer(checkpoint) >= 0 || has_tensor(checkpoint, "mtp.* model.mtp.*");
}

static struct excerpt text_of(const struct checkpoint *checkpoint, const char *key) {
    struct metadata_text text = {"", 0};
    metadata_string(metadata_find(&checkpoint->metadata, key), 0, &text);
    return excerpt_of(text.bytes, text.length);
}

static struct plain_name plain_text_of(const struct checkpoint *checkpoint, const char *key) {
    struct excerpt text = text_of(checkpoint, key);
    return plain_model_name(text.text, (int)strlen(text.text));
}

/* 0 if the file does not say. */
static int64_t size_of(const struct checkpoint *checkpoint, const char *key, const char *gguf_key) {
    struct json_object *text = json_object_object_get(checkpoint->config, "text_config");
    int64_t value = json_object_get_int64(json_object_object_get(text ? text : checkpoint->config, key));
    char full[256];
    snprintf(full, sizeof full, "%s.%s", text_of(checkpoint, "general.architecture").text, gguf_key);
    metadata_integer(metadata_find(&checkpoint->metadata, full), 0, &value);
    return value;
}

/* A whole model with an MTP layer lends only that to a model of its own size, and otherwise drafts by itself. */
bool draft_is_mtp(const struct checkpoint *model, const struct checkpoint *draft) {
    if (family_is_drafter(draft) || !checkpoint_has_mtp(draft)) return false;
    bool whole = has_tensor(draft, "blk.0.* *model.layers.0.*") && first_mtp_layer(draft) != 0 &&
                 (draft->config || draft->kind == CHECKPOINT_GGUF);
    return !whole ||
           (count_layers(draft) == count_layers(model) && model->kind == draft->kind &&
            size_of(draft, "hidden_size", "embedding_length") == size_of(model, "hidden_size", "embedding_length"));
}

/* The kinds of drafter that kmoe does not run, or NULL. */
static const char *other_kind(const struct checkpoint *draft) {
    struct excerpt architecture = text_of(draft, "general.architecture");
    const char *classes = json_object_get_string(json_object_object_get(draft->config, "architectures"));
    const char *name = classes ? classes : architecture.text;
    if (family_is_drafter(draft)) return NULL;
    if (has_tensor(draft, "*markov*")) return "an unknown form of DSpark";
    if (strcasestr(name, "eagle") || (has_tensor(draft, "fc.weight") && has_tensor(draft, "layers.0.*")))
        return "a drafter for EAGLE-1 or EAGLE-2";
    return strcasestr(name, "assistant") ? "an assistant model" : NULL;
}

static bool differs(const struct checkpoint *draft, const char *what, int64_t theirs, int64_t ours,
                    struct error *error) {
    return fail(error, "%s is for another model: its %s is %" PRId64 ", and this model's is %" PRId64, draft->path,
                what, theirs, ours);
}

static bool has_same_settings(const struct checkpoint *model, const struct checkpoint *draft, struct error *error) {
    static const char *const sizes[][3] = {
        {"hidden size", "hidden_size", "embedding_length"},
        {"vocabulary size", "vocab_size", "vocab_size"},
        {"number of experts", "n_routed_experts", "expert_count"},
        {"number of experts for a token", "num_experts_per_tok", "expert_used_count"},
    };
    const char *key = "general.architecture";
    /* Converters differ in the punctuation, as in glm5-next and glm5next. */
    if (strcmp(plain_text_of(model, key).text, plain_text_of(draft, key).text) != 0)
        return fail(error, "%s is for another model: its architecture is \"%s\", and this model's is \"%s\"",
                    draft->path, text_of(draft, key).text, text_of(model, key).text);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        int64_t ours = size_of(model, sizes[i][1], sizes[i][2]), theirs = size_of(draft, sizes[i][1], sizes[i][2]);
        if (ours && theirs && ours != theirs) return differs(draft, sizes[i][0], theirs, ours, error);
    }
    /* SGLang's NextN folders give the MTP layer the number 0. */
    int64_t layers = first_mtp_layer(draft);
    if (layers > 0 && layers != count_layers(model))
        return differs(draft, "number of layers", layers, count_layers(model), error);
    return vocabulary_compare(model, draft) != TOKENS_DIFFER ||
           fail(error, "%s is for another model: it has other tokens", draft->path);
}

bool draft_fits(const struct checkpoint *model, const struct checkpoint *draft, struct error *error) {
    static const char *const formats[] = {[CHECKPOINT_HUGGING_FACE] = "safetensors", [CHECKPOINT_GGUF] = "GGUF"};
    const char *kind = other_kind(draft);
    if (kind) return fail(error, "%s is %s, which kmoe does not draft with", draft->path, kind);
    if (!draft_is_mtp(model, draft))
        return draft->kind == CHECKPOINT_GGUF || draft->config ||
               fail(error, "%s has no MTP layer, and any other drafter needs its folder, with its config.json",
                    draft->path);
    if (model->kind != draft->kind)
        return fail(error, "%s is in %s and the model in %s, which store norms and heads differently", draft->path,
                    formats[draft->kind], formats[model->kind]);
    return has_same_settings(model, draft, error);
}

static bool agree_in(const struct checkpoint *model, const struct checkpoint *draft, const char *key) {
    struct plain_name ours = plain_text_of(model, key);
    return *ours.text && !strcmp(ours.text, plain_text_of(draft, key).text);
}

/* general.base_model does not count, since all fine-tunes of a model share it. */
bool draft_names_model(const struct checkpoint *model, const struct checkpoint *draft) {
    return agree_in(model, draft, "general.name") || agree_in(model, draft, "general.source.url") ||
           agree_in(model, draft, "general.source.repo_url");
}

static bool is_mtp_tensor(const char *name, int64_t first_layer) {
    return has_mtp_prefix(name) || (first_layer >= 0 && layer_of(name) >= first_layer);
}

static void remove_mtp_layers(struct checkpoint *model, int64_t layers) {
    int64_t kept = 0;
    for (int64_t i = 0; i < model->tensor_count; i++) {
        if (is_mtp_tensor(model->tensors[i].name, layers))
            free(model->tensors[i].name);
        else
            model->tensors[kept++] = model->tensors[i];
    }
    model->tensor_count = kept;
}

/* A GGUF file with a `d2t` has a head for only those tokens, as its `output` or as the layer's own. Returns the name
 * that one of these takes within the layer, or NULL for any other tensor. */
static const char *short_head_name(const struct checkpoint *draft, const char *name) {
    if (draft->kind != CHECKPOINT_GGUF || !checkpoint_find(draft, "d2t")) return NULL;
    if (!strcmp(name, "d2t")) return "nextn.d2t";
    bool serves = !strcmp(name, "output.weight") && !has_tensor(draft, "*.nextn.shared_head_head.weight");
    return serves ? "nextn.shared_head_head.weight" : NULL;
}

/* Only the files with such tensors join. */
static bool add_tensors_of(struct checkpoint *model, const struct checkpoint *draft, int file, int64_t first,
                           int64_t layers, struct error *error) {
    int place = model->file_count;
    for (int64_t i = 0; i < draft->tensor_count; i++) {
        struct tensor tensor = draft->tensors[i];
        const char *in_layer = short_head_name(draft, tensor.name);
        if (tensor.file != file || !(in_layer || is_mtp_tensor(tensor.name, first))) continue;
        if (model->file_count == place && !index_copy_file(model, &draft->files[file], error)) return false;
        const char *number = has_mtp_prefix(tensor.name) ? NULL : layer_number(tensor.name);
        char name[MAX_NAME_BYTES + 32];
        if (in_layer)
            snprintf(name, sizeof name, "blk.%" PRId64 ".%s", layers, in_layer);
        else if (number)
            snprintf(name, sizeof name, "%.*s%" PRId64 "%s", (int)(number - tensor.name), tensor.name,
                     layer_of(tensor.name) - first + layers, number + strspn(number, "0123456789"));
        else
            snprintf(name, sizeof name, "%s", strstr(tensor.name, "mtp."));
        tensor.file = place;
        if (!index_add_tensor(model, &tensor, (struct metadata_text){name, (int64_t)strlen(name)}, error)) return false;
    }
    return true;
}

bool draft_join_mtp(struct checkpoint *model, const struct checkpoint *draft, struct error *error) {
    int64_t layers = count_layers(model), first = first_mtp_layer(draft);
    remove_mtp_layers(model, layers);
    model->lacks_drafts = false;
    bool ok = (model->draft_path = strdup(draft->path)) || fail_memory(error);
    for (int file = 0; ok && file < draft->file_count; file++)
        ok = add_tensors_of(model, draft, file, first, layers, error);
    struct faults faults = {.quiet = true};
    index_finish(model, &faults);
    return ok && faults_none(&faults, error);
}

struct checkpoint *draft_take_stages(struct checkpoint *model, struct error *error) {
    struct checkpoint *draft = calloc(1, sizeof *draft);
    bool ok =
        (draft && (draft->path = strdup(model->path)) && (draft->folder = strdup(model->folder))) || fail_memory(error);
    for (int file = 0; ok && file < model->file_count; file++) ok = add_tensors_of(draft, model, file, -1, 0, error);
    struct faults faults = {.quiet = true};
    if (ok) index_finish(draft, &faults);
    if (!ok || !faults_none(&faults, error)) {
        checkpoint_close(draft);
        return NULL;
    }
    draft->config = json_object_get(model->config);
    remove_mtp_layers(model, -1);
    return draft;
}
