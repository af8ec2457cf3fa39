/* A long pass takes its chunks through the model layer by layer. Each chunk is a pass of its own, with its own step,
 * mailboxes and rows, so the forward pass is the usual one in another order. On the host alone it is one chunk, whose
 * rows of its own let other passes run between its layers. */
#include "daemon/placement/long_pass.h"

#include <math.h>
#include <stdlib.h>

#include "daemon/model/long_pass.h"
#include "daemon/model/vram_pool.h"
#include "daemon/placement/estimate.h"
#include "proto/support/clock.h"

/* The first pass in a pause waits for the link, which is busy with the next layer's experts. So pauses are few. */
enum { STREAMED_RUNS = 8 };

/* Otherwise it is a pipeline. */
static bool is_layered(const struct plan *plan) {
    return plan_streams(plan) || plan->devices == 1;
}

/* Each pause drains the GPUs' pipeline. */
static int min_layers(const struct model *model, int tokens) {
    int gpus = 0;
    for (int gpu = 1; gpu < model->plan->devices; gpu++)
        gpus += long_pass_rows_bytes(model->d, model->plan, gpu, tokens) > 0;
    return gpus > 1 ? 2 * gpus : 1;
}

struct pass_estimate model_estimate_pass(const struct model *model, int tokens, int position) {
    int chunk_tokens = capacity_chunk_tokens(&model->plan->capacity, tokens);
    struct layer_span span = {tokens, (int)ceil_div(tokens, chunk_tokens), position + (tokens + 1) / 2.0};
    struct pass_times times = estimate_pass(model->d, model->plan, span);
    double part = (double)min_layers(model, chunk_tokens) / (is_layered(model->plan) ? model->d->layers : span.chunks);
    return (struct pass_estimate){times.seconds, fmax(times.seconds * fmin(part, 1), times.slowest_layer)};
}

bool long_pass_take_memory(struct model *model, struct error *error) {
    const struct capacity *capacity = &model->plan->capacity;
    if (!capacity->long_pass) return true;
    struct long_pass *p = model->long_pass = calloc(1, sizeof *p);
    int64_t chunks = ceil_div(capacity->long_pass, capacity->chunk);
    if (!p || !(p->chunks = calloc(chunks, sizeof *p->chunks))) return fail_memory(error);
    p->max_chunks = (int)chunks;
    p->items = calloc(2 * chunks * model->d->layers, sizeof *p->items);
    p->lag = calloc(model->d->layers, sizeof *p->lag);
    p->host_rows = calloc(chunks * long_pass_rows_bytes(model->d, model->plan, DEVICE_HOST, capacity->chunk) + 1, 1);
    if (!p->items || !p->lag || !p->host_rows) return fail_memory(error);
    for (struct long_chunk *chunk = p->chunks; chunk < p->chunks + chunks; chunk++)
        if (!step_buffer_create(model, &chunk->step, error) ||
            (model->gpu && !transfer_take_boxes(model, &chunk->boxes, capacity->chunk, error)))
            return false;
    return true;
}

void long_pass_free_memory(struct model *model) {
    struct long_pass *p = model->long_pass;
    if (!p) return;
    for (int c = 0; c < p->max_chunks; c++) {
        free(p->chunks[c].step.memory);
        free(p->chunks[c].boxes.ngram);
    }
    free(p->chunks);
    free(p->items);
    free(p->lag);
    free(p->host_rows);
    free(p);
}

static void fill_steps(struct model *model, const struct batch_sequence *whole) {
    for (int c = 0; c < model->long_pass->shape.chunks; c++) {
        struct long_chunk *chunk = &model->long_pass->chunks[c];
        chunk->sequence = long_pass_chunk(&model->plan->capacity, whole, c, chunk->saves);
        step_fill(model, &chunk->step, &chunk->sequence, 1);
    }
}

static void place_chunks(struct model *model, int device, char *rows, int tokens) {
    struct arena arena = {0};
    arena.base = rows;
    for (int c = 0; c < model->long_pass->shape.chunks; c++) {
        struct long_chunk *chunk = &model->long_pass->chunks[c];
        chunk->activations[device] = model->backend[device]->activations;
        if (is_layered(model->plan))
            long_pass_take_rows(&arena, model->d, model->plan, device, tokens, &chunk->activations[device]);
        struct pass pass = model->pass;
        pass.self = device;
        pass.step = &chunk->step.step;
        pass.boxes = &chunk->boxes;
        pass.streams = plan_streams(model->plan);
        pass.may_defer = false;
        for (int other = 0; other < model->plan->devices; other++) pass.activations[other] = &chunk->activations[other];
        chunk->view[device] = (struct chunk_view){.pass = pass};
    }
    /* Some rows are copied whole, with padding that nothing writes. */
    if (device != DEVICE_HOST && arena.used) model->gpu->streaming->clear(model->backend[device], rows, arena.used);
}

/* Unless many rows need the last layer's streamed experts, that layer is left to model_finish_chunk. */
bool model_begin_long_pass(struct model *model, const struct batch_sequence *sequence, struct long_pass_size *size,
                           struct error *error) {
    const struct plan *plan = model->plan;
    struct long_pass *p = model->long_pass;
    int tokens = capacity_chunk_tokens(&plan->capacity, sequence->count);
    model->pass.skips_drafter = sequence->skips_drafter;
    bool layered = is_layered(plan), streams = plan_streams(plan);
    bool streams_last = streams && (pass_keeps_rows(&model->pass) || sequence->outputs >= MIN_STREAMING_TOKENS);
    bool whole_last = !layered || model->d->layers == 1 || streams_last;
    p->shape = (struct streamed_pass){.end_layer = model->d->layers - !whole_last,
                                      .tokens = sequence->count,
                                      .chunks = (int)ceil_div(sequence->count, tokens),
                                      .last_tokens = sequence->count,
                                      .depth = sequence->position + sequence->count / 2.0};
    int64_t bytes[MAX_DEVICES] = {0};
    char *rows[MAX_DEVICES] = {p->host_rows};
    for (int gpu = 1; gpu < plan->devices; gpu++)
        bytes[gpu] = p->shape.chunks * long_pass_rows_bytes(model->d, plan, gpu, tokens);
    *size = (struct long_pass_size){p->shape.chunks, layered ? p->shape.end_layer : p->shape.chunks,
                                    min_layers(model, tokens), streams ? model->d->layers / STREAMED_RUNS : 1};
    p->done = 0;
    vram_pool_prepare(model, sequence, 1);
    if (streams && !streaming_borrow(model, &p->shape, bytes, rows, error)) return false;
    fill_steps(model, sequence);
    for (int device = 0; device < plan->devices; device++)
        if (model->backend[device]) place_chunks(model, device, rows[device], tokens);
    /* The rows must be clear before a side stream writes to them. */
    for (struct backend **gpu_backend = model->gpu_backends; *gpu_backend; gpu_backend++)
        if (!model->gpu->finish(*gpu_backend, error)) return false;
    return true;
}

/* The chunks share the thread's count of messages, and its failure. */
struct chunk_view *long_pass_enter(const struct pass *thread, int chunk) {
    struct chunk_view *view = &thread->model->long_pass->chunks[chunk].view[thread->self];
    view->pass.ticket = thread->ticket;
    view->pass.stopped = thread->stopped;
    return view;
}

void long_pass_leave(struct pass *thread, const struct chunk_view *view) {
    thread->ticket = view->pass.ticket;
    thread->stopped = view->pass.stopped;
}

static bool has_table(const struct model *model, int layer) {
    return ngram_layer_index(model->d->ngram, layer) >= 0;
}

/* A step would otherwise cross the bus for each layer, among the experts, while the kernels wait. */
static void begin_chunk(struct chunk_view *view) {
    struct pass *pass = &view->pass;
    void *kept = activations_on(pass, pass->self)->step;
    if (!kept)
        RUN(pass, pass->self, begin, pass->step);
    else if (device_runs(pass, pass->self))
        pass->model->gpu->streaming->begin_kept(own_backend(pass), pass->step, kept, view->has_step);
    view->has_step = true;
}

static void run_first_half(struct pass *thread, const struct wave_item *item) {
    struct model *model = thread->model;
    struct long_pass *p = model->long_pass;
    const struct layer_plan *place = &thread->plan->layer[item->layer];
    struct chunk_view *view = long_pass_enter(thread, item->chunk);
    struct pass *pass = &view->pass;
    bool reads_rows = pass->self == DEVICE_HOST && has_table(model, item->layer);
    if (reads_rows) ngram_begin(model, &p->chunks[item->chunk].sequence, 1);
    if (item->layer == 0) forward_reset(pass, 0, pass->d->global.of[W_OUTPUT_NORM]);
    if (pass->self == pass->device || pass->self == place->attention || pass->self == place->feed_forward)
        begin_chunk(view);
    if (item->layer == 0) forward_embed_chunk(pass);
    transfer_receive_hidden(pass, view->arriving);
    forward_mixer(pass, item->layer, false);
    view->dispatch = moe_begin(pass, item->layer, p->shape.chunks - item->chunk);
    if (reads_rows && !ngram_end(model, pass->rows, &p->rows_error)) p->lacks_rows = true;
    long_pass_leave(thread, view);
}

/* All rounds of streamed experts but the last go through every chunk before any chunk ends the layer. */
static void run_second_half(struct pass *thread, const struct wave_item *item) {
    const struct long_pass *p = thread->model->long_pass;
    struct chunk_view *view = long_pass_enter(thread, item->chunk);
    while (item->chunk == 0 && moe_round_follows(&long_pass_enter(thread, 0)->pass, &view->dispatch))
        for (int c = 0; c < p->shape.chunks; c++) {
            struct chunk_view *other = long_pass_enter(thread, c);
            moe_run_round(&other->pass, &other->dispatch);
            long_pass_leave(thread, other);
        }
    moe_end(&view->pass, &view->dispatch);
    forward_end_layer(&view->pass, item->layer);
    view->arriving = item->layer + 1 < p->shape.end_layer
                         ? transfer_send_hidden(&view->pass, thread->plan->layer[item->layer + 1].attention, true)
                         : (struct message){0};
    long_pass_leave(thread, view);
}

/* The host asks the engine once the layer's device has come to the last chunk of its previous layer, so that device
 * does not run out of work meanwhile. */
bool long_pass_admit(struct pass *thread, int layer, struct message previous) {
    struct long_pass *p = thread->model->long_pass;
    if (device_runs(thread, DEVICE_HOST) && transfer_await(thread, previous) && !p->goes_on(p->context, layer))
        p->stop_layer = layer;
    return transfer_await(thread, transfer_signal(thread, DEVICE_HOST)) && layer < p->stop_layer;
}

static void run_items(struct pass *thread, void *context) {
    const struct long_pass *p = context;
    struct message last_chunk[MAX_DEVICES] = {0};
    int chunks = p->shape.chunks, end = p->shape.end_layer;
    const struct wave_item *last = p->items + 2L * chunks * (end - p->shape.first_layer) - 1;
    RUN(thread, thread->self, begin, &p->chunks[0].step.step); /* any step gives a GPU its tickets */
    for (const struct wave_item *item = p->items; item <= last && !atomic_load(&thread->model->failed); item++) {
        int device = thread->plan->layer[item->layer].attention;
        bool opens = item->layer < end && item->chunk == 0 && !item->second && last_chunk[device].mailbox;
        if (opens && !long_pass_admit(thread, item->layer, last_chunk[device])) end = item->layer;
        if (item->layer >= end) continue;
        (item->second ? run_second_half : run_first_half)(thread, item);
        if (!item->second && item->chunk + 1 == chunks) last_chunk[device] = transfer_signal(thread, device);
    }
    streaming_queue_copies(&long_pass_enter(thread, 0)->pass, 1);
    /* The loan may end after this run, so no side stream may still read from it. */
    for (int c = 0; c < chunks && thread->self == DEVICE_HOST; c++)
        if (p->chunks[c].view[DEVICE_HOST].arriving.mailbox)
            transfer_await(thread, p->chunks[c].view[DEVICE_HOST].arriving);
}

/* A chunk waits a turn for the CPU's share, and for all others where the experts come in several rounds. */
static int lag_of(const struct model *model, int layer) {
    const struct long_pass *p = model->long_pass;
    const struct layer_streaming *l = streaming_of(&p->chunks[0].view[DEVICE_HOST].pass, layer);
    if (l && streaming_has_rounds(l)) return p->shape.chunks;
    unsigned devices = l ? l->devices : model->setup.experts->devices[layer];
    return (devices & ~(1U << model->plan->layer[layer].feed_forward)) != 0;
}

static void order_layers(struct model *model) {
    struct long_pass *p = model->long_pass;
    if (model->streaming) streaming_plan(model, &p->shape);
    for (int layer = p->shape.first_layer; layer < p->shape.end_layer; layer++) p->lag[layer] = lag_of(model, layer);
    wavefront_order(model->d, model->plan, p->shape.first_layer, p->shape.end_layer, p->shape.chunks, p->lag, p->items);
}

bool model_run_long_pass(struct model *model, long_pass_callback goes_on, void *context, int *layers_done,
                         struct error *error) {
    struct long_pass *p = model->long_pass;
    bool layered = is_layered(model->plan);
    vram_pool_resume_prefill(model);
    if (layered) order_layers(model);
    p->goes_on = goes_on;
    p->context = context;
    p->stop_layer = layered ? p->shape.end_layer : p->shape.chunks;
    p->lacks_rows = false;
    double began = clock_seconds();
    if (!pass_run(model, layered ? run_items : pipeline_run_chunks, p, error)) return false;
    forward_estimate_upkeep(&p->chunks[0].view[DEVICE_HOST].pass, began);
    *layers_done = *(layered ? &p->shape.first_layer : &p->done) = p->stop_layer;
    return !p->lacks_rows || fail(error, "%s", p->rows_error.message);
}

static void finish_chunk(struct pass *pass, void *context) {
    const struct chunk_view *view = &((const struct long_chunk *)context)->view[pass->self];
    RUN(pass, pass->self, begin, pass->step);
    if (!is_layered(pass->plan)) {
        if (!view->arriving.mailbox) return;
        pipeline_resume(pass, view);
    }
    forward_from(pass, pass->model->long_pass->shape.end_layer);
}

bool model_finish_chunk(struct model *model, int index, struct error *error) {
    struct long_pass *p = model->long_pass;
    model->pass = long_pass_enter(&model->pass, index)->pass;
    model->pass.streams = false;
    if (p->shape.end_layer < model->d->layers && has_table(model, p->shape.end_layer))
        ngram_begin(model, &p->chunks[index].sequence, 1);
    return pass_run(model, finish_chunk, &p->chunks[index], error);
}

void model_end_long_pass(struct model *model) {
    if (model->streaming) streaming_give_back(model);
}
