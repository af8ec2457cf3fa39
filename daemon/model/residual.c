/* The residual stream, and the steps that join a block to it. With several streams, `hidden` is a block's input and
 * then its output. */
#include "daemon/model/state.h"

void residual_keep_outputs(struct pass *pass) {
    float *rows = residual_rows(pass, pass->device);
    if (pass->step->outputs < pass->rows) RUN(pass, pass->device, keep_outputs, rows, residual_width(pass));
    if (pass->step->outputs < pass->rows && pass->residual == RESIDUAL_MHC && pass->d->streams.single_pass) {
        transfer_handoff(pass, HANDOFF_STREAM_MIX);
        RUN(pass, pass->device, keep_outputs, activations_on(pass, pass->device)->stream_mix,
            pass->model->extents.handoff[HANDOFF_STREAM_MIX]);
    }
    pass->rows = pass->step->outputs;
}

void residual_restore_streams(struct pass *pass) {
    if (pass->residual == pass->d->layer[0].residual) return;
    const float *embeddings = residual_rows(pass, pass->device);
    pass->residual = pass->d->layer[0].residual;
    if (device_runs(pass, pass->device))
        pass->model->gpu->streaming->repeat_rows(own_backend(pass), embeddings, residual_rows(pass, pass->device),
                                                 pass->rows, pass->d->hidden,
                                                 residual_streams(pass->d, pass->residual));
}

static struct hyper_connection_operands hyper_connections_of(const struct pass *pass) {
    const struct activations *a = activations_on(pass, pass->device);
    return (struct hyper_connection_operands){.streams = pass->d->streams,
                                              .rows = pass->rows,
                                              .width = pass->d->hidden,
                                              .values = a->streams,
                                              .hidden = a->hidden,
                                              .mix = a->stream_mix,
                                              .epsilon = pass->d->norm_epsilon,
                                              .parts = a->stream_parts};
}

static void hyper_connections_pre(struct pass *pass, const struct weight *const *of, struct mix_roles roles) {
    struct hyper_connection_operands o = hyper_connections_of(pass);
    o.matrix = of[roles.matrix];
    o.bias = of[roles.bias];
    o.scales = of[roles.scales];
    if (o.streams.single_pass) {
        o.first_block = pass->holder[HANDOFF_STREAM_MIX] == NO_HOLDER;
        transfer_handoff(pass, HANDOFF_STREAM_MIX);
        pass->holder[HANDOFF_STREAM_MIX] = pass->device;
    }
    RUN(pass, pass->device, hyper_connections_pre, &o);
}

/* Of the rows from `first` on. */
static struct gated_residual_operands gated_residual_of(const struct pass *pass, int64_t first, int64_t rows) {
    const struct description *d = pass->d;
    const struct activations *a = activations_on(pass, pass->device);
    return (struct gated_residual_operands){.streams = d->streams.count,
                                            .rows = (int)rows,
                                            .width = d->hidden,
                                            .values = a->streams + first * residual_width(pass),
                                            .hidden = a->hidden + first * d->hidden,
                                            .injections = a->stream_parts + first * injection_floats(d->streams.count),
                                            .epsilon = d->norm_epsilon,
                                            .factors = a->stream_mix,
                                            .low_rank = a->stream_low_rank};
}

static void gated_residual_read(struct pass *pass, const struct weight *const *of, struct mix_roles roles) {
    for (int64_t first = 0; first < pass->rows; first += pass->model->extents.slice) {
        struct gated_residual_operands o =
            gated_residual_of(pass, first, min64(pass->model->extents.slice, pass->rows - first));
        o.norm = of[roles.gated_norm];
        o.down = of[roles.down];
        o.up = of[roles.up];
        o.inject = roles.inject == ROLE_COUNT ? NULL : of[roles.inject];
        RUN(pass, pass->device, gated_residual_read, &o);
    }
}

void residual_read(struct pass *pass, const struct weight *const *of, struct mix_roles roles) {
    if (pass->residual == RESIDUAL_MHC) hyper_connections_pre(pass, of, roles);
    if (pass->residual == RESIDUAL_GATED) gated_residual_read(pass, of, roles);
    if (pass->residual == RESIDUAL_CONVOLVED) convolution_read(pass, of, roles);
}

void residual_read_for_head(struct pass *pass, const struct weight *const *of, struct mix_roles roles) {
    residual_read(pass, of, roles);
    pass->residual = RESIDUAL_ADD;
}

void residual_write(struct pass *pass) {
    if (pass->residual == RESIDUAL_MHC) {
        struct hyper_connection_operands o = hyper_connections_of(pass);
        RUN(pass, pass->device, hyper_connections_post, &o);
    } else if (pass->residual == RESIDUAL_GATED) {
        struct gated_residual_operands o = gated_residual_of(pass, 0, pass->rows);
        RUN(pass, pass->device, gated_residual_write, &o);
    } else if (pass->residual == RESIDUAL_CONVOLVED) {
        convolution_write(pass);
    }
}
