/* Python's regular expressions, through Oniguruma. */
#include "daemon/placement/rules/pattern.h"

#include <oniguruma.h>
#include <stdlib.h>
#include <string.h>

/* The texts are module names, of some 50 characters. */
enum { MAX_RETRIES = 100000 };

struct name_pattern {
    OnigRegex regex;
    OnigMatchParam *limits;
};

struct name_pattern *name_pattern_compile(const char *source, struct error *error) {
    struct name_pattern *pattern = calloc(1, sizeof *pattern);
    if (pattern) pattern->limits = onig_new_match_param();
    OnigEncoding encoding = ONIG_ENCODING_UTF8;
    OnigErrorInfo place = {0};
    int status = pattern && pattern->limits ? onig_initialize(&encoding, 1) : ONIGERR_MEMORY;
    if (status == ONIG_NORMAL)
        status = onig_new(&pattern->regex, (const OnigUChar *)source, (const OnigUChar *)source + strlen(source),
                          ONIG_OPTION_CAPTURE_GROUP, encoding, ONIG_SYNTAX_PYTHON, &place);
    if (status == ONIG_NORMAL) {
        onig_set_retry_limit_in_search_of_match_param(pattern->limits, MAX_RETRIES);
        return pattern;
    }
    OnigUChar reason[ONIG_MAX_ERROR_MESSAGE_LEN];
    onig_error_code_to_str(reason, status, &place);
    error_set(error, "not a regular expression: %s", reason);
    name_pattern_free(pattern);
    return NULL;
}

void name_pattern_free(struct name_pattern *pattern) {
    if (!pattern) return;
    onig_free(pattern->regex);
    if (pattern->limits) onig_free_match_param(pattern->limits);
    free(pattern);
}

bool name_pattern_search(const struct name_pattern *pattern, const char *text, bool *found, struct error *error) {
    const OnigUChar *start = (const OnigUChar *)text, *end = start + strlen(text);
    int at = onig_search_with_param(pattern->regex, start, end, start, end, NULL, ONIG_OPTION_NONE, pattern->limits);
    *found = at >= 0;
    return at >= ONIG_MISMATCH ||
           fail(error, "the regular expression takes too long on \"%s\"; avoid a repeat within a repeat", text);
}
