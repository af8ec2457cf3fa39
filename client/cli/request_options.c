/* The options for sampling and thinking that kmoe chat, run and serve share, as members of a chat request. */
#include "client/cli/request_options.h"

enum setting_kind { SETTING_REAL, SETTING_WHOLE, SETTING_EFFORT, SETTING_OBJECT, SETTING_SCHEMA };

#define MEMBER(member) offsetof(struct request_options, member)
static const struct setting {
    const char *name, *member; /* as an option, and in a request */
    size_t offset;
    enum setting_kind kind;
    double min, max;
} settings[] = {
    {"think", "reasoning_effort", MEMBER(think), SETTING_EFFORT, 0, 0},
    {"thinking-budget", "thinking_budget_tokens", MEMBER(thinking_budget), SETTING_WHOLE, -1, INT32_MAX},
    {"chat-template-kwargs", "chat_template_kwargs", MEMBER(chat_template_kwargs), SETTING_OBJECT, 0, 0},
    {"temperature", "temperature", MEMBER(temperature), SETTING_REAL, 0, 100},
    {"top-p", "top_p", MEMBER(top_p), SETTING_REAL, 0, 1},
    {"top-k", "top_k", MEMBER(top_k), SETTING_WHOLE, 0, INT32_MAX},
    {"min-p", "min_p", MEMBER(min_p), SETTING_REAL, 0, 1},
    {"repetition-penalty", "repetition_penalty", MEMBER(repetition_penalty), SETTING_REAL, 0.001, 1000},
    {"presence-penalty", "presence_penalty", MEMBER(presence_penalty), SETTING_REAL, -1000, 1000},
    {"frequency-penalty", "frequency_penalty", MEMBER(frequency_penalty), SETTING_REAL, -1000, 1000},
    {"seed", "seed", MEMBER(seed), SETTING_WHOLE, 0, INT32_MAX},
    {"json-schema", "response_format", MEMBER(json_schema), SETTING_SCHEMA, 0, 0},
    {"max-tokens", "max_tokens", MEMBER(max_tokens), SETTING_WHOLE, 1, INT32_MAX},
};
enum { SETTINGS = sizeof settings / sizeof *settings };

/* These four set the error if they give NULL. */
static struct json_object *read_effort(const char *level, struct error *error) {
    if (!strcmp(level, "off")) return json_string("none");
    if (!strcmp(level, "on")) return json_string("medium");
    if (!strcmp(level, "low") || !strcmp(level, "medium") || !strcmp(level, "high")) return json_string(level);
    return error_set(error, "\"%s\" is not off, on, low, medium or high", level), NULL;
}

static struct json_object *read_variables(const char *text, struct error *error) {
    struct json_object *value;
    if (!json_read(span_of(text), &value, error)) return error_prefix(error, "it is not valid JSON"), NULL;
    if (json_object_is_type(value, json_type_object) && !json_member(value, "messages") && !json_member(value, "tools"))
        return value;
    json_object_put(value);
    return error_set(error, "give a JSON object without messages or tools, as in {\"enable_thinking\": false}"), NULL;
}

static struct json_object *read_schema(const char *text, struct error *error) {
    struct json_object *schema;
    if (!json_read(span_of(text), &schema, error)) return error_prefix(error, "it is not valid JSON"), NULL;
    if (json_object_is_type(schema, json_type_object))
        return OBJECT("type", json_string("json_schema"), "json_schema", OBJECT("schema", schema));
    json_object_put(schema);
    return error_set(error, "give a JSON Schema, as in {\"type\": \"object\"}"), NULL;
}

static struct json_object *read_number(const struct setting *setting, const char *text, struct error *error) {
    bool whole = setting->kind == SETTING_WHOLE;
    const struct option_spec option = {setting->name, whole ? OPTION_INT : OPTION_REAL, .min = setting->min,
                                       .max = setting->max};
    union {
        int whole;
        double real;
    } number;
    if (!option_set(&option, &number, text, error)) return NULL;
    return whole ? WHOLE(number.whole) : json_object_new_double(number.real);
}

bool request_option_set(struct json_object *request, const char *name, const char *value, struct error *error) {
    for (const struct setting *setting = settings; setting < settings + SETTINGS; setting++) {
        if (strcmp(name, setting->name) != 0 && strcmp(name, setting->member) != 0) continue;
        if (!strcmp(value, "default")) return json_object_object_del(request, setting->member), true;
        struct json_object *member = setting->kind == SETTING_EFFORT   ? read_effort(value, error)
                                     : setting->kind == SETTING_OBJECT ? read_variables(value, error)
                                     : setting->kind == SETTING_SCHEMA ? read_schema(value, error)
                                                                       : read_number(setting, value, error);
        return member && EXTEND(request, setting->member, member);
    }
    return fail(error, "there is no setting \"%s\"; /help lists them", name);
}

bool request_options_read(const struct request_options *options, struct json_object *request, struct error *error) {
    for (const struct setting *setting = settings; setting < settings + SETTINGS; setting++) {
        const char *value = *(char *const *)((const char *)options + setting->offset);
        if (value && !request_option_set(request, setting->name, value, error))
            return error_prefix(error, "--%s", setting->name), false;
    }
    return true;
}
