/* Reads the body of OpenAI's /v1/responses. */
#include <limits.h>

#include "client/gateway/read_items.h"

enum { MAX_TOP_LOGPROBS = 64 };

static const struct unsupported unsupported[] = {
    {"previous_response_id", SEND_ALL, 0},
    {"conversation", SEND_ALL, 0},
    {"prompt", "nothing is stored here, so send instructions and input", 0},
    {"background", "use stream, and keep the connection open", 0},
    {"context_management", "set truncation to auto, or shorten the history in the client", 0},
    {"moderation", "moderate in the client", 0},
    {0},
};

static bool read_format(struct order *order, const struct json_field *body, struct fault *fault) {
    struct json_field text = field_member(body, "text"), format = field_member(&text, "format");
    if (!field_allow(&text, json_type_object, fault) || !field_allow(&format, json_type_object, fault)) return false;
    if (!format.value) return true;
    struct json_object *type = json_member(format.value, "type");
    EXTEND(order->request, "response_format",
           json_says(type, "json_schema") ? OBJECT("type", SHARED(type), "json_schema", SHARED(format.value))
                                          : SHARED(format.value));
    order_name(order, "response_format", format.path);
    order_name(order, "response_format.json_schema", format.path);
    return true;
}

bool read_response_settings(struct order *order, const struct json_field *holder, struct fault *fault) {
    static const struct unsupported in_reasoning[] = {{"experimental", "use effort", 0}, {0}};
    struct json_field reasoning = field_member(holder, "reasoning"), effort = field_member(&reasoning, "effort"),
                      mode = field_member(&reasoning, "mode");
    if (mode.value && !json_says(mode.value, "standard"))
        return refuse_unsupported(&mode, fault, "is %.40s, which is not supported; use effort",
                                  json_written(mode.value).bytes);
    if (effort.value) {
        EXTEND(order->request, "reasoning_effort", SHARED(effort.value));
        order_name(order, "reasoning_effort", effort.path);
    }
    return field_allow(&reasoning, json_type_object, fault) && field_refuse_members(&reasoning, in_reasoning, fault) &&
           read_format(order, holder, fault);
}

static bool read_instructions(struct transcript *transcript, const struct json_field *body) {
    struct json_field instructions = field_member(body, "instructions"), text = field_member(body, "text"),
                      verbosity = field_member(&text, "verbosity");
    const char *advice = json_says(verbosity.value, "low")    ? "Keep your answers short."
                         : json_says(verbosity.value, "high") ? "Give thorough, detailed answers."
                                                              : "";
    return field_allow(&instructions, json_type_string, transcript->fault) &&
           transcript_text(transcript, ROLE_SYSTEM, json_text(instructions.value), &instructions) &&
           transcript_text(transcript, ROLE_SYSTEM, span_of(advice), &verbosity);
}

static void read_reasoning_context(struct transcript *transcript, const struct json_field *body) {
    struct json_object *context = json_member(json_member(body->value, "reasoning"), "context");
    if (json_says(context, "all_turns")) transcript_keep_reasoning(transcript, INT_MAX);
    if (json_says(context, "current_turn")) transcript_keep_reasoning(transcript, 1);
}

bool response_includes(const struct order *order, const char *extra) {
    struct json_object *include = json_member(order->body, "include");
    for (size_t i = 0; i < json_count(include); i++)
        if (json_says(json_object_array_get_idx(include, i), extra)) return true;
    return false;
}

static bool read_logprobs(struct order *order, const struct json_field *body, struct fault *fault) {
    if (!field_whole(body, "top_logprobs", 0, MAX_TOP_LOGPROBS, &order->top_logprobs, fault)) return false;
    order->logprobs = order->top_logprobs > 0 || response_includes(order, "message.output_text.logprobs");
    if (order->logprobs) EXTEND(order->request, "logprobs", TRUTH(true), "top_logprobs", WHOLE(order->top_logprobs));
    return true;
}

bool read_responses(struct order *order, struct fault *fault) {
    static const struct unsupported in_background[] = {{"continuation_id", SEND_ALL, 0}, {0}};
    const struct json_field body = {.value = order->body}, background = field_member(&body, "background_options"),
                            caching = field_member(&body, "prompt_cache_options");
    bool prewarm = false;
    if (!(order->tool_origins = json_object_new_object())) return refuse_memory(fault);
    order_carry_sampling(order);
    order_carry(order, "max_tokens", "max_output_tokens");
    order_carry(order, "truncation", "truncation");
    struct transcript transcript;
    bool ok = transcript_open(&transcript, order, fault) && field_refuse_members(&body, unsupported, fault) &&
              field_refuse_members(&background, in_background, fault) &&
              field_flag(&caching, "prewarm", &prewarm, fault) && read_response_settings(order, &body, fault) &&
              read_response_tools(&transcript, &body, ROLE_NONE) && read_instructions(&transcript, &body) &&
              read_items(&transcript, &body) && read_response_tool_choice(&transcript, &body) &&
              read_logprobs(order, &body, fault);
    if (ok) {
        read_reasoning_context(&transcript, &body);
        catalog_finish(&transcript);
    }
    if (prewarm) EXTEND(order->request, "max_tokens", WHOLE(0));
    transcript_close(&transcript);
    return ok;
}
