/* A layer's n-gram embeddings (PLE, Engram): the host gathers a slice's rows, and the layer's device does the rest. */
#include <stdlib.h>

#include "daemon/model/mixer.h"
#include "daemon/store/ngram_rows.h"

bool ngram_take_memory(struct model *model, struct error *error) {
    if (!model->d->ngram) return true;
    model->spans = calloc(model->plan->capacity.sequences, sizeof *model->spans);
    model->upcoming = calloc(model->plan->capacity.sequences, sizeof *model->upcoming);
    return (model->spans && model->upcoming) || fail_memory(error);
}

void ngram_free_memory(struct model *model) {
    free(model->spans);
    free(model->upcoming);
}

void model_expect(struct model *model, const int32_t *tokens, int position, int count, uint64_t salt) {
    if (model->upcoming && model->upcoming_count < model->plan->capacity.sequences)
        model->upcoming[model->upcoming_count++] = (struct token_span){tokens, position, count, salt};
}

void ngram_begin(struct model *model, const struct batch_sequence *sequences, int count) {
    if (!model->d->ngram) return;
    for (int i = 0; i < count; i++)
        model->spans[i] =
            (struct token_span){sequences[i].tokens, sequences[i].position, sequences[i].count, sequences[i].salt};
    ngram_rows_begin(model->setup.ngram_rows, model->spans, count);
}

bool ngram_end(struct model *model, int tokens, struct error *error) {
    for (int index = 0; index < model->d->ngram->layer_count; index++)
        ngram_rows_await(model->setup.ngram_rows, index, 0, tokens, &model->failed);
    return ngram_rows_check(model->setup.ngram_rows, error);
}

static void gather(struct pass *pass, int index, struct token_range slice, float *out) {
    if (!device_runs(pass, DEVICE_HOST)) return;
    struct ngram_rows *rows = pass->model->setup.ngram_rows;
    slice.first += pass->step->first_token;
    ngram_rows_await(rows, index, slice.first, slice.count, &pass->model->failed);
    RUN(pass, DEVICE_HOST, gather_ngrams,
        &(struct ngram_gather_operands){slice, rows, index, ngram_width(pass->d->ngram), out});
    pass->model->layers_begun++;
}

/* The host posts even after a failed read, as a GPU's graph waits for it. */
static void bring_embeddings(struct pass *pass, int index, struct token_range slice, float *to) {
    if (pass->device == DEVICE_HOST) return gather(pass, index, slice, to);
    int64_t box = slice.first / pass->model->extents.slice * pass->d->ngram->layer_count + index;
    struct message message = {.mailbox = pass->boxes->ngram[box],
                              .ticket = ++pass->ticket,
                              .floats = slice.count * ngram_width(pass->d->ngram)};
    gather(pass, index, slice, mailbox_floats(message.mailbox));
    if (device_runs(pass, DEVICE_HOST)) transfer_post(message.mailbox, message.ticket);
    transfer_receive(pass, pass->device, message, to, false);
}

static void add_slice(struct pass *pass, int layer, struct token_range slice) {
    const struct description *d = pass->d;
    const struct weight *const *of = d->layer[layer].of;
    struct backend *backend = pass->model->backend[pass->device];
    const struct activations *a = activations_on(pass, pass->device);
    struct ngram_shape shape = ngram_shape_of(d);
    struct projection p = {
        .input = a->ngram_embeddings, .input_stride = ngram_width(d->ngram), .tokens = slice.count, .scale = 1};
    add_target(&p, of[W_NGRAM_KEYS], NULL, a->ngram_rows, ngram_row_floats(&shape));
    add_target(&p, of[W_NGRAM_VALUE], NULL, a->ngram_rows + ngram_key_floats(&shape), ngram_row_floats(&shape));
    RUN(pass, pass->device, project, &p);
    RUN(pass, pass->device, add_ngrams,
        &(struct ngram_operands){.slice = slice,
                                 .shape = shape,
                                 .rows = a->ngram_rows,
                                 .streams = a->streams + slice.first * ngram_key_floats(&shape),
                                 .key_norm = of[W_NGRAM_KEY_NORM],
                                 .query_norm = of[W_NGRAM_QUERY_NORM],
                                 .conv_norm = of[W_NGRAM_CONV_NORM],
                                 .taps = of[W_NGRAM_TAPS],
                                 .epsilon = d->norm_epsilon,
                                 .cache = backend->operations->layer_cache(backend, layer)});
}

/* Once this pass has all of its rows, the disk is free for the next pass's. */
void ngram_block(struct pass *pass, int layer) {
    int index = ngram_layer_index(pass->d->ngram, layer);
    if (index < 0) return;
    for (int first = 0, count; first < pass->rows; first += count) {
        count = (int)min64(pass->model->extents.slice, pass->rows - first);
        struct token_range slice = {first, count, 0};
        bring_embeddings(pass, index, slice, activations_on(pass, pass->device)->ngram_embeddings);
        add_slice(pass, layer, slice);
    }
    bool has_last_rows = !pass->step->is_part || pass->step->first_token > 0;
    if (index == pass->d->ngram->layer_count - 1 && has_last_rows && device_runs(pass, DEVICE_HOST))
        ngram_rows_read_ahead(pass->model->setup.ngram_rows, pass->model->upcoming, pass->model->upcoming_count);
}
