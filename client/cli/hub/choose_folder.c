/* Which files of a Hugging Face checkpoint kmoed reads. */
#include <fnmatch.h>
#include <json.h>

#include "client/cli/hub/session.h"
#include "client/cli/input.h"
#include "client/cli/terminal.h"
#include "proto/support/log.h"

static const char *const companions[] = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json", /* ModelOpt's, GPTQ's and AWQ's settings */
    "*mtp*.safetensors", /* a layer for drafts, which the index may not name */
    "mask_embedding.pt", /* a block drafter's */
    "dspark/config.json",
    "dspark/*.safetensors", /* a drafter, as MiniMax publishes it */
    "dspark/*.safetensors.index.json",
};

static bool matches(const char *pattern, const char *path) {
    return !fnmatch(pattern, path, FNM_PATHNAME | FNM_PERIOD);
}

/* Mistral's repositories hold the same weights again, under other names. */
static bool is_weights(const char *path) {
    return matches("*.safetensors", path) && !matches("consolidated*", path) && !matches("adapter*", path);
}

static bool is_pickle(const char *path) {
    return matches("pytorch_model*.bin", path);
}

static bool is_companion(const char *path) {
    for (size_t i = 0; i < sizeof companions / sizeof *companions; i++)
        if (matches(companions[i], path)) return true;
    return false;
}

bool hub_is_checkpoint_file(const char *path) {
    return is_companion(path) || is_weights(path) || !strcmp(path, SHARD_INDEX);
}

bool folder_is_offered(const struct hub *hub) {
    bool weights = false;
    for (size_t i = 0; i < hub->files.count; i++) weights = weights || is_weights(hub_file_at(hub, i)->path);
    return listing_find(hub, "config.json") && (weights || listing_find(hub, SHARD_INDEX));
}

struct hub_file *folder_index(const struct hub *hub) {
    return listing_find(hub, "model.safetensors") ? NULL : listing_find(hub, SHARD_INDEX);
}

/* Repositories often leave out the shard of a layer for drafts, and kmoed can tell whether that is all. */
static bool choose_shard(struct hub *hub, const char *path, bool *found, struct error *error) {
    if (!path || !hub_path_is_safe(path) || !has_suffix(path, ".safetensors"))
        return fail(error, SHARD_INDEX " of %s names \"%s\", which is not a safetensors file within the repository",
                    hub->name->repository, excerpt(path).text);
    struct hub_file *file = listing_find(hub, path);
    if (file) return *found = file->wanted = true;
    if (cache_knows_absent(hub, path)) return true;
    if (!hub->reached) return fail(error, "%s is missing", path);
    log_warning(SHARD_INDEX " names %s, which %s lacks", path, hub->name->repository);
    cache_note_absent(hub, path);
    return true;
}

static bool choose_mapped(struct hub *hub, struct json_object *map, struct error *error) {
    bool found = false;
    if (json_object_is_type(map, json_type_object)) {
        json_object_object_foreach(map, tensor, shard) {
            (void)tensor;
            if (!choose_shard(hub, json_object_get_string(shard), &found, error)) return false;
        }
    }
    return found || fail(error, SHARD_INDEX " of %s names none of its files; choose another upload of the model",
                         hub->name->repository);
}

static bool choose_indexed(struct hub *hub, struct error *error) {
    struct input input;
    bool ok = input_read(cache_snapshot(hub, SHARD_INDEX).text, &input, error);
    struct json_object *index = ok ? json_tokener_parse(input.bytes) : NULL;
    ok = ok && choose_mapped(hub, json_object_object_get(index, "weight_map"), error);
    json_object_put(index);
    free(input.bytes);
    return ok;
}

/* By the config.json in the snapshot. The first EAGLE-3 drafters have Llama's class. */
static bool is_drafter(const struct hub *hub) {
    struct json_object *config = json_object_from_file(cache_snapshot(hub, "config.json").text);
    const char *classes = json_object_get_string(json_object_object_get(config, "architectures"));
    bool drafter =
        json_object_object_get(config, "draft_vocab_size") || json_object_object_get(config, "dflash_config") ||
        (classes && (strcasestr(classes, "eagle3") || strcasestr(classes, "dflash") || strcasestr(classes, "dspark")));
    json_object_put(config);
    return drafter;
}

bool pickles_are_offered(const struct hub *hub) {
    bool pickles = false;
    for (size_t i = 0; i < hub->files.count; i++) {
        if (has_suffix(hub_file_at(hub, i)->path, ".gguf")) return false;
        pickles |= is_pickle(hub_file_at(hub, i)->path);
    }
    return pickles && listing_find(hub, "config.json") && !folder_is_offered(hub);
}

bool choose_pickles(struct hub *hub, struct error *error) {
    if (!is_drafter(hub))
        return fail(
            error,
            "%s has no weights that kmoed reads, as only a drafter may be a pytorch_model.bin; choose a repository "
            "with .gguf files, or with config.json and .safetensors files",
            hub->name->repository);
    for (size_t i = 0; i < hub->files.count; i++) {
        struct hub_file *file = hub_file_at(hub, i);
        file->wanted = file->wanted || is_companion(file->path);
        if (is_pickle(file->path) && !choose_parts(hub, file->path, error)) return false;
    }
    return true;
}

/* In kmoed's order of preference. */
bool choose_folder(struct hub *hub, struct error *error) {
    struct hub_file *whole = listing_find(hub, "model.safetensors"), *index = folder_index(hub);
    for (size_t i = 0; i < hub->files.count; i++) {
        struct hub_file *file = hub_file_at(hub, i);
        file->wanted = file->wanted || is_companion(file->path);
        if (!whole && !index && !file->wanted && is_weights(file->path) && !choose_parts(hub, file->path, error))
            return false;
    }
    if (whole) whole->wanted = true;
    if (!hub->reached && !listing_find(hub, "tokenizer.json") && !listing_find(hub, "tiktoken.model") &&
        !is_drafter(hub))
        return fail(error, "its tokenizer is missing");
    return !index || choose_indexed(hub, error);
}
