/* Regular expressions as Python's re.search reads them. */
#pragma once

#include "proto/support/error.h"

struct pattern;

/* NULL on failure. */
struct pattern *pattern_compile(const char *source, struct error *error);
void pattern_free(struct pattern *pattern);

/* Fails if the search backtracks without end. */
bool pattern_search(const struct pattern *pattern, const char *text, bool *found, struct error *error);
