/* A request's prompt: its messages through the template, or its plain text, and then as tokens. */
#include <inttypes.h>
#include <stdio.h>

#include "client/text/chat/turn.h"

enum { ALWAYS_TOKENIZED_BYTES = 1 << 20 };

/* A word that no text holds, which marks a place in a message so that it can be found in the prompt. */
struct beacon {
    char text[24]; /* "" if it is not in use */
};

struct rendering {
    struct chat_turn *turn;
    struct json_object *variables;
    struct beacon tools, end;
    struct chat_failure *failure;
};

static struct beacon new_beacon(void) {
    struct beacon beacon;
    snprintf(beacon.text, sizeof beacon.text, "%010" PRIu32 "%010" PRIu32, arc4random(), arc4random());
    return beacon;
}

/* Templates have a level, or a switch under one of two names. */
static bool set_effort(struct rendering *rendering) {
    struct json_object *effort, *variables = rendering->variables;
    if (!field_get(rendering->turn->request, "", "reasoning_effort", json_type_string, &effort, rendering->failure))
        return false;
    if (!effort) return true;
    bool off = span_is(json_text(effort), "none"), least = off || span_is(json_text(effort), "minimal");
    json_object_object_add(variables, "reasoning_effort",
                           least ? json_object_new_string("low") : json_object_get(effort));
    json_object_object_add(variables, "enable_thinking", json_object_new_boolean(!off));
    json_object_object_add(variables, "thinking", json_object_new_boolean(!off));
    return true;
}

static bool set_variables(struct rendering *rendering) {
    struct json_object *request = rendering->turn->request, *variables = rendering->variables, *extra, *documents;
    struct chat_failure *failure = rendering->failure;
    bool continues = false;
    if (!field_flag(request, "", "continue_final_message", &continues, failure)) return false;
    bool adds = !continues;
    if (!field_flag(request, "", "add_generation_prompt", &adds, failure) || !set_effort(rendering) ||
        !field_get(request, "", "documents", json_type_array, &documents, failure) ||
        !field_get(request, "", "chat_template_kwargs", json_type_object, &extra, failure))
        return false;
    if (adds && continues)
        return refuse(failure, "continue_final_message",
                      "choose one of continue_final_message and add_generation_prompt");
    if (continues) rendering->end = new_beacon();
    json_object_object_add(variables, "add_generation_prompt", json_object_new_boolean(adds));
    json_object_object_add(variables, "documents", json_object_get(documents));
    json_object_object_add(variables, "tools", json_object_get(rendering->turn->tool_list));
    if (!extra) return true;
    json_object_object_foreach(extra, key, value) {
        if (!strcmp(key, "messages") || !strcmp(key, "tools"))
            return refuse(failure, "chat_template_kwargs",
                          "chat_template_kwargs may not have %s; put that in the request itself", key);
        json_object_object_add(variables, key, json_object_get(value));
    }
    return true;
}

static bool place_tools_beacon(struct rendering *rendering, struct json_object *messages) {
    struct json_object *first = json_object_array_get_idx(messages, 0);
    if (!span_is(json_text(json_object_object_get(first, "role")), "system")) {
        for (size_t i = json_count(messages); i > 0; i--)
            json_object_array_put_idx(messages, i, json_object_get(json_object_array_get_idx(messages, i - 1)));
        if (!(first = json_object_new_object())) return lack_memory(rendering->failure);
        json_object_array_put_idx(messages, 0, first);
        json_object_object_add(first, "role", jinja_trusted_string("system"));
    }
    rendering->tools = new_beacon();
    return message_extend(first, "\n\n", span_of(rendering->tools.text), rendering->failure);
}

static bool set_messages(struct rendering *rendering, bool parses) {
    const struct chat_turn *turn = rendering->turn;
    struct json_object *messages = messages_for_template(turn, parses, rendering->failure);
    if (!messages) return false;
    json_object_object_add(rendering->variables, "messages", messages);
    struct json_object *last = json_object_array_get_idx(messages, json_count(messages) - 1);
    bool describes = turn->tools && !turn->template->shows_tools && turn->input != CHAT_TEMPLATE;
    return (!describes || place_tools_beacon(rendering, messages)) &&
           (!*rendering->end.text || message_extend(last, "", span_of(rendering->end.text), rendering->failure));
}

/* Some templates join a call's arguments to a string, and so need them as the client sent them. */
static bool render(struct rendering *rendering) {
    struct chat_turn *turn = rendering->turn;
    const struct jinja_template *template = turn->template->compiled;
    struct error error;
    if (!set_messages(rendering, true)) return false;
    struct jinja_output output;
    enum jinja_result result = jinja_render(template, rendering->variables, &output, &error);
    bool has_calls = false;
    struct json_object *messages = json_object_object_get(turn->request, "messages");
    for (size_t i = 0; i < json_count(messages); i++)
        has_calls |= json_count(json_object_object_get(json_object_array_get_idx(messages, i), "tool_calls")) > 0;
    if (result == JINJA_FAILED && has_calls && set_messages(rendering, false) &&
        !jinja_render(template, rendering->variables, &output, &(struct error){""}))
        result = JINJA_OK;
    if (result)
        return refuse(rendering->failure, "messages", "the chat template %s: %s",
                      result == JINJA_RAISED ? "refuses these messages" : "failed", error.message);
    turn->prompt = output;
    return true;
}

/* A prompt in the making. */
struct draft {
    struct array text, trusted;
    struct error *error;
};

/* With `flags`, each byte has its own trust. */
static bool draft_add(struct draft *draft, struct span text, const uint8_t *flags, bool trusted) {
    if (!text_append(&draft->text, text, draft->error) || !array_reserve(&draft->trusted, text.length, 1, draft->error))
        return false;
    uint8_t *end = (uint8_t *)draft->trusted.items + draft->trusted.count;
    for (size_t i = 0; i < text.length; i++) end[i] = flags ? flags[i] : trusted;
    draft->trusted.count += text.length;
    return true;
}

/* The example has control tokens, so it cannot pass through the template inside a message. */
static bool describe_tools(struct chat_turn *turn, size_t start, size_t end, struct error *error) {
    const struct jinja_output old = turn->prompt;
    struct draft draft = {.error = error};
    bool ok = draft_add(&draft, (struct span){old.text, start}, old.trusted, false) &&
              draft_add(&draft, span_of("You have these tools:"), NULL, true);
    for (size_t i = 0; ok && i < json_count(turn->tool_list); i++) {
        struct json_object *function =
            json_object_object_get(json_object_array_get_idx(turn->tool_list, i), "function");
        const char *json = json_object_to_json_string_ext(function, JSON_C_TO_STRING_NOSLASHESCAPE);
        ok = json && draft_add(&draft, span_of("\n"), NULL, true) && draft_add(&draft, span_of(json), NULL, false);
    }
    ok = ok && draft_add(&draft, span_of("\n\nTo call one, write:\n"), NULL, true) &&
         draft_add(&draft, span_of(turn->template->dialect->example), NULL, true) &&
         draft_add(&draft, (struct span){old.text + end, old.length - end}, old.trusted + end, false);
    jinja_output_free(&turn->prompt);
    turn->prompt = (struct jinja_output){draft.text.items, draft.trusted.items, draft.text.count};
    return ok;
}

static bool follow_beacons(const struct rendering *rendering) {
    struct jinja_output *prompt = &rendering->turn->prompt;
    struct chat_failure *failure = rendering->failure;
    size_t length = strlen(rendering->tools.text);
    char *found = memmem(prompt->text, prompt->length, rendering->tools.text, length);
    if (!found)
        return refuse(failure, "tools",
                      "the chat template shows neither tools nor a system message to describe them in");
    size_t start = (size_t)(found - prompt->text);
    if (length && !describe_tools(rendering->turn, start, start + length, &failure->error)) return lack_memory(failure);
    if (!*rendering->end.text) return true;
    if (!(found = memmem(prompt->text, prompt->length, rendering->end.text, strlen(rendering->end.text))))
        return refuse(failure, "continue_final_message",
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
    return *rendering->end.text ? OPENING_CONTINUED : OPENING_FRESH;
}

/* Tokenizing a text that cannot fit would only keep other requests waiting. */
static bool check_size(const struct chat_turn *turn, size_t bytes, const char *parameter,
                       struct chat_failure *failure) {
    size_t least = bytes / (turn->model->tokenizer->pieces.longest + 1);
    return bytes <= ALWAYS_TOKENIZED_BYTES || !turn->context || least <= turn->context ||
           fail_with(failure, KMOE_CONTEXT_EXCEEDED, parameter,
                     "the prompt has %zu bytes, which is more than %zu tokens, and the context holds %" PRIu32
                     "; shorten it",
                     bytes, least, turn->context);
}

bool prompt_from_messages(struct chat_turn *turn, struct chat_failure *failure) {
    if (!turn->template->compiled) return fail_with(failure, KMOE_UNSUPPORTED, "", "%s", turn->template->error.message);
    struct rendering rendering = {.turn = turn, .variables = chat_model_variables(turn->model), .failure = failure};
    bool ok = (rendering.variables || lack_memory(failure)) && set_variables(&rendering) && render(&rendering) &&
              follow_beacons(&rendering);
    json_object_put(rendering.variables);
    if (!ok || turn->input == CHAT_TEMPLATE) return ok;
    turn->opening = find_opening(&rendering);
    if (!check_size(turn, turn->prompt.length, "messages", failure)) return false;
    if (chat_model_tokenize(turn->model, &turn->prompt, &turn->ids, &failure->error)) return true;
    return failure_set(failure, KMOE_INVALID_ARGUMENT, "messages"), false;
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
    if (json_object_is_type(prompt, json_type_array)) {
        ok = read_ids(turn, prompt, &text, failure);
    } else if (!json_object_is_type(prompt, json_type_string)) {
        ok = refuse(failure, "prompt", "prompt must be a string, or a list of token ids");
    } else if ((ok = check_size(turn, json_text(prompt).length, "prompt", failure))) {
        ok = text_append(&text, json_text(prompt), &failure->error) &&
             chat_model_tokenize_plain(turn->model, json_text(prompt), &turn->ids, &failure->error);
        if (!ok) failure_set(failure, KMOE_INVALID_ARGUMENT, "prompt");
    }
    turn->prompt = (struct jinja_output){text.items, NULL, text.count};
    return ok;
}
