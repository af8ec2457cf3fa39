/* kmoe run: gets a model and a daemon, as far as they are missing, and chats. */
#include <errno.h>
#include <fnmatch.h>
#include <unistd.h>

#include "client/cli/chat/conversation.h"
#include "client/cli/hub/hub.h"
#include "client/cli/local/launch.h"
#include "client/cli/local/process.h"
#include "client/cli/local/served.h"
#include "client/cli/terminal.h"
#include "client/lib/connection.h"
#include "proto/support/log.h"

struct run_options {
    struct chat_options chat;
    struct pull_options pull;
};

struct model_source {
    bool local;
    struct path path; /* of one from the hub, "" until it is found in the cache */
    struct hub_name name;
};

static bool read_model(const char *text, const char *revision, struct model_source *model, struct error *error) {
    model->local = !access(text, F_OK);
    model->path = path_of("%s", model->local ? text : "");
    if (model->local) return !revision || fail(error, "--revision is for a model on the hub, and %s is a path", text);
    if (strchr("/.~", *text) || (has_suffix(text, ".gguf") && !strchr(text, ':') && !strcasestr(text, ".co/")))
        return fail(error, "cannot open %s: %s; give a model's path, or its name on the hub as ORG/NAME[:QUANT]", text,
                    strerror(errno));
    return hub_name_parse(text, revision, &model->name, error);
}

/* The cache decides what a name means, unless it has only a similar quantisation. */
static bool fetch(struct model_source *model, const struct pull_options *options, struct error *error) {
    struct error absence;
    return model->local || hub_find(hub_cache_folder().text, &model->name, &model->path, &absence) == CACHED_WHOLE ||
           hub_pull(&model->name, options, was_signalled, &model->path, error);
}

/* The daemon may have its model from another cache than this user's, as the system's does. */
static bool is_served_from_its_cache(const struct hub_name *name, const Kmoe__Status *status, struct error *error) {
    const char *path = status->model->path, *entry = strstr(path, path_of("/%s/snapshots/", name->folder).text);
    struct path found;
    struct error absence;
    if (entry && hub_find(path_of("%.*s", (int)(entry - path), path).text, name, &found, &absence) == CACHED_WHOLE)
        return is_served(found.text, status, error);
    return fail(error, "a daemon already serves %s, from %s", excerpt(status->model->name).text, excerpt(path).text);
}

/* The hub is asked only if the served file may be the one that is meant. */
static bool is_named_model(struct model_source *model, const struct pull_options *options, const Kmoe__Status *status,
                           struct error *error) {
    struct error absence;
    if (!*model->path.text) {
        struct path cache = hub_cache_folder(), found;
        enum cached cached = hub_find(cache.text, &model->name, &found, &absence);
        if (cached == CACHED_NOT) return is_served_from_its_cache(&model->name, status, error);
        if (cached == CACHED_SIMILAR && !is_served(found.text, status, error)) return false;
        if (!fetch(model, options, error)) return false;
    }
    return is_served(model->path.text, status, error);
}

static void keep_to(struct conversation *conversation, const Kmoe__Model *model) {
    conversation->model = model ? model_identity(model) : 0;
    conversation->named = true;
}

/* Someone may be using the daemon that is there, and its load may have taken minutes, so it is never replaced. */
static bool use_daemon(struct conversation *conversation, struct model_source *model,
                       const struct pull_options *options, struct error *error) {
    struct kmoe *client = conversation->client;
    const Kmoe__Status *status;
    for (;;) {
        if (connection_status(client, &status) || (!status->model && connection_pause(client, 100)))
            return fail(error, "%s", kmoe_message(client));
        if (status->model) break;
    }
    struct error reason;
    if (!is_named_model(model, options, status, &reason))
        return fail(error, "%s; talk to it with \"kmoe chat\", or end it with %s", reason.message,
                    how_to_stop(client).text);
    if (*options->daemon_flags)
        return fail(
            error,
            "a daemon already serves this model, so it cannot take other options; leave them out, or end it with %s",
            how_to_stop(client).text);
    keep_to(conversation, status->model);
    return await_daemon(client, error);
}

/* A download takes long enough for another daemon to start. `*log` is set if this command starts one. */
static bool get_daemon(struct conversation *conversation, struct model_source *model,
                       const struct pull_options *options, struct path *log, struct error *error) {
    struct kmoe *client = conversation->client;
    struct endpoint endpoint;
    if (locate_daemon(client, &endpoint) == ENDPOINT_ABSENT && !fetch(model, options, error)) return false;
    enum launch_result launch = LAUNCH_OVERTAKEN;
    if (*model->path.text && locate_daemon(client, &endpoint) == ENDPOINT_ABSENT)
        launch = launch_daemon(client, model->path.text, options->daemon_flags, log, error);
    if (launch == LAUNCH_READY) return keep_to(conversation, client->status_reply->status->model), true;
    *log->text = '\0';
    return launch == LAUNCH_OVERTAKEN && use_daemon(conversation, model, options, error);
}

static int run_run(const struct invocation *call) {
    const struct run_options *options = call->options;
    if (!call->operand_count)
        return usage_error(call, "run needs a model's path or name, as in: kmoe run unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M");
    const char *text = call->operand_count > 1 && *call->operands[1] != '-' ? call->operands[1] : NULL;
    int first_flag = text ? 2 : 1, flag_count = call->operand_count - first_flag;
    if (flag_count && *call->operands[first_flag] != '-')
        return usage_error(call, "unexpected argument \"%s\"; put quotes around a text with spaces",
                           call->operands[first_flag]);
    for (int i = first_flag; i < call->operand_count; i++)
        if (!fnmatch("@(-m*|--model?(=*))", call->operands[i], FNM_EXTMATCH) && strcmp(call->operands[i], "-md") != 0)
            return usage_error(call, "%s would start another model than %s; name only one", call->operands[i],
                               call->operands[0]);
    char **flags = calloc((size_t)flag_count + 1, sizeof *flags);
    if (!flags) return !fail_memory(call->error);
    struct pull_options pull = options->pull;
    pull.daemon_flags = memcpy(flags, call->operands + first_flag, (size_t)flag_count * sizeof *flags);
    struct conversation conversation;
    struct model_source model;
    struct path log = {""};
    int status = EXIT_USAGE;
    if (conversation_open(&conversation, call->client, &options->chat, call->error) &&
        read_model(call->operands[0], pull.revision, &model, call->error)) {
        cancel_on_signals(call->client);
        bool ready = get_daemon(&conversation, &model, &pull, &log, call->error);
        status = ready ? conversation_hold(&conversation, call, text) : EXIT_FAILURE;
        if (*log.text)
            log_info("the model stays loaded, for \"kmoe chat\" and \"kmoe serve\", until %s; its log is %s",
                     how_to_stop(call->client).text, log.text);
    }
    free(flags);
    conversation_close(&conversation);
    return status;
}

const struct command run_command = {
    .name = "run",
    .synopsis = "MODEL [TEXT] [OPTION]... [-- KMOED'S OPTIONS]",
    .summary = "Pull a model if need be, start a daemon if none is there, and chat",
    .options = (const struct option_spec[]){CHAT_OPTIONS, PULL_OPTIONS(offsetof(struct run_options, pull)), {0}},
    .options_size = sizeof(struct run_options),
    .max_operands = INT_MAX,
    .waits_for_restarts = true,
    .run = run_run,
};
