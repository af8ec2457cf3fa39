/* A request's prompt: its messages through the template, or its plain text, and then as tokens. */
#include <inttypes.h>
#include <stdio.h>

#include "client/text/chat/history.h"

enum { ALWAYS_TOKENIZED_BYTES = 1 << 20 };

struct rendering {
    struct chat_turn *turn;
    struct json_object *variables;
    struct json_object *schema; /* of the reply, with its description, or NULL */
    struct json_object *shown;  /* the messages of the last prompt that was made */
    char end[24];               /* a word that no text holds, which marks the end of a message to be continued, or "" */
    bool thinking_off;
    struct chat_failure *failure;
};

/* Templates have a switch under one of two names. MiniMax-M3's has a mode, in which the model may also decide. */
static void set_thinking(struct rendering *rendering, bool on, struct json_object *extra) {
    EXTEND(rendering->variables, "enable_thinking", TRUTH(on), "thinking", TRUTH(on));
    bool adaptive = json_object_get_boolean(json_member(extra, "adaptive_thinking"));
    if (template_names(rendering->turn->template, "adaptive"))
        EXTEND(rendering->variables, "thinking_mode",
               json_string(!on        ? "disabled"
                           : adaptive ? "adaptive"
                                      : "enabled"));
    rendering->thinking_off = !on;
}

/* `extra` is chat_template_kwargs, whose switch counts under any of its names. */
static bool set_effort(struct rendering *rendering, struct json_object *extra) {
    struct json_object *effort, *on = json_member(extra, "enable_thinking"),
                                *mode = json_member(extra, "thinking_mode");
    if (!member_get(rendering->turn->request, "", "reasoning_effort", json_type_string, &effort, rendering->failure))
        return false;
    if (!on) on = json_member(extra, "thinking");
    if (effort) set_thinking(rendering, !json_says(effort, "none"), extra);
    if (json_object_is_type(on, json_type_boolean)) set_thinking(rendering, json_object_get_boolean(on), extra);
    if (mode) set_thinking(rendering, !json_says(mode, "disabled") && !json_says(mode, "chat"), extra);
    const char *level = effort ? json_text(effort).bytes : rendering->thinking_off ? "none" : NULL;
    if (level)
        EXTEND(rendering->variables, "reasoning_effort",
               json_string(template_effort(rendering->turn->template, level)));
    return true;
}

static bool set_variables(struct rendering *rendering) {
    struct json_object *request = rendering->turn->request, *variables = rendering->variables, *extra, *documents;
    struct chat_failure *failure = rendering->failure;
    bool continues = false;
    if (!member_flag(request, "", "continue_final_message", &continues, failure)) return false;
    bool adds = !continues;
    if (!member_flag(request, "", "add_generation_prompt", &adds, failure) ||
        !member_get(request, "", "documents", json_type_array, &documents, failure) ||
        !member_get(request, "", "chat_template_kwargs", json_type_object, &extra, failure) ||
        !set_effort(rendering, extra))
        return false;
    if (adds && continues)
        return refuse(failure, "continue_final_message",
                      "choose one of continue_final_message and add_generation_prompt");
    if (continues)
        snprintf(rendering->end, sizeof rendering->end, "%010" PRIu32 "%010" PRIu32, arc4random(), arc4random());
    json_object_object_add(variables, "add_generation_prompt", json_object_new_boolean(adds));
    json_object_object_add(variables, "documents", json_object_get(documents));
    if (!extra) return true;
    json_object_object_foreach(extra, key, value) {
        if (!strcmp(key, "messages") || !strcmp(key, "tools"))
            return refuse(failure, "chat_template_kwargs",
                          "chat_template_kwargs may not have %s; put that in the request itself", key);
        json_object_object_add(variables, key, json_object_get(value));
    }
    return true;
}

static bool find_schema(struct rendering *rendering) {
    const struct chat_turn *turn = rendering->turn;
    if (!turn->schema) return true;
    struct json_object *format = json_member(json_member(turn->request, "response_format"), "json_schema");
    struct json_object *description = json_member(format, "description");
    if (!(rendering->schema = json_shallow_copy(turn->schema))) return lack_memory(rendering->failure);
    json_object_object_foreach(turn->schema, key, value) {
        if (!value) EXTEND(rendering->schema, key, NOTHING);
    }
    if (description)
        EXTEND(rendering->schema, json_member(turn->schema, "description") ? "$comment" : "description",
               SHARED(description));
    if (turn->template->traits.schema) EXTEND(rendering->variables, "response_format", SHARED(rendering->schema));
    return true;
}

static bool render_with(struct rendering *rendering, struct json_object *messages, struct template_traits traits,
                        struct chat_failure *failure) {
    struct chat_turn *turn = rendering->turn;
    bool served = turn->input != CHAT_TEMPLATE;
    const struct adaptation adaptation = {turn->template->dialect, traits,
                                          turn->tools && !traits.tools ? turn->tool_list : NULL,
                                          traits.schema ? NULL : rendering->schema, *rendering->end};
    struct chat_history history = {.messages = (served ? history_adapt : history_as_given)(messages, &adaptation)};
    if (*rendering->end)
        history_extend(&history, last_item(history.messages), "content", "", json_string(rendering->end));
    history_set(&history, rendering->variables, "messages", history.messages);
    EXTEND(rendering->variables, "tools", served && !traits.tools ? NULL : SHARED(turn->tool_list));
    if (served && traits.tools && !traits.bare_tools && turn->tool_list)
        history_set(&history, rendering->variables, "tools", tools_complete(turn->tool_list));
    if (history.failed) return lack_memory(failure);
    struct error error;
    enum jinja_result result = (served ? jinja_render_leniently : jinja_render)(
        turn->template->compiled, rendering->variables, &turn->prompt, &error);
    return !result || refuse(failure, "messages", "the chat template %s: %s",
                             result == JINJA_RAISED ? "refuses these messages" : "failed", error.message);
}

/* A client sends its history and tools again with every turn, so a failure would last. If the template fails on
 * something that the probes did not find, it gets the history as plain text, and then the tools too. */
static bool render(struct rendering *rendering, struct json_object *messages) {
    const struct chat_turn *turn = rendering->turn;
    const struct template_traits *traits = &turn->template->traits;
    if (render_with(rendering, messages, *traits, rendering->failure)) return true;
    if (turn->input == CHAT_TEMPLATE || rendering->failure->result != KMOE_INVALID_ARGUMENT) return false;
    struct template_traits plain = {.tools = traits->tools, .schema = traits->schema, .system = traits->system};
    struct chat_failure ignored;
    if (render_with(rendering, messages, plain, &ignored)) return true;
    plain.tools = false;
    return traits->tools && turn->tools && render_with(rendering, messages, plain, &ignored);
}

static bool cut_at_end(const struct rendering *rendering) {
    struct jinja_output *prompt = &rendering->turn->prompt;
    if (!*rendering->end) return true;
    char *found = memmem(prompt->text, prompt->length, rendering->end, strlen(rendering->end));
    if (!found)
        return refuse(rendering->failure, "continue_final_message",
                      "the chat template leaves out the message that is to be continued");
    *found = '\0';
    prompt->length = (size_t)(found - prompt->text);
    return true;
}

static bool ends_with_mark(const struct jinja_output *prompt, const char *mark) {
    size_t end = span_trim_end((struct span){prompt->text, prompt->length}).length, length = mark ? strlen(mark) : 0;
    return length && end >= length && !memcmp(prompt->text + end - length, mark, length) &&
           !memchr(prompt->trusted + end - length, 0, length);
}

static enum opening find_opening(const struct rendering *rendering) {
    const struct chat_turn *turn = rendering->turn;
    if (ends_with_mark(&turn->prompt, turn->template->dialect->marks[MARK_THINK_OPEN])) return OPENING_REASONING;
    if (ends_with_mark(&turn->prompt, turn->template->dialect->marks[MARK_THINK_CLOSE])) return OPENING_ANSWER;
    return *rendering->end ? OPENING_CONTINUED : OPENING_FRESH;
}

static bool append_own(struct jinja_output *prompt, const char *text) {
    size_t more = strlen(text);
    char *bytes = realloc(prompt->text, prompt->length + more + 1);
    if (bytes) prompt->text = bytes;
    uint8_t *trusted = realloc(prompt->trusted, prompt->length + more + 1);
    if (trusted) prompt->trusted = trusted;
    if (!bytes || !trusted) return false;
    memcpy(bytes + prompt->length, text, more + 1);
    memset(trusted + prompt->length, 1, more);
    prompt->length += more;
    return true;
}

/* A template with no switch, as GLM-5.3's, MiniMax-M2's and R1's, gets reasoning that is empty and closed. */
static bool close_reasoning(const struct rendering *rendering) {
    struct chat_turn *turn = rendering->turn;
    struct jinja_output *prompt = &turn->prompt;
    const char *const *marks = turn->template->dialect->marks;
    if (!rendering->thinking_off ||
        !json_object_get_boolean(json_member(rendering->variables, "add_generation_prompt")))
        return true;
    enum opening opening = find_opening(rendering);
    bool opens = opening == OPENING_FRESH && turn->template->traits.empty_thought;
    if (!opens && opening != OPENING_REASONING) return true;
    bool lined = !opens && prompt->text[prompt->length - 1] == '\n';
    return (append_own(prompt, opens   ? dialect_empty_thought(turn->template->dialect)
                               : lined ? "\n"
                                       : "") &&
            append_own(prompt, marks[MARK_THINK_CLOSE]) && append_own(prompt, lined ? "\n\n" : "")) ||
           lack_memory(rendering->failure);
}

bool prompt_check_size(const struct chat_turn *turn, size_t bytes, const char *parameter,
                       struct chat_failure *failure) {
    size_t min = bytes / (turn->model->tokenizer->pieces.longest + 1);
    return bytes <= ALWAYS_TOKENIZED_BYTES || !turn->context || min <= turn->context ||
           fail_with(failure, KMOE_CONTEXT_EXCEEDED, parameter,
                     "the prompt has %zu bytes, which is more than %zu tokens, and the context length is %" PRIu32
                     "; shorten it",
                     bytes, min, turn->context);
}

static void drop_text(struct chat_turn *turn) {
    if (turn->prompt.text) memory_give(2 * turn->prompt.length);
    jinja_output_free(&turn->prompt);
}

static bool make_prompt(void *context, struct json_object *messages) {
    struct rendering *rendering = context;
    struct chat_turn *turn = rendering->turn;
    struct chat_failure *failure = rendering->failure;
    drop_text(turn);
    turn->ids.count = 0;
    json_object_put(rendering->shown);
    rendering->shown = json_object_get(messages);
    if (!render(rendering, messages) || !cut_at_end(rendering)) return false;
    if (turn->input == CHAT_TEMPLATE) return true;
    if (!close_reasoning(rendering) || !prompt_check_size(turn, turn->prompt.length, "messages", failure)) return false;
    turn->opening = find_opening(rendering);
    if (chat_model_tokenize(turn->model, &turn->salt, &turn->prompt, &turn->ids, &failure->error)) return true;
    return failure_set(failure, KMOE_INVALID_ARGUMENT, "messages"), false;
}

/* With the request's tools and variables, and no effect on its turn. */
static bool tokenize_other(void *context, struct json_object *messages, struct array *ids) {
    const struct rendering *own = context;
    struct chat_failure ignored;
    struct chat_turn turn = *own->turn;
    turn.prompt = (struct jinja_output){0};
    struct rendering other = {.turn = &turn, .variables = own->variables, .schema = own->schema, .failure = &ignored};
    bool ok =
        render(&other, messages) && chat_model_tokenize(turn.model, &turn.salt, &turn.prompt, ids, &ignored.error);
    drop_text(&turn);
    return ok;
}

static bool serve_history(struct rendering *rendering, struct chat_history *history) {
    struct chat_turn *turn = rendering->turn;
    struct chat_failure *failure = rendering->failure;
    struct json_object *truncation;
    if (!member_get(turn->request, "", "truncation", json_type_string, &truncation, failure)) return false;
    bool truncates = json_says(truncation, "auto");
    if (truncation && !truncates && !json_says(truncation, "disabled"))
        return refuse(failure, "truncation", "truncation is \"%.40s\", and must be auto or disabled",
                      json_text(truncation).bytes);
    history_pair(history);
    if (history->failed) return lack_memory(failure);
    return find_schema(rendering) &&
           (truncates && turn->context ? history_truncate(turn, history->messages, make_prompt, rendering, failure)
                                       : make_prompt(rendering, history->messages));
}

bool prompt_from_messages(struct chat_turn *turn, struct chat_failure *failure) {
    if (!turn->template->compiled) return fail_with(failure, KMOE_UNSUPPORTED, "", "%s", turn->template->error.message);
    struct rendering rendering = {.turn = turn, .variables = chat_model_variables(turn->model), .failure = failure};
    struct chat_history history = {0};
    bool ok = (rendering.variables || lack_memory(failure)) && set_variables(&rendering) &&
              messages_read(turn, *rendering.end, &history, failure) &&
              (turn->input == CHAT_TEMPLATE ? make_prompt(&rendering, history.messages)
                                            : serve_history(&rendering, &history));
    if (ok && turn->input == CHAT_MESSAGES && turn->wants_branch_points)
        history_find_branch_points(turn, rendering.shown, tokenize_other, &rendering);
    json_object_put(rendering.shown);
    json_object_put(history.messages);
    json_object_put(rendering.schema);
    json_object_put(rendering.variables);
    return ok;
}

static bool read_ids(struct chat_turn *turn, struct json_object *list, struct array *text,
                     struct chat_failure *failure) {
    struct kmoe_decoder *decoder = kmoe_decoder_open(turn->model->tokenizer, KMOE_TEXT_PREFIX | KMOE_TEXT_CONTROL);
    bool ok = decoder || lack_memory(failure);
    for (size_t i = 0; ok && i <= json_count(list); i++) {
        struct json_object *item = json_object_array_get_idx(list, i);
        int32_t id = json_object_get_int(item);
        bool last = i == json_count(list);
        if (!last && (!json_object_is_type(item, json_type_int) || id < 0 || id == INT32_MAX)) {
            ok = refuse(failure, "prompt", "prompt[%zu] must be a token's id", i);
            break;
        }
        struct span piece;
        piece.bytes = last ? kmoe_decode_end(decoder, &piece.length) : kmoe_decode(decoder, id, &piece.length);
        ok = (text_append(text, piece, &failure->error) &&
              array_append(&turn->ids, &id, !last, sizeof id, &failure->error)) ||
             lack_memory(failure);
    }
    kmoe_decoder_close(decoder);
    return ok;
}

bool prompt_from_plain(struct chat_turn *turn, struct chat_failure *failure) {
    struct json_object *prompt = json_object_object_get(turn->request, "prompt");
    struct array text = {0};
    bool ok;
    turn->opening = OPENING_CONTINUED;
    if (json_member(turn->request, "suffix") || json_member(turn->request, "input_extra"))
        return prompt_from_infill(turn, failure);
    if (json_object_is_type(prompt, json_type_array)) {
        ok = read_ids(turn, prompt, &text, failure);
    } else if (!json_object_is_type(prompt, json_type_string)) {
        ok = refuse(failure, "prompt", "prompt must be a string, or a list of token ids");
    } else if ((ok = prompt_check_size(turn, json_text(prompt).length, "prompt", failure))) {
        ok = text_append(&text, json_text(prompt), &failure->error) &&
             chat_model_tokenize_plain(turn->model, json_text(prompt), &turn->ids, &failure->error);
        if (!ok) failure_set(failure, KMOE_INVALID_ARGUMENT, "prompt");
    }
    turn->prompt = (struct jinja_output){text.items, NULL, text.count};
    return ok;
}
