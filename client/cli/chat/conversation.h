/* A conversation in the terminal, for kmoe chat and kmoe run. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/request_options.h"
#include "client/text/chat/chat.h"
#include "client/text/json/build.h"

struct chat_options {
    struct request_options request;
    char *system, *template;
    bool no_history;
};

#define CHAT_OPTION(name, kind, member, value, text)                                                                   \
    { name, kind, offsetof(struct chat_options, member), value, .help = (text) }

/* The rows for a `struct chat_options` at the start of a command's options. */
#define CHAT_OPTIONS                                                                                                   \
    CHAT_OPTION("system", OPTION_TEXT, system, "TEXT", "A system message"), REQUEST_OPTIONS,                           \
        REQUEST_OPTION("seed", seed, "S",                                                                              \
                       "Repeats a reply on an idle daemon; GPUs need --hot-experts frozen (default: random)"),         \
        REQUEST_OPTION("json-schema", json_schema, "JSON", "Each reply is JSON that is valid under this schema"),      \
        CHAT_OPTION("chat-template", OPTION_PATH, template, "FILE", "A Jinja template in place of the model's"),       \
        CHAT_OPTION("no-history", OPTION_FLAG, no_history, NULL, "Keep nothing that is typed on the disk")

struct conversation {
    struct kmoe *client;
    struct chat *chat;
    struct json_object *settings; /* a request, but for its messages */
    struct json_object *messages;
    bool interactive;
    uint64_t model; /* the identity of the model that it is with, or 0 before that is known */
    bool named;     /* the user named that model, so no other may answer */
};

/* Checks the options, and needs no daemon. The caller closes it, even on failure. */
bool conversation_open(struct conversation *conversation, struct kmoe *client, const struct chat_options *options,
                       struct error *error);
void conversation_close(struct conversation *conversation);

/* An empty text removes it. */
void conversation_set_system(struct conversation *conversation, struct span text);
/* Drops the last message of the user's, and all after it. Gives that message's content, or NULL if there is none. */
struct json_object *conversation_undo(struct conversation *conversation);

/* reply.c. Adds the message, which it takes over, and prints and adds the reply. On failure it adds neither. */
bool conversation_say(struct conversation *conversation, struct json_object *content, struct error *error);

/* slash.c. Whether the line is one of the chat's own commands. `*leave` is set by the one that ends it. */
bool conversation_obey(struct conversation *conversation, struct span line, bool *leave);

/* chat.c. Answers `text`, or else what standard input brings. Returns an exit status. */
int conversation_hold(struct conversation *conversation, const struct invocation *call, const char *text);
