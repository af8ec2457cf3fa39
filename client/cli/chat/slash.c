/* The commands that may be typed in a chat. */
#include <errno.h>

#include "client/cli/chat/conversation.h"
#include "client/cli/input.h"
#include "client/cli/writing.h"
#include "client/text/chat/text.h"
#include "proto/support/log.h"

typedef bool slash_action(struct conversation *conversation, const char *argument, struct error *error);

static bool clear(struct conversation *conversation, const char *argument, struct error *error) {
    (void)argument, (void)error;
    for (struct json_object *content; (content = conversation_undo(conversation));) json_object_put(content);
    return puts("The conversation starts again.");
}

static bool undo(struct conversation *conversation, const char *argument, struct error *error) {
    (void)argument;
    struct json_object *content = conversation_undo(conversation);
    json_object_put(content);
    return content ? puts("Your last message and its reply are forgotten.") : fail(error, "nothing has been said yet");
}

static bool retry(struct conversation *conversation, const char *argument, struct error *error) {
    (void)argument;
    struct json_object *before = NULL;
    if (json_object_deep_copy(conversation->messages, &before, NULL)) return fail_memory(error);
    struct json_object *content = conversation_undo(conversation);
    bool ok = content ? conversation_say(conversation, content, error) : fail(error, "nothing has been said yet");
    json_object_put(ok ? before : conversation->messages);
    if (!ok) conversation->messages = before;
    return ok;
}

static bool set_system(struct conversation *conversation, const char *argument, struct error *error) {
    (void)error;
    conversation_set_system(conversation, span_of(argument));
    return puts(*argument ? "The system message is set." : "There is no system message now.");
}

static bool set(struct conversation *conversation, const char *argument, struct error *error) {
    size_t length = strcspn(argument, " \t=");
    const char *value = argument + length + strspn(argument + length, " \t=");
    if (!*value) return fail(error, "give a name and a value, as in /set temperature 0.6");
    return request_option_set(conversation->settings, path_of("%.*s", (int)length, argument).text, value, error) &&
           puts("It is set.");
}

static bool name_file(const char *argument, char **path, struct error *error) {
    *path = NULL;
    if (!*argument || !strcmp(argument, "-")) return fail(error, "give the name of a file");
    return option_set(&(struct option_spec){.name = "file", .kind = OPTION_PATH}, path, argument, error);
}

static bool save(struct conversation *conversation, const char *argument, struct error *error) {
    char *path;
    if (!name_file(argument, &path, error)) return false;
    struct json_object *request = OBJECT("messages", SHARED(conversation->messages));
    const char *text =
        request ? json_object_to_json_string_ext(request, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE)
                : NULL;
    bool ok = (text || fail_memory(error)) &&
              (write_new_file(path, 0666, text) ||
               fail(error, "cannot write %s: %s; choose another %s", path, strerror(errno),
                    errno == ENOSPC || errno == EDQUOT || errno == EFBIG ? "disk, or make room" : "name"));
    json_object_put(request);
    free(path);
    return ok && puts("It is saved.");
}

static bool take_messages(struct conversation *conversation, struct span text, struct error *error) {
    struct chat_failure failure = {0};
    struct json_object *request = chat_parse(text, &failure);
    struct chat_turn *turn =
        request ? chat_prepare(conversation->chat, conversation->client, request, CHAT_DRY_RUN, &failure) : NULL;
    if (turn) {
        json_object_put(conversation->messages);
        conversation->messages = SHARED(json_member(request, "messages"));
        printf("The conversation has %zu messages now.\n", json_count(conversation->messages));
    } else {
        *error = failure.error;
    }
    chat_turn_free(turn);
    json_object_put(request);
    return turn;
}

static bool load(struct conversation *conversation, const char *argument, struct error *error) {
    char *path;
    struct input input = {0};
    bool ok = name_file(argument, &path, error) && input_read(path, &input, error) &&
              take_messages(conversation, (struct span){input.bytes, input.length}, error);
    free(input.bytes);
    free(path);
    return ok;
}

static slash_action help;

/* One with no action ends the chat, and one with no help is not listed. */
static const struct slash {
    const char *name, *argument, *help;
    slash_action *action;
} slashes[] = {
    {"/clear", "", "Start again, with the same system message", clear},
    {"/retry", "", "Get another reply to your last message", retry},
    {"/undo", "", "Forget your last message and its reply", undo},
    {"/system", "TEXT", "Set the system message", set_system},
    {"/set", "NAME VALUE",
     "think, thinking-budget, temperature, top-p, top-k,\n                  min-p, repetition-penalty, "
     "presence-penalty, frequency-penalty,\n                  chat-template-kwargs, json-schema, seed or max-tokens;"
     "\n                  \"default\" unsets one",
     set},
    {"/save", "FILE", "Write the conversation to a new file, as JSON", save},
    {"/load", "FILE", "Go on from such a file", load},
    {"/bye", "", "Leave, as Ctrl-D does", NULL},
    {"/exit", "", NULL, NULL},
    {"/quit", "", NULL, NULL},
    {"/help", "", NULL, help},
    {"/?", "", NULL, help},
};
enum { SLASHES = sizeof slashes / sizeof *slashes };

static bool help(struct conversation *conversation, const char *argument, struct error *error) {
    (void)conversation, (void)argument, (void)error;
    for (const struct slash *slash = slashes; slash < slashes + SLASHES; slash++)
        if (slash->help) printf("  %-16s%s\n", path_of("%s %s", slash->name, slash->argument).text, slash->help);
    return puts("Ctrl-C stops a reply. For several lines: paste them, press Alt-Enter, end a\nline with \\, or put "
                "them between two lines of \"\"\".");
}

/* Any other line that starts with a slash, such as a path or Qwen's /no_think, is for the model. */
bool conversation_obey(struct conversation *conversation, struct span line, bool *leave) {
    struct span name = {line.bytes, strcspn(line.bytes, " \t\n")};
    const char *argument = span_trim_start(span_slice(line, name.length, line.length)).bytes;
    for (const struct slash *slash = slashes; slash < slashes + SLASHES; slash++) {
        if (!span_is(name, slash->name) || (*argument && !*slash->argument)) continue;
        struct error error;
        *leave = !slash->action;
        if (slash->action && !slash->action(conversation, argument, &error))
            log_error("%s: %s", slash->name, error.message);
        return true;
    }
    return false;
}
