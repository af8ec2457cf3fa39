/* Regular expressions, as Hugging Face's tokenizers match them. */
#pragma once

#include "client/text/span.h"

/* It does not change once compiled, so any number of threads may search with it at once. */
struct pattern;

/* NULL sets the error. */
struct pattern *pattern_compile(const char *source, struct error *error);
void pattern_free(struct pattern *pattern);

/* Starts out zero, and then holds the latest match, which may be empty. */
struct regex_match {
    bool found;
    size_t start, end;
};

/* Scratch for one thread's searches, with any patterns. It starts out NULL. */
struct pattern_scratch;
void pattern_scratch_free(struct pattern_scratch *scratch);

/* Goes on to the next match in `text`, which is valid UTF-8, or clears `found`. Fails on runaway backtracking. */
bool pattern_next(const struct pattern *pattern, struct pattern_scratch **scratch, struct span text,
                  struct regex_match *match, struct error *error);
