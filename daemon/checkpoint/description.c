/* Releasing a description. */
#include "daemon/checkpoint/description.h"

#include <stdlib.h>

void description_free(struct description *description) {
    for (int i = 0; i < description->weight_count; i++) {
        free(description->weights[i].sources);
        free(description->weights[i].name);
    }
    free(description->weights);
    free(description->layer);
    free(description->rope.frequencies);
    free(description->name);
    *description = (struct description){0};
}
