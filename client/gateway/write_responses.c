/* Writes the replies of OpenAI's /v1/responses, whole or as events. */
#include "client/gateway/builtin_tools.h"
#include "client/gateway/custom_tool.h"
#include "client/gateway/generation.h"
#include "client/gateway/read_items.h"
#include "proto/support/clock.h"

/* Codex gives up on a stream that brings no event for five minutes, and a comment is none. */
enum { MAX_PAUSE_SECONDS = 15 };

static const struct {
    const char *id_prefix, *delta_event, *done_event;
} kinds[] = {
    [BLOCK_REASONING] = {"rs_", "response.reasoning_text.delta", "response.reasoning_text.done"},
    [BLOCK_TEXT] = {"msg_", "response.output_text.delta", "response.output_text.done"},
    [BLOCK_CALL] = {"fc_", "response.function_call_arguments.delta", "response.function_call_arguments.done"},
};

/* `members` becomes the event. */
static void send_event(struct generation *generation, const char *type, struct json_object *members) {
    EXTEND(members, "type", json_string(type), "sequence_number", WHOLE(generation->sequence++));
    generation->last_event = clock_seconds();
    if (generation->order.stream)
        exchange_send_event(generation->exchange, type, members);
    else
        json_object_put(members);
}

static struct json_object *item_id(const struct generation *generation, size_t index) {
    return generation_id(generation, kinds[block_at(generation, index)->kind].id_prefix, (int)index);
}

static struct json_object *list_or_empty(struct json_object *list) {
    return list ? SHARED(list) : EMPTY_LIST;
}

static struct json_object *part_json(const struct reply_block *block) {
    struct json_object *text = json_span(span_of_array(&block->text));
    if (block->kind == BLOCK_REASONING) return OBJECT("type", json_string("reasoning_text"), "text", text);
    return OBJECT("type", json_string("output_text"), "text", text, "annotations", EMPTY_LIST, "logprobs",
                  list_or_empty(block->logprobs));
}

/* The type of a call's item, and its tool's own name and namespace. NULL for a tool that the request lacks. */
static struct json_object *origin_of(const struct generation *generation, const struct reply_block *call) {
    return json_member(generation->order.tool_origins, json_text(call->name).bytes);
}

/* A custom or built-in tool's item is made from whole arguments, so it goes out when the call ends. One that was cut
 * short never does, since a client would run it. */
static bool is_held(const struct generation *generation, size_t index) {
    const struct reply_block *block = block_at(generation, index);
    struct json_object *origin = block->kind == BLOCK_CALL ? origin_of(generation, block) : NULL;
    return origin && !json_says(json_member(origin, "type"), "function_call");
}

static struct json_object *with_name(const struct generation *generation, const struct reply_block *call,
                                     struct json_object *object) {
    struct json_object *origin = origin_of(generation, call), *space = json_member(origin, "namespace");
    EXTEND(object, "name", SHARED(origin ? json_member(origin, "name") : call->name));
    return space ? EXTEND(object, "namespace", SHARED(space)) : object;
}

static struct json_object *held_item_json(const struct generation *generation, const struct reply_block *call,
                                          struct json_object *item) {
    struct json_object *type = json_member(origin_of(generation, call), "type"), *arguments;
    const struct builtin_tool *builtin = builtin_tool_of_item(type);
    EXTEND(item, "type", SHARED(type), "call_id", SHARED(call->call_id));
    if (!builtin)
        return EXTEND(with_name(generation, call, item), "input", custom_tool_input(span_of_array(&call->text)));
    arguments = chat_parse(span_of_array(&call->text), &(struct chat_failure){0});
    if (!arguments) arguments = json_object_new_object();
    if (json_says(type, "local_shell_call"))
        EXTEND(arguments, "type", json_string("exec"), "env", json_object_new_object());
    if (json_says(type, "apply_patch_call") && !json_member(arguments, "diff") &&
        !json_says(json_member(arguments, "type"), "delete_file"))
        EXTEND(arguments, "diff", json_string(""));
    if (json_says(type, "tool_search_call")) EXTEND(item, "execution", json_string("client"));
    return EXTEND(item, builtin->member, arguments);
}

static struct json_object *item_json(const struct generation *generation, size_t index, const char *status) {
    const struct reply_block *block = block_at(generation, index);
    struct json_object *item = OBJECT("id", item_id(generation, index), "status", json_string(status));
    if (is_held(generation, index)) return held_item_json(generation, block, item);
    if (block->kind == BLOCK_CALL)
        return EXTEND(with_name(generation, block, item), "type", json_string("function_call"), "call_id",
                      SHARED(block->call_id), "arguments", json_span(span_of_array(&block->text)));
    EXTEND(item, "content", strcmp(status, "in_progress") != 0 ? LIST_OF(part_json(block)) : EMPTY_LIST);
    if (block->kind == BLOCK_REASONING && block->text.count &&
        response_includes(&generation->order, "reasoning.encrypted_content"))
        EXTEND(item, "encrypted_content", reasoning_wrap(span_of_array(&block->text)));
    if (block->kind == BLOCK_REASONING) return EXTEND(item, "type", json_string("reasoning"), "summary", EMPTY_LIST);
    return EXTEND(item, "type", json_string("message"), "role", json_string("assistant"));
}

/* The members of an event within an item. */
static struct json_object *within(const struct generation *generation, size_t index) {
    struct json_object *members = OBJECT("item_id", item_id(generation, index), "output_index", WHOLE(index));
    return block_at(generation, index)->kind == BLOCK_CALL ? members : EXTEND(members, "content_index", WHOLE(0));
}

static void send_item(struct generation *generation, const char *type, size_t index, struct json_object *item) {
    send_event(generation, type, OBJECT("output_index", WHOLE(index), "item", item));
}

static void send_held_item(struct generation *generation, size_t index) {
    struct json_object *first = item_json(generation, index, "in_progress"),
                       *input = SHARED(json_member(first, "input"));
    send_item(generation, "response.output_item.added", index, input ? EXTEND(first, "input", json_string("")) : first);
    if (input) {
        send_event(generation, "response.custom_tool_call_input.delta",
                   EXTEND(within(generation, index), "delta", SHARED(input)));
        send_event(generation, "response.custom_tool_call_input.done",
                   EXTEND(within(generation, index), "input", input));
    }
    send_item(generation, "response.output_item.done", index, item_json(generation, index, "completed"));
}

static void start_item(struct generation *generation, size_t index) {
    const struct reply_block *block = block_at(generation, index);
    if (is_held(generation, index)) return;
    send_item(generation, "response.output_item.added", index, item_json(generation, index, "in_progress"));
    if (block->kind != BLOCK_CALL)
        send_event(generation, "response.content_part.added",
                   EXTEND(within(generation, index), "part", part_json(block)));
}

/* Only text has log-probabilities here, so those of reasoning and of calls are dropped. */
static void grow_item(struct generation *generation, size_t index, struct span text) {
    struct reply_block *block = block_at(generation, index);
    struct json_object *members = EXTEND(within(generation, index), "delta", json_span(text));
    if (block->kind == BLOCK_TEXT) {
        EXTEND(members, "logprobs", list_or_empty(generation->reply->logprobs));
        if (!block->logprobs) block->logprobs = EMPTY_LIST;
        for (size_t i = 0; i < json_count(generation->reply->logprobs); i++)
            json_push(block->logprobs, SHARED(json_object_array_get_idx(generation->reply->logprobs, i)));
    }
    json_object_put(generation->reply->logprobs);
    generation->reply->logprobs = NULL;
    if (is_held(generation, index))
        json_object_put(members);
    else
        send_event(generation, kinds[block->kind].delta_event, members);
}

static void end_item(struct generation *generation, size_t index, const char *status) {
    const struct reply_block *block = block_at(generation, index);
    struct json_object *members = EXTEND(within(generation, index), block->kind == BLOCK_CALL ? "arguments" : "text",
                                         json_span(span_of_array(&block->text)));
    if (block->kind == BLOCK_CALL) with_name(generation, block, members);
    if (block->kind == BLOCK_TEXT) EXTEND(members, "logprobs", list_or_empty(block->logprobs));
    send_event(generation, kinds[block->kind].done_event, members);
    if (block->kind != BLOCK_CALL)
        send_event(generation, "response.content_part.done",
                   EXTEND(within(generation, index), "part", part_json(block)));
    send_item(generation, "response.output_item.done", index, item_json(generation, index, status));
}

static void complete_item(struct generation *generation, size_t index) {
    if (is_held(generation, index))
        send_held_item(generation, index);
    else
        end_item(generation, index, "completed");
}

static void cut_item(struct generation *generation, size_t index) {
    if (!is_held(generation, index)) end_item(generation, index, "incomplete");
}

static const struct block_hooks hooks = {start_item, grow_item, complete_item},
                                hooks_when_cut = {start_item, grow_item, cut_item};

static struct json_object *usage_json(const struct token_usage *tally) {
    return OBJECT("input_tokens", WHOLE(tally->prompt_tokens), "input_tokens_details",
                  OBJECT("cached_tokens", WHOLE(tally->cached_tokens), "cache_write_tokens", WHOLE(0)), "output_tokens",
                  WHOLE(tally->completion_tokens), "output_tokens_details",
                  OBJECT("reasoning_tokens", WHOLE(tally->reasoning_tokens)), "total_tokens",
                  WHOLE(tally->prompt_tokens + tally->completion_tokens));
}

/* A response repeats its request's settings. */
static struct json_object *settings_json(const struct order *order) {
    static const char *const members[] = {"instructions", "max_output_tokens",   "metadata", "reasoning",
                                          "temperature",  "parallel_tool_calls", "text",     "tool_choice",
                                          "tools",        "top_logprobs",        "top_p",    "truncation"};
    struct json_object *settings =
        OBJECT("parallel_tool_calls", TRUTH(true), "tool_choice", json_string("auto"), "tools", EMPTY_LIST, "text",
               OBJECT("format", OBJECT("type", json_string("text"))), "store", TRUTH(false), "truncation",
               json_string("disabled"), "previous_response_id", NOTHING);
    for (size_t i = 0; i < sizeof members / sizeof *members; i++)
        if (json_member(order->body, members[i]) || !json_member(settings, members[i]))
            EXTEND(settings, members[i], SHARED(json_member(order->body, members[i])));
    return settings;
}

static struct json_object *response_json(const struct generation *generation, const char *status) {
    struct json_object *output = EMPTY_LIST;
    for (size_t i = 0; i < generation->blocks.count; i++) {
        bool done = i + 1 < generation->blocks.count || !strcmp(status, "completed");
        if (done || !is_held(generation, i))
            json_push(output, item_json(generation, i, done ? "completed" : "incomplete"));
    }
    return EXTEND(settings_json(&generation->order), "id", generation_id(generation, "resp_", -1), "object",
                  json_string("response"), "created_at", WHOLE(generation->created), "status", json_string(status),
                  "model", SHARED(generation->model), "output", output, "error", NOTHING, "incomplete_details", NOTHING,
                  "usage", NOTHING);
}

static void send_progress(struct generation *generation, const char *type) {
    send_event(generation, type, OBJECT("response", response_json(generation, "in_progress")));
}

static void open_response(struct generation *generation) {
    send_progress(generation, "response.created");
    send_progress(generation, "response.in_progress");
}

static void take(struct generation *generation, const struct chat_event *event) {
    if (event->kind == CHAT_LOGPROB) {
        if (!generation->reply->logprobs) generation->reply->logprobs = EMPTY_LIST;
        json_push(generation->reply->logprobs, token_logprobs_json(generation, event));
    }
    blocks_take(generation, event, &hooks);
}

/* A conversation that has been compacted has no reply in it, and one that has just been asked to ends in one. */
static bool codex_can_compact(const struct order *order) {
    struct json_object *messages = json_member(order->request, "messages"), *metadata;
    bool has_reply = false, ends_in_reply = false;
    for (size_t i = 0; i < json_count(messages); i++) {
        struct json_object *role = json_member(json_object_array_get_idx(messages, i), "role");
        if (!json_says(role, "system")) ends_in_reply = json_says(role, "assistant");
        has_reply = has_reply || ends_in_reply;
    }
    struct span text = json_text(json_member(json_member(order->body, "client_metadata"), "x-codex-turn-metadata"));
    if (!order->stream || !has_reply || ends_in_reply || !json_read(text, &metadata, NULL)) return false;
    bool turn = json_says(json_member(metadata, "request_kind"), "turn");
    json_object_put(metadata);
    return turn;
}

bool responses_ask_to_compact(struct generation *generation) {
    if (!generation->overflow_tokens || !codex_can_compact(&generation->order)) return false;
    generation->exchange->fault = (struct fault){0};
    open_response(generation);
    blocks_take(generation,
                &(struct chat_event){.kind = CHAT_CONTENT,
                                     .text = span_of("[The context is full, so the conversation must be compacted.]")},
                &hooks);
    blocks_end(generation, &hooks);
    struct json_object *usage = usage_json(&(struct token_usage){.prompt_tokens = generation->overflow_tokens});
    send_event(
        generation, "response.completed",
        OBJECT("response", EXTEND(response_json(generation, "completed"), "usage", usage, "end_turn", TRUTH(false))));
    return true;
}

static void close_response(struct generation *generation, const struct chat_reply *reply) {
    bool cut = reply->finish == CHAT_FINISH_LENGTH;
    blocks_end(generation, cut ? &hooks_when_cut : &hooks);
    struct json_object *response = EXTEND(response_json(generation, cut ? "incomplete" : "completed"), "usage",
                                          usage_json(&generation->exchange->tally));
    if (cut)
        EXTEND(response, "incomplete_details", OBJECT("reason", json_string("max_output_tokens")));
    else
        EXTEND(response, "completed_at", WHOLE(time(NULL)));
    if (generation->order.stream)
        send_event(generation, cut ? "response.incomplete" : "response.completed", OBJECT("response", response));
    else
        exchange_answer(generation->exchange, 200, response);
}

static void keep_alive(struct generation *generation) {
    if (clock_seconds() - generation->last_event < MAX_PAUSE_SECONDS)
        generation_send_comment(generation);
    else if (generation->blocks.count && !is_held(generation, generation->blocks.count - 1))
        grow_item(generation, generation->blocks.count - 1, span_of(""));
    else
        send_progress(generation, "response.in_progress");
}

/* The openai package raises on the first event's member "error", and Codex reads the second event. */
static void fail_stream(struct generation *generation) {
    const struct fault *fault = &generation->exchange->fault;
    send_event(generation, "error",
               EXTEND(fault_json(fault, FORM_OPENAI), "code", json_string(fault->code), "message",
                      json_string(fault->error.message), "param", NOTHING));
    bool too_long = !strcmp(fault->code, "context_length_exceeded");
    struct json_object *error = OBJECT("code", json_string(too_long ? fault->code : "server_error"), "message",
                                       json_string(fault->error.message));
    send_event(generation, "response.failed",
               OBJECT("response", EXTEND(response_json(generation, "failed"), "error", error)));
}

const struct reply_writer responses_writer = {open_response, take, close_response, NULL, keep_alive, fail_stream};
