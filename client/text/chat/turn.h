/* A checked request, which each part of chat fills in or reads. */
#pragma once

#include "client/lib/generate.h"
#include "client/text/chat/fields.h"
#include "client/text/chat/model.h"
#include "client/text/chat/parser.h"
#include "client/text/chat/text.h"

enum { MAX_STOP_STRINGS = 64, MAX_TOP_LOGPROBS = 64, CALL_ID_LETTERS = 24 };

#define CALL_ID_PREFIX "call_"

enum tool_choice { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED };

struct chat_turn {
    struct chat_model *model;
    const struct chat_template *template; /* one of the model's, or one with no marks for a plain prompt */
    struct json_object *request;          /* which the borrowed members below point into */
    enum chat_input input;
    char *model_name;
    struct cache_salt salt;
    uint32_t vocabulary, context, guided_drafts; /* 0 until the daemon knows them */
    bool wants_branch_points;

    /* settings.c */
    struct kmoe_generate_options options;
    struct array bias_ids, biases;
    struct array end_ids; /* all that end the reply, the model's EOS ids among them */
    struct span stops[MAX_STOP_STRINGS];
    int stop_count;
    bool prompt_only;        /* max_tokens is 0: the daemon's one token is dropped */
    int64_t thinking_budget; /* tokens; -1 for none */
    int64_t min_indent;      /* a line with fewer leading blanks ends the reply */
    int64_t max_decode_ms;   /* if positive: after that time, the next newline ends the reply */
    bool json_content;
    struct json_object *schema; /* of that JSON, or NULL for any object */

    /* tools.c */
    struct json_object *tool_list; /* as the template gets it, or NULL */
    struct json_object *tools;     /* the parameters of each that may be called, by name; NULL if none may. Owned */
    enum tool_choice tool_choice;
    bool one_call, strict_tools;

    /* prompt.c */
    struct jinja_output prompt;
    struct array ids;
    enum opening opening;
    struct prompt_branch_points branch_points;

    /* structured_output.c */
    struct grammar *grammar; /* NULL if the reply is free */

    /* batch.c */
    struct chat_job job; /* chat_run's */
};

bool settings_read(struct chat_turn *turn, const Kmoe__Model *model, struct chat_failure *failure);
bool tools_read(struct chat_turn *turn, struct chat_failure *failure);
bool prompt_from_messages(struct chat_turn *turn, struct chat_failure *failure);
bool prompt_from_plain(struct chat_turn *turn, struct chat_failure *failure);
bool prompt_from_infill(struct chat_turn *turn, struct chat_failure *failure);
bool is_infill_token(struct span name);
/* Refuses a text of megabytes that cannot fit, since tokenizing it would only keep other requests waiting. */
bool prompt_check_size(const struct chat_turn *turn, size_t bytes, const char *parameter, struct chat_failure *failure);
bool structured_output_build(struct chat_turn *turn, struct chat_failure *failure);
/* Checks a finished reply for what masks could not enforce. */
bool structured_output_check(const struct chat_turn *turn, const struct chat_reply *reply, struct error *error);
/* The member of the request that the grammar comes from. */
const char *structured_output_parameter(const struct chat_turn *turn);
