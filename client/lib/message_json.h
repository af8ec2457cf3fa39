/* Any message of the protocol as JSON, so that a new field shows up with no new code. */
#pragma once

#include <json.h>
#include <protobuf-c/protobuf-c.h>

#define JSON_STYLE (JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE)

/* Fields keep their names, enum values become their names in lower case, and absent messages and bytes are left out. */
struct json_object *message_json(const ProtobufCMessage *message);

/* Seven significant digits. JSON has no infinity or NaN: those are null. */
struct json_object *real_json(double value);
