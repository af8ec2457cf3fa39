/* kmoe chat: one answer, or a conversation in a terminal. */
#include <signal.h>
#include <unistd.h>

#include "client/cli/chat/conversation.h"
#include "client/cli/chat/editor.h"
#include "client/cli/input.h"
#include "client/cli/local/launch.h"
#include "client/cli/terminal.h"
#include "client/lib/connection.h"
#include "client/text/chat/text.h"
#include "client/text/tokenizer.h"
#include "proto/support/log.h"

static struct kmoe *interrupted_client;

static void on_interrupt(int number) {
    (void)number;
    kmoe_interrupt(interrupted_client);
}

/* False at the end of the input. A signal at the prompt neither ends the chat nor stops the next reply. */
static bool next_line(struct editor *editor, struct kmoe *client, struct span *line) {
    connection_pause(client, 0); /* takes one that came too late for the last reply */
    bool more = editor_read(editor, line);
    return connection_pause(client, 0) == KMOE_CANCELLED || more;
}

static bool converse(struct conversation *conversation, bool remember, struct error *error) {
    const struct kmoe_status *status;
    if (kmoe_status(conversation->client, &status)) return fail(error, "%s", kmoe_message(conversation->client));
    const Kmoe__Model *model = conversation->client->status_reply->status->model;
    if (model && !conversation->named) conversation->model = model_identity(model);
    struct editor *editor = editor_open(remember);
    if (!editor) return fail_memory(error);
    terminal_write(span_of(status->model), stdout);
    printf(", with a context length of %u tokens. /help lists the commands.\n\n", status->context);
    conversation->interactive = true;
    interrupted_client = conversation->client;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    signal(SIGTERM, SIG_DFL);
    struct span line;
    for (bool leave = false; !leave && next_line(editor, conversation->client, &line);) {
        struct error failure;
        if (line.length && !conversation_obey(conversation, line, &leave) &&
            !conversation_say(conversation, json_span(line), &failure))
            log_error("%s", failure.message);
    }
    editor_close(editor);
    return true;
}

static bool answer(struct conversation *conversation, struct span text, struct error *error) {
    size_t valid = utf8_valid_length(text);
    if (valid < text.length) return fail(error, "the message is not UTF-8 at byte %zu; convert it with iconv", valid);
    if (!span_trim_end(text).length) return fail(error, "the message is empty; give a text, or run this in a terminal");
    cancel_on_signals(conversation->client);
    return conversation_say(conversation, json_span(span_trim_end(text)), error);
}

int conversation_hold(struct conversation *conversation, const struct invocation *call, const char *text) {
    const struct chat_options *options = call->options;
    struct input input = {0};
    bool ok = text                   ? answer(conversation, span_of(text), call->error)
              : isatty(STDIN_FILENO) ? converse(conversation, !options->no_history, call->error)
                                     : input_read("-", &input, call->error) &&
                                           answer(conversation, (struct span){input.bytes, input.length}, call->error);
    free(input.bytes);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run_chat(const struct invocation *call) {
    struct conversation conversation;
    int status = !conversation_open(&conversation, call->client, call->options, call->error) ? EXIT_USAGE
                 : !await_daemon(call->client, call->error)
                     ? EXIT_FAILURE
                     : conversation_hold(&conversation, call, call->operand_count ? call->operands[0] : NULL);
    conversation_close(&conversation);
    return status;
}

const struct command chat_command = {
    .name = "chat",
    .synopsis = "[TEXT] [OPTION]...",
    .summary = "Chat with the daemon's model, or answer one TEXT or standard input",
    .options = (const struct option_spec[]){CHAT_OPTIONS, {0}},
    .options_size = sizeof(struct chat_options),
    .max_operands = 1,
    .waits_for_restarts = true,
    .run = run_chat,
};
