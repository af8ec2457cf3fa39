/* A tokenizer with a token for each byte. */
#pragma once

#include "client/text/tokenizer.h"

enum { BYTES = 256 };

struct kmoe_tokenizer *byte_tokenizer(const char *chat_template);
