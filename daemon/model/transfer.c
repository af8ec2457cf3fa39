/* Messages between devices, through mailboxes in pinned host memory. No GPU needs access to another. */
#include <stdlib.h>

#include "daemon/model/state.h"
#include "daemon/store/disk.h"

struct mailbox *transfer_take_mailbox(struct model *model, int64_t floats, struct error *error) {
    struct mailbox **list = realloc(model->mailboxes, (model->mailbox_count + 1) * sizeof(struct mailbox *));
    if (!list) {
        error_set(error, "out of memory");
        return NULL;
    }
    model->mailboxes = list;
    struct mailbox *mailbox = model->gpu->pin((int64_t)sizeof *mailbox + 4 * floats, error);
    if (mailbox) list[model->mailbox_count++] = mailbox;
    return mailbox;
}

static bool take_box(struct model *model, struct mailbox **box, int64_t floats, struct error *error) {
    return !floats || (*box = transfer_take_mailbox(model, floats, error));
}

static bool take_prediction_boxes(struct model *model, struct boxes *boxes, int64_t rows, struct error *error) {
    const struct description *d = model->d;
    return take_box(model, &boxes->router_input, min64(rows, disk_tokens_for_all(&d->routing)) * d->hidden, error) &&
           take_box(model, &boxes->predicted_pairs, d->routing.experts, error);
}

bool transfer_take_boxes(struct model *model, struct boxes *boxes, int64_t rows, struct error *error) {
    const struct extents *x = &model->extents;
    *boxes = (struct boxes){0};
    for (int device = 0; device < model->plan->devices; device++) {
        if (!take_box(model, &boxes->outbox[device], rows * x->message, error)) return false;
        for (int kind = 0; kind < HANDOFFS; kind++)
            if (!take_box(model, &boxes->handoff[kind][device], rows * x->handoff[kind], error)) return false;
    }
    const struct description *drafter = model->d->drafter;
    if (drafter && drafter->drafting.mask_row && !take_box(model, &boxes->mask_row, drafter->hidden, error))
        return false;
    if (!take_box(model, &boxes->pairs, model->d->routing.experts, error)) return false;
    if (model->setup.disk && !take_prediction_boxes(model, boxes, rows, error)) return false;
    if (!model->d->ngram) return true;
    int64_t count = ceil_div(rows, x->slice) * model->d->ngram->layer_count;
    boxes->ngram = calloc(count, sizeof(struct mailbox *));
    if (!boxes->ngram) return fail_memory(error);
    for (int64_t i = 0; i < count; i++)
        if (!take_box(model, &boxes->ngram[i], min64(rows, x->slice) * ngram_width(model->d->ngram), error))
            return false;
    return true;
}

void transfer_free_mailboxes(struct model *model) {
    for (int i = 0; i < model->mailbox_count; i++) model->gpu->unpin(model->mailboxes[i]);
    free(model->mailboxes);
}

void transfer_post(struct mailbox *mailbox, uint64_t ticket) {
    __atomic_store_n(&mailbox->ticket, ticket, __ATOMIC_RELEASE);
}

void transfer_release(struct model *model) {
    for (int i = 0; i < model->mailbox_count; i++) transfer_post(model->mailboxes[i], UINT64_MAX);
}

static bool await_ticket(const struct pass *pass, const struct mailbox *mailbox, uint64_t ticket) {
    struct pass_wait wait = {0};
    while (__atomic_load_n(&mailbox->ticket, __ATOMIC_ACQUIRE) < ticket)
        if (!pass_pause(pass, &wait)) return false;
    return !atomic_load(&pass->model->failed); /* a released mailbox may hold anything */
}

bool transfer_await(struct pass *pass, struct message message) {
    pass->stopped = pass->stopped || !await_ticket(pass, message.mailbox, message.ticket);
    return !pass->stopped;
}

struct message transfer_signal(struct pass *pass, int device) {
    struct message message = {.mailbox = &pass->model->signal[device], .ticket = ++pass->ticket};
    if (device_runs(pass, device)) transfer_post(message.mailbox, message.ticket);
    return message;
}

static struct message send_message(struct pass *pass, int device, struct message message, const float *from) {
    message.ticket = ++pass->ticket;
    if (!device_runs(pass, device)) return message;
    if (device != DEVICE_HOST) {
        pass->model->gpu->send(own_backend(pass), message, from);
        return message;
    }
    if (message.halves.rows)
        RUN(pass, device, pack_rows, &message.halves, from, mailbox_floats(message.mailbox));
    else
        RUN(pass, device, copy_floats, from, mailbox_floats(message.mailbox), message.floats, false);
    transfer_post(message.mailbox, message.ticket);
    return message;
}

struct message transfer_send_through(struct pass *pass, int device, struct mailbox *mailbox, const float *from,
                                     int64_t floats) {
    return send_message(pass, device, (struct message){.mailbox = mailbox, .floats = floats}, from);
}

struct message transfer_send(struct pass *pass, int device, const float *from, int64_t floats) {
    return transfer_send_through(pass, device, pass->boxes->outbox[device], from, floats);
}

/* The few rows of a decode step would cross no sooner in 16 bits. */
struct message transfer_send_rows(struct pass *pass, int device, const float *from, int64_t stride, bool aside) {
    struct half_rows halves = {pass->rows, pass->d->hidden, stride};
    if (pass->rows <= GPU_FEW_TOKENS || pass->step->graph_sized || half_rows_stride(halves) >= stride)
        return transfer_send(pass, device, from, pass->rows * stride);
    struct message message = {.mailbox = pass->boxes->outbox[device], .halves = halves, .aside = aside};
    message = send_message(pass, device, message, from);
    message.aside = false;
    return message;
}

/* Only in a graph does a GPU do its own waiting, so no kernel spins through a long prompt. */
void transfer_receive(struct pass *pass, int device, struct message message, float *to, bool add) {
    if (!device_runs(pass, device) || (!pass->recording && !transfer_await(pass, message))) return;
    if (device != DEVICE_HOST)
        pass->model->gpu->receive(own_backend(pass), message, to, add);
    else if (message.halves.rows)
        RUN(pass, device, unpack_rows, &message.halves, mailbox_floats(message.mailbox), to, add);
    else
        RUN(pass, device, copy_floats, mailbox_floats(message.mailbox), to, message.floats, add);
}

struct message transfer_send_hidden(struct pass *pass, int device, bool aside) {
    int from = pass->device;
    pass->device = device;
    if (device == from) return (struct message){0};
    struct message message = {
        .mailbox = pass->boxes->outbox[from], .floats = pass->rows * residual_width(pass), .aside = aside};
    return send_message(pass, from, message, residual_rows(pass, from));
}

void transfer_receive_hidden(struct pass *pass, struct message message) {
    if (message.mailbox) transfer_receive(pass, pass->device, message, residual_rows(pass, pass->device), false);
}

void transfer_hidden(struct pass *pass, int device) {
    transfer_receive_hidden(pass, transfer_send_hidden(pass, device, false));
}

/* Each kind has boxes of its own, as the residual stream or another kind may still be in the sender's others. */
struct message transfer_send_handoff(struct pass *pass, enum handoff kind) {
    int from = pass->holder[kind];
    if (from == NO_HOLDER || !pass->model->extents.handoff[kind]) return (struct message){0};
    return transfer_send_through(pass, from, pass->boxes->handoff[kind][from],
                                 handoff_rows(activations_on(pass, from), kind),
                                 pass->rows * pass->model->extents.handoff[kind]);
}

void transfer_receive_handoff(struct pass *pass, struct message message, enum handoff kind, int device) {
    if (!message.mailbox) return;
    transfer_receive(pass, device, message, handoff_rows(activations_on(pass, device), kind), false);
    pass->holder[kind] = device;
}

void transfer_handoff(struct pass *pass, enum handoff kind) {
    if (pass->holder[kind] != pass->device)
        transfer_receive_handoff(pass, transfer_send_handoff(pass, kind), kind, pass->device);
}
