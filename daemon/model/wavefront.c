/* Sorts the items by when they could start if each took the same time. So where GPUs take turns at the layers, one
 * begins a layer while another has chunks left in the layer before. */
#include "daemon/model/wavefront.h"

#include <stdlib.h>

#include "daemon/placement/long_pass.h"

static int by_time(const void *a, const void *b) {
    const struct wave_item *first = a, *second = b;
    return first->time != second->time ? first->time - second->time : first->rank - second->rank;
}

static int streaming_device(const struct layer_plan *place) {
    return place->prefill == DEVICE_HOST ? place->feed_forward : place->prefill;
}

static bool is_all_on(const struct layer_plan *place, int device) {
    return place->attention == device && place->feed_forward == device && streaming_device(place) == device;
}

/* Each of the two has its experts in one half of the staging memory, so neither may come in several rounds, and the
 * next layer's are copied late. That pays where nothing is streamed, or where the two take unequal times. */
static bool begins_pair(const struct description *d, const struct plan *plan, int layer, int chunks, const int *lag) {
    const struct layer_plan *place = &plan->layer[layer];
    bool resident = place[0].prefill == DEVICE_HOST && place[1].prefill == DEVICE_HOST;
    bool unequal = !layer_mixer(d, layer)->window != !layer_mixer(d, layer + 1)->window;
    bool ends_turn = layer + 2 >= d->layers || place[2].attention != place->attention;
    return is_all_on(place, place->attention) && is_all_on(place + 1, place->attention) && (resident || unequal) &&
           ends_turn && lag[layer] < chunks && lag[layer + 1] < chunks;
}

void wavefront_order(const struct description *d, const struct plan *plan, int first_layer, int end_layer, int chunks,
                     const int *lag, struct wave_item *items) {
    int device_free[MAX_DEVICES] = {0}, chunk_ready[MAX_LONG_PASS_CHUNKS] = {0}, count = 0;
    for (int layer = first_layer, layers; layer < end_layer; layer += layers) {
        const struct layer_plan *place = &plan->layer[layer];
        layers = 1 + (layer + 1 < end_layer && begins_pair(d, plan, layer, chunks, lag));
        int streaming = streaming_device(place), halves = 2 * layers;
        int time =
            (int)max64(max64(device_free[place->attention], device_free[place->feed_forward]), device_free[streaming]);
        const int behind[] = {0, lag[layer], lag[layer], lag[layer] + lag[layer + layers - 1]};
        for (int turn = 0; turn < halves * (chunks + behind[halves - 1]); turn++) {
            int half = turn % halves, chunk = turn / halves - behind[half];
            if (chunk < 0 || chunk >= chunks) continue;
            time = (int)max64(time, chunk_ready[chunk]);
            items[count] = (struct wave_item){layer + half / 2, chunk, half % 2, time, count};
            count++;
            chunk_ready[chunk] = ++time;
        }
        device_free[place->attention] = device_free[place->feed_forward] = device_free[streaming] = time;
    }
    qsort(items, count, sizeof *items, by_time);
}
