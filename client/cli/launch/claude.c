/* Claude Code's settings for a gateway. */
#include "client/cli/launch/agent.h"

/* Each would choose another provider, send the user's own credentials, or lift the context's limit. */
static const char *const removed[] = {
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_PROFILE",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN_FILE_DESCRIPTOR",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
    "CLAUDE_CODE_DISABLE_UNKNOWN_MODEL_WINDOW_ENFORCEMENT",
    NULL,
};
static const char *const models[] = {
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    NULL,
};
static const char *const timeouts[] = {
    "API_TIMEOUT_MS",
    "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS",
    "CLAUDE_STREAM_IDLE_TIMEOUT_MS",
    NULL,
};

static struct json_object *digits(int number) {
    return json_string(path_of("%d", number).text);
}

static bool configure(const struct agent_gateway *gateway, struct agent_start *start, struct error *error) {
    (void)error;
    struct json_object *variables = start->variables;
    for (const char *const *name = models; *name; name++) EXTEND(variables, *name, json_string(gateway->model));
    for (const char *const *name = timeouts; *name; name++)
        EXTEND(variables, *name, digits(AGENT_TIMEOUT_MILLISECONDS));
    EXTEND(variables, "ANTHROPIC_BASE_URL", json_string(gateway->url));
    EXTEND(variables, "CLAUDE_CODE_MAX_CONTEXT_TOKENS", digits(gateway->context_tokens));
    EXTEND(variables, "CLAUDE_CODE_MAX_OUTPUT_TOKENS", digits(gateway->output_tokens));
    EXTEND(variables, "API_FORCE_IDLE_TIMEOUT", digits(0), "CLAUDE_ENABLE_STREAM_WATCHDOG", digits(0));
    EXTEND(variables, "CLAUDE_CODE_ATTRIBUTION_HEADER", digits(0)); /* a first line that differs in each request */
    EXTEND(variables, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", digits(1));

    /* The "env" of the user's settings files wins over the environment, and --settings wins over those files. A
     * suggestion for the user's next prompt would cost a reply after each turn. The search tool runs at Anthropic. */
    struct json_object *settings =
        OBJECT("env", SHARED(variables), "apiKeyHelper", json_string(""), "promptSuggestionEnabled", TRUTH(false),
               "permissions", OBJECT("deny", LIST_OF(json_string("WebSearch"))));
    agent_add_argument(start, "--settings");
    agent_add_argument(start, json_written(settings).bytes);
    json_object_put(settings);

    /* With this, it takes no provider, address or credentials from any settings file. */
    EXTEND(variables, "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", digits(1));
    EXTEND(variables, "ANTHROPIC_AUTH_TOKEN", json_string(gateway->key));
    for (const char *const *name = removed; *name; name++) EXTEND(variables, *name, NOTHING);
    return true;
}

const struct agent claude_agent = {
    .program = "claude",
    .title = "Claude Code",
    .install_command = "npm install -g @anthropic-ai/claude-code",
    .min_context_tokens = 65536,
    .configure = configure,
};
