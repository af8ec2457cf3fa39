/* Builds the chat form's messages from the blocks and items of the other APIs. */
#include "client/gateway/transcript.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

bool transcript_open(struct transcript *transcript, struct order *order, struct fault *fault) {
    const struct json_field body = {.value = order->body}, given = field_member(&body, "chat_template_kwargs");
    EXTEND(order->request, "messages", EMPTY_LIST, "chat_template_kwargs", json_object_new_object());
    *transcript = (struct transcript){order, fault, .messages = json_member(order->request, "messages"),
                                      .functions = json_object_new_object(), .withdrawn = json_object_new_object()};
    if (!transcript->messages || !transcript->functions || !transcript->withdrawn) return refuse_memory(fault);
    if (!field_allow(&given, json_type_object, fault)) return false;
    if (given.value) {
        json_object_object_foreach(given.value, name, value)
            EXTEND(json_member(order->request, "chat_template_kwargs"), name, SHARED(value));
    }
    return true;
}

void transcript_template_flag(struct transcript *transcript, const char *name, bool value) {
    struct json_object *arguments = json_member(transcript->order->request, "chat_template_kwargs");
    if (!json_member(arguments, name)) EXTEND(arguments, name, TRUTH(value));
}

static void end_text_part(struct transcript *transcript) {
    if (transcript->content.count)
        json_push(transcript->parts,
                  OBJECT("type", json_string("text"), "text", json_span(span_of_array(&transcript->content))));
    transcript->content.count = 0;
}

static void end_message(struct transcript *transcript) {
    static const char *const roles[] = {"", "system", "user", "assistant", "tool"};
    if (!transcript->role) return;
    if (transcript->parts) end_text_part(transcript);
    struct json_object *message =
        OBJECT("role", json_string(roles[transcript->role]), "content",
               transcript->parts ? transcript->parts : json_span(span_of_array(&transcript->content)));
    if (transcript->failed) EXTEND(message, "is_error", TRUTH(true));
    if (transcript->reasoning.count)
        EXTEND(message, "reasoning_content", json_span(span_of_array(&transcript->reasoning)));
    if (transcript->calls) EXTEND(message, "tool_calls", transcript->calls);
    if (transcript->call_id) EXTEND(message, "tool_call_id", transcript->call_id);
    json_push(transcript->messages, message);
    transcript->role = ROLE_NONE;
    transcript->content.count = transcript->reasoning.count = 0;
    transcript->parts = transcript->calls = transcript->call_id = NULL;
    transcript->failed = false;
}

void transcript_close(struct transcript *transcript) {
    end_message(transcript);
    array_free(&transcript->content);
    array_free(&transcript->reasoning);
    json_object_put(transcript->functions);
    json_object_put(transcript->withdrawn);
}

static void name_in_message(struct transcript *transcript, const char *rest, const char *theirs) {
    char ours[96];
    snprintf(ours, sizeof ours, "messages[%zu]%s", json_count(transcript->messages), rest);
    order_name(transcript->order, ours, theirs);
}

static void turn_to(struct transcript *transcript, enum message_role role, const struct json_field *from) {
    if (transcript->role == role) return;
    end_message(transcript);
    transcript->role = role;
    name_in_message(transcript, "", from->path);
    name_in_message(transcript, ".content", from->path);
}

bool transcript_role(struct transcript *transcript, const struct json_field *message, enum message_role *role) {
    struct json_field field = field_member(message, "role");
    if (!field_require(&field, json_type_string, transcript->fault)) return false;
    if (json_says(field.value, "system") || json_says(field.value, "developer"))
        *role = ROLE_SYSTEM;
    else if (json_says(field.value, "user"))
        *role = ROLE_USER;
    else if (json_says(field.value, "assistant"))
        *role = ROLE_ASSISTANT;
    else
        return refuse_invalid(&field, transcript->fault, "is %.40s; use user, assistant or system",
                              json_written(field.value).bytes);
    /* A picture that was refused must not count as part of the user's next message. */
    if (*role == ROLE_USER && transcript->role == ROLE_USER && transcript->parts) end_message(transcript);
    return true;
}

/* Blocks are paragraphs, so a line ends between two that would otherwise run together. */
static bool join(struct array *bytes, struct span text, struct fault *fault) {
    bool part = bytes->count && text.length && !isspace((unsigned char)text.bytes[0]) &&
                !isspace(((unsigned char *)bytes->items)[bytes->count - 1]);
    return (array_append(bytes, "\n", part, 1, &fault->error) &&
            array_append(bytes, text.bytes, text.length, 1, &fault->error)) ||
           refuse_memory(fault);
}

bool transcript_text(struct transcript *transcript, enum message_role role, struct span text,
                     const struct json_field *from) {
    /* An empty system message would only take the place of the template's own. */
    if (role == ROLE_SYSTEM && !text.length) return true;
    turn_to(transcript, role, from);
    return join(&transcript->content, text, transcript->fault);
}

bool transcript_print(struct transcript *transcript, enum message_role role, const struct json_field *from,
                      const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) return refuse_memory(transcript->fault);
    bool ok = transcript_text(transcript, role, span_of(text), from);
    free(text);
    return ok;
}

void transcript_media(struct transcript *transcript, enum message_role role, const char *type,
                      struct json_object *details, const struct json_field *from) {
    turn_to(transcript, role, from);
    if (!transcript->parts) transcript->parts = EMPTY_LIST;
    end_text_part(transcript);
    char rest[64];
    snprintf(rest, sizeof rest, ".content[%zu]", json_count(transcript->parts));
    name_in_message(transcript, rest, from->path);
    json_push(transcript->parts, OBJECT("type", json_string(type), type, details));
}

static bool is_unreadable(struct json_object *object, const char *name, struct json_object *value) {
    static const char *const names[] = {"id",          "call_id", "tool_use_id",   "signature",
                                        "fingerprint", "caller",  "cache_control", "prompt_cache_breakpoint"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!strcmp(name, names[i])) return true;
    const char *text = json_text(value).bytes;
    return !strncmp(name, "encrypted_", strlen("encrypted_")) ||
           (!strncmp(text, "data:", strlen("data:")) && strstr(text, ";base64,")) ||
           (!strcmp(name, "data") && !json_says(json_member(object, "type"), "text"));
}

struct json_object *readable_copy(struct json_object *value) {
    if (json_object_is_type(value, json_type_array)) {
        struct json_object *list = EMPTY_LIST;
        for (size_t i = 0; i < json_count(value); i++)
            json_push(list, readable_copy(json_object_array_get_idx(value, i)));
        return list;
    }
    if (!json_object_is_type(value, json_type_object)) return SHARED(value);
    struct json_object *copy = json_object_new_object();
    json_object_object_foreach(value, name, member) {
        if (member && !is_unreadable(value, name, member)) EXTEND(copy, name, readable_copy(member));
    }
    return copy;
}

bool transcript_json(struct transcript *transcript, enum message_role role, const struct json_field *from) {
    struct json_object *copy = readable_copy(from->value);
    bool ok = transcript_text(transcript, role, json_written(copy), from);
    json_object_put(copy);
    return ok;
}

bool transcript_unknown(struct transcript *transcript, enum message_role role, const struct json_field *from) {
    if (role != ROLE_USER || !transcript->in_last) return transcript_json(transcript, role, from);
    return refuse_unsupported(from, transcript->fault, "has the type %.40s, which is not supported; send text",
                              json_written(json_member(from->value, "type")).bytes);
}

bool transcript_reasoning(struct transcript *transcript, struct span text, const struct json_field *from) {
    if (!text.length) return true;
    turn_to(transcript, ROLE_ASSISTANT, from);
    return join(&transcript->reasoning, text, transcript->fault);
}

void transcript_call(struct transcript *transcript, struct json_object *id, struct json_object *name,
                     struct json_object *arguments, const struct json_field *from) {
    turn_to(transcript, ROLE_ASSISTANT, from);
    if (!transcript->calls) transcript->calls = EMPTY_LIST;
    char rest[64];
    snprintf(rest, sizeof rest, ".tool_calls[%zu].function", json_count(transcript->calls));
    name_in_message(transcript, rest, from->path);
    json_push(transcript->calls, OBJECT("id", SHARED(id), "type", json_string("function"), "function",
                                        OBJECT("name", SHARED(name), "arguments", SHARED(arguments))));
}

void transcript_result(struct transcript *transcript, struct json_object *id, bool failed,
                       const struct json_field *from) {
    end_message(transcript);
    turn_to(transcript, ROLE_TOOL, from);
    transcript->call_id = SHARED(id);
    transcript->failed = failed;
}

static bool has_role_at(const struct transcript *transcript, size_t index, const char *role) {
    return json_says(json_member(json_object_array_get_idx(transcript->messages, index), "role"), role);
}

bool transcript_at_start(const struct transcript *transcript) {
    return transcript->role <= ROLE_SYSTEM && !json_count(transcript->messages);
}

void transcript_restart(struct transcript *transcript) {
    end_message(transcript);
    size_t kept = has_role_at(transcript, 0, "system"), count = json_count(transcript->messages);
    if (count > kept) json_object_array_del_idx(transcript->messages, kept, count - kept);
}

/* Most templates drop the reasoning of earlier turns. Qwen's, GLM's and DeepSeek's each have a switch for that. */
void transcript_keep_reasoning(struct transcript *transcript, int turns) {
    end_message(transcript);
    if (turns > 1) {
        transcript_template_flag(transcript, "preserve_thinking", true);
        transcript_template_flag(transcript, "clear_thinking", false);
        transcript_template_flag(transcript, "drop_thinking", false);
    }
    for (size_t i = json_count(transcript->messages); i--;) {
        if (turns <= 0) json_object_object_del(json_object_array_get_idx(transcript->messages, i), "reasoning_content");
        if (has_role_at(transcript, i, "user") && has_role_at(transcript, i + 1, "assistant")) turns--;
    }
}

struct span reasoning_unwrap(struct json_object *opaque) {
    struct span text = json_text(opaque);
    if (strncmp(text.bytes, REASONING_PREFIX, strlen(REASONING_PREFIX)) != 0) return span_of("");
    return span_slice(text, strlen(REASONING_PREFIX), text.length);
}

struct json_object *reasoning_wrap(struct span reasoning) {
    size_t start = strlen(REASONING_PREFIX);
    char *text = malloc(start + reasoning.length + 1);
    if (!text) return NULL;
    memcpy(stpcpy(text, REASONING_PREFIX), reasoning.bytes, reasoning.length);
    struct json_object *opaque = json_span((struct span){text, start + reasoning.length});
    free(text);
    return opaque;
}
