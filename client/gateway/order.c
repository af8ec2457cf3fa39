/* What the readers of all APIs share: parsing the body, and naming its members in errors. */
#include "client/gateway/order.h"

#include <stdio.h>

#include "client/gateway/field.h"

bool order_read(struct order *order, enum api api, bool counting, struct span body, struct fault *fault) {
    static bool (*const readers[])(struct order *, struct fault *) = {[API_CHAT] = read_chat,
                                                                      [API_COMPLETIONS] = read_completions,
                                                                      [API_RESPONSES] = read_responses,
                                                                      [API_MESSAGES] = read_messages,
                                                                      [API_INFILL] = read_infill};
    *order = (struct order){
        .request = json_object_new_object(), .names = json_object_new_object(), .choices = 1, .counting = counting};
    if (!order->request || !order->names) return refuse_memory(fault);
    struct chat_failure failure = {0};
    order->body = chat_parse(body, &failure);
    if (!order->body) {
        order_explain(order, &failure, fault);
        return false;
    }
    const struct json_field whole = {.value = order->body}, salt = field_member(&whole, "cache_salt");
    order->cache_salt = json_text(salt.value);
    return field_flag(&whole, "stream", &order->stream, fault) && field_allow(&salt, json_type_string, fault) &&
           readers[api](order, fault) && read_extensions(order, api, fault);
}

void order_free(struct order *order) {
    json_object_put(order->body);
    json_object_put(order->request);
    json_object_put(order->prompts);
    json_object_put(order->names);
    json_object_put(order->custom_names);
    json_object_put(order->tool_origins);
    *order = (struct order){0};
}

void order_name(struct order *order, const char *ours, const char *theirs) {
    EXTEND(order->names, ours, json_string(theirs));
}

void order_carry(struct order *order, const char *ours, const char *theirs) {
    struct json_object *value = json_member(order->body, theirs);
    if (!value) return;
    EXTEND(order->request, ours, SHARED(value));
    order_name(order, ours, theirs);
}

void order_carry_sampling(struct order *order) {
    static const char *const members[] = {
        "temperature",        "top_p",      "top_k",      "min_p", "presence_penalty", "frequency_penalty", "seed",
        "repetition_penalty", "logit_bias", "ignore_eos", "stop"};
    order_carry(order, "repetition_penalty", "repeat_penalty"); /* llama.cpp's name */
    for (size_t i = 0; i < sizeof members / sizeof *members; i++) order_carry(order, members[i], members[i]);
}

/* Shortens `path` to its longest start that has a name of the caller's, and returns that name, or else NULL. */
static const char *find_name(const struct order *order, char *path) {
    for (size_t length = strlen(path); length; length--) {
        if (path[length] && !strchr(".[", path[length])) continue;
        path[length] = 0;
        if (json_member(order->names, path)) return json_object_get_string(json_member(order->names, path));
    }
    return NULL;
}

void order_explain(const struct order *order, const struct chat_failure *failure, struct fault *fault) {
    const char *message = failure->error.message;
    fault_from_result(fault, failure->result, message);
    char ours[sizeof failure->parameter];
    snprintf(ours, sizeof ours, "%s", failure->parameter);
    const char *theirs = find_name(order, ours);
    snprintf(fault->parameter, sizeof fault->parameter, "%s%s", theirs ? theirs : "",
             failure->parameter + (theirs ? strlen(ours) : 0));
    const char *mention = theirs ? strstr(message, ours) : NULL;
    if (mention)
        error_set(&fault->error, "%.*s%s%s", (int)(mention - message), message, theirs, mention + strlen(ours));
}
