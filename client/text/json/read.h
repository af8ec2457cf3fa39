/* Reading JSON strictly, and within limits. */
#pragma once

#include <json.h>

#include "client/text/span.h"

/* One JSON value and nothing else. `error` may be NULL. */
bool json_read(struct span text, struct json_object **value, struct error *error);

/* "" for what is not a string, and 0 for what is not a list. A NUL follows the text. */
struct span json_text(struct json_object *value);
size_t json_count(struct json_object *value);
