/* A KTransformers optimize-rules file, reduced to what bears on placement. */
#pragma once

#include "daemon/placement/pins.h"
#include "daemon/placement/rules/pattern.h"

enum { MAX_RULES = 1000 };

/* A device as the file names it; DEVICE_ANY where it names none. */
struct choice {
    int device, line;
};

/* From this layer on, the pass runs on another device. */
struct transfer_point {
    int layer;
    struct choice to;
};

struct placement_rule {
    int line;
    struct name_pattern *name; /* NULL matches every name */
    unsigned kinds;            /* of enum module_kind; 0 for a class that is unknown */
    bool recursive;
    struct choice generate, prefill;
    int transfer_count;
    struct transfer_point *transfers;
};

struct rules {
    const char *path;
    int count;
    struct placement_rule *at;
    bool names_kernels; /* some rule has replace.class or an *_op key */
};

/* The caller calls rules_free either way. Messages leave the path to the caller. */
bool rules_read(struct rules *rules, const char *path, struct error *error);
void rules_free(struct rules *rules);
