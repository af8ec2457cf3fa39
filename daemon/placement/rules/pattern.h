/* Regular expressions as Python's re.search reads them. */
#pragma once

#include "proto/support/error.h"

struct pattern;

/* NULL on failure. */
struct pattern *name_pattern_compile(const char *source, struct error *error);
void name_pattern_free(struct pattern *pattern);

/* Fails if the search backtracks without end. */
bool name_pattern_search(const struct pattern *pattern, const char *text, bool *found, struct error *error);
