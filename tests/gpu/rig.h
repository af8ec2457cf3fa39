/* A GPU for tests of single kernels, real or emulated, and buffers that last until rig_clear. */
#pragma once

#include "kernels/cpu/dispatch.h"
#include "kernels/cuda/kernels.h"

extern struct gpu_queue *const queue;

/* As cmocka's setup and teardown. The first exits if there is no GPU. */
int rig_open(void **state);
int rig_clear(void **state);

/* Takes host memory from malloc, to free it. */
void *keep(const void *host);
/* Without `host`, its bytes are all ones, which makes floats NaN. */
void *on_gpu(const void *host, int64_t bytes);
void *pinned(int64_t bytes);
/* Waits for the queue first. Exits if it has failed. */
void *from_gpu(const void *memory, int64_t bytes);
void rig_finish(void);

struct gpu_inputs rig_inputs(int64_t rows, int64_t cols);
