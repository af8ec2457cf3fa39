/* A model's settings, read alike from config.json and from GGUF's keys.
 *
 * Each getter takes the key in config.json and the key after "ARCHITECTURE." in GGUF; either may be NULL. It returns
 * the file's value, or else the family's default, or else `fallback`. A bad value is recorded as a fault, and a
 * harmless one is returned in its place, so that callers need to check only once, at the end. Getters record the values
 * that they read, so that the others can be named. */
#pragma once

#include <math.h>
#include <stddef.h>

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/checkpoint/faults.h"

/* As a fallback: the file must have the key. */
#define REQUIRED NAN

/* The largest width or count of anything in a model. Products of two fit 64 bits with room to spare. */
enum { MAX_SETTING_COUNT = 1 << 24 };

/* What transformers assumes where config.json lacks a key. A list ends with a NULL key. */
struct setting_default {
    const char *key;
    double value;
};

struct settings {
    const char *origin;                     /* the file, for messages */
    struct json_object *config;             /* config.json, or an object within it */
    const struct setting_default *defaults; /* or NULL */
    const struct metadata *metadata;        /* NULL unless the file is GGUF */
    const char *architecture;
    struct json_object *overrides; /* optional: keys of config.json that the user gave with --rope-scaling */
    struct faults *faults;
    struct lh_table *read; /* optional: the addresses of the values that were read */
};

/* Whether the file has the key, with a value other than null. Neither of these counts as reading it. */
bool setting_given(const struct settings *s, const char *key, const char *gguf_key);
bool setting_is_null(const struct settings *s, const char *key);

/* The value in config.json as it is, or NULL. The members of an object count as read only once a getter reads them. */
struct json_object *setting_json(const struct settings *s, const char *key);

/* For a key that other settings have made idle: counts it as read. */
void setting_dismiss(const struct settings *s, const char *key, const char *gguf_key);

/* Counts a key as read if it has the value that kmoe uses anyway. False if it has another. */
bool setting_accept(const struct settings *s, const char *key, const char *gguf_key, double value);

/* Whether GGUF has a list under the key. */
bool setting_is_list(const struct settings *s, const char *gguf_key);

/* A finite number, not below zero. */
double setting_number(const struct settings *s, const char *key, const char *gguf_key, double fallback);
double setting_positive(const struct settings *s, const char *key, const char *gguf_key, double fallback);

/* A number below zero, or 0 for no bound, which a file says with null or minus infinity. */
double setting_lower_bound(const struct settings *s, const char *key, const char *gguf_key, double fallback);

/* A whole number, from `min` to MAX_SETTING_COUNT. */
int setting_count(const struct settings *s, const char *key, const char *gguf_key, double fallback, int min);

bool setting_flag(const struct settings *s, const char *key, const char *gguf_key, bool fallback);

/* The text lasts until the end of the statement, unless it is copied. */
struct excerpt setting_text(const struct settings *s, const char *key, const char *gguf_key, const char *fallback);

/* The index of the value among `choices`, which end with NULL. The first is the default. */
int setting_choice(const struct settings *s, const char *key, const char *gguf_key, const char *const *choices);

/* A list with one of two names for each layer: sets `second` [layers] by it. False if there is no such key. */
bool setting_layer_kinds(const struct settings *s, const char *key, const char *first_name, const char *second_name,
                         int layers, bool *second);

/* A list with one of `names`, which end with NULL, for each layer: sets `choices` [layers] to their indices. False if
 * there is no such key. */
bool setting_layer_choices(const struct settings *s, const char *key, const char *const *names, int layers,
                           int *choices);

/* Likewise for a list of whole numbers, or of flags. */
bool setting_layer_counts(const struct settings *s, const char *key, const char *gguf_key, int layers, int *counts);

/* A list of whole numbers, of any length. One number is a list of one, and an absent key an empty list. */
struct setting_integers {
    struct json_object *json;
    const struct metadata_value *gguf;
    int64_t count;
};

struct setting_integers setting_integers(const struct settings *s, const char *key, const char *gguf_key);
/* -1 for anything but a whole number. */
int64_t setting_integer_at(struct setting_integers list, int64_t index);

/* Records that the key's value cannot be used: 'FILE: "KEY" is VALUE, but REASON'. */
void setting_refuse(const struct settings *s, const char *key, const char *gguf_key, const char *reason, ...)
    __attribute__((format(printf, 4, 5)));

/* Likewise for a key that the shapes of tensors follow from, so that they are not checked against it. */
#define setting_refuse_size(s, ...) ((s)->faults->sizes_unknown = true, setting_refuse(s, __VA_ARGS__))
