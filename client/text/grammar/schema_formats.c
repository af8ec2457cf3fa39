/* A schema's formats, and searching a finished string for a pattern. */
#include "client/text/grammar/schema.h"
#include "client/text/pattern.h"

/* The 29th of February comes only in leap years, and there is no year 0. */
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define HEX "[0-9a-fA-F]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define GROUP HEX "{1,4}"
#define GROUPS(max) "(" GROUP "(:" GROUP "){0," #max "})?"
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,29}[a-zA-Z0-9])?"
#define HOST LABEL "(\\." LABEL "){0,4}"
#define ATOM "[\\w%+-]{1,20}"
#define IN_PATH "([\\w.~!$&'()*+,;=:@-]|%" HEX HEX ")"
#define IN_QUERY "(" IN_PATH "|[/?])*"
#define URI                                                                                                            \
    "[a-z][a-z0-9+.-]{0,15}:(//" HOST "(:[1-5]?\\d{1,4})?|" IN_PATH "+)(/" IN_PATH "*)*(\\?" IN_QUERY ")?(#" IN_QUERY  \
    ")?"
#define HOURS "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"

#define EMAIL ATOM "(\\." ATOM "){0,2}@" LABEL "\\." HOST
#define REFERENCE                                                                                                      \
    "(" URI "|([\\w.~-]+(/" IN_PATH "*)*|/(" IN_PATH "+(/" IN_PATH "*)*)?)?(\\?" IN_QUERY ")?(#" IN_QUERY ")?)"
#define POINTER "(/([^~/]|~[01])*)*"

/* Each pattern takes the usual part of its format. */
static const struct string_format formats[] = {
    {"date", "^" DATE "$", 0, 0},
    {"time", "^" TIME "$", 0, 0},
    {"date-time", "^" DATE "T" TIME "$", 0, 0},
    {"duration", "^P(\\d+W|" HOURS "|(\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(" HOURS ")?)$", 0, 0},
    {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$", 0, 0},
    {"email", "^" EMAIL "$", 0, 0},
    {"idn-email", "^" EMAIL "$", 0, 0},
    {"idn-hostname", "^" HOST "$", 0, 0},
    {"hostname", "^" HOST "$", 0, 0},
    {"ipv4", "^" OCTET "(\\." OCTET "){3}$", 0, 0},
    {"ipv6",
     "^(" GROUP "(:" GROUP "){7}|::" GROUPS(6) "|" GROUPS(0) "::" GROUPS(5) "|" GROUPS(1) "::" GROUPS(4) "|" GROUPS(
         2) "::" GROUPS(3) "|" GROUPS(3) "::" GROUPS(2) "|" GROUPS(4) "::" GROUPS(1) "|" GROUPS(5) "::" GROUPS(0) ")$",
     0, 0},
    {"uri", "^" URI "$", 0, 0},
    {"iri", "^" URI "$", 0, 0},
    {"uri-reference", "^" REFERENCE "$", 0, 0},
    {"iri-reference", "^" REFERENCE "$", 0, 0},
    {"uri-template", "^(" IN_PATH "|[/?#]|\\{[+#./;?&]?\\w+\\*?(,\\w+\\*?)*\\})*$", 0, 0},
    {"json-pointer", "^" POINTER "$", 0, 0},
    {"relative-json-pointer", "^(0|[1-9]\\d*)(#|" POINTER ")$", 0, 0},
    {"int32", NULL, INT32_MIN, INT32_MAX},
    {"int64", NULL, INT64_MIN, INT64_MAX},
    {"uint8", NULL, 0, UINT8_MAX},
    {"uint16", NULL, 0, UINT16_MAX},
    {"uint32", NULL, 0, UINT32_MAX},
    {"uint64", NULL, 0, UINT64_MAX},
    {"uint", NULL, 0, UINT64_MAX},
};

struct string_format schema_format(struct json_object *schema) {
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (!strcmp(json_text(keyword(schema, "format")).bytes, formats[i].name)) return formats[i];
    return (struct string_format){0};
}

/* In ECMAScript, ^ and $ are the text's ends, \d and \w are ASCII, and sets do not nest. NULL sets the error. */
static struct pattern *compile(struct span source, struct error *error) {
    struct array text = {0};
    bool ok = array_append(&text, "(?DW)", 5, 1, error), in_set = false;
    for (size_t at = 0, length; ok && at < source.length; at += length) {
        const char *here = source.bytes + at;
        length = *here == '\\' && at + 1 < source.length ? 2 : 1;
        struct span piece = {here, length};
        if (in_set && (*here == '[' || *here == '&')) piece = span_of(*here == '[' ? "\\[" : "\\&");
        if (!in_set && (*here == '^' || *here == '$')) piece = span_of(*here == '^' ? "\\A" : "\\z");
        if (!in_set && !strncmp(here, "(?P<", 4)) piece = span_of("(?<"), length = 4;
        if (!in_set && !strncmp(here, "[^]", 3))
            piece = span_of("\\O"), length = 3;
        else
            in_set = *here == '[' || (in_set && *here != ']');
        ok = array_append(&text, piece.bytes, piece.length, 1, error);
    }
    struct pattern *pattern = ok && array_append(&text, "", 1, 1, error) ? pattern_compile(text.items, error) : NULL;
    array_free(&text);
    return pattern;
}

bool schema_is_pattern(struct span source) {
    struct pattern *pattern = compile(source, &(struct error){""});
    bool valid = pattern;
    pattern_free(pattern);
    return valid;
}

bool schema_search(struct schema_reader *reader, struct span source, struct span text) {
    struct error error = {""};
    struct pattern *pattern = schema_step(reader, source.length) ? compile(source, &error) : NULL;
    struct pattern_scratch *scratch = NULL;
    struct regex_match match = {0};
    if (!pattern || !pattern_next(pattern, &scratch, text, &match, &error))
        (void)grammar_fail(reader->grammar, "the pattern \"%.100s\" is malformed, or backtracks too much",
                           source.bytes);
    pattern_scratch_free(scratch);
    pattern_free(pattern);
    return match.found;
}

bool schema_fits_format(struct schema_reader *reader, struct json_object *schema, struct span text) {
    if (schema_wants_regex(schema)) return schema_is_pattern(text);
    const char *pattern = schema_format(schema).pattern;
    return !pattern || schema_search(reader, span_of(pattern), text);
}

bool schema_wants_regex(struct json_object *schema) {
    return !strcmp(json_text(keyword(schema, "format")).bytes, "regex");
}
