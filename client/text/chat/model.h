/* What chat needs of a model that does not change from request to request. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "client/text/chat/chat.h"
#include "client/text/chat/dialect.h"
#include "client/text/chat/token_cache.h"
#include "client/text/chat/traits.h"
#include "client/text/jinja/jinja.h"
#include "client/text/tokenizer.h"

enum { MAX_TURN_ENDS = 8 };

struct chat_template {
    const char *source;              /* borrowed; "" if there is none */
    struct jinja_template *compiled; /* or NULL, and then `error` says why */
    struct error error;
    struct template_traits traits;
    const struct dialect *dialect;
    struct controls controls;
};

struct chat_model {
    atomic_int users;
    char hash[64];
    struct kmoe_tokenizer *tokenizer;
    struct chat_template usual, for_tools;
    struct token_cache cache;

    /* The control tokens, and the other added tokens that a template writes, such as <think>. */
    struct added_set markers;
    /* Tokens that end a turn, which a model's files do not always list among the EOS ids. */
    int32_t turn_ends[MAX_TURN_ENDS];
    int turn_end_count;

    pthread_mutex_t lock; /* guards making `vocabulary`, for which only requests that need it wait */
    struct grammar_vocabulary *vocabulary;
};

/* The daemon's model, for chat_model_release, and its status, which lasts until the next call with the client. NULL
 * sets the failure. */
struct chat_model *chat_model_get(struct chat *chat, struct kmoe *client, const Kmoe__Status **status,
                                  struct chat_failure *failure);
void chat_model_release(struct chat_model *model);

/* Appends the text's tokens. A marker counts only where all its bytes are trusted. No BOS is added: that is up to the
 * template. */
bool chat_model_tokenize(struct chat_model *model, const struct cache_salt *salt, const struct jinja_output *text,
                         struct array *ids, struct error *error);

/* Likewise for a plain prompt, in which every marker counts, and which gets the model's BOS. */
bool chat_model_tokenize_plain(struct chat_model *model, struct span text, struct array *ids, struct error *error);

/* NULL sets the error. */
const struct grammar_vocabulary *chat_model_vocabulary(struct chat_model *model, struct error *error);

/* The variables that every rendering has. */
struct json_object *chat_model_variables(const struct chat_model *model);
