/* A thread for each GPU, which queues that GPU's part of a pass. A launch or a copy that blocks stalls only that
 * thread.
 *
 * From gpu_threads_start until a thread is idle again, only it may use its GPU's backend. At other times only the
 * engine's thread may, which also makes all of these calls. */
#pragma once

#include "daemon/model/state.h"

/* Before the calling thread is pinned. NULL on failure. */
struct gpu_threads *gpu_threads_create(struct model *model, struct error *error);
void gpu_threads_destroy(struct gpu_threads *threads);

/* Each thread runs the program on its own copy of `pass`. All must be idle. */
void gpu_threads_start(struct gpu_threads *threads, const struct pass *pass, pass_program program, void *context);
/* A bit for each GPU whose thread has not finished the program. */
unsigned gpu_threads_busy(const struct gpu_threads *threads);
/* Another pass is likely soon: wakes the threads that have a processor to spin on. */
void gpu_threads_expect(struct gpu_threads *threads);

/* Whether the workers leave the threads no processors, so that a thread that waits must yield. Any thread may call it.
 */
bool gpu_threads_share_cores(const struct gpu_threads *threads);
