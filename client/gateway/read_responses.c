/* Reads the body of OpenAI's /v1/responses. */
#include <stdio.h>

#include "client/gateway/transcript.h"

enum { MOST_TOP_LOGPROBS = 64, LONGEST_NAME = 128 };

#define SEND_ALL "nothing is stored here, so send the earlier input and output items in input, and set store to false"

static const struct unsupported unsupported[] = {
    {"previous_response_id", SEND_ALL, 0},
    {"conversation", SEND_ALL, 0},
    {"prompt", "nothing is stored here, so send instructions and input", 0},
    {"background", "use stream, and keep the connection open", 0},
    {0},
};

/* The text of a part of a message, of a tool's output or of reasoning. */
static bool read_part(const struct place *part, struct span *text, struct fault *fault) {
    static const char *const types[] = {"input_text", "output_text", "text", "reasoning_text", "summary_text"};
    struct json_object *type, *string;
    if (!place_require(part, json_type_object, fault) || !place_string(part, "type", &type, fault)) return false;
    const char *member = json_says(type, "refusal") ? "refusal" : NULL;
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (json_says(type, types[i])) member = "text";
    if (!member)
        return refuse_unsupported(part, fault, "has the type %.40s, and the model reads only text; remove it",
                                  json_written(type).bytes);
    if (!place_string(part, member, &string, fault)) return false;
    *text = json_text(string);
    return true;
}

static bool read_content(struct transcript *transcript, enum role role, const struct place *content) {
    if (json_object_is_type(content->value, json_type_string))
        return transcript_text(transcript, role, json_text(content->value), content);
    if (!json_object_is_type(content->value, json_type_array))
        return refuse_invalid(content, transcript->fault, "must be a string or an array of parts");
    for (size_t i = 0; i < json_count(content->value); i++) {
        struct place part = place_item(content, i);
        struct span text;
        if (!read_part(&part, &text, transcript->fault) || !transcript_text(transcript, role, text, &part))
            return false;
    }
    return true;
}

static bool read_reasoning(struct transcript *transcript, const struct place *item) {
    struct place parts = place_member(item, "content");
    if (!json_count(parts.value)) parts = place_member(item, "summary");
    for (size_t i = 0; i < json_count(parts.value); i++) {
        struct place part = place_item(&parts, i);
        struct span text;
        if (!read_part(&part, &text, transcript->fault) || !transcript_reasoning(transcript, text, item)) return false;
    }
    return true;
}

/* The name by which the model knows the function at `place`. The caller frees it. `space` may be NULL. */
static bool read_name(const struct place *place, struct json_object *space, struct json_object **full,
                      struct fault *fault) {
    struct json_object *name;
    if (!place_string(place, "name", &name, fault)) return false;
    struct span outer = json_text(space), inner = json_text(name);
    if (outer.length > LONGEST_NAME || (outer.length && inner.length > LONGEST_NAME))
        return refuse_invalid(place, fault, "has a name or a namespace of over %d bytes; shorten it", LONGEST_NAME);
    char text[2 * LONGEST_NAME + 3];
    snprintf(text, sizeof text, "%s__%s", outer.bytes, inner.bytes);
    *full = outer.length ? json_string(text) : SHARED(name);
    return *full || refuse_memory(fault);
}

static bool read_call(struct transcript *transcript, const struct place *item) {
    struct json_object *id, *name, *arguments;
    if (!place_string(item, "call_id", &id, transcript->fault) ||
        !place_string(item, "arguments", &arguments, transcript->fault) ||
        !read_name(item, json_member(item->value, "namespace"), &name, transcript->fault))
        return false;
    transcript_call(transcript, id, name, arguments, item);
    json_object_put(name);
    return true;
}

static bool read_output(struct transcript *transcript, const struct place *item) {
    struct json_object *id;
    struct place output = place_member(item, "output");
    if (!place_string(item, "call_id", &id, transcript->fault)) return false;
    transcript_result(transcript, id, item);
    return read_content(transcript, ROLE_TOOL, &output);
}

static bool read_function(struct transcript *transcript, const struct place *tool, struct json_object *space) {
    struct json_object *type, *name;
    if (!place_require(tool, json_type_object, transcript->fault) ||
        !place_string(tool, "type", &type, transcript->fault))
        return false;
    if (!json_says(type, "function"))
        return refuse_unsupported(tool, transcript->fault,
                                  "has the type %.40s, which is not supported; give only function tools%s",
                                  json_written(type).bytes,
                                  json_says(type, "web_search") ? " (in Codex, set web_search = \"disabled\")" : "");
    if (!read_name(tool, space, &name, transcript->fault)) return false;
    if (space)
        EXTEND(transcript->order->namespaced, json_object_get_string(name),
               OBJECT("name", SHARED(json_member(tool->value, "name")), "namespace", SHARED(space)));
    bool ok = transcript_tool(transcript, tool, name, "parameters");
    json_object_put(name);
    return ok;
}

/* Templates know no namespaces, so each of a namespace's functions becomes a tool. */
static bool read_namespace(struct transcript *transcript, const struct place *space) {
    struct place tools = place_member(space, "tools");
    struct json_object *name;
    if (!place_string(space, "name", &name, transcript->fault) ||
        !place_require(&tools, json_type_array, transcript->fault))
        return false;
    for (size_t i = 0; i < json_count(tools.value); i++) {
        struct place tool = place_item(&tools, i);
        if (!read_function(transcript, &tool, name)) return false;
    }
    return true;
}

static bool read_tools(struct transcript *transcript, const struct place *holder) {
    struct place tools = place_member(holder, "tools");
    if (!place_allow(&tools, json_type_array, transcript->fault)) return false;
    for (size_t i = 0; i < json_count(tools.value); i++) {
        struct place tool = place_item(&tools, i);
        bool group = json_says(json_member(tool.value, "type"), "namespace");
        if (!(group ? read_namespace(transcript, &tool) : read_function(transcript, &tool, NULL))) return false;
    }
    return true;
}

static bool read_item(struct transcript *transcript, const struct place *item) {
    if (!place_require(item, json_type_object, transcript->fault)) return false;
    struct json_object *type = json_member(item->value, "type");
    bool only_id = !type && json_member(item->value, "id") && !json_member(item->value, "role");
    if (only_id || json_says(type, "item_reference"))
        return refuse_unsupported(item, transcript->fault, "refers to a stored item; " SEND_ALL);
    if (!type || json_says(type, "message")) {
        struct place content = place_member(item, "content");
        enum role role;
        return transcript_role(transcript, item, &role) && read_content(transcript, role, &content);
    }
    if (json_says(type, "reasoning")) return read_reasoning(transcript, item);
    if (json_says(type, "function_call")) return read_call(transcript, item);
    if (json_says(type, "function_call_output")) return read_output(transcript, item);
    if (json_says(type, "additional_tools")) return read_tools(transcript, item);
    return refuse_unsupported(item, transcript->fault,
                              "has the type %.40s, which is not supported; send only message, reasoning, "
                              "function_call and function_call_output items",
                              json_written(type).bytes);
}

static bool read_input(struct transcript *transcript, const struct place *body) {
    struct place instructions = place_member(body, "instructions"), input = place_member(body, "input");
    order_name(transcript->order, "messages", "input");
    if (!place_allow(&instructions, json_type_string, transcript->fault) ||
        !transcript_text(transcript, ROLE_SYSTEM, json_text(instructions.value), &instructions))
        return false;
    if (json_object_is_type(input.value, json_type_string)) return read_content(transcript, ROLE_USER, &input);
    if (!json_count(input.value))
        return refuse_invalid(&input, transcript->fault, "must be a string, or an array of at least one item");
    for (size_t i = 0; i < json_count(input.value); i++) {
        struct place item = place_item(&input, i);
        if (!read_item(transcript, &item)) return false;
    }
    return true;
}

static bool read_tool_choice(struct order *order, const struct place *body, struct fault *fault) {
    struct place choice = place_member(body, "tool_choice");
    struct json_object *name;
    order_carry(order, "parallel_tool_calls", "parallel_tool_calls");
    order_carry(order, "tool_choice", "tool_choice");
    if (!json_object_is_type(choice.value, json_type_object)) return true;
    if (!json_says(json_member(choice.value, "type"), "function"))
        return refuse_unsupported(&choice, fault, "has the type %.40s; use auto, required, none, or one function",
                                  json_written(json_member(choice.value, "type")).bytes);
    if (!read_name(&choice, json_member(choice.value, "namespace"), &name, fault)) return false;
    EXTEND(order->request, "tool_choice", OBJECT("type", json_string("function"), "function", OBJECT("name", name)));
    order_name(order, "tool_choice.function", "tool_choice");
    return true;
}

static bool read_format(struct order *order, const struct place *body, struct fault *fault) {
    struct place text = place_member(body, "text"), format = place_member(&text, "format");
    if (!place_allow(&text, json_type_object, fault) || !place_allow(&format, json_type_object, fault)) return false;
    if (!format.value) return true;
    struct json_object *type = json_member(format.value, "type");
    EXTEND(order->request, "response_format",
           json_says(type, "json_schema") ? OBJECT("type", SHARED(type), "json_schema", SHARED(format.value))
                                          : SHARED(format.value));
    order_name(order, "response_format", format.path);
    order_name(order, "response_format.json_schema", format.path);
    return true;
}

static bool read_effort(struct order *order, const struct place *body, struct fault *fault) {
    struct place reasoning = place_member(body, "reasoning"), effort = place_member(&reasoning, "effort");
    if (effort.value) EXTEND(order->request, "reasoning_effort", SHARED(effort.value));
    order_name(order, "reasoning_effort", effort.path);
    return place_allow(&reasoning, json_type_object, fault);
}

static bool read_logprobs(struct order *order, const struct place *body, struct fault *fault) {
    struct json_object *include = json_member(body->value, "include");
    if (!place_whole(body, "top_logprobs", 0, MOST_TOP_LOGPROBS, &order->top_logprobs, fault)) return false;
    order->logprobs = order->top_logprobs > 0;
    for (size_t i = 0; i < json_count(include); i++)
        if (json_says(json_object_array_get_idx(include, i), "message.output_text.logprobs")) order->logprobs = true;
    if (order->logprobs) EXTEND(order->request, "logprobs", TRUTH(true), "top_logprobs", WHOLE(order->top_logprobs));
    return true;
}

bool read_responses(struct order *order, struct fault *fault) {
    const struct place body = {.value = order->body};
    order->namespaced = json_object_new_object();
    order_carry_sampling(order);
    order_carry(order, "max_tokens", "max_output_tokens");
    order_carry(order, "chat_template_kwargs", "chat_template_kwargs");
    struct transcript transcript;
    bool ok = transcript_open(&transcript, order, fault) && place_refuse_members(&body, unsupported, fault) &&
              read_tools(&transcript, &body) && read_input(&transcript, &body) &&
              read_tool_choice(order, &body, fault) && read_format(order, &body, fault) &&
              read_effort(order, &body, fault) && read_logprobs(order, &body, fault);
    transcript_close(&transcript);
    return ok;
}
