/* A long pass where the GPUs hold every expert. Each chunk goes through all layers, in the usual activations, and a GPU
 * begins the next as soon as it has handed one on. A chunk waits in its mailboxes before and after. */
#include "daemon/model/long_pass.h"

/* Sends all that the pass has on the devices to its mailboxes. */
static void park(struct chunk_view *view) {
    struct pass *pass = &view->pass;
    view->arriving =
        transfer_send(pass, pass->device, residual_rows(pass, pass->device), pass->rows * residual_width(pass));
    for (int kind = 0; kind < HANDOFFS; kind++) view->handoffs[kind] = transfer_send_handoff(pass, kind);
}

/* The residual stream comes back to the pass's device, and all else to where it was. */
void pipeline_resume(struct pass *pass, const struct chunk_view *view) {
    transfer_receive_hidden(pass, view->arriving);
    for (int kind = 0; kind < HANDOFFS; kind++)
        transfer_receive_handoff(pass, view->handoffs[kind], kind, pass->holder[kind]);
}

static void embed_chunk(struct pass *thread, int chunk) {
    struct chunk_view *view = long_pass_enter(thread, chunk);
    struct pass *pass = &view->pass;
    for (int kind = 0; kind < HANDOFFS; kind++) pass->holder[kind] = NO_HOLDER;
    forward_reset(pass, 0, pass->d->global.of[W_OUTPUT_NORM]);
    RUN(pass, pass->device, begin, pass->step);
    forward_embed_chunk(pass);
    park(view);
    long_pass_leave(thread, view);
}

/* How many chunks are embedded before their turn. A tied embedding is on the last GPU, which does all before its layers
 * keep it busy. The host does one at a time, so that the first chunk's n-gram rows need not wait. */
static int embedded_ahead(const struct pass *thread, int chunks) {
    return plan_pieces(thread->plan, thread->d->global.of[W_EMBEDDING], 0)->device == DEVICE_HOST ? 1 : chunks;
}

/* A chunk that nothing more is wanted of is left without a message. */
static void run_chunk(struct pass *thread, struct long_pass *p, int chunk) {
    struct chunk_view *view = long_pass_enter(thread, chunk);
    struct pass *pass = &view->pass;
    bool reads_rows = pass->self == DEVICE_HOST && pass->d->ngram;
    if (reads_rows) ngram_begin(pass->model, &p->chunks[chunk].sequence, 1);
    RUN(pass, pass->self, begin, pass->step);
    pass->device = pass->plan->layer[0].attention;
    pipeline_resume(pass, view);
    view->arriving = (struct message){0};
    if (forward_layers(pass, 0)) park(view);
    if (reads_rows && !ngram_end(pass->model, pass->step->tokens, &p->rows_error)) p->lacks_rows = true;
    long_pass_leave(thread, view);
}

void pipeline_run_chunks(struct pass *thread, void *context) {
    struct long_pass *p = context;
    struct message queued = {0};
    int ahead = embedded_ahead(thread, p->shape.chunks);
    for (int chunk = 0; p->done == 0 && chunk < ahead; chunk++) embed_chunk(thread, chunk);
    for (int chunk = p->done; chunk < p->shape.chunks && !atomic_load(&thread->model->failed); chunk++) {
        if (queued.mailbox && !long_pass_admit(thread, chunk, queued)) return;
        run_chunk(thread, p, chunk);
        if (chunk + ahead < p->shape.chunks) embed_chunk(thread, chunk + ahead);
        queued = transfer_signal(thread, thread->plan->layer[0].attention);
    }
}
