/* Regular expressions as Python's re.search reads them. */
#pragma once

#include "proto/support/error.h"

struct name_pattern;

/* NULL on failure. */
struct name_pattern *name_pattern_compile(const char *source, struct error *error);
void name_pattern_free(struct name_pattern *pattern);

/* Fails if the search backtracks without end. */
bool name_pattern_search(const struct name_pattern *pattern, const char *text, bool *found, struct error *error);
