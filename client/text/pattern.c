/* Regular expressions. No other file knows that they are Oniguruma's. */
#include "client/text/pattern.h"

#include <oniguruma.h>
#include <pthread.h>

/* Steps back in one search. Real patterns take a few for each byte. */
enum { LEAST_RETRIES = 10000000, RETRIES_A_BYTE = 64 };

struct pattern {
    OnigRegex regex;
    OnigRegion *region;
    OnigMatchParam *limits;
};

static void start_library(void) {
    onig_initialize((OnigEncoding[]){ONIG_ENCODING_UTF8}, 1);
}

struct pattern *pattern_compile(const char *source, struct error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    struct pattern *pattern = calloc(1, sizeof *pattern);
    OnigErrorInfo info = {0};
    int code = ONIGERR_MEMORY;
    if (pattern && (pattern->region = onig_region_new()) && (pattern->limits = onig_new_match_param()))
        code = onig_new(&pattern->regex, (const OnigUChar *)source, (const OnigUChar *)source + strlen(source),
                        ONIG_OPTION_NONE, ONIG_ENCODING_UTF8, ONIG_SYNTAX_ONIGURUMA, &info);
    if (code == ONIG_NORMAL) return pattern;
    OnigUChar reason[ONIG_MAX_ERROR_MESSAGE_LEN];
    onig_error_code_to_str(reason, code, &info);
    error_set(error, "cannot compile the pattern \"%.200s\": %s", source, (const char *)reason);
    pattern_free(pattern);
    return NULL;
}

void pattern_free(struct pattern *pattern) {
    if (!pattern) return;
    if (pattern->regex) onig_free(pattern->regex);
    if (pattern->region) onig_region_free(pattern->region, 1);
    if (pattern->limits) onig_free_match_param(pattern->limits);
    free(pattern);
}

bool pattern_next(struct pattern *pattern, struct span text, struct match *match, struct error *error) {
    const OnigUChar *bytes = (const OnigUChar *)text.bytes, *end = bytes + text.length;
    unsigned long retries = LEAST_RETRIES + RETRIES_A_BYTE * text.length;
    onig_set_retry_limit_in_match_of_match_param(pattern->limits, retries);
    onig_set_retry_limit_in_search_of_match_param(pattern->limits, retries);
    for (size_t from = match->end;; from += character_length(text.bytes[from])) {
        int code = onig_search_with_param(pattern->regex, bytes, end, bytes + from, end, pattern->region,
                                          ONIG_OPTION_NONE, pattern->limits);
        if (code == ONIG_MISMATCH) break;
        if (code == ONIGERR_MEMORY) return fail_memory(error);
        if (code < 0) return fail(error, "a pattern of the model's tokenizer backtracks too much on this text");
        /* An empty match where the last one ended does not count. */
        if (!match->found || (size_t)pattern->region->end[0] > match->end) {
            *match = (struct match){true, (size_t)pattern->region->beg[0], (size_t)pattern->region->end[0]};
            return true;
        }
        if (from == text.length) break;
    }
    match->found = false;
    return true;
}
