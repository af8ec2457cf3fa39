/* A conversation's messages and settings. */
#include "client/cli/chat/conversation.h"

#include "client/text/tokenizer.h"

static const struct setting {
    const char *name, *member; /* as an option, and in a request */
    size_t offset;
    bool whole;
    double least, most;
} settings[] = {
    {"temperature", "temperature", offsetof(struct chat_options, temperature), false, 0, 1000},
    {"top-p", "top_p", offsetof(struct chat_options, top_p), false, 0, 1},
    {"top-k", "top_k", offsetof(struct chat_options, top_k), true, 0, INT32_MAX},
    {"min-p", "min_p", offsetof(struct chat_options, min_p), false, 0, 1},
    {"repetition-penalty", "repetition_penalty", offsetof(struct chat_options, repetition_penalty), false, 0.001, 1000},
    {"seed", "seed", offsetof(struct chat_options, seed), true, 0, INT32_MAX},
    {"max-tokens", "max_tokens", offsetof(struct chat_options, max_tokens), true, 1, INT32_MAX},
};
enum { SETTINGS = sizeof settings / sizeof *settings };

static bool set_thinking(struct conversation *conversation, const char *level, struct error *error) {
    bool on = !strcmp(level, "on"), off = !strcmp(level, "off"), usual = !strcmp(level, "default");
    if (!on && !off && !usual && strcmp(level, "low") != 0 && strcmp(level, "medium") != 0 &&
        strcmp(level, "high") != 0)
        return fail(error, "\"%s\" is not off, on, low, medium or high", level);
    EXTEND(conversation->settings, "reasoning_effort",
           usual ? NOTHING
                 : json_string(off  ? "none"
                               : on ? "medium"
                                    : level));
    return true;
}

bool conversation_set(struct conversation *conversation, const char *name, const char *value, struct error *error) {
    if (!strcmp(name, "think")) return set_thinking(conversation, value, error);
    for (const struct setting *setting = settings; setting < settings + SETTINGS; setting++) {
        if (strcmp(name, setting->name) != 0 && strcmp(name, setting->member) != 0) continue;
        if (!strcmp(value, "default")) return json_object_object_del(conversation->settings, setting->member), true;
        const struct option_spec option = {name, setting->whole ? OPTION_INT : OPTION_REAL, .least = setting->least,
                                           .most = setting->most};
        union {
            int whole;
            double real;
        } number;
        if (!option_set(&option, &number, value, error)) return false;
        EXTEND(conversation->settings, setting->member,
               setting->whole ? WHOLE(number.whole) : json_object_new_double(number.real));
        return true;
    }
    return fail(error, "there is no setting \"%s\"; /help lists them", name);
}

static bool has_role(const struct conversation *conversation, size_t index, const char *role) {
    return json_says(json_member(json_object_array_get_idx(conversation->messages, index), "role"), role);
}

void conversation_set_system(struct conversation *conversation, struct span text) {
    struct json_object *messages = EMPTY_LIST;
    if (text.length) json_push(messages, OBJECT("role", json_string("system"), "content", json_span(text)));
    for (size_t i = has_role(conversation, 0, "system"); i < json_count(conversation->messages); i++)
        json_push(messages, SHARED(json_object_array_get_idx(conversation->messages, i)));
    if (!messages) return;
    json_object_put(conversation->messages);
    conversation->messages = messages;
}

struct json_object *conversation_undo(struct conversation *conversation) {
    for (size_t count = json_count(conversation->messages), i = count; i--;) {
        if (!has_role(conversation, i, "user")) continue;
        struct json_object *content =
            SHARED(json_member(json_object_array_get_idx(conversation->messages, i), "content"));
        json_object_array_del_idx(conversation->messages, i, count - i);
        return content;
    }
    return NULL;
}

static bool set_given(struct conversation *conversation, const char *name, const char *value, struct error *error) {
    if (!value || conversation_set(conversation, name, value, error)) return true;
    error_prefix(error, "--%s", name);
    return false;
}

bool conversation_open(struct conversation *conversation, struct kmoe *client, const struct chat_options *options,
                       struct error *error) {
    *conversation = (struct conversation){client, .settings = json_object_new_object(), .messages = EMPTY_LIST};
    if (!conversation->settings || !conversation->messages) return fail_memory(error);
    for (const struct setting *setting = settings; setting < settings + SETTINGS; setting++)
        if (!set_given(conversation, setting->name, *(char *const *)((const char *)options + setting->offset), error))
            return false;
    struct span system = span_of(options->system ? options->system : "");
    if (utf8_valid_length(system) < system.length) return fail(error, "--system: the text is not UTF-8; convert it");
    conversation_set_system(conversation, system);
    return set_given(conversation, "think", options->think, error) &&
           (conversation->chat = chat_open(options->template, error));
}

void conversation_close(struct conversation *conversation) {
    chat_close(conversation->chat);
    json_object_put(conversation->settings);
    json_object_put(conversation->messages);
}
