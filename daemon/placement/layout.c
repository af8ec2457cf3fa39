/* Cuts weights into pieces, and gives each piece its offset on its device. */
#include "daemon/placement/layout.h"

#include <stdlib.h>
#include <sys/param.h>

#include "daemon/placement/piece_size.h"
#include "daemon/placement/placement.h"

enum {
    CUT_ROWS = 32,
    MIN_UNEVEN_BLOCKS = 8, /* for each group of shards: one more then costs a token's experts about 2% */
};

/* Slice `shard` of a length that is cut at multiples of `unit`. The units that do not divide evenly go one each to the
 * shards from `turn` on, so that different turns even out the shards' bytes. */
static struct index_range slice(int64_t length, int64_t unit, int shards, int64_t turn, int shard) {
    int64_t units = howmany(length, unit), each = units / shards, spare = units % shards;
    int64_t start = turn % shards, wrapped = MAX(start + spare - shards, 0);
    int64_t bounds[2];
    for (int i = 0; i < 2; i++) {
        int64_t before = shard + i;
        int64_t spare_before = MIN(before, wrapped) + MIN(MAX(before - start, 0), spare - wrapped);
        bounds[i] = MIN((before * each + spare_before) * unit, length);
    }
    return (struct index_range){bounds[0], bounds[1] - bounds[0]};
}

static struct piece row_piece(const struct weight *weight, struct index_range rows) {
    return (struct piece){.first_row = rows.first,
                          .rows = rows.length,
                          .first_col = weight->window.first,
                          .cols = weight_placed_cols(weight)};
}

static struct piece whole(const struct weight *weight) {
    return row_piece(weight, (struct index_range){0, weight->rows});
}

/* Block sizes are powers of two, so the larger of the two units is a multiple of both. */
static int64_t width_unit(const struct weight *down) {
    return MAX(CUT_ROWS, format_of(down->type)->block_values);
}

static bool divides_well(const struct weight *down, int groups) {
    int64_t blocks = down ? howmany(down->cols, width_unit(down)) : 0;
    return blocks % groups == 0 || blocks >= (int64_t)MIN_UNEVEN_BLOCKS * groups;
}

int layout_group_shards(const struct layer *layer, int shards) {
    int size = 1;
    while (size < shards && (shards % size || !divides_well(layer->of[W_DOWN], shards / size) ||
                             !divides_well(layer->of[W_EXPERT_DOWN], shards / size)))
        size++;
    return size;
}

struct index_range layout_down_rows(int64_t rows, int group_shards, int shard) {
    return slice(rows, CUT_ROWS, group_shards, 0, shard % group_shards);
}

static struct piece mlp_piece(const struct layer *layer, const struct weight *weight, const struct weight *down,
                              int64_t matrix, int shards, int shard) {
    int size = layout_group_shards(layer, shards);
    int64_t turn = down->layer + matrix;
    struct index_range width = slice(down->cols, width_unit(down), shards / size, turn, shard / size);
    if (weight == down) {
        struct index_range rows = layout_down_rows(down->rows, size, shard);
        return (struct piece){
            .first_row = rows.first, .rows = rows.length, .first_col = width.first, .cols = width.length};
    }
    struct index_range rows = slice(width.length, CUT_ROWS, size, turn, shard % size);
    return row_piece(weight, (struct index_range){width.first + rows.first, rows.length});
}

static const struct weight *const *roles_of(const struct description *description, int layer) {
    if (layer == DRAFTER_GLOBALS) return description->drafter->global.of;
    return layer < 0 ? description->global.of : description->layer[layer].of;
}

/* A drafter may point to the model's embedding and head, which are placed once. */
static const struct weight *weight_in(const struct description *description, int layer, enum role role,
                                      enum part part) {
    const struct weight *weight = roles_of(description, layer)[role];
    return weight && weight_part(weight) == part && (layer != DRAFTER_GLOBALS || weight->drafts) ? weight : NULL;
}

/* How many of its layer's weights come before it in the description. The layout follows this order, and not the roles'
 * numbers, so that a new role changes no model's store. */
static int rank_in_layer(const struct description *description, const struct weight *weight) {
    bool of_drafter = weight->layer < 0 && weight->drafts && !role_has(weight->role, ROLE_TAP);
    const struct weight *const *of = roles_of(description, of_drafter ? DRAFTER_GLOBALS : weight->layer);
    int rank = 0;
    for (enum role role = 0; role < ROLE_COUNT; role++) rank += of[role] && of[role]->index < weight->index;
    return rank;
}

static struct piece host_piece(const struct description *description, const struct weight *weight, int64_t matrix,
                               int shards, int shard) {
    if (shards == 1 || weight->vector || role_has(weight->role, ROLE_UNSHARDED))
        return shard == 0 ? whole(weight) : (struct piece){0};
    switch (weight->role) {
    case W_K_ABSORB:
    case W_K_EXPAND:
    case W_V_EXPAND:
    case W_O_GROUPS:
        return matrix * shards / weight->count == shard ? whole(weight) : (struct piece){0};
    case W_GATE:
    case W_UP:
    case W_DOWN:
    case W_EXPERT_GATE:
    case W_EXPERT_UP:
    case W_EXPERT_DOWN: {
        const struct layer *layer = &description->layer[weight->layer];
        const struct weight *down = layer->of[role_part(weight->role) == PART_EXPERTS ? W_EXPERT_DOWN : W_DOWN];
        return mlp_piece(layer, weight, down, matrix, shards, shard);
    }
    default: {
        int64_t turn = weight->layer + 1 + rank_in_layer(description, weight);
        return row_piece(weight, slice(weight->rows, CUT_ROWS, shards, turn, shard));
    }
    }
}

static struct piece gpu_piece(const struct weight *weight, int shard) {
    return shard == 0 && weight->role != W_K_EXPAND ? whole(weight) : (struct piece){0};
}

static int64_t piece_bytes(const struct weight *weight, struct piece piece) {
    return piece_size(weight, piece.rows, piece.cols);
}

int64_t layout_part_bytes(const struct description *description, int layer, enum part part) {
    int64_t bytes = 0;
    for (enum role role = 0; role < ROLE_COUNT; role++) {
        const struct weight *weight = weight_in(description, layer, role, part);
        if (weight) bytes += piece_bytes(weight, gpu_piece(weight, 0)) * (part == PART_EXPERTS ? 1 : weight->count);
    }
    return bytes;
}

int64_t layout_sliced_expert_bytes(const struct description *description, int layer, int shards) {
    int64_t bytes = 0;
    for (int m = 0; m < EXPERT_WEIGHTS; m++) {
        const struct weight *weight = description->layer[layer].of[expert_role(m)];
        for (int s = 0; weight && s < shards; s++)
            bytes += piece_bytes(weight, host_piece(description, weight, 0, shards, s));
    }
    return bytes;
}

int64_t layout_placed_bytes(const struct plan *plan, const struct weight *weight, int64_t matrix) {
    int64_t bytes = 0;
    for (int s = 0; s < plan->shards; s++) bytes += piece_bytes(weight, plan_pieces(plan, weight, matrix)[s]);
    return bytes;
}

/* Appends a matrix to its device, or else to the `apart` bytes of its expert. A shard's `size` and a GPU's `weights`
 * are the bytes so far. */
static void append(const struct description *description, const struct weight *weight, int64_t matrix, int device,
                   int64_t *apart, struct plan *plan) {
    int holder = plan_holder(plan, weight, matrix);
    for (int s = 0; s < plan->shards; s++) {
        bool host = device == DEVICE_HOST;
        struct piece piece = host ? host_piece(description, weight, matrix, plan->shards, s) : gpu_piece(weight, s);
        int64_t *used = holder ? apart : host ? &plan->shard[s].size : &plan->device[device].weights;
        int64_t bytes = piece_bytes(weight, piece);
        piece.device = device;
        piece.offset = (host && !holder ? plan->shard[s].offset : 0) + *used;
        *used += bytes;
        plan->holder[holder].weights += host ? bytes : 0;
        if (plan->placed) plan->placed[weight->index].pieces[matrix * plan->shards + s] = piece;
    }
}

static void append_expert(const struct description *description, int layer, int expert, int device, struct plan *plan) {
    int64_t apart = 0;
    for (int m = 0; m < EXPERT_WEIGHTS && description->layer[layer].of[expert_role(m)]; m++)
        append(description, description->layer[layer].of[expert_role(m)], expert, device, &apart, plan);
    plan->holder[expert_holder(plan, description, layer, expert)].experts += device == DEVICE_HOST;
}

static void append_part(const struct description *description, int layer, enum part part, int device,
                        struct plan *plan) {
    if (plan->follows) return;
    const struct weight *ranked[ROLE_COUNT] = {0};
    for (enum role role = 0; role < ROLE_COUNT; role++) {
        const struct weight *weight = weight_in(description, layer, role, part);
        if (weight) ranked[rank_in_layer(description, weight)] = weight;
    }
    for (int rank = 0; rank < ROLE_COUNT; rank++) {
        const struct weight *weight = ranked[rank];
        if (!weight) continue;
        for (int64_t matrix = 0; matrix < weight->count; matrix++)
            append(description, weight, matrix, device, &(int64_t){0}, plan);
    }
}

/* In the order that a pass reads them, with an expert's matrices side by side. */
static void append_all(const struct description *description, const uint8_t *homes, struct plan *plan) {
    for (int s = 0; s < plan->shards; s++) plan->shard[s].size = 0;
    for (int device = 0; device < plan->devices; device++) plan->device[device].weights = 0;
    for (int holder = 0; holder < HOLDERS; holder++) plan->holder[holder].weights = plan->holder[holder].experts = 0;
    append_part(description, -1, PART_EMBEDDING, plan->embedding, plan);
    for (int layer = 0; layer < description_all_layers(description); layer++) {
        append_part(description, layer, PART_ATTENTION, plan->layer[layer].attention, plan);
        append_part(description, layer, PART_FEED_FORWARD, plan->layer[layer].feed_forward, plan);
        for (int expert = 0; expert < layer_experts(description, layer); expert++)
            append_expert(description, layer, expert, homes[expert_slot(description, layer, expert)], plan);
    }
    append_part(description, -1, PART_HEAD, plan->head, plan);
    if (description->mtp_layers) append_part(description, mtp_layer(description), PART_HEAD, plan->head, plan);
    if (!description->drafter) return;
    append_part(description, DRAFTER_GLOBALS, PART_EMBEDDING,
                head_is_tied(description->drafter) ? plan->head : DEVICE_HOST, plan);
    append_part(description, DRAFTER_GLOBALS, PART_HEAD, plan->head, plan);
}

static void size_shards(struct plan *plan) {
    int64_t offset = 0;
    for (int s = 0; s < plan->shards; s++) {
        int64_t min = s == 0; /* the store is never empty */
        plan->shard[s].offset = offset;
        plan->shard[s].size = MAX(howmany(plan->shard[s].size, SHARD_UNIT), min) * SHARD_UNIT;
        offset += plan->shard[s].size;
    }
    plan->device[DEVICE_HOST].weights = offset;
}

void layout_weights(const struct description *description, const uint8_t *homes, struct plan *plan) {
    /* The first pass finds where each shard begins, which the pieces' offsets need. */
    for (int pass = 0; pass < (plan->placed ? 2 : 1); pass++) {
        append_all(description, homes, plan);
        size_shards(plan);
    }
}

/* One block holds the table and, after it, all the pieces. */
bool layout_allocate(const struct description *description, struct plan *plan, struct error *error) {
    size_t matrices = 0;
    for (int w = 0; w < description->weight_count; w++) matrices += description->weights[w].count;
    plan->placed =
        calloc(1, description->weight_count * sizeof(struct placed) + matrices * plan->shards * sizeof(struct piece));
    if (!plan->placed) return fail_memory(error);
    struct piece *next = (struct piece *)(plan->placed + description->weight_count);
    for (int w = 0; w < description->weight_count; w++) {
        plan->placed[w].pieces = next;
        next += description->weights[w].count * plan->shards;
    }
    return true;
}

int64_t plan_expert_count(const struct plan *plan, const struct description *description, int device) {
    int64_t count = 0;
    for (int layer = 0; layer < description_all_layers(description); layer++)
        for (int expert = 0; expert < layer_experts(description, layer); expert++)
            count += plan_expert_device(plan, description, layer, expert, 0) == device &&
                     expert_holder(plan, description, layer, expert) == HOLDER_STORE;
    return count;
}

void plan_free(struct plan *plan) {
    free(plan->shard);
    free(plan->layer);
    free(plan->placed);
    free(plan->holders);
    free(plan->cached);
    *plan = (struct plan){0};
}
