/* Checks a request, and makes its prompt and its grammar. */
#include "client/text/chat/turn.h"

#include "client/lib/connection.h"
#include "client/text/grammar/grammar.h"

static bool prepare(struct chat_turn *turn, const Kmoe__Status *status, struct chat_failure *failure) {
    static const struct dialect unmarked = {.name = "plain"};
    static const struct chat_template plain = {.source = "", .dialect = &unmarked};
    turn->template = &plain;
    turn->vocabulary = status->model->vocabulary;
    turn->context = status->cache ? status->cache->context : 0;
    turn->wants_branch_points = status->cache && status->cache->wants_branch_points;
    turn->guided_drafts = status->kernels ? status->kernels->guided_drafts : 0;
    if (!(turn->model_name = strdup(status->model->name))) return lack_memory(failure);
    if (turn->input == CHAT_TEMPLATE) return tools_read(turn, failure) && prompt_from_messages(turn, failure);
    return settings_read(turn, status->model, failure) &&
           (turn->input == CHAT_PROMPT ? prompt_from_plain(turn, failure)
                                       : tools_read(turn, failure) && prompt_from_messages(turn, failure)) &&
           structured_output_build(turn, failure);
}

struct chat_turn *chat_prepare(struct chat *chat, struct kmoe *client, struct json_object *request,
                               enum chat_input input, struct chat_failure *failure) {
    struct chat_turn *turn = calloc(1, sizeof *turn);
    if (!turn) return (void)lack_memory(failure), NULL;
    const Kmoe__Status *status;
    turn->model = chat_model_get(chat, client, &status, failure);
    turn->request = json_shallow_copy(request);
    turn->input = input;
    memcpy(turn->salt.bytes, client->settings.salt, turn->salt.size = (uint8_t)client->settings.salt_size);
    if (turn->model && (turn->request ? prepare(turn, status, failure) : lack_memory(failure))) return turn;
    chat_turn_free(turn);
    return NULL;
}

void chat_turn_free(struct chat_turn *turn) {
    if (!turn) return;
    chat_job_free(&turn->job);
    if (turn->grammar) grammar_free(turn->grammar);
    jinja_output_free(&turn->prompt);
    array_free(&turn->ids);
    array_free(&turn->bias_ids);
    array_free(&turn->biases);
    array_free(&turn->end_ids);
    free(turn->model_name);
    json_object_put(turn->tools);
    json_object_put(turn->request);
    chat_model_release(turn->model);
    free(turn);
}

const char *chat_model_name(const struct chat_turn *turn) {
    return turn->model_name;
}

size_t chat_prompt_tokens(const struct chat_turn *turn) {
    return turn->ids.count;
}

struct span chat_prompt_text(const struct chat_turn *turn) {
    return (struct span){turn->prompt.text ? turn->prompt.text : "", turn->prompt.length};
}
