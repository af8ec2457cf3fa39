/* The file of measured rates, which lies beside the expert counts. */
#pragma once

#include <json-c/json.h>

#include "daemon/placement/plan.h"

struct rates_file {
    char *path;           /* NULL if nothing can be kept */
    json_object *records; /* by key */
};

/* One device's rates, by their names in a record. */
struct rate_list {
    int count;
    struct named_rate {
        char name[32];
        const char *general; /* optional: the name that serves in its place */
        double *value;
    } rate[1 + 2 * TYPE_ID_LIMIT];
};

/* The CPU's list has the model's types. */
void rate_list_make(struct rate_list *list, struct rates *rates, const struct description *d, int device);

enum record_state {
    RECORD_ABSENT,    /* or it lacks some of the list */
    RECORD_OLD,       /* by a month, in which RAM or firmware may have changed */
    RECORD_DISTURBED, /* other programs were at work while it was measured */
    RECORD_SOUND,
};

/* An absent, damaged or foreign file has no records, and the last two give a warning. `counts_path` may be NULL. */
void rates_file_open(struct rates_file *file, const char *counts_path);

/* Sets those of the list that the record has. */
enum record_state rates_file_get(const struct rates_file *file, const char *key, const struct rate_list *list);
void rates_file_put(struct rates_file *file, const char *key, const struct rate_list *list, bool disturbed);

/* A failure is one warning. */
bool rates_file_save(const struct rates_file *file);
void rates_file_close(struct rates_file *file);
