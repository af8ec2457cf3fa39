/* Builds the chat form's messages and tools from the blocks and items of the other APIs. */
#include "client/gateway/transcript.h"

#include <ctype.h>
#include <stdio.h>

bool transcript_open(struct transcript *transcript, struct order *order, struct fault *fault) {
    EXTEND(order->request, "messages", EMPTY_LIST);
    *transcript = (struct transcript){order, fault, .messages = json_member(order->request, "messages")};
    return transcript->messages || refuse_memory(fault);
}

static void end_message(struct transcript *transcript) {
    static const char *const roles[] = {"", "system", "user", "assistant", "tool"};
    if (!transcript->role) return;
    struct json_object *message =
        OBJECT("role", json_string(roles[transcript->role]), "content", json_span(span_of_array(&transcript->content)));
    if (transcript->reasoning.count)
        EXTEND(message, "reasoning_content", json_span(span_of_array(&transcript->reasoning)));
    if (transcript->calls) EXTEND(message, "tool_calls", transcript->calls);
    if (transcript->call_id) EXTEND(message, "tool_call_id", transcript->call_id);
    json_push(transcript->messages, message);
    transcript->role = ROLE_NONE;
    transcript->content.count = transcript->reasoning.count = 0;
    transcript->calls = transcript->call_id = NULL;
}

void transcript_close(struct transcript *transcript) {
    end_message(transcript);
    array_free(&transcript->content);
    array_free(&transcript->reasoning);
}

static void name_in_message(struct transcript *transcript, const char *rest, const char *theirs) {
    char ours[96];
    snprintf(ours, sizeof ours, "messages[%zu]%s", json_count(transcript->messages), rest);
    order_name(transcript->order, ours, theirs);
}

static void turn_to(struct transcript *transcript, enum role role, const struct place *from) {
    if (transcript->role == role) return;
    end_message(transcript);
    transcript->role = role;
    name_in_message(transcript, "", from->path);
    name_in_message(transcript, ".content", from->path);
}

bool transcript_role(struct transcript *transcript, const struct place *message, enum role *role) {
    struct place place = place_member(message, "role");
    if (!place_require(&place, json_type_string, transcript->fault)) return false;
    if (json_says(place.value, "system") || json_says(place.value, "developer"))
        *role = transcript->role <= ROLE_SYSTEM ? ROLE_SYSTEM : ROLE_USER;
    else if (json_says(place.value, "user"))
        *role = ROLE_USER;
    else if (json_says(place.value, "assistant"))
        *role = ROLE_ASSISTANT;
    else
        return refuse_invalid(&place, transcript->fault, "is %.40s; use user, assistant or system",
                              json_written(place.value).bytes);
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

bool transcript_text(struct transcript *transcript, enum role role, struct span text, const struct place *from) {
    /* An empty system message would only take the place of the template's own. */
    if (role == ROLE_SYSTEM && !text.length) return true;
    turn_to(transcript, role, from);
    return join(&transcript->content, text, transcript->fault);
}

bool transcript_reasoning(struct transcript *transcript, struct span text, const struct place *from) {
    if (!text.length) return true;
    turn_to(transcript, ROLE_ASSISTANT, from);
    return join(&transcript->reasoning, text, transcript->fault);
}

void transcript_call(struct transcript *transcript, struct json_object *id, struct json_object *name,
                     struct json_object *arguments, const struct place *from) {
    turn_to(transcript, ROLE_ASSISTANT, from);
    if (!transcript->calls) transcript->calls = EMPTY_LIST;
    char rest[64];
    snprintf(rest, sizeof rest, ".tool_calls[%zu].function", json_count(transcript->calls));
    name_in_message(transcript, rest, from->path);
    json_push(transcript->calls, OBJECT("id", SHARED(id), "type", json_string("function"), "function",
                                        OBJECT("name", SHARED(name), "arguments", SHARED(arguments))));
}

void transcript_result(struct transcript *transcript, struct json_object *id, const struct place *from) {
    end_message(transcript);
    turn_to(transcript, ROLE_TOOL, from);
    transcript->call_id = SHARED(id);
}

bool transcript_tool(struct transcript *transcript, const struct place *tool, struct json_object *name,
                     const char *schema) {
    struct order *order = transcript->order;
    struct place description = place_member(tool, "description"), parameters = place_member(tool, schema);
    bool strict = false;
    if (!place_allow(&description, json_type_string, transcript->fault) ||
        !place_allow(&parameters, json_type_object, transcript->fault) ||
        !place_flag(tool, "strict", &strict, transcript->fault))
        return false;
    if (!json_member(order->request, "tools")) EXTEND(order->request, "tools", EMPTY_LIST);
    struct json_object *tools = json_member(order->request, "tools"), *function = OBJECT("name", SHARED(name));
    if (description.value) EXTEND(function, "description", SHARED(description.value));
    if (parameters.value) EXTEND(function, "parameters", SHARED(parameters.value));
    if (strict) EXTEND(function, "strict", TRUTH(true));

    char ours[64];
    snprintf(ours, sizeof ours, "tools[%zu].function", json_count(tools));
    order_name(order, ours, tool->path);
    snprintf(ours, sizeof ours, "tools[%zu].function.parameters", json_count(tools));
    order_name(order, ours, parameters.path);
    json_push(tools, OBJECT("type", json_string("function"), "function", function));
    return true;
}
