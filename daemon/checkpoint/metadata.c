/* GGUF's keys and values. */
#include "daemon/checkpoint/metadata.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/arithmetic.h"

int metadata_type_bytes(enum metadata_type type) {
    static const int bytes[METADATA_TYPE_COUNT] = {
        [METADATA_U8] = 1,  [METADATA_I8] = 1,  [METADATA_BOOL] = 1, [METADATA_U16] = 2,
        [METADATA_I16] = 2, [METADATA_U32] = 4, [METADATA_I32] = 4,  [METADATA_F32] = 4,
        [METADATA_U64] = 8, [METADATA_I64] = 8, [METADATA_F64] = 8,
    };
    return bytes[type];
}

static int compare_keys(const void *left, const void *right) {
    const struct metadata_text *a = &((const struct metadata_value *)left)->key;
    const struct metadata_text *b = &((const struct metadata_value *)right)->key;
    int order = memcmp(a->bytes, b->bytes, min64(a->length, b->length));
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

void metadata_sort(struct metadata *metadata) {
    if (metadata->count) qsort(metadata->values, metadata->count, sizeof *metadata->values, compare_keys);
}

const struct metadata_value *metadata_find(const struct metadata *metadata, const char *key) {
    struct metadata_value wanted = {.key = {key, (int64_t)strlen(key)}};
    return metadata->count ? bsearch(&wanted, metadata->values, metadata->count, sizeof wanted, compare_keys) : NULL;
}

union number {
    int8_t i8;
    int16_t i16;
    int32_t i32;
    int64_t i64; /* also any narrower unsigned value: the rest is zero */
    float f32;
    double f64;
};

static bool element(const struct metadata_value *value, int64_t index, union number *number) {
    if (!value || index < 0 || index >= value->count) return false;
    int64_t bytes = metadata_type_bytes(value->type);
    number->i64 = 0;
    if (bytes) memcpy(number, value->data + index * bytes, bytes);
    return bytes != 0;
}

bool metadata_integer(const struct metadata_value *value, int64_t index, int64_t *out) {
    union number number;
    if (!element(value, index, &number) || value->type == METADATA_F32 || value->type == METADATA_F64) return false;
    if (value->type == METADATA_U64 && number.i64 < 0) return false;
    *out = value->type == METADATA_I8    ? number.i8
           : value->type == METADATA_I16 ? number.i16
           : value->type == METADATA_I32 ? number.i32
                                         : number.i64;
    return true;
}

bool metadata_number(const struct metadata_value *value, int64_t index, double *out) {
    int64_t integer;
    union number number;
    if (metadata_integer(value, index, &integer)) {
        *out = (double)integer;
        return true;
    }
    if (!element(value, index, &number) || value->type == METADATA_U64) return false;
    *out = value->type == METADATA_F32 ? number.f32 : number.f64;
    return true;
}

bool metadata_string(const struct metadata_value *value, int64_t index, struct metadata_text *out) {
    if (!value || value->type != METADATA_STRING || index < 0 || index >= value->count) return false;
    *out = value->texts[index];
    return true;
}

void metadata_free(struct metadata *metadata) {
    for (int64_t i = 0; i < metadata->count; i++) free(metadata->values[i].texts);
    free(metadata->values);
    free(metadata->header);
    *metadata = (struct metadata){0};
}
