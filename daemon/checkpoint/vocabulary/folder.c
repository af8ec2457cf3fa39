/* The files of a Hugging Face folder that bear on its tokenizer, and which of them wins. */
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/vocabulary/builder.h"
#include "proto/support/json.h"

#define TEMPLATE_SUFFIX ".jinja"

/* Each is NULL if the folder lacks it. */
struct tokenizer_files {
    const char *path;
    struct json_object *tokenizer, *tokenizer_config, *special_tokens, *generation_config, *config;
    char *tiktoken; /* read only if there is no tokenizer.json */
    int64_t tiktoken_length;
};

static bool read_tokenizer_file(struct tokenizer_files *folder, struct error *error) {
    char *text, *path = path_join(folder->path, "tokenizer.json");
    int64_t length;
    if (!path) return fail_memory(error);
    bool ok = file_read_text(folder->path, "tokenizer.json", &text, &length, error);
    if (ok && text) {
        folder->tokenizer = tokenizer_json_parse(text, length, path, error);
        ok = folder->tokenizer != NULL;
        free(text);
    }
    free(path);
    return ok && (folder->tokenizer ||
                  file_read_text(folder->path, "tiktoken.model", &folder->tiktoken, &folder->tiktoken_length, error));
}

/* A folder with no tokenizer at all serves token ids. One whose tokenizer has another form should say so. */
static bool check_no_tokenizer(const char *folder, struct error *error) {
    static const char *const names[] = {"tokenizer.model", "tekken.json", "vocab.json"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        char *path = path_join(folder, names[i]);
        bool present = path && !access(path, F_OK);
        free(path);
        if (present)
            return fail(error,
                        "%s has %s but no tokenizer.json; download that too, or write it with transformers' "
                        "AutoTokenizer.save_pretrained",
                        folder, names[i]);
    }
    return true;
}

/* `eos_token_id` is a number or a list. */
static bool read_eos_ids(struct vocabulary_builder *builder, const struct tokenizer_files *folder) {
    struct json_object *ids = json_object_object_get(folder->generation_config, "eos_token_id");
    const char *file = ids ? "generation_config.json" : "config.json";
    if (!ids) ids = json_object_object_get(folder->config, "eos_token_id");
    if (!ids) ids = json_object_object_get(json_object_object_get(folder->config, "text_config"), "eos_token_id");
    bool list = json_object_is_type(ids, json_type_array);
    for (size_t i = 0; ids && i < (list ? json_object_array_length(ids) : 1); i++) {
        struct json_object *id = list ? json_object_array_get_idx(ids, i) : ids;
        bool number = json_is_number(id);
        if (!number || json_object_get_double(id) != (double)json_object_get_int64(id))
            return fail(builder->error, "%s/%s: eos_token_id is %.100s; write a whole number, or a list of them",
                        folder->path, file, json_object_to_json_string(ids));
        if (!builder_add_eos(builder, json_object_get_int64(id))) return false;
    }
    return true;
}

/* A token is named by a string, or by an object with its content. "" if it is neither. */
static const char *token_name(struct json_object *token) {
    if (!json_object_is_type(token, json_type_string)) token = json_typed(token, "content", json_type_string);
    return token ? json_object_get_string(token) : "";
}

static struct json_object *setting(const struct tokenizer_files *folder, const char *key) {
    struct json_object *value = NULL;
    if (!json_object_object_get_ex(folder->tokenizer_config, key, &value))
        value = json_object_object_get(folder->special_tokens, key);
    return value;
}

/* transformers makes special any token that the configuration names. */
static bool mark_special(struct vocabulary_builder *builder, struct json_object *token) {
    int id = builder_find(builder, TEXT_OF(token_name(token)));
    if (id < 0) return true;
    builder->tokens[id].kind = KMOE__TOKEN_KIND__TOKEN_KIND_CONTROL;
    return builder->tokens[id].added || builder_mark_added(builder, id);
}

static bool read_special_tokens(struct vocabulary_builder *builder, const struct tokenizer_files *folder,
                                bool has_ends) {
    static const char *const keys[] = {
        "bos_token", "eos_token", "unk_token", "pad_token", "additional_special_tokens", "extra_special_tokens"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        struct json_object *value = setting(folder, keys[i]);
        bool list = json_object_is_type(value, json_type_array);
        for (size_t j = 0; j < (list ? json_object_array_length(value) : 1); j++)
            if (!mark_special(builder, list ? json_object_array_get_idx(value, j) : value)) return false;
    }
    Kmoe__Tokenizer *message = &builder->message;
    message->bos_token = builder_keep(builder, TEXT_OF(token_name(setting(folder, "bos_token"))));
    message->eos_token = builder_keep(builder, TEXT_OF(token_name(setting(folder, "eos_token"))));
    if (!message->bos_token || !message->eos_token) return false;
    int bos = builder_find(builder, TEXT_OF(message->bos_token)),
        eos = builder_find(builder, TEXT_OF(message->eos_token));
    /* DeepSeek's models expect a BOS, and say so only here. */
    if (!has_ends && *message->bos_token && json_flag(folder->tokenizer_config, "add_bos_token", false) &&
        !builder_set_end(builder, false, bos))
        return false;
    if (!has_ends && *message->eos_token && json_flag(folder->tokenizer_config, "add_eos_token", false) &&
        !builder_set_end(builder, true, eos))
        return false;
    return builder_add_eos(builder, eos);
}

static struct metadata_text text_of_json(struct json_object *string) {
    return (struct metadata_text){json_object_get_string(string), json_object_get_string_len(string)};
}

/* One template, or a list of named ones. */
static bool read_config_templates(struct vocabulary_builder *builder, struct json_object *templates) {
    if (!templates) return true;
    if (json_object_is_type(templates, json_type_string))
        return builder_add_template(builder, TEXT_OF("default"), text_of_json(templates));
    if (!json_object_is_type(templates, json_type_array))
        return fail(builder->error, "chat_template is neither a string nor a list");
    for (size_t i = 0; i < json_object_array_length(templates); i++) {
        struct json_object *item = json_object_array_get_idx(templates, i);
        struct json_object *name = json_typed(item, "name", json_type_string),
                           *source = json_typed(item, "template", json_type_string);
        if (!name || !source)
            return fail(builder->error, "item %zu of chat_template lacks its \"name\" or \"template\"", i + 1);
        if (!builder_add_template(builder, text_of_json(name), text_of_json(source))) return false;
    }
    return true;
}

static bool read_template_file(struct vocabulary_builder *builder, const char *folder, const char *file,
                               struct metadata_text name) {
    char *text;
    int64_t length;
    if (!file_read_text(folder, file, &text, &length, builder->error)) return false;
    bool ok = !text || builder_add_template(builder, name, (struct metadata_text){text, length});
    if (!ok) error_prefix(builder->error, "%s/%s", folder, file);
    free(text);
    return ok;
}

static int is_template_file(const struct dirent *entry) {
    const char *suffix = strrchr(entry->d_name, '.');
    return *entry->d_name != '.' && suffix && !strcmp(suffix, TEMPLATE_SUFFIX);
}

static bool read_template_files(struct vocabulary_builder *builder, const char *folder) {
    if (!read_template_file(builder, folder, "chat_template" TEMPLATE_SUFFIX, TEXT_OF("default"))) return false;
    char *path = path_join(folder, "additional_chat_templates");
    if (!path) return fail_memory(builder->error);
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_template_file, alphasort);
    bool ok = true;
    for (int i = 0; i < count; i++) {
        const char *file = entries[i]->d_name;
        ok = ok && read_template_file(builder, path, file, (struct metadata_text){file, strrchr(file, '.') - file});
        free(entries[i]);
    }
    free(entries);
    free(path);
    return ok;
}

static bool read_tokenizer(struct vocabulary_builder *builder, struct tokenizer_files *folder) {
    struct error *error = builder->error;
    if (!file_read_json(folder->path, "tokenizer_config.json", &folder->tokenizer_config, error) ||
        !file_read_json(folder->path, "special_tokens_map.json", &folder->special_tokens, error))
        return false;
    if (folder->tiktoken && !folder->tokenizer_config)
        return fail(
            error,
            "%s has no tokenizer_config.json, which names the special tokens of its tiktoken.model; download that too",
            folder->path);
    bool has_ends = true;
    if (folder->tiktoken
            ? !vocabulary_from_tiktoken(builder, folder->tiktoken, folder->tiktoken_length, folder->tokenizer_config)
            : !vocabulary_from_json(builder, folder->tokenizer, folder->tokenizer_config) ||
                  !steps_from_json(builder, folder->tokenizer, &has_ends)) {
        error_prefix(error, "%s/%s", folder->path, folder->tiktoken ? "tiktoken.model" : "tokenizer.json");
        return false;
    }
    if (!read_special_tokens(builder, folder, has_ends) ||
        !read_config_templates(builder, json_object_object_get(folder->tokenizer_config, "chat_template"))) {
        error_prefix(error, "%s/tokenizer_config.json", folder->path);
        return false;
    }
    return read_template_files(builder, folder->path);
}

bool vocabulary_from_folder(struct vocabulary_builder *builder, const char *path) {
    struct tokenizer_files folder = {.path = path};
    bool ok = file_read_json(path, "generation_config.json", &folder.generation_config, builder->error) &&
              file_read_json(path, "config.json", &folder.config, builder->error) && read_eos_ids(builder, &folder) &&
              advice_from_json(builder, folder.generation_config, path) &&
              read_tokenizer_file(&folder, builder->error) &&
              (folder.tokenizer || folder.tiktoken ? read_tokenizer(builder, &folder)
                                                   : check_no_tokenizer(path, builder->error));
    free(folder.tiktoken);
    json_object_put(folder.tokenizer);
    json_object_put(folder.tokenizer_config);
    json_object_put(folder.special_tokens);
    json_object_put(folder.generation_config);
    json_object_put(folder.config);
    return ok;
}
