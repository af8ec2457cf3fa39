/* Chat templates: Jinja as transformers sets it up, with limits on steps, depth and output. */
#pragma once

#include "client/text/span.h"

struct json_object;

/* It does not change once compiled, so any number of threads may render it at once. */
struct jinja_template;

/* NULL sets the error, which names the line. */
struct jinja_template *jinja_compile(struct span source, struct error *error);
void jinja_free(struct jinja_template *template);

/* A character is trusted if it comes from the template's own source or from a jinja_trusted_string, whatever was done
 * with it on the way. Every other string and key among the variables is not. */
struct jinja_output {
    char *text;       /* valid UTF-8, and a NUL follows it */
    uint8_t *trusted; /* [length]: 1 or 0 for each byte */
    size_t length;
};

enum jinja_result {
    JINJA_OK,
    JINJA_RAISED, /* the template called raise_exception, and the error has its words */
    JINJA_FAILED,
};

/* `variables` is a JSON object. After a failure the error names the line, and there is nothing to free. */
enum jinja_result jinja_render(const struct jinja_template *template, struct json_object *variables,
                               struct jinja_output *output, struct error *error);
/* The same, but for two ways in which a request can make a template fail. A string plus another kind of value is the
 * string and that value's JSON, or nothing for none and undefined. In untrusted text, `in` finds no <|mark|>, and
 * no </think> unless the text starts with <think>. */
enum jinja_result jinja_render_leniently(const struct jinja_template *template, struct json_object *variables,
                                         struct jinja_output *output, struct error *error);
void jinja_output_free(struct jinja_output *output);

/* A JSON string for `variables`, such as bos_token, that counts as the template's own text. */
struct json_object *jinja_trusted_string(const char *text);

/* An empty JSON list for `variables`, which the template gets as one string: the items joined, each string with its own
 * trust, and any other value as `tojson` writes it. */
struct json_object *jinja_text(void);
bool jinja_is_text(struct json_object *value);
