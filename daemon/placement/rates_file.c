/* The file of rates. It is JSON:
 *     {"format": "kmoe-rates", "version": 1, "records": {KEY: {"time": …, "disturbed": false, "rates": {NAME: …}}}}
 * A key names a device and all that its rates depend on, so hosts may share the file. */
#include "daemon/placement/rates_file.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "daemon/placement/rates.h"
#include "daemon/placement/state_file.h"
#include "proto/support/json.h"
#include "proto/support/log.h"

static const struct state_format FORMAT = {"kmoe-rates", 1, "it is damaged, or not a file of rates"};
static const double MIN_RATE = 1e3, MAX_RATE = 1e18, OLD_SECONDS = 30 * 24 * 3600;

static void add_rate(struct rate_list *list, const char *type, const char *name, double *value) {
    struct named_rate *rate = &list->rate[list->count++];
    snprintf(rate->name, sizeof rate->name, "%s%s%s", type ? type : "", type ? " " : "", name);
    rate->general = type ? name : NULL;
    rate->value = value;
}

void rate_list_make(struct rate_list *list, struct rates *rates, const struct description *d, int device) {
    list->count = 0;
    if (device != DEVICE_HOST) {
        add_rate(list, NULL, "link", &rates->gpu[device].link);
        add_rate(list, NULL, "memory", &rates->gpu[device].memory);
        add_rate(list, NULL, "attention", &rates->gpu[device].attention);
        add_rate(list, NULL, "gemm", &rates->gpu[device].gemm);
        return;
    }
    bool types[TYPE_ID_LIMIT];
    rates_mark_types(d, types);
    add_rate(list, NULL, "ram", &rates->ram);
    for (int type = 0; type < TYPE_ID_LIMIT; type++) {
        if (!types[type]) continue;
        add_rate(list, format_of(type)->name, "bytes", &rates->cpu[type].bytes);
        add_rate(list, format_of(type)->name, "operations", &rates->cpu[type].operations);
    }
}

static bool are_sound(json_object *records) {
    if (!records) return false;
    json_object_object_foreach(records, key, record) {
        (void)key;
        json_object *rates = json_typed(record, "rates", json_type_object);
        if (!rates) return false;
        json_object_object_foreach(rates, name, rate) {
            (void)name;
            double value = json_object_get_double(rate);
            if (!json_is_number(rate) || !(value >= MIN_RATE && value <= MAX_RATE)) return false;
        }
    }
    return true;
}

/* NULL for counts in such a place as /dev/null. */
static char *path_beside(const char *counts_path) {
    struct stat status;
    if (!counts_path || (stat(counts_path, &status) == 0 && !S_ISREG(status.st_mode))) return NULL;
    const char *dot = strrchr(counts_path, '.');
    size_t stem = dot && !strcmp(dot, ".json") ? (size_t)(dot - counts_path) : strlen(counts_path);
    char *path = NULL;
    return asprintf(&path, "%.*s.rates.json", (int)stem, counts_path) < 0 ? NULL : path;
}

void rates_file_open(struct rates_file *file, const char *counts_path) {
    *file = (struct rates_file){.path = path_beside(counts_path)};
    json_object *root = NULL;
    const char *fault = file->path ? state_file_read(file->path, &FORMAT, &root) : NULL;
    json_object *records = json_typed(root, "records", json_type_object);
    if (root && !are_sound(records)) fault = "its rates are damaged";
    if (fault) {
        log_warning("ignoring the rates in %s: %s; remove it, or name another with --expert-counts", file->path, fault);
        free(file->path);
        file->path = NULL;
    } else {
        file->records = json_object_get(records);
    }
    json_object_put(root);
}

enum record_state rates_file_get(const struct rates_file *file, const char *key, const struct rate_list *list) {
    json_object *record = json_member(file->records, key), *rates = json_member(record, "rates");
    bool whole = true;
    for (const struct named_rate *rate = list->rate; rate < list->rate + list->count; rate++) {
        json_object *value = json_member(rates, rate->name);
        if (!value && rate->general) value = json_member(rates, rate->general);
        if (value) *rate->value = json_object_get_double(value);
        whole = whole && value;
    }
    if (!whole) return RECORD_ABSENT;
    if (!(fabs((double)time(NULL) - json_object_get_double(json_member(record, "time"))) < OLD_SECONDS))
        return RECORD_OLD;
    return json_flag(record, "disturbed", false) ? RECORD_DISTURBED : RECORD_SOUND;
}

static json_object *object_member(json_object *object, const char *key) {
    if (object && !json_member(object, key)) json_object_object_add(object, key, json_object_new_object());
    return json_member(object, key);
}

/* The record keeps other types, which another quantisation of the model has. */
void rates_file_put(struct rates_file *file, const char *key, const struct rate_list *list, bool disturbed) {
    if (!file->records) file->records = json_object_new_object();
    json_object *record = object_member(file->records, key), *rates = object_member(record, "rates");
    if (!rates) return;
    json_object_object_add(record, "time", json_object_new_int64(time(NULL)));
    json_object_object_add(record, "disturbed", json_object_new_boolean(disturbed));
    for (const struct named_rate *rate = list->rate; rate < list->rate + list->count; rate++) {
        *rate->value = round(fmin(fmax(*rate->value, MIN_RATE), MAX_RATE)); /* as the next start will read it */
        json_object_object_add(rates, rate->name, json_object_new_int64((int64_t)*rate->value));
    }
}

static void write_members(const void *context, FILE *out) {
    const struct rates_file *file = context;
    fprintf(out, "\"records\": %s", json_object_to_json_string_ext(file->records, JSON_C_TO_STRING_PRETTY));
}

bool rates_file_save(const struct rates_file *file) {
    if (!file->path || !file->records) return false;
    if (state_file_write(file->path, &FORMAT, write_members, file)) return true;
    log_warning("cannot keep the rates in %s: %s; name another place with --expert-counts", file->path,
                strerror(errno));
    return false;
}

void rates_file_close(struct rates_file *file) {
    json_object_put(file->records);
    free(file->path);
    *file = (struct rates_file){0};
}
