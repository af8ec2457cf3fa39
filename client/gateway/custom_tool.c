/* OpenAI's custom tools take free text. Chat templates know only functions, so each is a function of one string. */
#include "client/gateway/custom_tool.h"

#include <stdio.h>

static struct json_object *describe_input(struct json_object *format) {
    struct json_object *grammar = json_member(format, "grammar") ? json_member(format, "grammar") : format;
    struct span definition = json_text(json_member(grammar, "definition"));
    if (!definition.length) return json_string("The tool's whole input, as plain text.");
    char *text;
    if (asprintf(&text, "The tool's whole input, as plain text that matches this %s:\n%s",
                 json_says(json_member(grammar, "syntax"), "regex") ? "regular expression" : "Lark grammar",
                 definition.bytes) < 0)
        return NULL;
    struct json_object *description = json_string(text);
    free(text);
    return description;
}

struct json_object *custom_tool_function(struct json_object *custom) {
    struct json_object *function = OBJECT("name", SHARED(json_member(custom, "name")));
    if (json_member(custom, "description")) EXTEND(function, "description", SHARED(json_member(custom, "description")));
    struct json_object *input =
        OBJECT("type", json_string("string"), "description", describe_input(json_member(custom, "format")));
    return EXTEND(function, "parameters",
                  OBJECT("type", json_string("object"), "properties", OBJECT("input", input), "required",
                         LIST_OF(json_string("input"))));
}

struct json_object *custom_tool_arguments(struct json_object *input) {
    return OBJECT("input", SHARED(input));
}

struct json_object *custom_tool_input(struct span arguments) {
    struct json_object *parsed;
    if (!json_read(arguments, &parsed, NULL)) return json_span(arguments);
    struct json_object *input = json_member(parsed, "input");
    /* Models also name the one parameter after what it holds, as in "patch". */
    if (json_object_is_type(parsed, json_type_object) && json_object_object_length(parsed) == 1)
        input = lh_entry_v(lh_table_head(json_object_get_object(parsed)));
    input = json_object_is_type(input, json_type_string) ? SHARED(input)
                                                         : json_span(input ? json_written(input) : arguments);
    json_object_put(parsed);
    return input;
}
