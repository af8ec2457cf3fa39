/* Reads the conversation and the tools of Anthropic's /v1/messages. */
#include "client/gateway/read_blocks.h"

#include "client/gateway/builtin_tools.h"

static bool starts_with(struct json_object *string, const char *start) {
    return !strncmp(json_text(string).bytes, start, strlen(start));
}

static bool read_tool(struct transcript *transcript, const struct json_field *tool, enum tool_listing listing) {
    struct fault *fault = transcript->fault;
    struct json_object *type = json_member(tool->value, "type"), *function;
    if (!field_require(tool, json_type_object, fault)) return false;
    if (!tool_is_direct(tool)) return true;
    if (!type || json_says(type, "custom")) {
        if (!(function = catalog_function(tool, "input_schema", fault))) return false;
    } else {
        const struct builtin_tool *builtin = builtin_tool_find(API_MESSAGES, type);
        if (!builtin) return listing == TOOL_DEFERRED || builtin_tool_refuse(tool, fault);
        if (!builtin->name) return true;
        if (!(function = builtin_tool_function(builtin, tool->value))) return refuse_memory(fault);
        struct json_object *longest = json_member(tool->value, "max_wait_seconds");
        if (longest) function_extend_description(function, "The longest wait, in seconds", json_written(longest));
    }
    return catalog_add(transcript, function, tool, "input_schema", listing);
}

static bool is_deferred(struct json_object *tool) {
    return json_object_get_boolean(json_member(tool, "defer_loading"));
}

/* Deferred tools are listed with the others where nothing but a hosted search could find them. */
static bool read_tools(struct transcript *transcript, const struct json_field *tools) {
    if (!field_allow(tools, json_type_array, transcript->fault)) return false;
    bool hosted_search = false, all_deferred = true;
    for (size_t i = 0; i < json_count(tools->value); i++) {
        struct json_object *tool = json_object_array_get_idx(tools->value, i);
        hosted_search = hosted_search || starts_with(json_member(tool, "type"), "tool_search_tool");
        all_deferred = all_deferred && is_deferred(tool);
    }
    for (size_t i = 0; i < json_count(tools->value); i++) {
        struct json_field tool = field_item(tools, i);
        bool deferred = is_deferred(tool.value) && !hosted_search && !all_deferred;
        if (!read_tool(transcript, &tool, deferred ? TOOL_DEFERRED : TOOL_LISTED)) return false;
    }
    return true;
}

/* Claude Code starts its system prompt with this line. It differs in each request, so no prefix would be reused. */
static struct span without_billing_line(struct json_object *string) {
    struct span text = json_text(string);
    if (!starts_with(string, "x-anthropic-billing-header:")) return text;
    const char *end = memchr(text.bytes, '\n', text.length);
    return span_slice(text, end ? (size_t)(end + 1 - text.bytes) : text.length, text.length);
}

static bool add_text(struct transcript *transcript, enum message_role role, struct json_object *string,
                     const struct json_field *from) {
    return transcript_text(transcript, role, role == ROLE_SYSTEM ? without_billing_line(string) : json_text(string),
                           from);
}

static bool read_content(struct transcript *transcript, enum message_role role, const struct json_field *content);

static bool read_text(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    struct json_object *text;
    return field_string(block, "text", &text, transcript->fault) && add_text(transcript, role, text, block);
}

static bool read_image(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    transcript_media(transcript, role, "image_url", OBJECT("url", json_string("")), block);
    return true;
}

/* A document or a search result, between tags that set it apart from the words around it. */
static bool read_source(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    static const char *const labels[] = {"title", "source", "context"};
    const char *tag = json_text(json_member(block->value, "type")).bytes;
    struct json_field source = field_member(block, "source"), content = field_member(block, "content");
    struct json_object *type = json_member(source.value, "type");
    if (type) content = field_member(&source, json_says(type, "text") ? "data" : "content");
    bool ok = transcript_print(transcript, role, block, "<%s>", tag);
    for (size_t i = 0; ok && i < sizeof labels / sizeof *labels; i++) {
        struct span text = json_text(json_member(block->value, labels[i]));
        if (text.length) ok = transcript_print(transcript, role, block, "%s: %s", labels[i], text.bytes);
    }
    if (type && !json_says(type, "text") && !json_says(type, "content"))
        transcript_media(transcript, role, "file", json_object_new_object(), block);
    else
        ok = ok && read_content(transcript, role, &content);
    return ok && transcript_print(transcript, role, block, "</%s>", tag);
}

static bool read_thinking(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    struct json_object *text;
    if (role != ROLE_ASSISTANT) return transcript_unknown(transcript, role, block);
    if (!field_string(block, "thinking", &text, transcript->fault)) return false;
    struct span hidden = reasoning_unwrap(json_member(block->value, "signature"));
    return transcript_reasoning(transcript, json_text(text).length ? json_text(text) : hidden, block);
}

static bool read_tool_use(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    struct json_object *id, *name;
    struct json_field input = field_member(block, "input");
    if (role != ROLE_ASSISTANT) return transcript_unknown(transcript, role, block);
    if (!field_string(block, "id", &id, transcript->fault) || !field_string(block, "name", &name, transcript->fault) ||
        !field_require(&input, json_type_object, transcript->fault))
        return false;
    transcript_call(transcript, id, name, input.value, block);
    return true;
}

/* A hosted tool's result is in the assistant's message, and its content may be one object. */
static bool read_tool_result(struct transcript *transcript, const struct json_field *block) {
    struct json_object *id, *status = json_member(block->value, "status");
    struct json_field content = field_member(block, "content");
    bool failed = false;
    if (!field_string(block, "tool_use_id", &id, transcript->fault) ||
        !field_flag(block, "is_error", &failed, transcript->fault))
        return false;
    transcript_result(transcript, id, failed || json_says(status, "failed"), block);
    if (json_says(status, "running") &&
        !transcript_text(transcript, ROLE_TOOL, span_of("[The call is still running.]"), block))
        return false;
    if (json_object_is_type(content.value, json_type_object)) return transcript_json(transcript, ROLE_TOOL, &content);
    return !content.value || read_content(transcript, ROLE_TOOL, &content);
}

static bool read_reference(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    struct json_object *name;
    return field_string(block, "tool_name", &name, transcript->fault) &&
           catalog_describe(transcript, role, name, block);
}

/* Tools of an MCP server are hosted, so they were never offered. */
static bool read_tool_change(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    (void)role;
    struct json_field tool = field_member(block, "tool"), definition = field_member(&tool, "definition");
    struct json_object *name = json_member(definition.value ? definition.value : tool.value, "name");
    if (!field_require(&tool, json_type_object, transcript->fault) ||
        (definition.value && !read_tool(transcript, &definition, TOOL_DEFERRED)))
        return false;
    if (!name || starts_with(json_member(tool.value, "type"), "mcp_")) return true;
    return json_says(json_member(block->value, "type"), "tool_removal")
               ? catalog_withdraw(transcript, name, block)
               : catalog_describe(transcript, ROLE_SYSTEM, name, block);
}

/* A summary takes the place of all that came before it. */
static bool read_compaction(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    (void)role;
    struct span summary = json_text(json_member(block->value, "content"));
    struct json_field changes = field_member(block, "tool_changes");
    if (!summary.length) return true;
    transcript_restart(transcript);
    return (!json_count(changes.value) || read_content(transcript, ROLE_SYSTEM, &changes)) &&
           transcript_print(transcript, ROLE_USER, block, "A summary of the conversation so far:\n%s", summary.bytes);
}

static bool read_block(struct transcript *transcript, enum message_role role, const struct json_field *block) {
    static const struct {
        const char *type;
        bool (*read)(struct transcript *, enum message_role,
                     const struct json_field *); /* NULL if it holds nothing to read */
    } readers[] = {
        {"text", read_text},
        {"image", read_image},
        {"document", read_source},
        {"search_result", read_source},
        {"thinking", read_thinking},
        {"tool_use", read_tool_use},
        {"server_tool_use", read_tool_use},
        {"mcp_tool_use", read_tool_use},
        {"tool_reference", read_reference},
        {"tool_addition", read_tool_change},
        {"tool_removal", read_tool_change},
        {"compaction", read_compaction},
        {"redacted_thinking", NULL},
        {"fallback", NULL},
        {"mcp_tool_listing", NULL},
    };
    struct json_object *type;
    if (!field_require(block, json_type_object, transcript->fault) ||
        !field_string(block, "type", &type, transcript->fault))
        return false;
    for (size_t i = 0; i < sizeof readers / sizeof *readers; i++)
        if (json_says(type, readers[i].type)) return !readers[i].read || readers[i].read(transcript, role, block);
    bool result = (role == ROLE_USER || role == ROLE_ASSISTANT) && strstr(json_text(type).bytes, "tool_result");
    return result ? read_tool_result(transcript, block) : transcript_unknown(transcript, role, block);
}

/* Clients put more than tool results in the message that answers tool calls. A user message there would end the
 * assistant's turn, and templates would then drop its reasoning. So a file joins the tool result, and what Claude Code
 * adds becomes a note. */
static enum message_role role_after_result(const struct transcript *transcript, struct json_object *block) {
    struct json_object *type = json_member(block, "type");
    if (transcript->role == ROLE_USER) return ROLE_USER;
    if (json_says(type, "image") || json_says(type, "document")) return transcript->role;
    struct json_object *text = json_member(block, "text");
    return starts_with(text, "<system-reminder>") || json_says(text, "Tool loaded.") ? ROLE_SYSTEM : ROLE_USER;
}

static bool read_content(struct transcript *transcript, enum message_role role, const struct json_field *content) {
    if (json_object_is_type(content->value, json_type_string))
        return add_text(transcript, role, content->value, content);
    if (!json_object_is_type(content->value, json_type_array))
        return refuse_invalid(content, transcript->fault, "must be a string or an array of blocks");
    bool after_result = false;
    for (size_t i = 0; i < json_count(content->value); i++) {
        struct json_field block = field_item(content, i);
        if (!read_block(transcript, after_result ? role_after_result(transcript, block.value) : role, &block))
            return false;
        after_result = role == ROLE_USER && (after_result || transcript->role == ROLE_TOOL);
    }
    return true;
}

/* `answered` says that a message of the user's follows. */
static bool read_message(struct transcript *transcript, const struct json_field *message, bool answered) {
    struct json_field content = field_member(message, "content"), config = field_member(message, "output_config"),
                      effort = field_member(&config, "effort");
    enum message_role role;
    if (!field_require(message, json_type_object, transcript->fault) || !transcript_role(transcript, message, &role))
        return false;
    if (role != ROLE_SYSTEM) return read_content(transcript, role, &content);
    if (effort.value) {
        EXTEND(transcript->order->request, "reasoning_effort", SHARED(effort.value));
        order_name(transcript->order, "reasoning_effort", effort.path);
    }
    if (!content.value) return true;
    return (answered && json_says(json_member(message->value, "clear_at"), "next_user_message")) ||
           read_content(transcript, role, &content);
}

/* The reply goes on from a final message of the assistant's. */
static void read_prefill(struct transcript *transcript) {
    if (transcript->role != ROLE_ASSISTANT || transcript->calls || transcript->parts) return;
    if (transcript->content.count)
        EXTEND(transcript->order->request, "continue_final_message", TRUTH(true), "add_generation_prompt",
               TRUTH(false));
    else
        transcript->role = ROLE_NONE;
    order_name(transcript->order, "continue_final_message", "messages");
}

bool read_blocks(struct transcript *transcript, const struct json_field *body) {
    struct json_field tools = field_member(body, "tools"), system = field_member(body, "system"),
                      messages = field_member(body, "messages");
    if (!read_tools(transcript, &tools) || (system.value && !read_content(transcript, ROLE_SYSTEM, &system)) ||
        !field_require(&messages, json_type_array, transcript->fault))
        return false;
    size_t count = json_count(messages.value), last_user = 0;
    if (!count) return refuse_invalid(&messages, transcript->fault, "is empty; give at least one");
    for (size_t i = 0; i < count; i++)
        if (json_says(json_member(json_object_array_get_idx(messages.value, i), "role"), "user")) last_user = i;
    for (size_t i = 0; i < count; i++) {
        struct json_field message = field_item(&messages, i);
        transcript->in_last = i + 1 == count;
        if (!read_message(transcript, &message, i < last_user)) return false;
    }
    read_prefill(transcript);
    return true;
}
