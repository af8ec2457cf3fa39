/* A GPU's end of the messages between devices. */
#include "daemon/backend/cuda/cuda.h"
#include "kernels/cuda/half_rows.h"

/* So many keep a link busy, and leave the others to the kernels beside them. */
enum { SIDE_MULTIPROCESSORS = 8 };

static void open_side_stream(struct cuda *cuda, struct side_stream *side) {
    gpu_note(&cuda->queue, cudaStreamCreateWithFlags(&side->stream, cudaStreamNonBlocking));
    gpu_note(&cuda->queue, cudaEventCreateWithFlags(&side->ready, cudaEventDisableTiming));
}

void cuda_open_side_streams(struct cuda *cuda) {
    open_side_stream(cuda, &cuda->outbound);
    open_side_stream(cuda, &cuda->inbound);
}

static void close_side_stream(const struct side_stream *side) {
    if (side->ready) cudaEventDestroy(side->ready);
    if (side->stream) cudaStreamDestroy(side->stream);
}

void cuda_close_side_streams(struct cuda *cuda) {
    close_side_stream(&cuda->outbound);
    close_side_stream(&cuda->inbound);
}

static struct gpu_queue side_queue(const struct cuda *cuda, const struct side_stream *side) {
    return (struct gpu_queue){
        .stream = side->stream, .multiprocessors = SIDE_MULTIPROCESSORS, .error = cuda->queue.error};
}

/* Nothing else uses the copy engine that leads to the host. */
static void send_aside(struct cuda *cuda, struct message message, const float *from) {
    struct gpu_queue side = side_queue(cuda, &cuda->outbound);
    message.mailbox->due = message.ticket;
    gpu_note(&side, cudaEventRecord(cuda->outbound.ready, cuda->queue.stream));
    gpu_note(&side, cudaStreamWaitEvent(side.stream, cuda->outbound.ready, 0));
    float *to = mailbox_floats(message.mailbox);
    if (message.halves.rows)
        gpu_export_half_rows(&side, &message.halves, from, to);
    else
        gpu_note(&side, cudaMemcpyAsync(to, from, 4 * message.floats, cudaMemcpyDeviceToHost, side.stream));
    gpu_send(&side, message.mailbox, &message.mailbox->due, 0, from, 0);
    gpu_note(&cuda->queue, side.error);
}

/* By a kernel, since a copy would wait behind those of a whole layer's experts. */
static void receive_aside(struct cuda *cuda, struct message message, float *to, bool add) {
    struct gpu_queue side = side_queue(cuda, &cuda->inbound);
    gpu_import(&side, mailbox_floats(message.mailbox), to, message.floats, add);
    gpu_note(&side, cudaEventRecord(cuda->inbound.ready, side.stream));
    gpu_note(&side, cudaStreamWaitEvent(cuda->queue.stream, cuda->inbound.ready, 0));
    gpu_note(&cuda->queue, side.error);
}

/* Kernels add this to the step's ticket, so that a graph serves every step. */
static int number_of(const struct cuda *cuda, struct message message) {
    return (int)(message.ticket - cuda->step_ticket);
}

void cuda_send(struct backend *backend, struct message message, const float *from) {
    struct cuda *cuda = cuda_of(backend);
    if (message.aside) return send_aside(cuda, message, from);
    if (message.halves.rows) gpu_export_half_rows(&cuda->queue, &message.halves, from, mailbox_floats(message.mailbox));
    gpu_send(&cuda->queue, message.mailbox, cuda->on_gpu.ticket, number_of(cuda, message), from, message.floats);
}

/* A watchdog resets a GPU whose kernel runs for a few seconds, as one that waits for the host may. And on a GPU with a
 * display, such a kernel takes the desktop's time. So there the graph ends, and the GPU's thread waits. */
void cuda_receive(struct backend *backend, struct message message, float *to, bool add) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_queue *queue = &cuda->queue;
    bool spins = cuda->recording && !cuda_info(cuda->device)->watchdog;
    if (to == cuda->prepared_rows) cuda->prepared_rows = NULL;
    if (cuda->recording && !spins) cuda_break_recording(cuda, message.mailbox, number_of(cuda, message));
    if (spins)
        gpu_receive(queue, message.mailbox, cuda->on_gpu.ticket, number_of(cuda, message), to, message.floats, add);
    else if (message.aside)
        receive_aside(cuda, message, to, add);
    else if (message.halves.rows)
        gpu_import_half_rows(queue, &message.halves, mailbox_floats(message.mailbox), to, add);
    else
        gpu_import(queue, mailbox_floats(message.mailbox), to, message.floats, add);
}
