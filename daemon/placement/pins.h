/* Devices that the user has fixed. The planner chooses the rest. */
#pragma once

#include "daemon/placement/plan.h"
#include "proto/support/error.h"

enum { DEVICE_ANY = MAX_DEVICES };

/* Each value is a device or DEVICE_ANY. */
struct pins {
    int embedding, head;
    struct layer_plan *layer; /* [layers] */
    uint8_t *expert;          /* [layers][experts] */
    int gpus, gpus_line;      /* the GPUs that the rules need, and the first line that names the last */
};

/* With nothing fixed. */
bool pins_create(struct pins *pins, const struct description *description, struct error *error);
void pins_clear(struct pins *pins, const struct description *description);
void pins_free(struct pins *pins);
