/* Writing the header of a GGUF file. */
#pragma once

#include "daemon/checkpoint/metadata.h"
#include "daemon/convert/stream/bytes.h"

enum { GGUF_ALIGNMENT = 32 };

/* Keys and their values, as the file has them. */
struct gguf_keys {
    struct bytes bytes;
    int64_t count;
};

void gguf_add_string(struct bytes *bytes, struct metadata_text text);

/* An array must be of numbers. */
void gguf_put(struct gguf_keys *keys, const struct metadata_value *value);
void gguf_put_integer(struct gguf_keys *keys, const char *key, enum metadata_type type, int64_t value);
void gguf_put_float(struct gguf_keys *keys, const char *key, double value);
void gguf_put_text(struct gguf_keys *keys, const char *key, const char *text);
/* The caller adds the elements to keys->bytes. */
void gguf_put_array(struct gguf_keys *keys, const char *key, enum metadata_type type, int64_t count);

static inline struct metadata_text text_of(const char *string) {
    return (struct metadata_text){string, (int64_t)__builtin_strlen(string)};
}
