/* Regular expressions, as Hugging Face's tokenizers match them. */
#pragma once

#include "client/text/span.h"

struct pattern;

/* NULL sets the error. */
struct pattern *pattern_compile(const char *source, struct error *error);
void pattern_free(struct pattern *pattern);

/* Starts out zero, and then holds the latest match, which may be empty. */
struct match {
    bool found;
    size_t start, end;
};

/* Goes on to the next match in `text`, which is valid UTF-8, or clears `found`. Fails on runaway backtracking. */
bool pattern_next(struct pattern *pattern, struct span text, struct match *match, struct error *error);
