/* A model's settings, from config.json or GGUF's keys. */
#include "daemon/checkpoint/families/settings.h"

#include <float.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "proto/support/json.h"

static struct json_object * override(const struct settings *s, const char *key) {
    return key ? json_member(s->overrides, key) : NULL;
}

static struct excerpt full_key(const struct settings *s, const char *key, const char *gguf_key) {
    struct excerpt name = {{0}};
    if (s->metadata && gguf_key) snprintf(name.text, sizeof name.text, "%s.%s", s->architecture, gguf_key);
    if (key && (!s->metadata || !gguf_key || override(s, key))) snprintf(name.text, sizeof name.text, "%s", key);
    return name;
}

static struct json_object *config_value(const struct settings *s, const char *key) {
    return s->metadata || !key || override(s, key) ? override(s, key) : json_member(s->config, key);
}

static const struct metadata_value *gguf_value(const struct settings *s, const char *gguf_key) {
    return s->metadata && gguf_key ? metadata_find(s->metadata, full_key(s, NULL, gguf_key).text) : NULL;
}

bool setting_given(const struct settings *s, const char *key, const char *gguf_key) {
    return config_value(s, key) || gguf_value(s, gguf_key);
}

bool setting_is_null(const struct settings *s, const char *key) {
    return !s->metadata && key && json_object_object_get_ex(s->config, key, NULL) && !config_value(s, key);
}

static void mark_read(const struct settings *s, const void *value) {
    if (value && s->read && !lh_table_lookup_entry(s->read, value) && lh_table_insert(s->read, value, NULL) != 0)
        faults_add(s->faults, "out of memory");
}

void setting_dismiss(const struct settings *s, const char *key, const char *gguf_key) {
    mark_read(s, override(s, key));
    mark_read(s, key ? json_member(s->config, key) : NULL);
    mark_read(s, gguf_value(s, gguf_key));
}

struct json_object *setting_json(const struct settings *s, const char *key) {
    setting_dismiss(s, key, NULL);
    return config_value(s, key);
}

bool setting_is_list(const struct settings *s, const char *gguf_key) {
    const struct metadata_value *value = gguf_value(s, gguf_key);
    return value && value->array;
}

/* A GGUF array with one value for each layer counts as a number if they are all the same. */
static bool read_number(const struct settings *s, const char *key, const char *gguf_key, double *number) {
    struct json_object *json = config_value(s, key);
    *number = json_object_get_double(json);
    if (json) return json_is_number(json) || json_object_is_type(json, json_type_boolean);
    const struct metadata_value *value = gguf_value(s, gguf_key);
    if (!metadata_number(value, 0, number)) return false;
    double other;
    for (int64_t i = 1; metadata_number(value, i, &other); i++)
        if (other != *number) return false;
    return true;
}

bool setting_accept(const struct settings *s, const char *key, const char *gguf_key, double value) {
    double number;
    if (!setting_given(s, key, gguf_key)) return true;
    if (!read_number(s, key, gguf_key, &number) || !(fabs(number - value) <= FLT_EPSILON * fabs(value))) return false;
    setting_dismiss(s, key, gguf_key);
    return true;
}

static struct excerpt show_value(const struct settings *s, const char *key, const char *gguf_key) {
    struct json_object *json = config_value(s, key);
    if (json) {
        const char *text = json_object_to_json_string_ext(json, JSON_C_TO_STRING_NOSLASHESCAPE);
        return excerpt_of(text, (int64_t)strlen(text));
    }
    if (setting_is_null(s, key)) return (struct excerpt){"null"};
    struct excerpt shown = {"missing"};
    struct metadata_text text;
    double number;
    if (metadata_string(gguf_value(s, gguf_key), 0, &text))
        snprintf(shown.text, sizeof shown.text, "\"%s\"", excerpt_of(text.bytes, text.length).text);
    else if (read_number(s, key, gguf_key, &number))
        snprintf(shown.text, sizeof shown.text, "%.10g", number);
    else if (gguf_value(s, gguf_key))
        snprintf(shown.text, sizeof shown.text, "a list of differing values");
    return shown;
}

void setting_refuse(const struct settings *s, const char *key, const char *gguf_key, const char *reason, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, reason);
    vsnprintf(text, sizeof text, reason, arguments);
    va_end(arguments);
    faults_add(s->faults, "%s: \"%s\" is %s, but %s", override(s, key) ? "--rope-scaling" : s->origin,
               full_key(s, key, gguf_key).text, show_value(s, key, gguf_key).text, text);
}

/* NaN if the key is required and absent, or is not a number. */
static double find_number(const struct settings *s, const char *key, const char *gguf_key, double fallback) {
    double number;
    setting_dismiss(s, key, gguf_key);
    if (setting_given(s, key, gguf_key)) return read_number(s, key, gguf_key, &number) ? number : NAN;
    if (s->metadata || !key || setting_is_null(s, key)) return fallback;
    for (const struct setting_default *entry = s->defaults; entry && entry->key; entry++)
        if (strcmp(entry->key, key) == 0) return entry->value;
    return fallback;
}

double setting_number(const struct settings *s, const char *key, const char *gguf_key, double fallback) {
    double number = find_number(s, key, gguf_key, fallback);
    if (number >= 0 && number <= FLT_MAX) return number;
    setting_refuse(s, key, gguf_key, "it must be a finite number, 0 or more");
    return 1;
}

double setting_positive(const struct settings *s, const char *key, const char *gguf_key, double fallback) {
    double number = find_number(s, key, gguf_key, fallback);
    /* Among the model's own settings, transformers gives no meaning to a null scale. Among RoPE's, it does. */
    if (number >= FLT_MIN && number <= FLT_MAX && !(s->defaults && setting_is_null(s, key))) return number;
    setting_refuse(s, key, gguf_key, "it must be a finite number above 0");
    return 1;
}

double setting_lower_bound(const struct settings *s, const char *key, const char *gguf_key, double fallback) {
    if (!setting_given(s, key, gguf_key)) return setting_is_null(s, key) ? 0 : fallback;
    double number = find_number(s, key, gguf_key, fallback);
    if (number <= -FLT_MIN) return number >= -FLT_MAX ? number : 0;
    setting_refuse(s, key, gguf_key, "it must be a number below 0");
    return 0;
}

int setting_count(const struct settings *s, const char *key, const char *gguf_key, double fallback, int min) {
    double number = find_number(s, key, gguf_key, fallback);
    if (number >= min && number <= MAX_SETTING_COUNT && number == floor(number)) return (int)number;
    /* A fallback that is out of range comes from another setting, which has been refused. */
    if (!s->faults->sizes_unknown || isnan(fallback) || setting_given(s, key, gguf_key))
        setting_refuse_size(s, key, gguf_key, "it must be a whole number from %d to %d", min, MAX_SETTING_COUNT);
    return min > 1 ? min : 1;
}

bool setting_flag(const struct settings *s, const char *key, const char *gguf_key, bool fallback) {
    double number = find_number(s, key, gguf_key, fallback);
    if (number != 0 && number != 1) setting_refuse(s, key, gguf_key, "it must be true or false");
    return number == 1;
}

struct excerpt setting_text(const struct settings *s, const char *key, const char *gguf_key, const char *fallback) {
    setting_dismiss(s, key, gguf_key);
    struct json_object *json = config_value(s, key);
    struct metadata_text text = {fallback, (int64_t)strlen(fallback)};
    if (json_object_is_type(json, json_type_string))
        text = (struct metadata_text){json_object_get_string(json), json_object_get_string_len(json)};
    else if (!metadata_string(gguf_value(s, gguf_key), 0, &text) && setting_given(s, key, gguf_key))
        setting_refuse(s, key, gguf_key, "it must be a string");
    return excerpt_of(text.bytes, text.length);
}

/* -1 if it is none of them. */
static int find_name(const char *text, const char *const *names) {
    for (int i = 0; text && names[i]; i++)
        if (strcmp(text, names[i]) == 0) return i;
    return -1;
}

struct name_list {
    char text[256];
};

static struct name_list show_names(const char *const *names, const char *last_joint) {
    struct name_list list = {""};
    for (int i = 0; names[i]; i++) {
        size_t used = strlen(list.text);
        const char *joint = names[i + 1] ? ", " : last_joint;
        snprintf(list.text + used, sizeof list.text - used, "%s\"%s\"", i ? joint : "", names[i]);
    }
    return list;
}

int setting_choice(const struct settings *s, const char *key, const char *gguf_key, const char *const *choices) {
    int choice = find_name(setting_text(s, key, gguf_key, choices[0]).text, choices);
    if (choice >= 0) return choice;
    setting_refuse(s, key, gguf_key, "kmoe implements only %s", show_names(choices, " and ").text);
    return 0;
}

static struct json_object *item_of(struct json_object *list, int index) {
    return json_object_is_type(list, json_type_array) ? json_object_array_get_idx(list, index) : NULL;
}

/* -1, and a fault, if the layer has none of the names. */
static int layer_choice(const struct settings *s, const char *key, const char *const *names, int layers, int layer) {
    int choice = find_name(json_object_get_string(item_of(config_value(s, key), layer)), names);
    if (choice < 0)
        setting_refuse_size(s, key, NULL, "it must have %s for each of the %d layers", show_names(names, " or ").text,
                            layers);
    return choice;
}

bool setting_layer_kinds(const struct settings *s, const char *key, const char *first_name, const char *second_name,
                         int layers, bool *second) {
    const char *const names[] = {first_name, second_name, NULL};
    if (!setting_json(s, key)) return false;
    for (int layer = 0, choice; layer < layers && (choice = layer_choice(s, key, names, layers, layer)) >= 0; layer++)
        second[layer] = choice;
    return true;
}

bool setting_layer_choices(const struct settings *s, const char *key, const char *const *names, int layers,
                           int *choices) {
    if (!setting_json(s, key)) return false;
    for (int layer = 0, choice; layer < layers && (choice = layer_choice(s, key, names, layers, layer)) >= 0; layer++)
        choices[layer] = choice;
    return true;
}

bool setting_layer_counts(const struct settings *s, const char *key, const char *gguf_key, int layers, int *counts) {
    if (!setting_given(s, key, gguf_key)) return false;
    setting_dismiss(s, key, gguf_key);
    for (int layer = 0; layer < layers; layer++) {
        struct json_object *item = item_of(config_value(s, key), layer);
        bool numeric = json_is_number(item);
        double number = numeric ? json_object_get_double(item) : -1;
        metadata_number(gguf_value(s, gguf_key), layer, &number);
        if (!(number >= 0 && number <= MAX_SETTING_COUNT && number == floor(number))) {
            setting_refuse_size(s, key, gguf_key, "it must have a whole number for each of the %d layers", layers);
            break;
        }
        counts[layer] = (int)number;
    }
    return true;
}

struct setting_integers setting_integers(const struct settings *s, const char *key, const char *gguf_key) {
    setting_dismiss(s, key, gguf_key);
    struct setting_integers list = {config_value(s, key), gguf_value(s, gguf_key), 0};
    if (list.gguf) list.count = list.gguf->count;
    if (list.json)
        list.count = json_object_is_type(list.json, json_type_array) ? (int64_t)json_object_array_length(list.json) : 1;
    return list;
}

int64_t setting_integer_at(struct setting_integers list, int64_t index) {
    int64_t value = -1;
    struct json_object *json =
        json_object_is_type(list.json, json_type_array) ? item_of(list.json, (int)index) : list.json;
    metadata_integer(list.gguf, index, &value);
    return json_object_is_type(json, json_type_int) ? json_object_get_int64(json) : value;
}
