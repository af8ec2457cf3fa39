/* The forward pass. */
#include "daemon/model/state.h"

/* The logits of the outputs from `first` on, as many as fit. */
static void run_head(struct model *model, int first) {
    const struct description *d = model->d;
    const struct activations *a = activations_on(model, model->device);
    model->first_logit = first;
    model->logit_count = (int)min64(model->extents.logit_rows, model->step.outputs - first);
    struct projection head = {.input = a->hidden + first * d->hidden,
                              .input_stride = d->hidden,
                              .tokens = model->logit_count,
                              .norm = d->global.of[W_OUTPUT_NORM],
                              .epsilon = d->norm_epsilon,
                              .count = 1,
                              .target = {{head_weight(d), NULL, a->logits, d->vocabulary}},
                              .scale = d->logit_scale};
    RUN(model, model->device, project, &head);
    if (model->device != DEVICE_HOST && device_runs(model, model->device))
        model->gpu->export_logits(model->backend[model->device], model->logit_count, model->exported_logits);
}

static void run_pass(struct model *model, unsigned devices) {
    const struct step *step = &model->step;
    model->running = devices;
    model->device = model->plan->embedding;
    model->rows = step->tokens;
    model->messages = model->logit_count = 0;
    for (int device = 0; device < model->plan->devices; device++) RUN(model, device, begin, step);

    RUN(model, model->device, embed);
    for (int layer = 0; layer < model->d->layers && !atomic_load(&model->failed); layer++) {
        model->layers_begun++;
        bool last = layer + 1 == model->d->layers;
        transfer_hidden(model, model->plan->layer[layer].attention);
        attention_block(model, layer, !last ? 0 : step->outputs ? step->output_row[0] : step->tokens);
        if (last && !step->outputs) return;
        if (last && step->outputs < step->tokens) {
            RUN(model, model->device, keep_outputs);
            model->rows = step->outputs;
        }
        transfer_hidden(model, model->plan->layer[layer].feed_forward);
        feed_forward_block(model, layer);
    }
    if (atomic_load(&model->failed)) return;
    transfer_hidden(model, model->plan->head);
    run_head(model, 0);
}

/* One new token and one output for each of a few sequences: then only the device's copy of the step differs. */
static bool fits_a_graph(const struct model *model, int sequences) {
    const struct step *step = &model->step;
    return model->gpu && model->setup.graphs && sequences <= GPU_FEW_TOKENS && step->tokens == sequences &&
           step->outputs == sequences;
}

/* The GPUs replay their part of the pass, and the host runs its own beside them. */
static void run_as_graphs(struct model *model) {
    if (!model->recorded[model->step.tokens]) {
        for (struct backend **card = model->cards; *card; card++) model->gpu->start_recording(*card);
        run_pass(model, ~(1U << DEVICE_HOST));
        for (struct backend **card = model->cards; *card; card++) model->gpu->end_recording(*card);
        model->recorded[model->step.tokens] = true;
    }
    if (atomic_load(&model->failed)) return;
    for (struct backend **card = model->cards; *card; card++) model->gpu->replay(*card, &model->step);
    run_pass(model, 1U << DEVICE_HOST);
}

/* A card may be waiting for one that has failed, so all are checked before any is waited for. */
static bool finish(struct model *model, struct error *error) {
    for (struct backend **card = model->cards; *card; card++)
        if (!model->gpu->check(*card, &model->error)) atomic_store(&model->failed, true);
    for (struct backend **card = model->cards; *card && !atomic_load(&model->failed); card++)
        if (!model->gpu->finish(*card, &model->error)) atomic_store(&model->failed, true);
    if (!atomic_load(&model->failed)) return true;
    transfer_release(model);
    return fail(error, "%s", model->error.message[0] ? model->error.message : "the pass was interrupted");
}

bool model_forward(struct model *model, const struct batch_sequence *sequences, int count, struct error *error) {
    if (atomic_load(&model->failed)) return finish(model, error);
    step_fill(model, sequences, count);
    if (fits_a_graph(model, count))
        run_as_graphs(model);
    else
        run_pass(model, ~0U);
    return finish(model, error);
}

float *model_logits(struct model *model, int output, struct error *error) {
    if (output >= model->first_logit + model->logit_count) {
        model->running = ~0U;
        run_head(model, output);
        if (!finish(model, error)) return NULL;
    }
    float *rows = model->device == DEVICE_HOST ? activations_on(model, DEVICE_HOST)->logits : model->exported_logits;
    return rows + (output - model->first_logit) * model->d->vocabulary;
}
