/* An expert is kept by how often it is chosen, not by how lately. A long prompt sweeps through all of them, and would
 * empty a cache of the latest just before each was needed again. */
#include "daemon/store/shelves.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/placement/layout.h"
#include "proto/support/size.h"

enum { LEAST_PLACES = 2, REMEMBERED_TOKENS = 256 };

static int64_t expert_bytes(const struct description *d, const struct plan *plan, int layer, int expert) {
    int64_t bytes = 0;
    for (int m = 0; m < EXPERT_MATRICES; m++)
        bytes += layout_placed_bytes(plan, d->layer[layer].of[W_EXPERT_GATE + m], expert);
    return bytes;
}

static void find_shelf(struct shelves *shelves, const struct plan *plan, int layer) {
    const struct description *d = shelves->description;
    int64_t bytes = 0, experts = 0;
    for (int e = 0; e < layer_experts(d, layer); e++) {
        experts += expert_holder(plan, d, layer, e) == HOLDER_DISK;
        bytes = max64(bytes, expert_bytes(d, plan, layer, e));
        shelves->use[expert_slot(d, layer, e)] = (float)d->routing.top_k / (float)d->routing.experts;
    }
    if (!experts) return;
    struct shelf *shelf = shelves->all;
    while (shelf->experts && shelf->place_bytes != bytes) shelf++;
    shelves->count += !shelf->experts;
    shelf->place_bytes = bytes;
    shelf->experts += experts;
    shelves->of_layer[layer] = shelf;
}

/* Beyond the least, each shelf holds the same part of its experts. */
static bool size_shelves(struct shelves *shelves, int64_t room) {
    struct shelf *end = shelves->all + shelves->count;
    int64_t rest = 0;
    for (struct shelf *shelf = shelves->all; shelf < end; shelf++) {
        shelf->count = (int)min64(LEAST_PLACES, shelf->experts);
        room -= shelf->count * shelf->place_bytes;
        rest += (shelf->experts - shelf->count) * shelf->place_bytes;
    }
    double part = fmin((double)max64(room, 0) / (double)max64(rest, 1), 1);
    for (struct shelf *shelf = shelves->all; shelf < end; shelf++) {
        shelf->count += (int)(part * (double)(shelf->experts - shelf->count));
        shelves->memory_bytes += shelf->count * shelf->place_bytes;
        if (!(shelf->places = calloc(shelf->count, sizeof *shelf->places))) return false;
    }
    return true;
}

bool shelves_init(struct shelves *shelves, const struct description *d, const struct plan *plan, struct error *error) {
    int layers = description_all_layers(d);
    *shelves = (struct shelves){.description = d,
                                .all = calloc(layers, sizeof *shelves->all),
                                .of_layer = calloc(layers, sizeof(struct shelf *)),
                                .of_expert = calloc(expert_slots(d), sizeof(struct place *)),
                                .use = calloc(expert_slots(d), sizeof *shelves->use)};
    if (!shelves->all || !shelves->of_layer || !shelves->of_expert || !shelves->use) return fail_memory(error);
    for (int layer = 0; layer < layers; layer++) find_shelf(shelves, plan, layer);
    if (!size_shelves(shelves, plan->device[DEVICE_HOST].staging)) return fail_memory(error);
    uint8_t *next =
        mmap(NULL, shelves->memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (next == MAP_FAILED)
        return fail(error, "cannot map %s for the experts from disk: %s", size_format(shelves->memory_bytes).text,
                    strerror(errno));
    shelves->memory = next;
    madvise(next, shelves->memory_bytes, MADV_HUGEPAGE);
    madvise(next, shelves->memory_bytes, MADV_DONTDUMP);
    mlock2(next, shelves->memory_bytes, MLOCK_ONFAULT); /* the store warns where this is not allowed */
    for (struct shelf *shelf = shelves->all; shelf < shelves->all + shelves->count; shelf++)
        for (int i = 0; i < shelf->count; i++, next += shelf->place_bytes)
            shelf->places[i] = (struct place){.bytes = next, .expert = NO_EXPERT};
    return true;
}

void shelves_free(struct shelves *shelves) {
    if (shelves->memory) munmap(shelves->memory, shelves->memory_bytes);
    for (int i = 0; i < shelves->count; i++) free(shelves->all[i].places);
    free(shelves->all);
    free(shelves->of_layer);
    free(shelves->of_expert);
    free(shelves->use);
}

/* A share and not a count, so that the layers that a pass has been through do not outrank those still to come. */
void shelves_note_use(struct shelves *shelves, int layer, const int32_t *counts, int tokens) {
    float *use = shelves->use + expert_slot(shelves->description, layer, 0);
    float weight = (float)tokens / (float)(tokens + max64(tokens, REMEMBERED_TOKENS));
    for (int e = 0; e < shelves->description->routing.experts; e++)
        use[e] += weight * ((float)counts[e] / (float)tokens - use[e]);
}

void shelves_vacate(struct shelves *shelves, struct place *place) {
    if (place->expert != NO_EXPERT) shelves->of_expert[place->expert] = NULL;
    *place = (struct place){.bytes = place->bytes, .expert = NO_EXPERT};
}

struct place *shelves_take(struct shelves *shelves, int layer, int expert) {
    const struct shelf *shelf = shelves->of_layer[layer];
    struct place *best = NULL;
    float least = INFINITY;
    for (struct place *place = shelf->places; place < shelf->places + shelf->count; place++) {
        if (place->wanted || place->filling) continue;
        float use = place->expert == NO_EXPERT ? -1 : shelves->use[place->expert] + (float)place->guessed;
        if (use < least) best = place, least = use;
    }
    if (!best) return NULL;
    shelves_vacate(shelves, best);
    best->expert = (int32_t)expert_slot(shelves->description, layer, expert);
    return shelves->of_expert[best->expert] = best;
}
