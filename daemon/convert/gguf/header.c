/* Writing GGUF's keys. */
#include "daemon/convert/gguf/header.h"

void gguf_add_string(struct bytes *bytes, struct metadata_text text) {
    bytes_add_number(bytes, text.length, 8);
    bytes_add(bytes, text.bytes, text.length);
}

static void put_key(struct gguf_keys *keys, struct metadata_text key, enum metadata_type type) {
    keys->count++;
    gguf_add_string(&keys->bytes, key);
    bytes_add_number(&keys->bytes, type, 4);
}

void gguf_put(struct gguf_keys *keys, const struct metadata_value *value) {
    put_key(keys, value->key, value->array ? METADATA_ARRAY : value->type);
    if (value->array) {
        bytes_add_number(&keys->bytes, value->type, 4);
        bytes_add_number(&keys->bytes, value->count, 8);
    }
    if (value->type == METADATA_STRING)
        gguf_add_string(&keys->bytes, *value->texts);
    else
        bytes_add(&keys->bytes, value->data, value->count * metadata_type_bytes(value->type));
}

void gguf_put_integer(struct gguf_keys *keys, const char *key, enum metadata_type type, int64_t value) {
    put_key(keys, text_of(key), type);
    bytes_add_number(&keys->bytes, value, metadata_type_bytes(type));
}

void gguf_put_float(struct gguf_keys *keys, const char *key, double value) {
    put_key(keys, text_of(key), METADATA_F32);
    bytes_add(&keys->bytes, &(float){(float)value}, sizeof(float));
}

void gguf_put_text(struct gguf_keys *keys, const char *key, const char *text) {
    put_key(keys, text_of(key), METADATA_STRING);
    gguf_add_string(&keys->bytes, text_of(text));
}

void gguf_put_array(struct gguf_keys *keys, const char *key, enum metadata_type type, int64_t count) {
    put_key(keys, text_of(key), METADATA_ARRAY);
    bytes_add_number(&keys->bytes, type, 4);
    bytes_add_number(&keys->bytes, count, 8);
}
