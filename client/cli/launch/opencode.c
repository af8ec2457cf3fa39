/* OpenCode's settings for a gateway, in version 1's form, which version 2 also reads. */
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/launch/agent.h"

#define CONFIG_VARIABLE "OPENCODE_CONFIG_CONTENT"

/* From "1.18.15" or "opencode v2.2.0"; 0 if it does not say. */
static long major_version(void) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return 0;
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
    pid_t child;
    bool started = !posix_spawnp(&child, "opencode", &files, NULL, (char *[]){"opencode", "--version", NULL}, environ);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    if (started) waitpid(child, NULL, 0);
    char text[256] = "";
    ssize_t length = read(ends[0], text, sizeof text - 1);
    close(ends[0]);
    return length > 0 ? strtol(text + strcspn(text, "0123456789"), NULL, 10) : 0;
}

/* Version 2 runs sessions in a shared background service, which does not see this environment, unless it is told not
 * to. Only the commands that hold a session take the flag. */
static void ask_for_own_server(struct agent_start *start) {
    for (int i = 0; i < start->user_count; i++)
        if (!strcmp(start->user_arguments[i], "--standalone")) return;
    const char *first = start->user_count ? start->user_arguments[0] : "-";
    bool command = !strcmp(first, "run") || !strcmp(first, "mini");
    if ((!command && *first != '-' && access(first, F_OK)) || major_version() < 2) return;
    if (command) agent_add_argument(start, first), start->user_arguments++, start->user_count--;
    agent_add_argument(start, "--standalone");
}

/* The object of this name, which is added if there is none. */
static struct json_object *section(struct json_object *parent, const char *name) {
    if (!json_object_is_type(json_member(parent, name), json_type_object))
        EXTEND(parent, name, json_object_new_object());
    return json_member(parent, name);
}

static struct json_object *provider_json(const struct agent_gateway *gateway) {
    struct json_object *options =
        OBJECT("baseURL", json_string(path_of("%s/v1", gateway->url).text), "apiKey", json_string(gateway->key));
    for (const char *const *name = (const char *const[]){"timeout", "headerTimeout", "chunkTimeout", NULL}; *name;
         name++)
        EXTEND(options, *name, WHOLE(AGENT_TIMEOUT_MILLISECONDS));
    struct json_object *model =
        OBJECT("limit", OBJECT("context", WHOLE(gateway->context_tokens), "output", WHOLE(gateway->output_tokens)),
               "tool_call", TRUTH(true), "interleaved", OBJECT("field", json_string("reasoning_content")));
    return OBJECT("npm", json_string("@ai-sdk/openai-compatible"), "name", json_string("kmoe"), "options", options,
                  "models", OBJECT(gateway->model, model));
}

static bool configure(const struct agent_gateway *gateway, struct agent_start *start, struct error *error) {
    static const char *const roles[] = {"build", "plan", "general", "explore", "title", "summary", "compaction", NULL};
    /* The user's own may restrict what the agent does, so it is kept. It may have comments, which json-c allows. */
    struct json_object *config = json_tokener_parse(variable(CONFIG_VARIABLE) ? variable(CONFIG_VARIABLE) : "{}");
    if (!json_object_is_type(config, json_type_object))
        return json_object_put(config), fail(error, "$" CONFIG_VARIABLE " is not a JSON object; mend it or unset it");
    struct path model = path_of(AGENT_PROVIDER "/%s", gateway->model);
    EXTEND(section(config, "provider"), AGENT_PROVIDER, provider_json(gateway));
    EXTEND(config, "enabled_providers", LIST_OF(json_string(AGENT_PROVIDER)), "model", json_string(model.text),
           "small_model", json_string(model.text), "share", json_string("disabled"));
    for (const char *const *role = roles; *role; role++)
        EXTEND(section(section(config, "agent"), *role), "model", json_string(model.text));
    EXTEND(start->variables, CONFIG_VARIABLE, json_span(json_written(config)));
    json_object_put(config);
    ask_for_own_server(start);
    return true;
}

const struct agent opencode_agent = {
    .program = "opencode",
    .title = "OpenCode",
    .install_command = "npm install -g opencode-ai",
    .min_context_tokens = 32768,
    .configure = configure,
};
