/* GGUF's keys and values. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The values are GGUF's ids. */
enum metadata_type {
    METADATA_U8,
    METADATA_I8,
    METADATA_U16,
    METADATA_I16,
    METADATA_U32,
    METADATA_I32,
    METADATA_F32,
    METADATA_BOOL,
    METADATA_STRING,
    METADATA_ARRAY,
    METADATA_U64,
    METADATA_I64,
    METADATA_F64,
    METADATA_TYPE_COUNT
};

/* Bytes of the file. They may hold NUL, and none follows them. */
struct metadata_text {
    const char *bytes;
    int64_t length;
};

/* A single value is like an array of one. */
struct metadata_value {
    struct metadata_text key;
    enum metadata_type type; /* of the elements; METADATA_ARRAY for arrays of arrays, which cannot be read */
    bool array;
    int64_t count;
    const uint8_t *data;         /* numbers, as in the file */
    struct metadata_text *texts; /* [count], for strings */
};

struct metadata {
    int64_t count;
    struct metadata_value *values; /* sorted by key */
    uint8_t *header;               /* the start of the file, which the values point into */
    bool whole;                    /* all of it could be read */
};

/* NULL if absent. */
const struct metadata_value *metadata_find(const struct metadata *metadata, const char *key);

/* Element `index` of a value. Each is false, and leaves `out` alone, if `value` is NULL, has no such element, or is of
 * another kind. Integers include booleans, and numbers include integers. */
bool metadata_integer(const struct metadata_value *value, int64_t index, int64_t *out);
bool metadata_number(const struct metadata_value *value, int64_t index, double *out);
bool metadata_string(const struct metadata_value *value, int64_t index, struct metadata_text *out);

void metadata_sort(struct metadata *metadata);
void metadata_free(struct metadata *metadata);

/* The bytes of one number; 0 for strings and arrays. */
int metadata_type_bytes(enum metadata_type type);
