/* Sorts the items by when they could start if each took the same time. So where GPUs take turns at the layers, one
 * begins a layer while another has chunks left in the layer before. */
#include "daemon/model/wavefront.h"

#include <stdlib.h>

#include "daemon/placement/long_pass.h"

static int by_time(const void *a, const void *b) {
    const struct wave_item *first = a, *second = b;
    return first->time != second->time ? first->time - second->time : first->rank - second->rank;
}

void wavefront_order(const struct plan *plan, int first_layer, int end_layer, int chunks, const int *lag,
                     struct wave_item *items) {
    int device_free[MAX_DEVICES] = {0}, chunk_ready[MAX_LONG_PASS_CHUNKS] = {0}, count = 0;
    for (int layer = first_layer; layer < end_layer; layer++) {
        const struct layer_plan *place = &plan->layer[layer];
        int streaming = place->prefill == DEVICE_HOST ? place->feed_forward : place->prefill;
        int time =
            (int)max64(max64(device_free[place->attention], device_free[place->feed_forward]), device_free[streaming]);
        for (int turn = 0; turn < 2 * (chunks + lag[layer]); turn++) {
            bool second = turn % 2;
            int chunk = turn / 2 - (second ? lag[layer] : 0);
            if (chunk < 0 || chunk >= chunks) continue;
            time = (int)max64(time, chunk_ready[chunk]);
            items[count] = (struct wave_item){layer, chunk, second, time, count};
            count++;
            chunk_ready[chunk] = ++time;
        }
        device_free[place->attention] = device_free[place->feed_forward] = device_free[streaming] = time;
    }
    qsort(items, count, sizeof *items, by_time);
}
