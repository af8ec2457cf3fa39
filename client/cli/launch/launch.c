/* kmoe launch: becomes a coding agent that is pointed at the gateway. */
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "client/cli/launch/agent.h"
#include "client/cli/terminal.h"
#include "proto/support/log.h"

#define AGENT_NAMES "claude|codex|opencode|aider"
static const struct agent *const agents[] = {&claude_agent, &codex_agent, &opencode_agent, &aider_agent, NULL};

struct launch_options {
    char *gateway;
    int port;
};

static const struct option_spec launch_table[] = {
    {"gateway", OPTION_TEXT, offsetof(struct launch_options, gateway), "URL",
     .help = "Use this gateway, with $KMOE_API_KEY, as for a model on another machine"},
    {"port", OPTION_INT, offsetof(struct launch_options, port), "N",
     .help = "Where to look for a gateway on this machine before starting a private one; 0 does not look",
     .fallback = "8080", .max = 65535},
    {0},
};

/* Asked before the wait for a model, which may be long. */
static bool is_installed(const char *program) {
    for (const char *folder = variable("PATH"); folder;) {
        int length = (int)strcspn(folder, ":");
        if (!access(path_of("%.*s%s%s", length, folder, length ? "/" : "", program).text, X_OK)) return true;
        folder = folder[length] ? folder + length + 1 : NULL;
    }
    return false;
}

/* Programs differ in which spelling they read first. The user's proxy stays in force for every other host. */
static bool bypass_proxy(const char *host, struct agent_start *start, struct error *error) {
    static const char *const names[] = {"no_proxy", "NO_PROXY"};
    for (int i = 0; i < 2; i++) {
        const char *hosts = variable(names[i]) ? variable(names[i]) : variable(names[!i]);
        char *joined;
        if (asprintf(&joined, "%s,%s", host, hosts ? hosts : "") < 0) return fail_memory(error);
        EXTEND(start->variables, names[i], json_string(!hosts ? host : strcmp(hosts, "*") ? joined : "*"));
        free(joined);
    }
    return true;
}

/* Returns only on failure. */
static void become(struct agent_start *start, struct error *error) {
    for (int i = 0; i < start->user_count; i++) agent_add_argument(start, start->user_arguments[i]);
    size_t count = json_count(start->arguments);
    const char **arguments = calloc(count + 1, sizeof *arguments);
    if (!arguments) return (void)fail_memory(error);
    for (size_t i = 0; i < count; i++) arguments[i] = json_text(json_object_array_get_idx(start->arguments, i)).bytes;
    json_object_object_foreach(start->variables, name, value) {
        if (value)
            setenv(name, json_object_get_string(value), true);
        else
            unsetenv(name);
    }
    signal(SIGXFSZ, SIG_DFL);
    const char *program = json_text(json_object_array_get_idx(start->arguments, 0)).bytes;
    execvp(program, (char *const *)arguments);
    error_set(error, "cannot run %s: %s; check that it starts by itself", program, strerror(errno));
    free(arguments);
}

static int run_launch(const struct invocation *call) {
    const struct launch_options *options = call->options;
    if (!call->operand_count) return usage_error(call, "launch needs an agent's name: " AGENT_NAMES);
    const struct agent *const *each = agents;
    while (*each && strcmp((*each)->program, call->operands[0]) != 0) each++;
    const struct agent *agent = *each;
    if (!agent)
        return usage_error(call, "unknown agent \"%s\"; give one of " AGENT_NAMES, excerpt(call->operands[0]).text);
    if (options->gateway && needs_private_gateway(call))
        return usage_error(call, "a salt or a deadline cannot go with --gateway; give it to that \"kmoe serve\"");
    if (!is_installed(agent->program))
        return !fail(call->error, "\"%s\" is not on the PATH; install %s, as with \"%s\"", agent->program, agent->title,
                     agent->install_command);
    struct agent_gateway gateway = {0};
    if (options->gateway ? !agent_gateway_named(options->gateway, &gateway, call->error)
                         : !agent_gateway_local(call, options->port, &gateway))
        return EXIT_FAILURE;
    log_info("%s will use %s at %s, with a context length of %d tokens", agent->title, gateway.model, gateway.url,
             gateway.context_tokens);
    if (gateway.context_tokens < agent->min_context_tokens)
        log_warning(
            "%s needs a context length of about %d tokens for its own prompt and some work; start kmoed with a larger "
            "--ctx, or use a model that has one",
            agent->title, agent->min_context_tokens);
    struct agent_start start = {LIST_OF(json_string(agent->program)), json_object_new_object(), call->operands + 1,
                                call->operand_count - 1};
    if (bypass_proxy(gateway.host, &start, call->error) && agent->configure(&gateway, &start, call->error))
        become(&start, call->error);
    json_object_put(start.arguments);
    json_object_put(start.variables);
    return EXIT_FAILURE;
}

const struct command launch_command = {
    .name = "launch",
    .synopsis = AGENT_NAMES " [OPTION]... [-- ITS ARGUMENTS]",
    .summary = "Run a coding agent on the daemon's model, without changing the agent's settings",
    .options = launch_table,
    .options_size = sizeof(struct launch_options),
    .max_operands = INT_MAX,
    .run = run_launch,
};
