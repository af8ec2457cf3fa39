/* Devices that the user has fixed. */
#include "daemon/placement/pins.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/placement/roles.h"

bool pins_create(struct pins *pins, const struct description *description, struct error *error) {
    *pins = (struct pins){
        .layer = calloc(description_all_layers(description), sizeof *pins->layer),
        .expert = malloc(expert_slots(description) + 1),
    };
    if (!pins->layer || !pins->expert) {
        pins_free(pins);
        return fail_memory(error);
    }
    pins_clear(pins, description);
    return true;
}

void pins_clear(struct pins *pins, const struct description *description) {
    pins->embedding = pins->head = DEVICE_ANY;
    pins->gpus = pins->gpus_line = 0;
    for (int layer = 0; layer < description_all_layers(description); layer++)
        pins->layer[layer] = (struct layer_plan){DEVICE_ANY, DEVICE_ANY, DEVICE_ANY};
    memset(pins->expert, DEVICE_ANY, expert_slots(description));
}

void pins_free(struct pins *pins) {
    free(pins->layer);
    free(pins->expert);
    *pins = (struct pins){0};
}
