/* Codex's settings for a gateway. */
#include "client/cli/launch/agent.h"

static void set(struct agent_start *start, struct path setting) {
    agent_add_argument(start, "-c");
    agent_add_argument(start, setting.text);
}

static bool configure(const struct agent_gateway *gateway, struct agent_start *start, struct error *error) {
    (void)error;
    struct json_object *url = json_string(path_of("%s/v1", gateway->url).text); /* a JSON string is a TOML string */
    set(start, path_of("model_providers." AGENT_PROVIDER "={name=\"kmoe\",base_url=%s,wire_api=\"responses\","
                       "env_key=\"KMOE_API_KEY\",stream_idle_timeout_ms=%d}",
                       json_written(url).bytes, AGENT_TIMEOUT_MILLISECONDS));
    json_object_put(url);
    set(start, path_of("model_provider=\"" AGENT_PROVIDER "\""));
    set(start, path_of("model=\"%s\"", gateway->model));
    set(start, path_of("review_model=\"%s\"", gateway->model));
    set(start, path_of("model_context_window=%d", gateway->context_tokens));
    set(start, path_of("model_auto_compact_token_limit=%d", gateway->context_tokens - gateway->output_tokens));
    set(start, path_of("web_search=\"disabled\"")); /* it runs at OpenAI */
    EXTEND(start->variables, "KMOE_API_KEY", json_string(gateway->key));
    return true;
}

const struct agent codex_agent = {
    .program = "codex",
    .title = "Codex",
    .install_command = "npm install -g @openai/codex",
    .min_context_tokens = 32768,
    .configure = configure,
};
