/* Reading JSON strictly, and within limits. */
#pragma once

#include <json.h>

#include "client/text/span.h"

/* The most that json-c and malloc spend on an object, with its first table, and on each member, besides its text. */
enum { JSON_OBJECT_BYTES = 832, JSON_MEMBER_BYTES = 192 };

/* The most memory that the text's tree takes. */
size_t json_tree_bytes(struct span text);

/* One JSON value and nothing else. The tree is counted with memory_take. `error` may be NULL. */
bool json_read(struct span text, struct json_object **value, struct error *error);

/* "" for what is not a string, and 0 for what is not a list. A NUL follows the text. */
struct span json_text(struct json_object *value);
size_t json_count(struct json_object *value);
