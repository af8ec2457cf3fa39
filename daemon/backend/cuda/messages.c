/* A GPU's end of the messages between devices. */
#include "daemon/backend/cuda/cuda.h"
#include "kernels/cuda/half_rows.h"

/* Kernels add this to the step's ticket, so that a graph serves every step. */
static int number_of(const struct cuda *cuda, struct message message) {
    return (int)(message.ticket - cuda->step_ticket);
}

void cuda_send(struct backend *backend, struct message message, const float *from) {
    struct cuda *cuda = cuda_of(backend);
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
    else if (message.halves.rows)
        gpu_import_half_rows(queue, &message.halves, mailbox_floats(message.mailbox), to, add);
    else
        gpu_import(queue, mailbox_floats(message.mailbox), to, message.floats, add);
}
