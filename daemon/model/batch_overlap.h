/* Two-batch overlap: a decode step's sequences go through the layers in two groups, so that a GPU runs one group's
 * attention while the CPU runs the other's experts. */
#pragma once

#include "daemon/model/graphs.h"

/* The parts of a step. The two groups are consecutive sequences. */
enum { FIRST_GROUP, SECOND_GROUP, GROUPS, BOTH_GROUPS = GROUPS, STEP_PARTS };

/* What some rows have chosen of one layer's experts on one device. */
struct expert_load {
    int16_t experts, pairs;
};

struct layer_load {
    bool seen;                   /* the host has had the layer's routed rows */
    int16_t fetched[STEP_PARTS]; /* of the host's experts, those that the layer's GPU reads over its link */
    struct expert_load of[STEP_PARTS][MAX_DEVICES];
};

struct batch_overlap {
    struct step part[STEP_PARTS];
    /* The second group's. The first has the model's own. */
    struct activations activations[MAX_DEVICES];
    struct boxes boxes;

    /* Of the latest passes, which all had so many sequences. */
    int sequences, passes;
    double whole_seconds, split_seconds; /* moving means of their estimates */
    bool pays;

    bool sampling;            /* this pass's routing is noted */
    struct layer_load *loads; /* [layers] */
    uint8_t *chosen_by;       /* [experts]: a bit for each part. Zeros between calls */
};

/* batch_overlap.c. The first leaves model->overlap NULL where no pass is ever split. */
bool overlap_take_memory(struct model *model, struct error *error);
void overlap_free_memory(struct model *model);
/* Runs the model's pass as graph_run(whole) would, in two groups if that pays. */
bool overlap_run(struct model *model, const struct graph_program *whole, struct error *error);

/* overlap_costs.c. Around a pass that could be split, once its parts are known. The first says whether to split it. */
bool overlap_begin_estimate(struct batch_overlap *overlap);
void overlap_end_estimate(const struct model *model);
/* On the host's thread, once it has a layer's routed rows. */
void overlap_note_routing(const struct pass *pass, int layer);
