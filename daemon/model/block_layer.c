/* What a block drafter's layers do differently: attention within a block, and DFlash2's convolutions. */
#include "daemon/model/mixer.h"

/* In DeepSeek's layers all rows of a block have one window, so each attends in the place of the block's last. Where a
 * slice ends within a block, the rows before that see no further. That can only cost a draft. */
void attend_blocks(const struct mixer_pass *p, struct attention_operands attention) {
    struct token_range range = attention.range;
    attention.bidirectional = p->config->kind != MIXER_COMPRESSED;
    if (attention.bidirectional) MIXER_RUN(p, attend, &attention);
    for (int i = 0; !attention.bidirectional && i < range.count; i++) {
        int token = range.first + i, last = token + step_run(p->pass->step, token, range.first + range.count) - 1;
        attention.range = (struct token_range){last, 1, range.row + i};
        MIXER_RUN(p, attend, &attention);
    }
}

/* `joined` has the rows after their norm, and then each row's coefficients for both convolutions. */
static float *coefficients_of(const struct pass *pass) {
    return activations_on(pass, pass->device)->joined + pass->rows * pass->d->hidden;
}

static void convolve(struct pass *pass, int side, const float *input, float *out) {
    const struct block_drafting *block = &pass->d->drafting.block;
    int64_t each = block->convolution_taps * pass->d->hidden / block->convolution_group;
    struct block_convolution convolution = {.rows = pass->rows,
                                            .width = (int)pass->d->hidden,
                                            .taps = block->convolution_taps,
                                            .group = block->convolution_group,
                                            .input = input,
                                            .dynamic = coefficients_of(pass) + side * each,
                                            .dynamic_stride = 2 * each,
                                            .add = side};
    convolution.out = out;
    RUN(pass, pass->device, convolve_block, &(struct convolution_operands){convolution, pass->convolution_bases, side});
}

void convolution_read(struct pass *pass, const struct weight *const *of, struct mix_roles roles) {
    const struct description *d = pass->d;
    const struct activations *a = activations_on(pass, pass->device);
    if (roles.norm == W_OUTPUT_NORM) {
        RUN(pass, pass->device, copy_bytes, a->final, a->hidden, pass->rows * d->hidden * 4);
        return;
    }
    struct convolution_roles own = convolution_roles_of(roles);
    pass->convolution_bases = of[own.bases];
    RUN(pass, pass->device, rms_norm,
        &(struct rms_norm_operands){.input = a->final,
                                    .rows = pass->rows,
                                    .norm = of[own.norm],
                                    .epsilon = d->norm_epsilon,
                                    .out = a->joined,
                                    .out_stride = d->hidden});
    RUN(pass, pass->device, project,
        &(struct projection){.input = a->joined,
                             .input_stride = d->hidden,
                             .tokens = pass->rows,
                             .count = 1,
                             .target = {{of[own.projection], NULL, coefficients_of(pass), of[own.projection]->rows}},
                             .scale = 1});
    convolve(pass, 0, a->joined, a->hidden);
}

void convolution_write(struct pass *pass) {
    const struct activations *a = activations_on(pass, pass->device);
    convolve(pass, 1, a->hidden, a->final);
}
