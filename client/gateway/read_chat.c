/* Reads the bodies of /v1/chat/completions, /v1/completions and /infill, which are close to what chat_prepare takes. */
#include "client/gateway/field.h"
#include "client/gateway/order.h"

enum { MAX_CHOICES = 128, MAX_REPLIES = 1024, MAX_TOP_LOGPROBS = 64, MAX_RESPONSE_FIELDS = 64 };

/* OpenAI's own. Those of other servers are in extensions.c. */
static const struct unsupported unsupported[] = {
    {"functions", "use tools", 0},
    {"function_call", "use tool_choice", 0},
    {"audio", "the model reads and writes only text", 0},
    {"moderation", "moderate in the client", 0},
    {0},
};

/* For a plain prompt, and not for a chat. */
static const struct unsupported not_in_chat[] = {
    {"suffix", "use /v1/completions", 0},
    {"echo", "use /v1/completions", 0},
    {"response_fields", "choose among the members in the client", 0},
    {0},
};

static bool read_shared(struct order *order, const struct json_field *body, struct fault *fault) {
    struct json_field options = field_member(body, "stream_options"), best_of = field_member(body, "best_of");
    int best = 1;
    if (!field_refuse_members(body, unsupported, fault) ||
        !field_whole(body, "n_cmpl", 1, MAX_CHOICES, &order->choices, fault) ||
        !field_whole(body, "n", 1, MAX_CHOICES, &order->choices, fault) ||
        !field_whole(body, "best_of", 1, MAX_CHOICES, &best, fault) ||
        !field_allow(&options, json_type_object, fault) ||
        !field_flag(&options, "include_usage", &order->stream_usage, fault))
        return false;
    if (best > order->choices)
        return refuse_unsupported(&best_of, fault, "is not supported; use n with logprobs, and choose in the client");
    order_carry_sampling(order);
    order_carry(order, "max_tokens", "n_predict"); /* llama.cpp's name */
    order_carry(order, "max_tokens", "max_tokens");
    order_carry(order, "max_completion_tokens", "max_completion_tokens");
    order_carry(order, "response_format", "response_format");
    return true;
}

static bool check_text_only(const struct json_field *body, struct fault *fault) {
    struct json_field modalities = field_member(body, "modalities");
    struct json_field verbosity = field_member(body, "verbosity");
    if (verbosity.value && !json_says(verbosity.value, "medium"))
        return refuse_unsupported(&verbosity, fault, "is not supported; ask for that length in a system message");
    for (size_t i = 0; i < json_count(modalities.value); i++) {
        struct json_field each = field_item(&modalities, i);
        if (!json_says(each.value, "text"))
            return refuse_unsupported(&each, fault, "is %.40s, and the model writes only text; remove it",
                                      json_written(each.value).bytes);
    }
    return true;
}

bool read_chat(struct order *order, struct fault *fault) {
    static const char *const members[] = {
        "messages",         "tools",     "tool_choice",  "parallel_tool_calls",   "chat_template_kwargs",
        "reasoning_effort", "logprobs",  "top_logprobs", "add_generation_prompt", "continue_final_message",
        "documents",        "truncation"};
    const struct json_field body = {.value = order->body};
    if (!field_refuse_members(&body, not_in_chat, fault) || !read_chat_tools(order, fault)) return false;
    for (size_t i = 0; i < sizeof members / sizeof *members; i++) order_carry(order, members[i], members[i]);
    if (!read_shared(order, &body, fault) || !check_text_only(&body, fault) ||
        !field_flag(&body, "logprobs", &order->logprobs, fault) ||
        !field_whole(&body, "top_logprobs", 0, MAX_TOP_LOGPROBS, &order->top_logprobs, fault))
        return false;
    order->logprobs = order->logprobs || order->top_logprobs;
    return true;
}

static bool is_prompt(struct json_object *value) {
    return json_object_is_type(value, json_type_string) || json_object_is_type(value, json_type_array);
}

static bool read_prompts(struct order *order, const struct json_field *prompt, struct fault *fault) {
    if (!is_prompt(prompt->value))
        return refuse_invalid(prompt, fault, "must be a text, an array of token ids, or an array of either");
    bool several = json_count(prompt->value) && is_prompt(json_object_array_get_idx(prompt->value, 0));
    order->prompts = several ? SHARED(prompt->value) : LIST_OF(SHARED(prompt->value));
    size_t count = json_count(order->prompts);
    if (!count) return refuse_memory(fault);
    if (count * (size_t)order->choices > MAX_REPLIES)
        return refuse_invalid(prompt, fault,
                              "has %zu prompts with %d replies each, and the most in all is %d; send fewer", count,
                              order->choices, MAX_REPLIES);
    for (size_t i = 0; several && i < count; i++) {
        struct json_field each = field_item(prompt, i);
        if (!is_prompt(each.value)) return refuse_invalid(&each, fault, "must be a text or an array of token ids");
    }
    return true;
}

bool read_completions(struct order *order, struct fault *fault) {
    const struct json_field body = {.value = order->body}, prompt = field_member(&body, "prompt");
    /* A null asks for no limit. */
    if (json_object_object_get_ex(order->body, "max_tokens", NULL)) EXTEND(order->request, "max_tokens", WHOLE(-1));
    if (!read_shared(order, &body, fault) || !read_prompts(order, &prompt, fault) ||
        !field_flag(&body, "echo", &order->echo, fault))
        return false;

    /* Clients send an empty suffix when they mean none. */
    if (!json_says(json_member(order->body, "suffix"), "") ||
        !json_object_is_type(json_member(order->body, "suffix"), json_type_string))
        order_carry(order, "suffix", "suffix");
    order_carry(order, "input_extra", "input_extra");

    struct json_object *logprobs = json_member(order->body, "logprobs");
    if (json_object_is_type(logprobs, json_type_boolean))
        order->logprobs = json_object_get_boolean(logprobs);
    else if (field_whole(&body, "logprobs", 0, MAX_TOP_LOGPROBS, &order->top_logprobs, fault))
        order->logprobs = logprobs != NULL;
    else
        return false;
    if (order->logprobs) EXTEND(order->request, "logprobs", TRUTH(true), "top_logprobs", WHOLE(order->top_logprobs));
    order_name(order, "top_logprobs", "logprobs");

    struct json_object *limit = json_member(order->request, "max_tokens");
    order->echo_only = order->echo && json_object_is_type(limit, json_type_int) && !json_object_get_int64(limit);
    return true;
}

/* llama-server's `prompt` is the start of the line that is being typed, so it follows the prefix. */
bool read_infill(struct order *order, struct fault *fault) {
    const struct json_field body = {.value = order->body}, typed = field_member(&body, "prompt"),
                            fields = field_member(&body, "response_fields");
    struct json_object *prefix, *suffix;
    if (!read_shared(order, &body, fault) || !field_string(&body, "input_prefix", &prefix, fault) ||
        !field_string(&body, "input_suffix", &suffix, fault) || !field_allow(&typed, json_type_string, fault) ||
        !field_allow(&fields, json_type_array, fault))
        return false;
    if (json_count(fields.value) > MAX_RESPONSE_FIELDS)
        return refuse_invalid(&fields, fault, "has %zu names, and the most is %d", json_count(fields.value),
                              MAX_RESPONSE_FIELDS);
    struct array text = {0};
    if (array_append(&text, json_text(prefix).bytes, json_text(prefix).length, 1, &fault->error) &&
        array_append(&text, json_text(typed.value).bytes, json_text(typed.value).length, 1, &fault->error))
        order->prompts = LIST_OF(json_span(span_of_array(&text)));
    array_free(&text);
    order_name(order, "prompt", "input_prefix");
    order_carry(order, "suffix", "input_suffix");
    order_carry(order, "input_extra", "input_extra");
    return order->prompts || refuse_memory(fault);
}
