/* A request's messages on their way to a template: read, paired, truncated, and adapted to what the template shows. */
#pragma once

#include "client/text/chat/turn.h"
#include "client/text/json/build.h"

/* Each message is a copy, with a trusted role. Its content and reasoning_content are jinja_texts, so that adding to one
 * copies nothing. The calls in it are the request's own. */
struct chat_history {
    struct json_object *messages;
    bool failed; /* memory ran out, so something is missing. The functions below go on, and take NULL */
};

#define OWN(text) jinja_trusted_string(text)

/* history.c */

/* Notes whether `made` is NULL, counts its memory, and returns it. */
struct json_object *history_made(struct chat_history *history, struct json_object *made);
/* Both take over `value`. */
void history_set(struct chat_history *history, struct json_object *object, const char *key, struct json_object *value);
void history_push(struct chat_history *history, struct json_object *list, struct json_object *value);
/* These append a message to the history, and return it. */
struct json_object *history_add_empty(struct chat_history *history, const char *role);
struct json_object *history_add_copy(struct chat_history *history, struct json_object *message);
/* Adds `more`, which it takes over, to a text of the message. `separator` goes between, unless either is empty. */
void history_extend(struct chat_history *history, struct json_object *message, const char *key, const char *separator,
                    struct json_object *more);
/* Adds `text`, which it borrows, to the content as a paragraph between <tag> and </tag>. */
void history_quote(struct chat_history *history, struct json_object *message, const char *tag,
                   struct json_object *text);
/* Adds the texts and calls of `other` to those of `message`. */
void history_merge(struct chat_history *history, struct json_object *message, struct json_object *other);

/* NULL past the end. */
static inline struct json_object *item_at(struct json_object *list, size_t index) {
    return index < json_count(list) ? json_object_array_get_idx(list, index) : NULL;
}
static inline struct json_object *last_item(struct json_object *list) {
    return item_at(list, json_count(list) - 1);
}
static inline bool has_role(struct json_object *message, const char *role) {
    return json_says(json_member(message, "role"), role);
}
static inline struct json_object *content_of(struct json_object *message) {
    return json_member(message, "content");
}
static inline struct json_object *calls_of(struct json_object *message) {
    return json_member(message, "tool_calls");
}

/* messages.c. Checks the request's messages. The caller releases the history, even after a failure. */
bool messages_read(const struct chat_turn *turn, bool continues, struct chat_history *history,
                   struct chat_failure *failure);

/* pairing.c. Afterwards one system message at most comes first, and each call is followed by one result, in the calls'
 * order. Only the calls of the last message have none. */
void history_pair(struct chat_history *history);

/* adapt.c */
struct adaptation {
    const struct dialect *dialect;
    struct template_traits traits;
    struct json_object *tools, *schema; /* to be described in the messages, or NULL */
    bool continues;                     /* the reply goes on from the last message */
};

/* New messages, for the caller to release, in which a template with these traits shows all of a paired history. NULL
 * if memory is short. */
struct json_object *history_adapt(struct json_object *messages, const struct adaptation *adaptation);
/* Likewise, but only arguments and reasoning take the template's form. */
struct json_object *history_as_given(struct json_object *messages, const struct adaptation *adaptation);
/* Likewise a copy of the tools in which each has its type, a description and parameters. */
struct json_object *tools_complete(struct json_object *tools);

/* tools_as_text.c. Both add to the message's content. The calls' arguments are objects. */
void write_tool_calls_as_text(struct chat_history *history, struct json_object *message, struct json_object *calls,
                              const struct dialect *dialect);
void spell_tools(struct chat_history *history, struct json_object *message, struct json_object *tools,
                 const struct dialect *dialect);

/* truncation.c. `render` makes the turn's prompt and its tokens from some of a paired history's messages. Its last call
 * has those that are kept. */
typedef bool history_renderer(void *context, struct json_object *messages);
bool history_truncate(struct chat_turn *turn, struct json_object *messages, history_renderer *render, void *context,
                      struct chat_failure *failure);

/* branching.c. Sets the turn's branch points, for the paired history that its prompt shows. `tokenize` gives the tokens
 * of another history's prompt. */
typedef bool history_tokenizer(void *context, struct json_object *messages, struct array *ids);
void history_find_branch_points(struct chat_turn *turn, struct json_object *messages, history_tokenizer *tokenize,
                                void *context);
