/* kmoe run: gets a model and a daemon, as far as they are missing, and chats. */
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/chat/conversation.h"
#include "client/cli/hub/hub.h"
#include "client/cli/local/launch.h"
#include "client/cli/local/process.h"
#include "client/cli/terminal.h"
#include "client/lib/connection.h"
#include "proto/support/log.h"

struct run_options {
    struct chat_options chat;
    struct pull_options pull;
};

struct model {
    bool local;
    struct path path; /* of one from the hub, once it is in the cache */
    struct hub_name name;
};

static bool read_model(const char *text, const char *revision, struct model *model, struct error *error) {
    model->path = path_of("%s", text);
    model->local = !access(text, F_OK);
    if (model->local) return true;
    if (strchr("/.~", *text) || (has_suffix(text, ".gguf") && !strchr(text, ':')))
        return fail(error, "cannot open %s: %s; give a model's path, or its name on the hub as ORG/NAME[:QUANT]", text,
                    strerror(errno));
    return hub_name_parse(text, revision, &model->name, error);
}

static bool is_same_file(const char *left, const char *right) {
    struct stat a, b;
    return !stat(left, &a) && !stat(right, &b) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

static bool is_served(const struct model *model, const char *served) {
    if (!model->local) return hub_path_is_of(&model->name, served);
    return is_same_file(model->path.text, served) || is_same_file(model->path.text, path_folder(served).text);
}

/* Someone may be using the daemon that is there, and its load may have taken minutes, so it is never replaced. */
static bool use_daemon(struct kmoe *client, const struct model *model, bool has_flags, struct error *error) {
    const Kmoe__Status *status;
    do {
        if (connection_status(client, &status)) return fail(error, "%s", kmoe_message(client));
    } while (!status->model && !connection_pause(client, 100));
    if (status->model && !is_served(model, status->model->path))
        return fail(error, "a daemon already serves %s; talk to it with \"kmoe chat\", or end it with %s",
                    excerpt(status->model->name).text, how_to_stop(client).text);
    if (has_flags)
        return fail(
            error,
            "a daemon already serves this model, so it cannot take other options; leave them out, or end it with %s",
            how_to_stop(client).text);
    return await_daemon(client, error);
}

static bool fetch(struct model *model, const struct pull_options *options, struct error *error) {
    struct error absence;
    return model->local || hub_find(&model->name, &model->path, &absence) ||
           hub_pull(&model->name, options, was_signalled, &model->path, error);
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
    struct conversation conversation;
    struct model model;
    struct endpoint endpoint;
    int status = EXIT_USAGE;
    if (conversation_open(&conversation, call->client, &options->chat, call->error) &&
        read_model(call->operands[0], options->pull.revision, &model, call->error)) {
        cancel_on_signals(call->client);
        bool starts = locate_daemon(call->client, &endpoint) == ENDPOINT_ABSENT;
        bool ready = starts ? fetch(&model, &options->pull, call->error) &&
                                  launch_daemon(call->client, model.path.text, call->operands + first_flag, flag_count,
                                                call->error)
                            : use_daemon(call->client, &model, flag_count, call->error);
        status = ready ? conversation_hold(&conversation, call, text) : EXIT_FAILURE;
        if (ready && starts)
            log_info("the model stays loaded, for \"kmoe chat\" and \"kmoe serve\", until %s",
                     how_to_stop(call->client).text);
    }
    conversation_close(&conversation);
    return status;
}

const struct command run_command = {
    .name = "run",
    .synopsis = "MODEL [TEXT] [OPTION]... [-- KMOED'S OPTIONS]",
    .summary = "Pull a model if need be, start a daemon if none is there, and chat",
    .options = (const struct option_spec[]){CHAT_OPTIONS, PULL_OPTIONS(offsetof(struct run_options, pull)), {0}},
    .options_size = sizeof(struct run_options),
    .most_operands = INT_MAX,
    .run = run_run,
};
