/* The pass of the layer for multi-token prediction (MTP). Its input is a projection of two norms: of the next token's
 * embedding, and of what the last pass has left for the row. */
#include "daemon/model/state.h"

static const struct layer *mtp_of(const struct pass *pass) {
    return &pass->d->layer[pass->d->layers];
}

void mtp_keep_rows(struct pass *pass) {
    const struct description *d = pass->d;
    const struct activations *a = activations_on(pass, pass->device);
    if (mtp_of(pass)->residual != RESIDUAL_ADD) {
        RUN(pass, pass->device, copy_bytes, a->streams, a->final, pass->rows * residual_width(pass) * 4);
        return;
    }
    residual_read_for_head(pass, d->global.of, OUTPUT_MIX_ROLES);
    RUN(pass, pass->device, rms_norm,
        &(struct rms_norm_operands){.input = a->hidden,
                                    .rows = pass->rows,
                                    .norm = pass->output_norm,
                                    .epsilon = d->norm_epsilon,
                                    .out = a->final,
                                    .out_stride = d->hidden});
}

/* Into one half of `joined`, which has a row for each stream of each token. */
static void norm_into(struct pass *pass, const float *input, int rows, const struct weight *norm, float epsilon,
                      float *out) {
    int64_t width = pass->d->hidden;
    RUN(pass, pass->device, rms_norm,
        &(struct rms_norm_operands){.input = input,
                                    .rows = rows,
                                    .norm = norm,
                                    .groups = (int)(norm->cols / width),
                                    .epsilon = epsilon,
                                    .out = out,
                                    .out_stride = 2 * width});
}

static void project(struct pass *pass, const float *input, int rows, const struct weight *weight, float *out,
                    bool add) {
    int64_t width = pass->d->hidden;
    if (!weight) return;
    RUN(pass, pass->device, project,
        &(struct projection){.input = input,
                             .input_stride = 2 * width,
                             .tokens = rows,
                             .count = 1,
                             .target = {{weight, NULL, out, width}},
                             .scale = 1,
                             .add = add});
}

/* Replaces the embeddings of some tokens, in the residual stream, with the layer's input. With a plain stream, position
 * 0 takes a zero embedding, as in vLLM. RMSNorm with eps = inf writes those zeros. */
static void join_inputs(struct pass *pass, int64_t first, int tokens) {
    const struct activations *a = activations_on(pass, pass->device);
    const struct weight *const *of = mtp_of(pass)->of;
    int64_t width = pass->d->hidden, start = first * residual_width(pass);
    int rows = tokens * description_mtp_streams(pass->d);
    float *stream = residual_rows(pass, pass->device) + start, epsilon = pass->d->norm_epsilon;
    norm_into(pass, stream, rows, of[W_MTP_EMBEDDING_NORM], epsilon, a->joined);
    norm_into(pass, a->final + start, rows, of[W_MTP_HIDDEN_NORM], epsilon, a->joined + width);
    for (int64_t row = 0; pass->residual == RESIDUAL_ADD && row < rows; row++)
        if (pass->step->position[first + row] == 0)
            norm_into(pass, stream + row * width, 1, of[W_MTP_EMBEDDING_NORM], INFINITY, a->joined + row * 2 * width);
    project(pass, a->joined, rows, of[W_MTP_PROJECTION], stream, false);
    project(pass, a->joined, rows, of[W_MTP_EMBEDDING_PROJECTION], stream, false);
    project(pass, a->joined + width, rows, of[W_MTP_HIDDEN_PROJECTION], stream, true);
}

void mtp_run_pass(struct pass *pass) {
    const struct description *d = pass->d;
    const struct weight *const *of = mtp_of(pass)->of;
    forward_begin(pass, d->layers, of[W_MTP_OUTPUT_NORM] ? of[W_MTP_OUTPUT_NORM] : d->global.of[W_OUTPUT_NORM]);
    if (of[W_MTP_HEAD]) pass->head_matrix = of[W_MTP_HEAD];
    transfer_hidden(pass, pass->plan->head);
    int64_t together = pass->model->extents.mtp_rows / residual_streams(d, pass->residual);
    for (int64_t first = 0; first < pass->rows; first += together)
        join_inputs(pass, first, (int)min64(together, pass->rows - first));
    if (!forward_layer(pass, d->layers, true)) return;
    transfer_hidden(pass, pass->plan->head);
    mtp_keep_rows(pass);
    residual_read_for_head(pass, of, MTP_OUTPUT_MIX_ROLES);
    forward_head(pass, 0);
}
