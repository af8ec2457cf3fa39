/* A conversation's messages and settings. */
#include "client/cli/chat/conversation.h"

#include "client/text/tokenizer.h"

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

bool conversation_open(struct conversation *conversation, struct kmoe *client, const struct chat_options *options,
                       struct error *error) {
    *conversation = (struct conversation){client, .settings = json_object_new_object(), .messages = EMPTY_LIST};
    if (!conversation->settings || !conversation->messages) return fail_memory(error);
    if (!request_options_read(&options->request, conversation->settings, error)) return false;
    struct span system = span_of(options->system ? options->system : "");
    if (utf8_valid_length(system) < system.length) return fail(error, "--system: the text is not UTF-8; convert it");
    conversation_set_system(conversation, system);
    return (conversation->chat = chat_open(options->template, error)) != NULL;
}

void conversation_close(struct conversation *conversation) {
    chat_close(conversation->chat);
    json_object_put(conversation->settings);
    json_object_put(conversation->messages);
}
