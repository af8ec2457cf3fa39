/* Runs a step in two groups. Each is a pass of its own, on its own rows of the activations, so the forward pass is the
 * usual one in another order. The embedding and the head run once for both. */
#include "daemon/model/batch_overlap.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/model/gpu_threads.h"
#include "daemon/model/moe.h"

/* So many rows of any width are a multiple of 16 bytes, to which kernels want their buffers aligned. */
enum { ALIGNED_ROWS = 4 };

/* Two groups would read some experts twice from disk, or send twice the requests to other hosts. */
static bool may_overlap(const struct model *model) {
    const struct model_setup *setup = &model->setup;
    if (setup->batch_overlap == OVERLAP_OFF || setup->disk || setup->exchange) return false;
    if (model->extents.handoff[HANDOFF_STREAM_MIX] % ALIGNED_ROWS) return false;
    for (int layer = 0; layer < model->d->layers; layer++)
        if (expert_layer_uses(setup->experts, layer, DEVICE_HOST)) return true;
    return setup->batch_overlap == OVERLAP_ON;
}

bool overlap_take_memory(struct model *model, struct error *error) {
    if (!may_overlap(model)) return true;
    struct batch_overlap *overlap = model->overlap = calloc(1, sizeof *overlap);
    if (!overlap) return fail_memory(error);
    overlap->loads = calloc(model->d->layers, sizeof *overlap->loads);
    overlap->chosen_by = calloc(model->d->routing.experts + 1, 1);
    if (!overlap->loads || !overlap->chosen_by) return fail_memory(error);
    return transfer_take_boxes(model, &overlap->boxes, min64(model->plan->capacity.chunk, GRAPH_TOKENS), error);
}

void overlap_free_memory(struct model *model) {
    if (!model->overlap) return;
    free(model->overlap->boxes.ngram);
    free(model->overlap->loads);
    free(model->overlap->chosen_by);
    free(model->overlap);
}

/* Expert deferral fills the same idle time. A GPU's thread that shares the engine's core cannot launch while the CPU
 * computes. */
static bool may_split(const struct model *model, const struct step *step) {
    if (!model->overlap || !step->graph_sized || step->sequences < GROUPS) return false;
    if (step->tokens + ALIGNED_ROWS > model->plan->capacity.chunk) return false;
    if (model->pass.may_defer && model_defers_experts(model)) return false;
    return model->setup.batch_overlap == OVERLAP_ON ||
           !(gpu_threads_share_cores(model->threads) && graph_threads_stay_busy(model));
}

/* In its layers, all of a part's rows count as outputs. */
static struct step part_of_step(const struct description *d, struct step step, int first_sequence, int sequences,
                                int first, int tokens) {
    step.is_part = true;
    step.first_sequence = first_sequence, step.sequences = sequences;
    step.first_token = first, step.tokens = tokens;
    step.token += first, step.position += first, step.first_page += first;
    step.state_from += first, step.state_to += first;
    step.cos_sin += first * description_cos_sin_floats(d);
    return step;
}

/* Between two sequences, as near to the middle row as can be. */
static void cut_step(const struct description *d, const struct step *step, struct step part[STEP_PARTS]) {
    int rows = step_run(step, 0, step->tokens), sequences = 1;
    for (int run; sequences + 1 < step->sequences; sequences++, rows += run)
        if (2 * rows + (run = step_run(step, rows, step->tokens)) >= step->tokens) break;
    part[FIRST_GROUP] = part_of_step(d, *step, 0, sequences, 0, rows);
    part[SECOND_GROUP] = part_of_step(d, *step, sequences, step->sequences - sequences, rows, step->tokens - rows);
    part[BOTH_GROUPS] = part_of_step(d, *step, 0, step->sequences, 0, step->tokens);
}

/* Moves the buffers that a group keeps while the other runs. Those that the groups' join reads have no gap. */
static struct activations rows_from(const struct model *model, struct activations a, int64_t row) {
    const struct description *d = model->d;
    const struct extents *x = &model->extents;
    int64_t aligned = round_up(row, ALIGNED_ROWS);
    a.hidden += row * d->hidden;
    a.streams += row * d->streams.count * d->hidden;
    a.stream_mix += (x->handoff[HANDOFF_STREAM_MIX] ? row : aligned) * stream_logits(&d->streams);
    if (d->streams.count) a.stream_parts += aligned * STREAM_PARTS * (1 + stream_logits(&d->streams));
    a.moe.routed += row * x->routed_stride;
    a.moe.partial += row * d->hidden;
    if (LARGEST(d, l->of[W_POST_MLP_NORM] != NULL)) a.moe.mlp_output += row * d->hidden;
    a.mixer.selected += aligned * x->handoff[HANDOFF_SELECTION];
    a.mixer.candidates += aligned * x->handoff[HANDOFF_CANDIDATES];
    a.mixer.new_entries += aligned * x->handoff[HANDOFF_ENTRIES];
    a.features += aligned * x->handoff[HANDOFF_FEATURES];
    a.tap_squares += aligned * x->handoff[HANDOFF_TAP_SQUARES];
    a.final += row * drafter_row_floats(d);
    return a;
}

struct sequence_group {
    struct pass pass;
    struct dispatch dispatch;
};

static struct sequence_group make_group(const struct pass *whole, const struct batch_overlap *overlap, int group) {
    struct pass pass = *whole;
    pass.step = &overlap->part[group];
    pass.rows = pass.step->tokens;
    if (group == SECOND_GROUP) {
        pass.boxes = &overlap->boxes;
        for (int device = 0; device < MAX_DEVICES; device++) pass.activations[device] = &overlap->activations[device];
    }
    return (struct sequence_group){.pass = pass};
}

/* Ends the layer before, and takes this one as far as the experts. The groups share the count of messages. */
static void take_turn(struct pass *whole, struct sequence_group *group, int layer) {
    struct pass *pass = &group->pass;
    pass->ticket = whole->ticket, pass->stopped = whole->stopped;
    RUN(pass, pass->self, begin, pass->step);
    if (layer > 0) {
        moe_end(pass, &group->dispatch);
        forward_end_layer(pass, layer - 1);
    }
    if (layer < pass->d->layers) {
        forward_mixer(pass, layer, false);
        group->dispatch = moe_begin(pass, layer, 1);
    } else if (description_has_taps(pass->d)) {
        taps_finish(pass);
    }
    whole->ticket = pass->ticket, whole->stopped = pass->stopped;
}

static void run_groups(struct pass *pass, void *context) {
    const struct batch_overlap *overlap = context;
    int layers = pass->d->layers;
    forward_begin(pass, 0, pass->d->global.of[W_OUTPUT_NORM]);
    struct sequence_group groups[GROUPS] = {make_group(pass, overlap, FIRST_GROUP),
                                            make_group(pass, overlap, SECOND_GROUP)};
    for (int turn = 0; turn < GROUPS * (layers + 1); turn++) {
        take_turn(pass, &groups[turn % GROUPS], turn / GROUPS);
        if (atomic_load(&pass->model->failed)) return;
    }
    pass->device = groups[FIRST_GROUP].pass.device;
    memcpy(pass->holder, groups[FIRST_GROUP].pass.holder, sizeof pass->holder);
    RUN(pass, pass->self, begin, &overlap->part[BOTH_GROUPS]);
    forward_finish(pass);
}

static bool run_split(struct model *model, struct error *error) {
    struct batch_overlap *overlap = model->overlap;
    const struct step *second = &overlap->part[SECOND_GROUP];
    for (int device = 0; device < model->plan->devices; device++)
        if (model->backend[device])
            overlap->activations[device] = rows_from(model, model->backend[device]->activations, second->first_token);
    int cut = second->first_token * GRAPH_TOKENS + second->first_sequence;
    return graph_run(model, &(struct graph_program){run_groups, overlap, cut, GROUPS * model->d->layers}, error);
}

bool overlap_run(struct model *model, const struct graph_program *whole, struct error *error) {
    if (!may_split(model, model->pass.step)) return graph_run(model, whole, error);
    cut_step(model->d, model->pass.step, model->overlap->part);
    if (model->setup.batch_overlap == OVERLAP_ON) return run_split(model, error);
    bool done = overlap_begin_estimate(model->overlap) ? run_split(model, error) : graph_run(model, whole, error);
    overlap_end_estimate(model);
    return done;
}
