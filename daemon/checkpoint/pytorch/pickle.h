/* A Python pickle as inert data. Nothing in it is run: a call is only a value that names its function. */
#pragma once

#include "daemon/checkpoint/metadata.h"
#include "proto/support/error.h"

enum pickle_kind {
    PICKLE_OTHER, /* None, a float or a list */
    PICKLE_INTEGER,
    PICKLE_TEXT,
    PICKLE_GLOBAL, /* a class or a function; `text` is its name, without its module */
    PICKLE_TUPLE,
    PICKLE_CALL,      /* its items are a function and a tuple of arguments */
    PICKLE_PERSISTENT /* its one item is an id, of data outside the pickle */
};

struct pickle_value {
    enum pickle_kind kind;
    int64_t integer;
    struct metadata_text text;
    int count;
    const struct pickle_value **items;
};

/* One member of a dict, whether that is a plain one or the result of a call. */
struct pickle_member {
    const struct pickle_value *dict, *key, *value;
};

struct pickle {
    const struct pickle_value *root;
    int member_count;
    struct pickle_member *members;

    /* What those point into. */
    struct pickle_value *values;
    const struct pickle_value **items;
};

/* Texts point into `bytes`. Either way, call pickle_free. */
bool pickle_parse(struct pickle *pickle, const uint8_t *bytes, int size, struct error *error);
void pickle_free(struct pickle *pickle);

/* An item of a value of this kind. NULL for anything else, and for a `value` that is NULL. */
const struct pickle_value *pickle_item(const struct pickle_value *value, enum pickle_kind kind, int index);

/* Whether the value is of this kind and has this text. */
bool pickle_is(const struct pickle_value *value, enum pickle_kind kind, const char *text);
