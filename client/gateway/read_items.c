/* Reads the input items of OpenAI's /v1/responses. */
#include "client/gateway/read_items.h"

#include <nettle/base64.h>

#include "client/gateway/builtin_tools.h"
#include "client/gateway/custom_tool.h"
#include "client/text/memory.h"
#include "client/text/tokenizer.h"

/* The bytes of a data URL, if they are text, as a string that the caller owns. Otherwise NULL. */
static struct json_object *decode_text(struct span url) {
    const char *start = strncmp(url.bytes, "data:", strlen("data:")) != 0 ? NULL : strstr(url.bytes, ";base64,");
    if (!start) return NULL;
    struct span encoded = span_slice(url, (size_t)(start - url.bytes) + strlen(";base64,"), url.length);
    size_t length = BASE64_DECODE_LENGTH(encoded.length);
    char *bytes = calloc(length + 1, 1);
    struct base64_decode_ctx decoder;
    base64_decode_init(&decoder);
    bool text = bytes && base64_decode_update(&decoder, &length, (uint8_t *)bytes, encoded.length, encoded.bytes) &&
                base64_decode_final(&decoder) && strlen(bytes) == length && strncmp(bytes, "%PDF", 4) != 0 &&
                utf8_valid_length((struct span){bytes, length}) == length;
    size_t bom = text && !strncmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0;
    struct json_object *string = text ? json_span((struct span){bytes + bom, length - bom}) : NULL;
    free(bytes);
    return string;
}

static bool read_file(struct transcript *transcript, enum message_role role, const struct json_field *part) {
    struct json_object *text = decode_text(json_text(json_member(part->value, "file_data")));
    if (!text) transcript_media(transcript, role, "file", SHARED(part->value), part);
    bool ok = !text || transcript_print(transcript, role, part, "<document>\ntitle: %s\n%s\n</document>",
                                        json_text(json_member(part->value, "filename")).bytes, json_text(text).bytes);
    json_object_put(text);
    return ok;
}

static bool read_part(struct transcript *transcript, enum message_role role, const struct json_field *part) {
    static const struct {
        const char *type, *text, *media; /* the member that has its text, or else the chat form's type */
    } kinds[] = {
        {"input_text", .text = "text"},
        {"output_text", .text = "text"},
        {"text", .text = "text"},
        {"refusal", .text = "refusal"},
        {"input_image", .media = "image_url"},
        {"computer_screenshot", .media = "image_url"},
        {"input_audio", .media = "input_audio"},
        {"input_video_reference", .media = "video_url"},
    };
    struct json_object *type, *text;
    if (!field_require(part, json_type_object, transcript->fault) ||
        !field_string(part, "type", &type, transcript->fault))
        return false;
    if (json_says(type, "input_file")) return read_file(transcript, role, part);
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (!json_says(type, kinds[i].type)) continue;
        if (kinds[i].text)
            return field_string(part, kinds[i].text, &text, transcript->fault) &&
                   transcript_text(transcript, role, json_text(text), part);
        transcript_media(transcript, role, kinds[i].media, SHARED(part->value), part);
        return true;
    }
    return transcript_unknown(transcript, role, part);
}

static bool read_content(struct transcript *transcript, enum message_role role, const struct json_field *content) {
    if (json_object_is_type(content->value, json_type_string))
        return transcript_text(transcript, role, json_text(content->value), content);
    if (!json_object_is_type(content->value, json_type_array))
        return refuse_invalid(content, transcript->fault, "must be a string or an array of parts");
    for (size_t i = 0; i < json_count(content->value); i++) {
        struct json_field part = field_item(content, i);
        if (!read_part(transcript, role, &part)) return false;
    }
    return true;
}

static bool read_message(struct transcript *transcript, const struct json_field *item) {
    struct json_field content = field_member(item, "content");
    enum message_role role;
    return transcript_role(transcript, item, &role) && read_content(transcript, role, &content);
}

/* Codex gives a subagent its task in one of these. */
static bool read_agent_message(struct transcript *transcript, const struct json_field *item) {
    struct json_field content = field_member(item, "content");
    transcript->in_last = false;
    return transcript_print(transcript, ROLE_USER, item,
                            "From the agent %s:", json_text(json_member(item->value, "author")).bytes) &&
           read_content(transcript, ROLE_USER, &content);
}

static bool read_reasoning(struct transcript *transcript, const struct json_field *item) {
    struct json_field parts = field_member(item, "content");
    if (!json_count(parts.value)) {
        struct span own = reasoning_unwrap(json_member(item->value, "encrypted_content"));
        if (own.length) return transcript_reasoning(transcript, own, item);
        parts = field_member(item, "summary");
    }
    for (size_t i = 0; i < json_count(parts.value); i++) {
        struct json_field part = field_item(&parts, i);
        struct json_object *text;
        if (!field_string(&part, "text", &text, transcript->fault) ||
            !transcript_reasoning(transcript, json_text(text), item))
            return false;
    }
    return true;
}

static bool read_call(struct transcript *transcript, const struct json_field *item) {
    bool custom = json_says(json_member(item->value, "type"), "custom_tool_call");
    struct json_object *id, *name, *given;
    if (!field_string(item, "call_id", &id, transcript->fault) ||
        !field_string(item, custom ? "input" : "arguments", &given, transcript->fault) ||
        !read_qualified_name(item, json_member(item->value, "namespace"), &name, transcript->fault))
        return false;
    struct json_object *arguments = custom ? custom_tool_arguments(given) : SHARED(given);
    transcript_call(transcript, id, name, arguments, item);
    json_object_put(arguments);
    json_object_put(name);
    return true;
}

/* A hosted tool's items, and the output of local_shell, may have only an id. */
static struct json_object *call_id_of(const struct json_field *item) {
    struct json_object *id = json_member(item->value, "call_id");
    if (!id) id = json_member(item->value, "id");
    return json_object_is_type(id, json_type_string) ? id : NULL;
}

static void start_result(struct transcript *transcript, const struct json_field *item) {
    struct json_object *status = json_member(item->value, "status");
    bool failed = json_says(status, "failed") || json_says(status, "incomplete") || json_member(item->value, "error");
    transcript_result(transcript, call_id_of(item), failed, item);
}

static const char *const result_members[] = {"output", "outputs", "result", "results", "error"};
enum { RESULT_MEMBERS = sizeof result_members / sizeof *result_members };

static bool read_result(struct transcript *transcript, const struct json_field *item) {
    start_result(transcript, item);
    bool ok = true, picture = json_says(json_member(item->value, "type"), "image_generation_call");
    for (size_t i = 0; ok && i < RESULT_MEMBERS; i++) {
        struct json_field result = field_member(item, result_members[i]);
        if (!result.value) continue;
        if (picture && !strcmp(result_members[i], "result"))
            transcript_media(transcript, ROLE_TOOL, "image_url", json_object_new_object(), &result);
        else if (json_object_is_type(result.value, json_type_string))
            ok = read_content(transcript, ROLE_TOOL, &result);
        else if (json_member(result.value, "type"))
            ok = read_part(transcript, ROLE_TOOL, &result);
        else
            ok = transcript_json(transcript, ROLE_TOOL, &result);
    }
    return ok && (transcript->content.count || transcript->parts ||
                  transcript_text(transcript, ROLE_TOOL, json_text(json_member(item->value, "status")), item));
}

/* An output that answers no tool call is passed on as a message from the client. */
static bool read_output(struct transcript *transcript, const struct json_field *item) {
    struct json_field output = field_member(item, "output");
    struct span name = json_text(json_member(item->value, "name"));
    struct json_object *id;
    if (!json_member(item->value, "call_id"))
        return transcript_print(transcript, ROLE_SYSTEM, item, "From %s:", name.length ? name.bytes : "a tool") &&
               read_content(transcript, ROLE_SYSTEM, &output);
    if (!field_string(item, "call_id", &id, transcript->fault)) return false;
    start_result(transcript, item);
    return read_content(transcript, ROLE_TOOL, &output);
}

static bool read_search_output(struct transcript *transcript, const struct json_field *item) {
    start_result(transcript, item);
    return read_response_tools(transcript, item, ROLE_TOOL) &&
           (transcript->content.count || transcript_text(transcript, ROLE_TOOL, span_of("No tool was found."), item));
}

static bool read_additional_tools(struct transcript *transcript, const struct json_field *item) {
    return read_response_tools(transcript, item, transcript_at_start(transcript) ? ROLE_NONE : ROLE_SYSTEM);
}

static bool read_update(struct transcript *transcript, const struct json_field *item) {
    struct json_field tools = field_member(item, "tools");
    return read_response_settings(transcript->order, item, transcript->fault) && read_tool_update(transcript, &tools);
}

static bool read_compaction(struct transcript *transcript, const struct json_field *item) {
    return transcript_print(transcript, ROLE_SYSTEM, item,
                            "[Part of this conversation was replaced by a summary that you cannot read.]");
}

static bool refuse_reference(struct transcript *transcript, const struct json_field *item) {
    return refuse_unsupported(item, transcript->fault, "refers to a stored item; " SEND_ALL);
}

static bool refuse_trigger(struct transcript *transcript, const struct json_field *item) {
    return refuse_unsupported(item, transcript->fault,
                              "is a compaction_trigger, which is not supported; ask for a summary in a message");
}

/* As the model wrote them, without the members that write_responses.c adds. */
static struct json_object *builtin_arguments(const struct builtin_tool *builtin, struct json_object *item) {
    struct json_object *given = json_member(item, builtin->member), *arguments = json_object_new_object();
    if (!json_object_is_type(given, json_type_object)) return arguments;
    /* Clients reorder them, and the schema's order is the one that was enforced. */
    struct json_object *schema;
    if (json_read(span_of(builtin->parameters), &schema, NULL)) {
        json_object_object_foreach(json_member(schema, "properties"), name, property) {
            if (property && json_member(given, name)) EXTEND(arguments, name, NOTHING);
        }
        memory_give(json_tree_bytes(span_of(builtin->parameters)));
        json_object_put(schema);
    }
    json_object_object_foreach(given, name, value) {
        bool added = (!strcmp(name, "type") && json_says(value, "exec")) ||
                     (!strcmp(name, "env") && !strcmp(json_written(value).bytes, "{}"));
        if (value && !added) EXTEND(arguments, name, SHARED(value));
    }
    return arguments;
}

static struct json_object *hosted_arguments(struct json_object *item) {
    struct json_object *arguments = readable_copy(item);
    if (!arguments) return NULL;
    json_object_object_del(arguments, "type");
    json_object_object_del(arguments, "status");
    for (size_t i = 0; i < RESULT_MEMBERS; i++) json_object_object_del(arguments, result_members[i]);
    return arguments;
}

/* A call of a tool that OpenAI defines. One with no call_id was hosted, and holds its own result. */
static bool read_typed_call(struct transcript *transcript, const struct json_field *item, struct span tool) {
    const struct builtin_tool *builtin = builtin_tool_of_item(json_member(item->value, "type"));
    struct json_object *name = json_span(tool),
                       *arguments = builtin ? builtin_arguments(builtin, item->value) : hosted_arguments(item->value);
    transcript_call(transcript, call_id_of(item), name, arguments, item);
    json_object_put(name);
    json_object_put(arguments);
    return builtin || json_member(item->value, "call_id") || read_result(transcript, item);
}

static bool ends_with(struct span text, const char *end) {
    return text.length > strlen(end) && !strcmp(text.bytes + text.length - strlen(end), end);
}

static bool read_item(struct transcript *transcript, const struct json_field *item) {
    static const struct {
        const char *type;
        bool (*read)(struct transcript *, const struct json_field *);
    } readers[] = {
        {"message", read_message},
        {"agent_message", read_agent_message},
        {"reasoning", read_reasoning},
        {"function_call", read_call},
        {"custom_tool_call", read_call},
        {"function_call_output", read_output},
        {"custom_tool_call_output", read_output},
        {"tool_search_output", read_search_output},
        {"additional_tools", read_additional_tools},
        {"configuration_update", read_update},
        {"compaction", read_compaction},
        {"compaction_trigger", refuse_trigger},
        {"item_reference", refuse_reference},
    };
    struct json_field type = field_member(item, "type");
    if (!field_require(item, json_type_object, transcript->fault) ||
        !field_allow(&type, json_type_string, transcript->fault))
        return false;
    if (!type.value)
        return json_member(item->value, "id") && !json_member(item->value, "role") ? refuse_reference(transcript, item)
                                                                                   : read_message(transcript, item);
    for (size_t i = 0; i < sizeof readers / sizeof *readers; i++)
        if (json_says(type.value, readers[i].type)) return readers[i].read(transcript, item);
    struct span name = json_text(type.value);
    if (ends_with(name, "_output")) return read_result(transcript, item);
    if (ends_with(name, "_call"))
        return read_typed_call(transcript, item, span_slice(name, 0, name.length - strlen("_call")));
    if (json_says(type.value, "program")) return read_typed_call(transcript, item, name);
    return transcript_json(transcript, ROLE_SYSTEM, item);
}

bool read_items(struct transcript *transcript, const struct json_field *body) {
    struct json_field input = field_member(body, "input");
    size_t count = json_count(input.value);
    order_name(transcript->order, "messages", "input");
    if (json_object_is_type(input.value, json_type_string)) return read_content(transcript, ROLE_USER, &input);
    if (!count) return refuse_invalid(&input, transcript->fault, "must be a string, or an array of at least one item");
    for (size_t i = 0; i < count; i++) {
        struct json_field item = field_item(&input, i);
        transcript->in_last = i + 1 == count;
        if (!read_item(transcript, &item)) return false;
    }
    return true;
}
