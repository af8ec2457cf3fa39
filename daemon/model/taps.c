/* The features that a drafter reads: a projection of the residual stream at some of the model's layers. Each tap is
 * multiplied by its own columns of that matrix where its layer runs, so only one running sum follows the pass. */
#include "daemon/model/state.h"
#include "proto/support/clock.h"

static void add_tap(struct pass *pass, const struct weight *weight, const struct weight *norm) {
    if (!weight || pass->skips_drafter) return;
    double began = clock_seconds();
    const struct description *d = pass->d, *drafter = d->drafter;
    const struct activations *a = activations_on(pass, pass->device);
    bool first = pass->holder[HANDOFF_FEATURES] == NO_HOLDER, joint = drafter->drafting.tap_norm == TAP_NORM_JOINT;
    transfer_handoff(pass, HANDOFF_FEATURES);
    transfer_handoff(pass, HANDOFF_TAP_SQUARES);
    pass->holder[HANDOFF_FEATURES] = pass->holder[HANDOFF_TAP_SQUARES] = pass->device;

    struct tap_rows rows = {.input = residual_rows(pass, pass->device),
                            .out = a->joined,
                            .rows = pass->rows,
                            .streams = residual_streams(d, pass->residual),
                            .width = (int)d->hidden};
    if (joint)
        rows.joint = (struct joint_norm){.features = a->features,
                                         .squares = a->tap_squares,
                                         .feature_width = (int)drafter->hidden,
                                         .first_col = (int)weight->window.first,
                                         .all_cols = (int)weight->cols,
                                         .epsilon = drafter->norm_epsilon};
    bool as_it_is = !joint && rows.streams == 1;
    if (!as_it_is) RUN(pass, pass->device, read_tap, &rows, joint ? norm : NULL);

    struct weight columns = *weight; /* as the plan has placed it */
    columns.cols = weight->window.cols;
    RUN(pass, pass->device, project,
        &(struct projection){.input = as_it_is ? rows.input : rows.out,
                             .input_stride = d->hidden,
                             .tokens = pass->rows,
                             .norm = joint ? NULL : norm,
                             .epsilon = drafter->norm_epsilon,
                             .count = 1,
                             .target = {{&columns, NULL, a->features, drafter->hidden}},
                             .scale = 1,
                             .add = !first});
    forward_count_upkeep(pass, began, 1);
}

void taps_read_layer(struct pass *pass, int layer) {
    add_tap(pass, pass->d->layer[layer].of[W_TAP], pass->d->layer[layer].of[W_TAP_NORM]);
}

/* In a long pass each chunk has its own `features`, and `final` is the device's. */
void taps_finish(struct pass *pass) {
    const struct description *d = pass->d;
    if (pass->skips_drafter) return;
    transfer_hidden(pass, pass->plan->head);
    const struct activations *a = activations_on(pass, pass->device);
    add_tap(pass, d->global.of[W_LAST_TAP], d->global.of[W_LAST_TAP_NORM]);
    transfer_handoff(pass, HANDOFF_FEATURES);
    RUN(pass, pass->device, copy_bytes, a->features, a->final, pass->rows * d->drafter->hidden * 4);
}
