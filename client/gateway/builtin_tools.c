/* The types of tool that Anthropic and OpenAI define. Their models know them by heart, and others need a schema. */
#include "client/gateway/builtin_tools.h"

#define SCHEMA(required, properties)                                                                                   \
    "{\"type\":\"object\",\"properties\":{" properties "},\"required\":[" required "],\"additionalProperties\":false}"
#define Q(text) "\"" text "\""
#define TYPED(name, type) Q(name) ":{\"type\":" Q(type) "}"
#define STRING(name) TYPED(name, "string")
#define INTEGER(name) TYPED(name, "integer")
#define LIST(name, type) Q(name) ":{\"type\":\"array\",\"items\":{\"type\":" Q(type) "}}"
#define CHOICE(name, values) Q(name) ":{\"type\":\"string\",\"enum\":[" values "]}"

/* clang-format off */
#define EDITS Q("view") "," Q("create") "," Q("str_replace") "," Q("insert")
#define EDIT_HELP "view shows a directory, or a file's lines from view_range's first to its last. create writes " \
    "file_text. str_replace replaces the one occurrence of old_str with new_str. "
#define EDIT_PROPERTIES STRING("path") "," LIST("view_range", "integer") "," STRING("file_text") "," \
    STRING("old_str") "," STRING("new_str") "," INTEGER("insert_line")
#define EDITOR(commands, more) SCHEMA(Q("command") "," Q("path"), CHOICE("command", commands) "," EDIT_PROPERTIES more)
#define OLD_EDITOR(dated, commands) {API_MESSAGES, .type = (dated), "str_replace_editor", \
    "Views and edits files. " EDIT_HELP "insert adds new_str after insert_line.", EDITOR(commands, "")}

static const struct builtin_tool builtins[] = {
    {API_MESSAGES, .type = "bash_", "bash", "Runs a command in a bash shell whose state lasts between calls, or restarts it.",
     SCHEMA("", STRING("command") "," TYPED("restart", "boolean"))},
    OLD_EDITOR("text_editor_20241022", EDITS "," Q("undo_edit")),
    OLD_EDITOR("text_editor_20250124", EDITS "," Q("undo_edit")),
    OLD_EDITOR("text_editor_20250429", EDITS),
    {API_MESSAGES, .type = "text_editor_", "str_replace_based_edit_tool",
     "Views and edits files. " EDIT_HELP "insert adds insert_text after insert_line.",
     EDITOR(EDITS, "," STRING("insert_text"))},
    {API_MESSAGES, .type = "memory_", "memory",
     "Keeps your notes between conversations, as files under /memories. Look there before you start a task. " EDIT_HELP
     "insert adds insert_text after insert_line. delete removes path. rename moves old_path to new_path.",
     SCHEMA(Q("command"), CHOICE("command", EDITS "," Q("delete") "," Q("rename")) "," EDIT_PROPERTIES ","
            STRING("insert_text") "," STRING("old_path") "," STRING("new_path"))},
    {API_MESSAGES, .type = "wait_", "wait", "Waits until a call that is still running has a result.",
     SCHEMA("", INTEGER("timeout_seconds"))},
    {API_MESSAGES, .type = "web_search"}, {API_MESSAGES, .type = "web_fetch"}, {API_MESSAGES, .type = "code_execution"},
    {API_MESSAGES, .type = "advisor"}, {API_MESSAGES, .type = "tool_search_tool"}, {API_MESSAGES, .type = "mcp_toolset"},

    {API_RESPONSES, .type = "local_shell", "local_shell", "Runs a program. command has its name and then its arguments.",
     SCHEMA(Q("command"), LIST("command", "string") "," STRING("working_directory") "," INTEGER("timeout_ms")),
     "local_shell_call", "action"},
    {API_RESPONSES, .type = "shell", "shell", "Runs shell commands, and returns each one's output and exit code.",
     SCHEMA(Q("commands"), LIST("commands", "string") "," INTEGER("timeout_ms") "," INTEGER("max_output_length")),
     "shell_call", "action"},
    {API_RESPONSES, .type = "apply_patch", "apply_patch",
     "Creates, updates or deletes one file. For a new file, diff has each line after a +. For an update, each hunk "
     "starts with a line of @@, and has lines of context after a space, old lines after a - and new lines after a +.",
     SCHEMA(Q("type") "," Q("path"), CHOICE("type", Q("create_file") "," Q("update_file") "," Q("delete_file")) ","
            STRING("path") "," STRING("diff")),
     "apply_patch_call", "operation"},
    {API_RESPONSES, .type = "tool_search", "tool_search", "Finds more tools, which you can then call.",
     SCHEMA(Q("query"), STRING("query")), "tool_search_call", "arguments"},
    {API_RESPONSES, .type = "web_search"}, {API_RESPONSES, .type = "file_search"}, {API_RESPONSES, .type = "code_interpreter"},
    {API_RESPONSES, .type = "image_generation"}, {API_RESPONSES, .type = "mcp"}, {API_RESPONSES, .type = "clock"},
    {API_RESPONSES, .type = "programmatic_tool_calling"},
};
/* clang-format on */

enum { BUILTIN_COUNT = sizeof builtins / sizeof *builtins };

const struct builtin_tool *builtin_tool_find(enum api api, struct json_object *type) {
    for (const struct builtin_tool *each = builtins; each < builtins + BUILTIN_COUNT; each++)
        if (each->api == api && !strncmp(json_text(type).bytes, each->type, strlen(each->type))) return each;
    return NULL;
}

bool builtin_tool_refuse(const struct json_field *tool, struct fault *fault) {
    return refuse_unsupported(
        tool, fault,
        "has the type %.60s, which is unknown or needs a model that can see; remove it, or give a "
        "function with a schema",
        json_written(json_member(tool->value, "type")).bytes);
}

const struct builtin_tool *builtin_tool_of_item(struct json_object *type) {
    for (const struct builtin_tool *each = builtins; each < builtins + BUILTIN_COUNT; each++)
        if (each->item && json_says(type, each->item)) return each;
    return NULL;
}

struct json_object *builtin_tool_function(const struct builtin_tool *builtin, struct json_object *tool) {
    struct json_object *name = json_member(tool, "name"), *description = json_member(tool, "description"),
                       *parameters = SHARED(json_member(tool, "parameters"));
    if (!parameters && !json_read(span_of(builtin->parameters), &parameters, NULL)) return NULL;
    return OBJECT("name", name ? SHARED(name) : json_string(builtin->name), "description",
                  description ? SHARED(description) : json_string(builtin->description), "parameters", parameters);
}
