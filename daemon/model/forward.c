/* The forward pass. */
#include "daemon/model/batch_overlap.h"
#include "daemon/model/expert_streaming.h"
#include "proto/support/clock.h"

void forward_head(struct pass *pass, int first) {
    const struct description *d = pass->head;
    const struct activations *a = activations_on(pass, pass->device);
    int64_t vocabulary = pass->head_matrix->rows;
    pass->first_logit = first;
    pass->logit_count = (int)min64(pass->model->extents.logit_rows, pass->step->outputs - first);
    struct projection head = {.input = a->hidden + first * d->hidden,
                              .input_stride = d->hidden,
                              .tokens = pass->logit_count,
                              .norm = pass->output_norm,
                              .epsilon = d->norm_epsilon,
                              .count = 1,
                              .target = {{pass->head_matrix, NULL, a->logits, vocabulary}},
                              .scale = d->logit_scale};
    RUN(pass, pass->device, project, &head);
    if (d->logit_cap != 0) RUN(pass, pass->device, soft_cap, a->logits, pass->logit_count * vocabulary, d->logit_cap);
    if (pass->device != DEVICE_HOST && device_runs(pass, pass->device))
        pass->model->gpu->export_logits(own_backend(pass), a->logits, pass->logit_count * vocabulary,
                                        pass->model->exported_logits);
}

/* With hyper-connections, each stream starts as the embedding. */
void forward_embed(struct pass *pass) {
    const struct description *d = pass->d;
    RUN(pass, pass->device, embed,
        &(struct embed_operands){.weight = d->global.of[W_EMBEDDING],
                                 .scale = d->embedding_scale,
                                 .out = residual_rows(pass, pass->device),
                                 .copies = residual_streams(d, pass->residual)});
}

/* All residual streams start alike, so only one crosses the bus. residual_restore_streams makes the others. */
void forward_embed_chunk(struct pass *pass) {
    if (pass->device == DEVICE_HOST && pass->plan->layer[0].attention != DEVICE_HOST) pass->residual = RESIDUAL_ADD;
    forward_embed(pass);
}

void forward_reset(struct pass *pass, int layer, const struct weight *output_norm) {
    pass->device = plan_pieces(pass->plan, pass->d->global.of[W_EMBEDDING], 0)->device;
    pass->head = pass->d;
    pass->head_matrix = head_weight(pass->d);
    pass->rows = pass->step->tokens;
    pass->residual = pass->d->layer[layer].residual;
    pass->output_norm = output_norm;
    pass->logit_count = 0;
    pass->holder[HANDOFF_STREAM_MIX] = pass->holder[HANDOFF_FEATURES] = pass->holder[HANDOFF_TAP_SQUARES] = NO_HOLDER;
}

void forward_begin(struct pass *pass, int layer, const struct weight *output_norm) {
    forward_reset(pass, layer, output_norm);
    RUN(pass, pass->self, begin, pass->step);
    forward_embed(pass);
}

void forward_end_layer(struct pass *pass, int layer) {
    const struct description *d = pass->d;
    const struct weight *scale = d->layer[layer].of[W_LAYER_SCALE];
    residual_write(pass);
    if (scale)
        RUN(pass, pass->device, scale, residual_rows(pass, pass->device), pass->rows * residual_width(pass), scale);
}

/* A graph serves outputs in any rows. */
static int first_wanted_row(const struct step *step) {
    return !step->outputs ? step->tokens : step->graph_sized ? 0 : step->output_row[0];
}

bool forward_mixer(struct pass *pass, int layer, bool for_outputs) {
    const struct step *step = pass->step;
    pass->model->layers_begun++;
    transfer_hidden(pass, pass->plan->layer[layer].attention);
    if (layer == 0) residual_restore_streams(pass);
    ngram_block(pass, layer);
    taps_read_layer(pass, layer);
    residual_read(pass, pass->d->layer[layer].of, ATTENTION_MIX_ROLES);
    mixer_block(pass, layer, for_outputs ? first_wanted_row(step) : 0);
    if (for_outputs && !step->outputs) return false;
    residual_write(pass);
    if (for_outputs) residual_keep_outputs(pass);
    transfer_hidden(pass, pass->plan->layer[layer].feed_forward);
    residual_read(pass, pass->d->layer[layer].of, FFN_MIX_ROLES);
    return true;
}

bool forward_layer(struct pass *pass, int layer, bool for_outputs) {
    if (!forward_mixer(pass, layer, for_outputs)) return false;
    feed_forward_block(pass, layer);
    forward_end_layer(pass, layer);
    return !atomic_load(&pass->model->failed);
}

void forward_count_upkeep(struct pass *pass, double began, double share) {
    if (!pass->model->gpu) pass->model->upkeep_seconds += share * (clock_seconds() - began);
}

/* A GPU's work is only queued, so it cannot be timed by itself. Most of it is the last layer's, for rows that are no
 * outputs. */
void forward_estimate_upkeep(const struct pass *pass, double began) {
    double share = (1 - (double)pass->step->outputs / pass->step->tokens) / pass->d->layers;
    if (pass->model->gpu && pass_keeps_rows(pass)) pass->model->upkeep_seconds += share * (clock_seconds() - began);
}

bool forward_layers(struct pass *pass, int first) {
    bool keeps_rows = pass_keeps_rows(pass);
    for (int layer = first; layer < pass->d->layers; layer++) {
        bool last = layer + 1 == pass->d->layers;
        double began = last ? clock_seconds() : 0;
        if (!forward_layer(pass, layer, last && !keeps_rows)) return false;
        if (last && keeps_rows) forward_count_upkeep(pass, began, 1 - (double)pass->step->outputs / pass->rows);
    }
    return true;
}

void forward_finish(struct pass *pass) {
    const struct description *d = pass->d;
    transfer_hidden(pass, pass->plan->head);
    if (d->mtp_layers && !pass->skips_drafter) mtp_keep_rows(pass);
    if (!pass->step->outputs) return;
    residual_keep_outputs(pass);
    residual_read_for_head(pass, d->global.of, OUTPUT_MIX_ROLES);
    forward_head(pass, 0);
}

void forward_from(struct pass *pass, int layer) {
    if (!forward_layers(pass, layer)) return;
    if (description_has_taps(pass->d)) taps_finish(pass);
    forward_finish(pass);
}

static void run_pass(struct pass *pass, void *unused) {
    (void)unused;
    forward_begin(pass, 0, pass->d->global.of[W_OUTPUT_NORM]);
    forward_from(pass, 0);
}

static void fill_batch(struct model *model, const struct batch_sequence *sequences, int count) {
    step_fill(model, &model->batch, sequences, count);
    model->batch.step.graph_sized = graph_fits_step(model, &model->batch.step);
    model->pass.step = &model->batch.step;
    model->pass.boxes = &model->boxes;
    for (int device = 0; device < model->plan->devices; device++)
        if (model->backend[device]) model->pass.activations[device] = &model->backend[device]->activations;
    model->pass.may_defer = model->batch.may_defer;
    model->pass.streams = false;
    model->pass.skips_drafter = true;
    for (int i = 0; i < count; i++) model->pass.skips_drafter &= sequences[i].skips_drafter;
}

/* Between the layers of a long pass, it uses that one's staging memory. */
static bool run_streaming(struct model *model, struct error *error) {
    const struct step *step = model->pass.step;
    struct streamed_pass shape = {.end_layer = model->d->layers,
                                  .tokens = step->tokens,
                                  .chunks = 1,
                                  .last_tokens = pass_keeps_rows(&model->pass) ? step->tokens : step->outputs};
    for (int t = 0; t < step->tokens; t++) shape.depth += (double)step->position[t] / step->tokens;
    bool borrows = !streaming_has_loan(model), done = !borrows || streaming_borrow(model, &shape, NULL, NULL, error);
    if (done) {
        streaming_plan(model, &shape);
        model->pass.streams = true;
        done = pass_run(model, run_pass, NULL, error);
    }
    if (borrows) streaming_give_back(model);
    return done;
}

bool model_forward(struct model *model, const struct batch_sequence *sequences, int count, struct error *error) {
    if (!atomic_load(&model->failed)) ngram_begin(model, sequences, count);
    vram_pool_prepare(model, sequences, count);
    fill_batch(model, sequences, count);
    double began = clock_seconds();
    bool streams = model->streaming && model->batch.step.tokens >= MIN_STREAMING_TOKENS &&
                   !(model->batch.may_defer && model_defers_experts(model));
    bool done = streams
                    ? run_streaming(model, error)
                    : overlap_run(model, &(struct graph_program){.run = run_pass, .layers = model->d->layers}, error);
    forward_estimate_upkeep(&model->pass, began);
    model->upcoming_count = 0;
    return done;
}

/* In an MTP layer a row at position 0 has kernels of its own, so such a pass is no graph. */
bool model_forward_mtp(struct model *model, const struct batch_sequence *sequences, int count, bool masked,
                       struct error *error) {
    fill_batch(model, sequences, count);
    model->pass.masked = masked;
    for (int t = 0; masked && t < model->batch.step.tokens; t++)
        model->batch.token[t] = model->d->drafter->drafting.mask_token;
    /* The model's padding may have tokens that the drafter's embedding lacks. */
    int64_t known = description_of_layer(model->d, model->d->layers)->global.of[W_EMBEDDING]->rows;
    for (int t = 0; t < model->batch.step.tokens; t++)
        if (model->batch.token[t] >= known) model->batch.token[t] = 0;
    for (int i = 0; !model->d->drafter && i < count; i++)
        if (sequences[i].position == 0) return pass_run(model, drafter_run_pass, NULL, error);
    int layers = description_all_layers(model->d) - model->d->layers;
    return graph_run(model, &(struct graph_program){.run = drafter_run_pass, .variant = masked, .layers = layers},
                     error);
}

static void run_head(struct pass *pass, void *first) {
    forward_head(pass, *(const int *)first);
}

float *model_logits(struct model *model, int output, struct error *error) {
    const struct pass *pass = &model->pass;
    if (output >= pass->first_logit + pass->logit_count && !pass_run(model, run_head, &output, error)) return NULL;
    float *rows = pass->device == DEVICE_HOST ? activations_on(pass, DEVICE_HOST)->logits : model->exported_logits;
    return rows + (output - pass->first_logit) * pass->head_matrix->rows;
}
