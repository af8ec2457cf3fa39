/* A chat template: compiled, and rendered for a conversation with a tool call. */
#include "client/text/jinja/jinja.h"
#include "client/text/json/read.h"
#include "client/text/tokenizer.h"
#include "tests/fuzz/trials.h"

/* No template has this character, so it must never come out as the template's own. */
#define USERS "\xf4\x8f\xbf\xbd"

static const char VARIABLES[] =
    "{'messages': [{'role': 'user', 'content': ' a, " USERS "\\n'}, {'role': 'assistant', 'content': '', 'tool_calls':"
    " [{'function': {'name': 'f', 'arguments': {'" USERS "': [1, 2.5, null]}}}]}], 'add_generation_prompt': true,"
    " 's': 'a b," USERS "', 't': 'a,,b', 'n': 7, 'x': 2.5, 'numbers': [3, 1, 2], 'words': ['b', 'A', '" USERS "'],"
    " 'd': {'a': [true], 'b': {}}, 'people': [{'name': 'a', 'age': 1}, {'name': 'b', 'age': 1, 'pet': {}}]}";

static bool could_spell_it(struct span source) {
    return memmem(source.bytes, source.length, USERS, strlen(USERS)) || memchr(source.bytes, '\\', source.length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct span source = {(const char *)data, size};
    struct error error = {""};
    struct jinja_template *template = jinja_compile(source, &error);
    struct json_object *variables = json_tokener_parse(VARIABLES);
    require(variables);
    struct jinja_output output;
    enum jinja_result result = template ? jinja_render(template, variables, &output, &error) : JINJA_FAILED;
    if (result == JINJA_OK) {
        require(utf8_valid_length((struct span){output.text, output.length}) == output.length);
        const char *found = memmem(output.text, output.length, USERS, strlen(USERS));
        require(!found || !output.trusted[found - output.text] || could_spell_it(source));
        jinja_output_free(&output);
    }
    require(result != JINJA_FAILED || *error.message);
    json_object_put(variables);
    jinja_free(template);
    return 0;
}
