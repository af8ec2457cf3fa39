/* The pass of an EAGLE-3 drafter. Its first layer attends from two norms side by side: of the next token's embedding,
 * and of the features, which are the target's or the last draft's. The residual stream starts from the features. */
#include "daemon/model/state.h"

static void norm_rows(struct pass *pass, const float *input, const struct weight *norm, float *out, int64_t stride) {
    RUN(pass, pass->device, rms_norm,
        &(struct rms_norm_operands){.input = input,
                                    .rows = pass->rows,
                                    .norm = norm,
                                    .epsilon = pass->d->norm_epsilon,
                                    .out = out,
                                    .out_stride = stride});
}

/* Through the norm, or as they are if that is NULL. */
static void move_rows(struct pass *pass, const float *from, const struct weight *norm, float *to) {
    if (norm)
        norm_rows(pass, from, norm, to, pass->d->hidden);
    else
        RUN(pass, pass->device, copy_bytes, from, to, pass->rows * pass->d->hidden * 4);
}

void eagle_run_pass(struct pass *pass, int first_layer) {
    const struct description *d = pass->d;
    const struct weight *const *of = d->layer[first_layer].of;
    const struct activations *a = activations_on(pass, pass->plan->head);
    forward_begin(pass, first_layer, d->global.of[W_OUTPUT_NORM]);
    transfer_hidden(pass, pass->plan->head);
    if (pass->masked) drafter_write_mask_rows(pass, a->final, pass->rows);
    norm_rows(pass, a->hidden, of[W_ATTENTION_NORM], a->joined, 2 * d->hidden);
    norm_rows(pass, a->final, of[W_FEATURE_NORM], a->joined + d->hidden, 2 * d->hidden);
    move_rows(pass, a->final, d->drafting.norm_before_residual ? of[W_FEATURE_NORM] : NULL, a->hidden);
    if (!forward_layers(pass, first_layer)) return;
    move_rows(pass, a->hidden, d->drafting.norm_output ? pass->output_norm : NULL, a->final);
    forward_head(pass, 0);
}
