/* Reads the body of Anthropic's /v1/messages. */
#include <limits.h>

#include "client/gateway/transcript.h"

static const struct unsupported unsupported[] = {
    {"mcp_servers", "run the tools in the client", 0},
    {"container", "run the tools in the client", 0},
    {"thread", "nothing is stored here, so send all the messages", 0},
    {0},
};

/* Claude Code starts its system prompt with this line. It differs in each request, so no prefix would be reused. */
static struct span without_billing_line(struct span text) {
    static const char start[] = "x-anthropic-billing-header:";
    if (strncmp(text.bytes, start, strlen(start)) != 0) return text;
    const char *end = memchr(text.bytes, '\n', text.length);
    return span_slice(text, end ? (size_t)(end + 1 - text.bytes) : text.length, text.length);
}

static bool add_text(struct transcript *transcript, enum role role, struct json_object *string,
                     const struct place *from) {
    struct span text = json_text(string);
    return transcript_text(transcript, role, role == ROLE_SYSTEM ? without_billing_line(text) : text, from);
}

static bool read_content(struct transcript *transcript, enum role role, const struct place *content);

static bool read_tool_use(struct transcript *transcript, const struct place *block) {
    struct json_object *id, *name;
    struct place input = place_member(block, "input");
    if (!place_string(block, "id", &id, transcript->fault) || !place_string(block, "name", &name, transcript->fault) ||
        !place_require(&input, json_type_object, transcript->fault))
        return false;
    transcript_call(transcript, id, name, input.value, block);
    return true;
}

static bool read_tool_result(struct transcript *transcript, const struct place *block) {
    struct json_object *id;
    struct place content = place_member(block, "content");
    bool failed = false;
    if (!place_string(block, "tool_use_id", &id, transcript->fault) ||
        !place_flag(block, "is_error", &failed, transcript->fault))
        return false;
    transcript_result(transcript, id, block);
    /* Templates have no place for the flag. */
    if (failed && !transcript_text(transcript, ROLE_TOOL, span_of("Error: "), block)) return false;
    return !content.value || read_content(transcript, ROLE_TOOL, &content);
}

static bool read_block(struct transcript *transcript, enum role role, const struct place *block) {
    struct fault *fault = transcript->fault;
    struct json_object *type, *text;
    if (!place_require(block, json_type_object, fault) || !place_string(block, "type", &type, fault)) return false;
    if (json_says(type, "text"))
        return place_string(block, "text", &text, fault) && add_text(transcript, role, text, block);
    if (role == ROLE_USER && json_says(type, "tool_result")) return read_tool_result(transcript, block);
    if (role == ROLE_ASSISTANT && json_says(type, "tool_use")) return read_tool_use(transcript, block);
    if (role == ROLE_ASSISTANT && json_says(type, "redacted_thinking")) return true;
    if (role == ROLE_ASSISTANT && json_says(type, "thinking"))
        return place_string(block, "thinking", &text, fault) &&
               transcript_reasoning(transcript, json_text(text), block);
    return refuse_unsupported(block, fault, "has the type %.40s, which is not supported here; send only %s blocks",
                              json_written(type).bytes,
                              role == ROLE_USER        ? "text and tool_result"
                              : role == ROLE_ASSISTANT ? "text, thinking and tool_use"
                                                       : "text");
}

static bool read_content(struct transcript *transcript, enum role role, const struct place *content) {
    if (json_object_is_type(content->value, json_type_string))
        return add_text(transcript, role, content->value, content);
    if (!json_object_is_type(content->value, json_type_array))
        return refuse_invalid(content, transcript->fault, "must be a string or an array of blocks");
    for (size_t i = 0; i < json_count(content->value); i++) {
        struct place block = place_item(content, i);
        if (!read_block(transcript, role, &block)) return false;
    }
    return true;
}

/* The reply goes on from a final message of the assistant's. */
static void read_prefill(struct transcript *transcript) {
    if (transcript->role != ROLE_ASSISTANT || transcript->calls) return;
    if (transcript->content.count)
        EXTEND(transcript->order->request, "continue_final_message", TRUTH(true), "add_generation_prompt",
               TRUTH(false));
    else
        transcript->role = ROLE_NONE;
    order_name(transcript->order, "continue_final_message", "messages");
}

static bool read_conversation(struct transcript *transcript, const struct place *body) {
    struct place system = place_member(body, "system"), messages = place_member(body, "messages");
    if (system.value && !read_content(transcript, ROLE_SYSTEM, &system)) return false;
    if (!place_require(&messages, json_type_array, transcript->fault)) return false;
    if (!json_count(messages.value)) return refuse_invalid(&messages, transcript->fault, "is empty; give at least one");
    for (size_t i = 0; i < json_count(messages.value); i++) {
        struct place message = place_item(&messages, i), content = place_member(&message, "content");
        enum role role;
        if (!place_require(&message, json_type_object, transcript->fault) ||
            !transcript_role(transcript, &message, &role) || !read_content(transcript, role, &content))
            return false;
    }
    read_prefill(transcript);
    return true;
}

static bool read_tools(struct transcript *transcript, const struct place *tools) {
    struct fault *fault = transcript->fault;
    if (!place_allow(tools, json_type_array, fault)) return false;
    for (size_t i = 0; i < json_count(tools->value); i++) {
        struct place tool = place_item(tools, i);
        struct json_object *type = json_member(tool.value, "type"), *name;
        if (type && !json_says(type, "custom"))
            return refuse_unsupported(&tool, fault,
                                      "is Anthropic's own tool %.60s, which is not supported; give only tools that "
                                      "have an input_schema",
                                      json_written(type).bytes);
        if (!place_require(&tool, json_type_object, fault) || !place_string(&tool, "name", &name, fault) ||
            !transcript_tool(transcript, &tool, name, "input_schema"))
            return false;
    }
    return true;
}

static bool read_tool_choice(struct order *order, const struct place *choice, struct fault *fault) {
    struct json_object *type, *name;
    bool single = false;
    if (!choice->value) return true;
    if (!place_require(choice, json_type_object, fault) || !place_string(choice, "type", &type, fault) ||
        !place_flag(choice, "disable_parallel_tool_use", &single, fault))
        return false;
    if (single) EXTEND(order->request, "parallel_tool_calls", TRUTH(false));
    order_name(order, "tool_choice.function", "tool_choice");
    if (json_says(type, "auto") || json_says(type, "none")) {
        EXTEND(order->request, "tool_choice", SHARED(type));
    } else if (json_says(type, "any")) {
        EXTEND(order->request, "tool_choice", json_string("required"));
    } else if (json_says(type, "tool")) {
        if (!place_string(choice, "name", &name, fault)) return false;
        EXTEND(order->request, "tool_choice",
               OBJECT("type", json_string("function"), "function", OBJECT("name", SHARED(name))));
    } else {
        return refuse_invalid(choice, fault, "has the type %.40s; use auto, any, tool or none",
                              json_written(type).bytes);
    }
    return true;
}

/* Templates know the switch by one of two names. In this API it is off unless it is asked for. */
static bool read_thinking(struct order *order, const struct place *body, struct fault *fault) {
    struct place thinking = place_member(body, "thinking"), given = place_member(body, "chat_template_kwargs");
    struct place config = place_member(body, "output_config"), effort = place_member(&config, "effort");
    struct json_object *type = NULL;
    if (!place_allow(&thinking, json_type_object, fault) || !place_allow(&given, json_type_object, fault) ||
        (thinking.value && !place_string(&thinking, "type", &type, fault)))
        return false;
    bool on = json_says(type, "enabled") || json_says(type, "adaptive") || json_says(type, "between_tools");
    if (type && !on && !json_says(type, "disabled"))
        return refuse_invalid(&thinking, fault, "has the type %.40s; use enabled, adaptive or disabled",
                              json_written(type).bytes);
    struct json_object *arguments = OBJECT("enable_thinking", TRUTH(on), "thinking", TRUTH(on));
    if (given.value) {
        json_object_object_foreach(given.value, name, value) EXTEND(arguments, name, SHARED(value));
    }
    EXTEND(order->request, "chat_template_kwargs", arguments);
    if (effort.value) EXTEND(order->request, "reasoning_effort", SHARED(effort.value));
    order_name(order, "reasoning_effort", effort.path);
    return true;
}

static bool read_format(struct order *order, const struct place *body, struct fault *fault) {
    struct place config = place_member(body, "output_config"), format = place_member(&config, "format");
    if (!place_allow(&config, json_type_object, fault)) return false;
    if (!format.value) format = place_member(body, "output_format"); /* its name while it was in beta */
    if (!format.value) return true;
    struct place schema = place_member(&format, "schema");
    if (!json_says(json_member(format.value, "type"), "json_schema"))
        return refuse_invalid(&format, fault, "must be an object with the type \"json_schema\"");
    if (!place_require(&schema, json_type_object, fault)) return false;
    EXTEND(order->request, "response_format",
           OBJECT("type", json_string("json_schema"), "json_schema",
                  OBJECT("name", json_string("output"), "schema", SHARED(schema.value))));
    order_name(order, "response_format", format.path);
    order_name(order, "response_format.json_schema", format.path);
    return true;
}

static bool read_limit(struct order *order, const struct place *body, struct fault *fault) {
    struct place limit = place_member(body, "max_tokens");
    if (order->counting) return true;
    order_carry(order, "max_tokens", "max_tokens");
    return limit.value ? place_whole(body, "max_tokens", 1, INT_MAX, &(int){0}, fault)
                       : place_require(&limit, json_type_int, fault);
}

bool read_messages(struct order *order, struct fault *fault) {
    const struct place body = {.value = order->body}, tools = place_member(&body, "tools"),
                       choice = place_member(&body, "tool_choice");
    order_carry_sampling(order);
    order_carry(order, "stop", "stop_sequences");
    struct transcript transcript;
    bool ok = transcript_open(&transcript, order, fault) && place_refuse_members(&body, unsupported, fault) &&
              read_limit(order, &body, fault) && read_conversation(&transcript, &body) &&
              read_tools(&transcript, &tools) && read_tool_choice(order, &choice, fault) &&
              read_thinking(order, &body, fault) && read_format(order, &body, fault);
    transcript_close(&transcript);
    return ok;
}
