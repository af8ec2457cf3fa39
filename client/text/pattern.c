/* Regular expressions. No other file knows that they are Oniguruma's. */
#include "client/text/pattern.h"

#include <oniguruma.h>
#include <pthread.h>

/* Steps back in one search. Real patterns take a few for each byte. */
enum { MIN_RETRIES = 10000000, RETRIES_A_BYTE = 64 };
/* Oniguruma's stack has an entry or more for each character of a match. */
enum { MIN_STACK_ENTRIES = 1024, STACK_ENTRY_BYTES = 32 };

struct pattern {
    OnigRegex regex;
};

struct pattern_scratch {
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
    if (pattern)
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
    free(pattern);
}

void pattern_scratch_free(struct pattern_scratch *scratch) {
    if (!scratch) return;
    if (scratch->region) onig_region_free(scratch->region, 1);
    if (scratch->limits) onig_free_match_param(scratch->limits);
    free(scratch);
}

static struct pattern_scratch *scratch_create(void) {
    struct pattern_scratch *scratch = calloc(1, sizeof *scratch);
    if (scratch && (scratch->region = onig_region_new()) && (scratch->limits = onig_new_match_param())) return scratch;
    pattern_scratch_free(scratch);
    return NULL;
}

/* Oniguruma cannot ask for memory, so a search whose stack is too small starts again with twice as much. */
static int search(const struct pattern *pattern, struct pattern_scratch *scratch, struct span text, size_t from) {
    const OnigUChar *bytes = (const OnigUChar *)text.bytes, *end = bytes + text.length;
    for (size_t entries = MIN_STACK_ENTRIES; entries <= INT32_MAX && memory_take(entries * STACK_ENTRY_BYTES);
         entries *= 2) {
        onig_set_match_stack_limit_size_of_match_param(scratch->limits, (unsigned)entries);
        int code = onig_search_with_param(pattern->regex, bytes, end, bytes + from, end, scratch->region,
                                          ONIG_OPTION_NONE, scratch->limits);
        memory_give(entries * STACK_ENTRY_BYTES);
        if (code != ONIGERR_MATCH_STACK_LIMIT_OVER) return code;
    }
    return ONIGERR_MEMORY;
}

bool pattern_next(const struct pattern *pattern, struct pattern_scratch **scratch, struct span text,
                  struct regex_match *match, struct error *error) {
    if (!*scratch && !(*scratch = scratch_create())) return fail_memory(error);
    const OnigRegion *region = (*scratch)->region;
    unsigned long retries = MIN_RETRIES + RETRIES_A_BYTE * text.length;
    onig_set_retry_limit_in_match_of_match_param((*scratch)->limits, retries);
    onig_set_retry_limit_in_search_of_match_param((*scratch)->limits, retries);
    for (size_t from = match->end;; from += character_length(text.bytes[from])) {
        int code = search(pattern, *scratch, text, from);
        if (code == ONIG_MISMATCH) break;
        if (code == ONIGERR_MEMORY) return fail_memory(error);
        if (code < 0) return fail(error, "a pattern of the model's tokenizer backtracks too much on this text");
        /* An empty match where the last one ended does not count. */
        if (!match->found || (size_t)region->end[0] > match->end) {
            *match = (struct regex_match){true, (size_t)region->beg[0], (size_t)region->end[0]};
            return true;
        }
        if (from == text.length) break;
    }
    match->found = false;
    return true;
}
