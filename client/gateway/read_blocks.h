/* Reads the conversation and the tools of Anthropic's /v1/messages. */
#pragma once

#include "client/gateway/catalog.h"

/* Reads tools, system and messages. A system message's effort replaces the request's. */
bool read_blocks(struct transcript *transcript, const struct json_field *body);
