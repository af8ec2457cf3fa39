/* The coding agents that kmoe launch knows, and what their settings share. */
#pragma once

#include "client/cli/launch/gateway.h"
#include "client/cli/places.h"
#include "client/text/json/build.h"

/* A long prompt on a CPU takes many minutes, and the gateway itself notices a daemon that has died. */
enum { AGENT_TIMEOUT_SECONDS = 24 * 3600, AGENT_TIMEOUT_MILLISECONDS = 1000 * AGENT_TIMEOUT_SECONDS };

/* The name of the provider that is added to an agent's settings. It is not "kmoe", so that it is not merged with one
 * that the user has written by hand. */
#define AGENT_PROVIDER "kmoe-launch"

/* An agent's command line and environment. */
struct agent_start {
    struct json_object *arguments; /* a list of strings, from the program's name on */
    struct json_object *variables; /* an object of strings and numbers; null removes a variable */
    char *const *user_arguments;   /* those that have yet to be put after `arguments` */
    int user_count;
};

struct agent {
    const char *program, *title, *install_command;
    int min_context_tokens; /* for its own prompt, its reserve for a reply and a summary, and some work */
    /* Other users can read a command line, so the key must stay out of it. */
    bool (*configure)(const struct agent_gateway *gateway, struct agent_start *start, struct error *error);
};

extern const struct agent claude_agent, codex_agent, opencode_agent, aider_agent;

static inline void agent_add_argument(struct agent_start *start, const char *argument) {
    json_push(start->arguments, json_object_new_string(argument));
}
