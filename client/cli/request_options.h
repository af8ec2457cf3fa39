/* The options for sampling and thinking that kmoe chat, run and serve share, as members of a chat request. */
#pragma once

#include "client/text/json/build.h"
#include "proto/support/option.h"

/* Each is NULL unless it was given. */
struct request_options {
    char *think, *thinking_budget, *chat_template_kwargs;
    char *temperature, *top_p, *top_k, *min_p, *repetition_penalty, *presence_penalty, *frequency_penalty;
    char *seed, *max_tokens, *json_schema;
};

#define REQUEST_OPTION(name, member, value, text)                                                                      \
    { name, OPTION_TEXT, offsetof(struct request_options, member), value, .help = (text) }

/* The rows, but for --seed and --json-schema, of a `struct request_options` at the start of a command's options. */
#define REQUEST_OPTIONS                                                                                                \
    REQUEST_OPTION("think", think, "LEVEL", "Reasoning: off, on, low, medium or high (default: the model's)"),         \
        REQUEST_OPTION("thinking-budget", thinking_budget, "N",                                                        \
                       "Close the reasoning after N tokens, and go on to the answer (default: -1, no limit)"),         \
        REQUEST_OPTION("temperature", temperature, "T", "0 is greedy (default, as for the next four: the model's)"),   \
        REQUEST_OPTION("top-p", top_p, "P", "Keep the fewest tokens whose probabilities reach P"),                     \
        REQUEST_OPTION("top-k", top_k, "N", "Keep the N likeliest tokens; 0 keeps all"),                               \
        REQUEST_OPTION("min-p", min_p, "P", "Keep the tokens at least P times as likely as the likeliest"),            \
        REQUEST_OPTION("repetition-penalty", repetition_penalty, "R", "Above 1, earlier tokens become less likely"),   \
        REQUEST_OPTION("presence-penalty", presence_penalty, "X",                                                      \
                       "Subtract X from the logit of each token that the reply has (default: 0)"),                     \
        REQUEST_OPTION("frequency-penalty", frequency_penalty, "X",                                                    \
                       "Subtract X for each time that the reply has the token (default: 0)"),                          \
        REQUEST_OPTION("max-tokens", max_tokens, "N", "Maximum new tokens (default: until the context is full)"),      \
        REQUEST_OPTION("chat-template-kwargs", chat_template_kwargs, "JSON",                                           \
                       "Variables for the chat template, as a JSON object")

/* Gives `request` a member for each option that was given. */
bool request_options_read(const struct request_options *options, struct json_object *request, struct error *error);

/* `name` is that of an option, or of its member. "default" unsets it. */
bool request_option_set(struct json_object *request, const char *name, const char *value, struct error *error);
