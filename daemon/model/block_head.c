/* The sequential heads of block drafters, which add a term of low rank in the token before a draft to its logits.
 *
 * DSpark's Markov head:  logits += head . embedding[previous]
 * Its confidence head:   sigmoid(weights . [hidden, embedding[previous]] + bias)
 * DFlash2's selector:    logits += head . (embedding[previous] * (gate . hidden)), among the top k logits alone */
#include <math.h>

#include "daemon/model/block_draft.h"
#include "daemon/model/graphs.h"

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

static void take_hidden_state(struct pass *pass, const float *row) {
    const struct description *d = pass->d;
    const struct activations *a = activations_on(pass, pass->device);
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
    struct message message = transfer_send(pass, pass->device, result, 1);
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

/* The step names the output, whose hidden state and logits replace the first of those that the head last took. So one
 * graph serves every draft. */
static void run_heads(struct pass *pass, void *unused) {
    (void)unused;
    const struct description *target = pass->d, *d = pass->d = pass->head;
    const struct weight *const *of = d->global.of;
    float *embedding = rank_row(pass, pass->device, 0);
    const struct activations *a = activations_on(pass, pass->device);
    float *logits = a->logits, *hidden = a->hidden + pass->first_logit * d->hidden;
    RUN(pass, pass->self, begin, pass->step);
    RUN(pass, pass->device, keep_outputs, hidden, d->hidden);
    RUN(pass, pass->device, keep_outputs, logits, d->vocabulary);
    RUN(pass, pass->device, embed,
        &(struct embed_operands){.weight = of[W_MARKOV_EMBEDDING], .scale = 1, .out = embedding, .copies = 1});
    take_hidden_state(pass, hidden);
    project_row(pass, of[W_SELECTOR_GATE] ? gate_embedding(pass) : embedding,
                (struct projection_target){of[W_MARKOV_HEAD], NULL, logits, 0}, true);
    if (pass->device != DEVICE_HOST && device_runs(pass, pass->device))
        pass->model->gpu->export_logits(own_backend(pass), logits, d->vocabulary, pass->model->exported_logits);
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

static bool follow_token(struct model *model, int output, int32_t previous, struct error *error) {
    struct block_memory *memory = model->block;
    struct step *step = &memory->previous_step;
    const struct step *blocks = model->pass.step;
    memory->previous = previous;
    memory->row = output - model->pass.first_logit;
    *step = *blocks;
    step->token = &memory->previous;
    step->output_row = &memory->row;
    step->sequences = step->tokens = step->outputs = 1;
    step->page_count = 0;
    step->ticket = model->pass.ticket;
    step->graph_sized = model->pass.device != DEVICE_HOST;
    model->pass.step = step;
    bool done = graph_run(
        model, &(struct graph_program){.run = run_heads, .variant = model->pass.first_logit, .layers = 1}, error);
    model->pass.step = blocks;
    return done;
}

float *block_head_follow(struct model *model, int output, int32_t previous, float *confidence, struct error *error) {
    const struct description *d = model->d->drafter;
    const struct weight *embedding = d->global.of[W_MARKOV_EMBEDDING];
    float *logits = model_logits(model, output, error);
    if (!logits || !embedding) return logits;
    int top[MAX_SELECTOR_TOP_K] = {0}, top_k = (int)min64(d->drafting.block.selector_top_k, d->vocabulary);
    if (top_k) find_top(logits, (int)d->vocabulary, top_k, top);
    /* The model's vocabulary may have more padding. */
    if (!follow_token(model, output, previous < embedding->rows ? previous : 0, error)) return NULL;
    logits = model_logits(model, model->pass.first_logit, error);
    if (top_k) keep_only(logits, (int)d->vocabulary, top_k, top);
    if (d->global.of[W_CONFIDENCE]) *confidence = logistic(*rank_row(&model->pass, DEVICE_HOST, 1));
    return logits;
}
