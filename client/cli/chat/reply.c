/* Prints a reply as it comes: its reasoning dimmed, then its content and its rates. */
#include <unistd.h>

#include "client/cli/chat/conversation.h"
#include "client/cli/terminal.h"
#include "client/lib/connection.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"

#define PATIENCE_SECONDS 1.5

struct display {
    FILE *stream; /* that has an unfinished part, or NULL */
    enum chat_event_kind kind;
    bool dimmed, waiting;
    double began;
    size_t prompt_tokens;
    struct error *error;
};

static void end_part(struct display *display, const char *ending) {
    if (display->waiting) log_show_passing("");
    if (display->stream) fprintf(display->stream, "%s%s", display->dimmed ? "\033[0m" : "", ending);
    if (display->stream) fflush(display->stream);
    display->stream = NULL;
    display->dimmed = display->waiting = false;
}

static void show_waiting(struct display *display) {
    double seconds = clock_seconds() - display->began;
    if (display->stream || seconds < PATIENCE_SECONDS || !terminal_is(stderr)) return;
    char line[80];
    snprintf(line, sizeof line, "reading %zu tokens, %.0f s", display->prompt_tokens, seconds);
    log_show_passing(line);
    display->waiting = true;
}

/* A pipe or a file gets the content alone, byte for byte. */
static bool on_event(void *context, const struct chat_event *event) {
    struct display *display = context;
    /* The warning that the daemon has gone gets a line of its own. */
    if (event->restarting && (!display->stream || isatty(fileno(display->stream)))) end_part(display, "\n");
    if (event->kind == CHAT_WAITING && !event->restarting) show_waiting(display);
    if (event->kind != CHAT_REASONING && event->kind != CHAT_CONTENT) return true;
    FILE *stream = event->kind == CHAT_REASONING && !isatty(STDOUT_FILENO) ? stderr : stdout;
    if (!display->stream || display->kind != event->kind) {
        end_part(display, "\n\n");
        display->stream = stream;
        display->kind = event->kind;
        display->dimmed = event->kind == CHAT_REASONING && terminal_has_colour(stream);
        if (event->kind == CHAT_REASONING) fputs(display->dimmed ? "\033[2m" : "Thinking: ", stream);
    }
    if (isatty(fileno(stream)))
        terminal_write(event->text, stream);
    else
        fwrite(event->text.bytes, 1, event->text.length, stream);
    return flush_output(display->error);
}

/* The first new token ends the prefill. */
static void print_rates(const struct chat_reply *reply, bool stopped) {
    bool dimmed = terminal_has_colour(stdout);
    printf("%s[%s%u token%s", dimmed ? "\033[2m" : "",
           stopped                               ? "stopped after "
           : reply->finish == CHAT_FINISH_LENGTH ? "cut at "
                                                 : "",
           reply->completion_tokens, reply->completion_tokens == 1 ? "" : "s");
    if (reply->completion_tokens > 1 && reply->decode_seconds > 0)
        printf(", %.1f/s", (reply->completion_tokens - 1) / reply->decode_seconds);
    if (!stopped && reply->prefill_seconds > 0)
        printf("; prompt %u tokens, %u cached, %.0f/s", reply->prompt_tokens, reply->cached_tokens,
               (reply->prompt_tokens - reply->cached_tokens) / reply->prefill_seconds);
    printf("]%s\n\n", dimmed ? "\033[0m" : "");
}

static bool run_turn(struct conversation *conversation, struct chat_turn *turn, struct chat_failure *failure) {
    struct error output = {""};
    struct display display = {.began = clock_seconds(), .prompt_tokens = chat_prompt_tokens(turn), .error = &output};
    const struct chat_reply *reply;
    bool ok = chat_run(turn, conversation->client, 0, on_event, &display, &reply, failure);
    end_part(&display, "\n");
    if (*output.message) return failure->error = output, false;
    if (!ok && !(conversation->interactive && failure->result == KMOE_CANCELLED)) return false;
    if (conversation->interactive)
        print_rates(reply, !ok);
    else if (reply->finish == CHAT_FINISH_LENGTH)
        log_warning("the reply was cut at %u tokens", reply->completion_tokens);
    struct json_object *message = OBJECT("role", json_string("assistant"), "content", json_span(reply->content));
    if (reply->reasoning.length) EXTEND(message, "reasoning_content", json_span(reply->reasoning));
    json_push(conversation->messages, message);
    return true;
}

/* The daemon may have been stopped since the last turn, and another started. chat_prepare has just got its status. */
static bool check_same_model(struct conversation *conversation, struct error *error) {
    const Kmoe__Model *model = conversation->client->status_reply->status->model;
    uint64_t identity = model_identity(model);
    if (conversation->model && conversation->model != identity) {
        if (conversation->named)
            return fail(error,
                        "another daemon has started, with %s from %s; start the first model again, or /save this "
                        "conversation and /load it in \"kmoe chat\"",
                        excerpt(model->name).text, excerpt(model->path).text);
        log_warning("another daemon has started, so %s answers from here on", excerpt(model->name).text);
    }
    conversation->model = identity;
    return true;
}

bool conversation_say(struct conversation *conversation, struct json_object *content, struct error *error) {
    json_push(conversation->messages, OBJECT("role", json_string("user"), "content", content));
    EXTEND(conversation->settings, "messages", SHARED(conversation->messages));
    struct chat_failure failure = {0};
    struct chat_turn *turn =
        chat_prepare(conversation->chat, conversation->client, conversation->settings, CHAT_MESSAGES, &failure);
    bool ok = turn && check_same_model(conversation, &failure.error) && run_turn(conversation, turn, &failure);
    chat_turn_free(turn);
    json_object_object_del(conversation->settings, "messages");
    if (ok) return true;
    json_object_put(conversation_undo(conversation));
    bool full = failure.result == KMOE_CONTEXT_EXCEEDED && json_count(conversation->messages) > 1;
    return fail(error, "%s%s", failure.error.message,
                full ? ". /clear starts again, and /save keeps this conversation" : "");
}
