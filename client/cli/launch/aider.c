/* Aider's settings for a gateway. */
#include <errno.h>
#include <fcntl.h>

#include "client/cli/launch/agent.h"

/* Takes over `content`. Aider inherits the descriptor, whose lock keeps other sessions off the file. */
static bool pass_file(struct agent_start *start, const char *name, struct json_object *content, struct error *error) {
    struct path path;
    int file = state_open_unused(path_of("aider-%s", name).text, ".json", &path, error);
    bool ok = file >= 0 && ((dprintf(file, "%s\n", json_written(content).bytes) > 0 && !fcntl(file, F_SETFD, 0)) ||
                            fail(error, "cannot write %s: %s", path.text, strerror(errno)));
    json_object_put(content);
    if (ok) agent_add_argument(start, path_of("--model-%s-file=%s", name, path.text).text);
    return ok;
}

static bool configure(const struct agent_gateway *gateway, struct agent_start *start, struct error *error) {
    struct path model = path_of("openai/%s", gateway->model);
    for (const char *const *flag = (const char *const[]){"model", "weak-model", "editor-model", NULL}; *flag; flag++)
        agent_add_argument(start, path_of("--%s=%s", *flag, model.text).text);
    agent_add_argument(start, path_of("--timeout=%d", AGENT_TIMEOUT_SECONDS).text);
    if (!variable("OPENAI_API_KEY")) EXTEND(start->variables, "OPENAI_API_KEY", json_string("none")); /* or it warns */

    /* The user's .env and .aider.conf.yml win over the environment. These parameters win over both, for every model. */
    struct json_object *parameters = OBJECT("api_base", json_string(path_of("%s/v1", gateway->url).text), "api_key",
                                            json_string(gateway->key), "max_tokens", WHOLE(gateway->output_tokens));
    if (!pass_file(start, "settings",
                   LIST_OF(OBJECT("name", json_string("aider/extra_params"), "extra_params", parameters)), error))
        return false;
    struct json_object *limits =
        OBJECT("max_input_tokens", WHOLE(gateway->context_tokens - gateway->output_tokens), "max_output_tokens",
               WHOLE(gateway->output_tokens), "litellm_provider", json_string("openai"), "mode", json_string("chat"));
    return pass_file(start, "metadata", OBJECT(model.text, limits), error);
}

const struct agent aider_agent = {
    .program = "aider",
    .title = "Aider",
    .install_command = "pipx install aider-chat",
    .min_context_tokens = 8192,
    .configure = configure,
};
