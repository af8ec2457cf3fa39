/* The sequential heads of block drafters, which add a term of low rank in the token before a draft to its logits.
 *
 * DSpark's Markov head:  logits += head . embedding[previous]
 * Its confidence head:   sigmoid(weights . [hidden, embedding[previous]] + bias)
 * DFlash2's selector:    logits += head . (embedding[previous] * (gate . hidden)), among the top k logits alone */
#include <math.h>

#include "daemon/model/block_draft.h"

enum { MESSAGE_FLOATS = 4 };

struct following {
    int output;
    float *logits; /* the output's, on the host */
};

/* `joined` has the hidden state, and then the embedding, a result of the same size, and the selector's gate. */
static float *rank_row(const struct pass *pass, int device, int index) {
    const struct description *d = pass->head;
    return activations_on(pass, device)->joined + d->hidden + index * d->global.of[W_MARKOV_HEAD]->cols;
}

static void project_row(struct pass *pass, const float *input, struct projection_target target, bool add) {
    target.stride = target.weight->rows;
    RUN(pass, pass->device, project,
        &(struct projection){.input = input,
                             .input_stride = target.weight->cols,
                             .tokens = 1,
                             .count = 1,
                             .target = {target},
                             .scale = 1,
                             .add = add});
}

static void take_hidden_state(struct pass *pass, int output) {
    const struct description *d = pass->d;
    const struct activations *a = activations_on(pass, pass->device);
    const float *row = a->hidden + output * d->hidden;
    if (d->drafting.block.confidence_before_norm)
        RUN(pass, pass->device, copy_bytes, row, a->joined, d->hidden * 4);
    else
        RUN(pass, pass->device, rms_norm,
            &(struct rms_norm_operands){.input = row,
                                        .rows = 1,
                                        .norm = pass->output_norm,
                                        .epsilon = d->norm_epsilon,
                                        .out = a->joined,
                                        .out_stride = d->hidden});
}

/* Leaves its logit in the host's result. */
static void run_confidence_head(struct pass *pass) {
    const struct weight *const *of = pass->d->global.of;
    float *result = rank_row(pass, pass->device, 1);
    project_row(pass, activations_on(pass, pass->device)->joined,
                (struct projection_target){of[W_CONFIDENCE], of[W_CONFIDENCE_BIAS], result, 0}, false);
    if (pass->device == DEVICE_HOST) return;
    struct message message = transfer_send(pass, pass->device, result, MESSAGE_FLOATS);
    transfer_receive(pass, DEVICE_HOST, message, rank_row(pass, DEVICE_HOST, 1), false);
}

/* A convolution with one tap and no groups is a product. */
static const float *gate_embedding(struct pass *pass) {
    const struct weight *gate = pass->d->global.of[W_SELECTOR_GATE];
    struct block_convolution product = {.rows = 1, .width = (int)gate->rows, .taps = 1, .group = 1};
    product.input = rank_row(pass, pass->device, 0);
    product.out = rank_row(pass, pass->device, 1);
    product.dynamic = rank_row(pass, pass->device, 2);
    project_row(pass, activations_on(pass, pass->device)->joined,
                (struct projection_target){gate, NULL, rank_row(pass, pass->device, 2), 0}, false);
    RUN(pass, pass->device, convolve_block, &(struct convolution_operands){.convolution = product});
    return product.out;
}

static void run_heads(struct pass *pass, void *context) {
    const struct following *job = context;
    const struct description *target = pass->d, *d = pass->d = pass->head;
    const struct weight *const *of = d->global.of;
    float *embedding = rank_row(pass, pass->device, 0);
    float *logits = activations_on(pass, pass->device)->logits + (job->output - pass->first_logit) * d->vocabulary;
    RUN(pass, pass->device, begin, &pass->model->block->previous_step);
    RUN(pass, pass->device, embed,
        &(struct embed_operands){.weight = of[W_MARKOV_EMBEDDING], .scale = 1, .out = embedding, .copies = 1});
    take_hidden_state(pass, job->output);
    project_row(pass, of[W_SELECTOR_GATE] ? gate_embedding(pass) : embedding,
                (struct projection_target){of[W_MARKOV_HEAD], NULL, logits, 0}, true);
    if (pass->device != DEVICE_HOST && device_runs(pass, pass->device))
        pass->model->gpu->export_logits(own_backend(pass), logits, d->vocabulary, job->logits);
    if (of[W_CONFIDENCE]) run_confidence_head(pass);
    pass->d = target;
}

/* The indices of the `count` largest, in falling order of their values. */
static void find_top(const float *values, int length, int count, int *top) {
    for (int i = 0; i < length; i++) {
        int place = (int)min64(i, count);
        for (; place > 0 && values[i] > values[top[place - 1]]; place--)
            if (place < count) top[place] = top[place - 1];
        if (place < count) top[place] = i;
    }
}

static void keep_only(float *values, int length, int count, const int *top) {
    float kept[MAX_SELECTOR_TOP_K];
    for (int i = 0; i < count; i++) kept[i] = values[top[i]];
    for (int i = 0; i < length; i++) values[i] = -INFINITY;
    for (int i = 0; i < count; i++) values[top[i]] = kept[i];
}

bool block_head_follow(struct model *model, int output, float *logits, int32_t previous, float *confidence,
                       struct error *error) {
    const struct description *d = model->d->drafter;
    const struct weight *embedding = d->global.of[W_MARKOV_EMBEDDING];
    if (!embedding) return true;
    struct block_memory *memory = model->block;
    memory->previous = previous < embedding->rows ? previous : 0; /* the model's vocabulary may have more padding */
    memory->previous_step = *model->pass.step;
    memory->previous_step.token = &memory->previous;
    memory->previous_step.sequences = memory->previous_step.tokens = 1;
    memory->previous_step.outputs = memory->previous_step.page_count = 0;
    memory->previous_step.ticket = model->pass.ticket;

    int top[MAX_SELECTOR_TOP_K] = {0}, top_k = (int)min64(d->drafting.block.selector_top_k, d->vocabulary);
    if (top_k) find_top(logits, (int)d->vocabulary, top_k, top);
    if (!pass_run(model, run_heads, &(struct following){output, logits}, error)) return false;
    if (top_k) keep_only(logits, (int)d->vocabulary, top_k, top);
    if (d->global.of[W_CONFIDENCE]) *confidence = logistic(*rank_row(&model->pass, DEVICE_HOST, 1));
    return true;
}
