/* GGUF holds only a name for a pre-tokenizer. This finds the name that stands for a tokenizer's own steps. */
#pragma once

#include "daemon/checkpoint/vocabulary/builder.h"

/* False if no known pre-tokenizer splits text as this one does. */
bool pre_tokenizer_name(const Kmoe__Tokenizer *tokenizer, char *name, size_t size);
