/* The daemon's tokenizer and templates, made ready once and shared by the requests. Their memory is no request's. */
#include "client/text/chat/model.h"

#include <errno.h>
#include <stdio.h>

#include "client/lib/connection.h"
#include "client/text/chat/fields.h"
#include "client/text/chat/text.h"
#include "client/text/chat/turn.h"
#include "client/text/grammar/grammar.h"

enum { MAX_TEMPLATE_BYTES = 1 << 20, LOADING_PAUSE_MS = 10 };

struct chat {
    char *template;           /* NULL for the model's own */
    size_t cache_bytes;       /* of each model's token cache */
    pthread_mutex_t lock;     /* guards the members below, and is never held for long */
    struct chat_model *model; /* the latest */
    bool loading;             /* one thread at a time loads a model, since each copy takes tens of megabytes */
};

static bool read_template(const char *path, char *text, struct error *error) {
    FILE *file = fopen(path, "rbe");
    size_t length = file ? fread(text, 1, MAX_TEMPLATE_BYTES + 1, file) : 0;
    int cause = !file || ferror(file) ? errno : 0;
    if (file) fclose(file);
    if (cause) return fail(error, "cannot read it: %s", strerror(cause));
    if (length > MAX_TEMPLATE_BYTES) return fail(error, "it is larger than 1 MiB, which no template is");
    if (strlen(text) < length || utf8_valid_length(span_of(text)) < length)
        return fail(error, "it is not UTF-8 text; save it as UTF-8");
    if (!strncmp(text, "\xef\xbb\xbf", 3)) memmove(text, text + 3, length - 2);
    if (!strstr(text, "{{") && !strstr(text, "{%")) return fail(error, "it has no Jinja tags");
    struct json_object *settings;
    bool is_json = json_read(span_of(text), &settings, NULL);
    json_object_put(settings);
    if (is_json) return fail(error, "it is JSON; save its chat_template as a file of its own");
    struct jinja_template *trial = jinja_compile(span_of(text), error);
    if (!trial) return false;
    jinja_free(trial);
    return true;
}

struct chat *chat_open(const char *template_path, struct error *error) {
    struct chat *chat = calloc(1, sizeof *chat);
    if (!chat) return error_set(error, "out of memory"), NULL;
    pthread_mutex_init(&chat->lock, NULL);
    if (!template_path) return chat;
    chat->template = calloc(MAX_TEMPLATE_BYTES + 2, 1);
    if (chat->template ? read_template(template_path, chat->template, error) : fail_memory(error)) return chat;
    error_prefix(error, "the chat template %s", template_path);
    chat_close(chat);
    return NULL;
}

void chat_cache_tokens(struct chat *chat, size_t bytes) {
    chat->cache_bytes = bytes;
}

void chat_close(struct chat *chat) {
    if (!chat) return;
    chat_model_release(chat->model);
    pthread_mutex_destroy(&chat->lock);
    free(chat->template);
    free(chat);
}

struct json_object *chat_model_variables(const struct chat_model *model) {
    struct json_object *variables = json_object_new_object();
    if (!variables) return NULL;
    json_object_object_add(variables, "bos_token", jinja_trusted_string(model->tokenizer->message->bos_token));
    json_object_object_add(variables, "eos_token", jinja_trusted_string(model->tokenizer->message->eos_token));
    json_object_object_add(variables, "tools", NULL);
    json_object_object_add(variables, "documents", NULL);
    json_object_object_add(variables, "add_generation_prompt", json_object_new_boolean(true));
    return variables;
}

static const char *named_template(const Kmoe__Tokenizer *message, const char *name, const char *fallback) {
    for (size_t i = 0; i < message->n_chat_templates; i++)
        if (!strcmp(message->chat_templates[i]->name, name)) return message->chat_templates[i]->source;
    return fallback;
}

static void prepare_template(const struct chat_model *model, struct chat_template *template, const char *source,
                             bool with_tools) {
    template->source = source;
    template->dialect = dialect_of(source);
    if (!*source) {
        error_set(&template->error, "the model has no chat template, so it may be a base model; use one that is tuned "
                                    "for chat, give a template with --chat-template FILE, or send a plain prompt");
        return;
    }
    if (!(template->compiled = jinja_compile(span_of(source), &template->error))) {
        error_prefix(&template->error, "the model's chat template cannot be used (--chat-template FILE gives another)");
        return;
    }
    template_probe(model, template, with_tools);
}

static bool mentions(const struct chat_model *model, struct span word) {
    return memmem(model->usual.source, strlen(model->usual.source), word.bytes, word.length) ||
           memmem(model->for_tools.source, strlen(model->for_tools.source), word.bytes, word.length);
}

static bool ends_turn(const struct chat_model *model, struct span name) {
    static const char *const names[] = {"<|im_end|>", "<|eot_id|>",      "<|eom_id|>", "<|call|>",         "<|return|>",
                                        "<|user|>",   "<|observation|>", "<turn|>",    "<|tool_response>", "[e~["};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (span_is(name, names[i])) return mentions(model, name);
    return span_is(name, model->tokenizer->message->eos_token);
}

static bool find_markers(struct chat_model *model, struct error *error) {
    const Kmoe__Tokenizer *message = model->tokenizer->message;
    for (size_t i = 0; i < message->n_added_tokens; i++) {
        const Kmoe__AddedToken *token = message->added_tokens[i];
        struct span name = {(const char *)token->content.data, token->content.len};
        if (name.length < 1 || utf8_valid_length(name) < name.length || memchr(name.bytes, 0, name.length)) continue;
        bool control = message->kinds.data[token->id] == TOKEN_KIND(CONTROL);
        bool marks = name.length >= 3 && (strchr("<[]", *name.bytes) || !memcmp(name.bytes, "｜", 3));
        /* Qwen and DeepSeek do not declare their FIM tokens special. */
        if (!control && !(marks && mentions(model, name)) && !is_infill_token(name)) continue;
        if (!added_insert(&model->markers, token, name, true, error)) return false;
        if (!control) tokenizer_make_control(model->tokenizer, token);
        if (control) controls_offer(&model->usual.controls, model->usual.dialect, name, (int32_t)token->id);
        if (control) controls_offer(&model->for_tools.controls, model->for_tools.dialect, name, (int32_t)token->id);
        if (model->turn_end_count < MAX_TURN_ENDS && ends_turn(model, name))
            model->turn_ends[model->turn_end_count++] = (int32_t)token->id;
    }
    added_sort(&model->markers);
    return true;
}

static struct chat_model *load_model(const struct chat *chat, struct kmoe *client, struct chat_failure *failure) {
    struct chat_model *model = calloc(1, sizeof *model);
    if (!model) return (void)lack_memory(failure), NULL;
    model->users = 1;
    pthread_mutex_init(&model->lock, NULL);
    enum kmoe_result result = kmoe_tokenizer_open(client, &model->tokenizer);
    token_cache_init(&model->cache, model->tokenizer, chat->cache_bytes);
    if (!result) {
        const Kmoe__Model *told = client->status_reply->status->model;
        snprintf(model->hash, sizeof model->hash, "%s", told ? told->tokenizer_hash : "");
        const Kmoe__Tokenizer *message = model->tokenizer->message;
        const char *usual = chat->template ? chat->template : named_template(message, "default", "");
        prepare_template(model, &model->usual, usual, false);
        prepare_template(model, &model->for_tools, chat->template ? usual : named_template(message, "tool_use", usual),
                         true);
        if (find_markers(model, &client->error)) return model;
    }
    (void)fail_with(failure, result ? result : KMOE_FAILED, "", "%s", kmoe_message(client));
    chat_model_release(model);
    return NULL;
}

/* The latest model, if it has this hash. Otherwise `*loads` says whether the caller is to load one. */
static struct chat_model *find_model(struct chat *chat, const char *hash, bool *loads) {
    pthread_mutex_lock(&chat->lock);
    struct chat_model *model = chat->model && !strcmp(chat->model->hash, hash) ? chat->model : NULL;
    if (model) model->users++;
    *loads = !model && !chat->loading;
    if (*loads) chat->loading = true;
    pthread_mutex_unlock(&chat->lock);
    return model;
}

static struct chat_model *replace_model(struct chat *chat, struct kmoe *client, struct chat_failure *failure) {
    struct memory_account *account = memory_account_swap(NULL);
    struct chat_model *model = load_model(chat, client, failure);
    memory_account_swap(account);
    if (model) model->users++;
    pthread_mutex_lock(&chat->lock);
    struct chat_model *old = chat->model;
    chat->model = model;
    chat->loading = false;
    pthread_mutex_unlock(&chat->lock);
    chat_model_release(old);
    return model;
}

struct chat_model *chat_model_get(struct chat *chat, struct kmoe *client, const Kmoe__Status **status,
                                  struct chat_failure *failure) {
    enum kmoe_result result = restart_begin(client, status);
    if (!result && !(*status)->model) result = connection_fail(client, KMOE_NOT_READY, "the daemon is still starting");
    struct chat_model *model = NULL;
    bool loads = false;
    while (!result && !(model = find_model(chat, (*status)->model->tokenizer_hash, &loads)) && !loads)
        result = connection_pause(client, LOADING_PAUSE_MS);
    if (result) return (void)fail_with(failure, result, "", "%s", kmoe_message(client)), NULL;
    if (loads && (model = replace_model(chat, client, failure))) *status = client->status_reply->status;
    if (!model || (*status)->model) return model;
    chat_model_release(model);
    return (void)fail_with(failure, KMOE_NOT_READY, "", "the daemon is still starting"), NULL;
}

void chat_model_release(struct chat_model *model) {
    if (!model || --model->users) return;
    struct memory_account *account = memory_account_swap(NULL);
    if (model->vocabulary) grammar_vocabulary_free(model->vocabulary);
    if (model->usual.compiled) jinja_free(model->usual.compiled);
    if (model->for_tools.compiled) jinja_free(model->for_tools.compiled);
    added_free(&model->markers);
    token_cache_free(&model->cache);
    kmoe_tokenizer_close(model->tokenizer);
    pthread_mutex_destroy(&model->lock);
    free(model);
    memory_account_swap(account);
}

bool chat_model_tokenize(struct chat_model *model, const struct cache_salt *salt, const struct jinja_output *text,
                         struct array *ids, struct error *error) {
    struct span whole = {text->text, text->length};
    for (size_t done = 0; done < whole.length;) {
        struct added_match match = added_find(&model->markers, whole, done, true, text->trusted);
        if (!token_cache_encode(&model->cache, salt, span_slice(whole, done, match.start), done ? TEXT_LATER_PART : 0,
                                ids, error) ||
            !array_append(ids, &match.id, match.id >= 0, sizeof match.id, error))
            return false;
        done = match.end;
    }
    return true;
}

bool chat_model_tokenize_plain(struct chat_model *model, struct span text, struct array *ids, struct error *error) {
    return !tokenizer_encode(model->tokenizer, text, KMOE_TEXT_PREFIX | KMOE_TEXT_CONTROL, ids, error);
}

const struct grammar_vocabulary *chat_model_vocabulary(struct chat_model *model, struct error *error) {
    pthread_mutex_lock(&model->lock);
    struct memory_account *account = memory_account_swap(NULL);
    if (!model->vocabulary) model->vocabulary = grammar_vocabulary_create(model->tokenizer, error);
    memory_account_swap(account);
    const struct grammar_vocabulary *vocabulary = model->vocabulary;
    pthread_mutex_unlock(&model->lock);
    return vocabulary;
}
