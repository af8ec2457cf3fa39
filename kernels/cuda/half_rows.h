/* The kernels that move rows between a GPU and pinned memory in 16 bits. */
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/half_rows.h"

#ifdef __cplusplus
extern "C" {
#endif

void gpu_export_half_rows(struct gpu_queue *queue, const struct half_rows *shape, const float *from, float *pinned);
/* With `add`, a row has nothing but its values. */
void gpu_import_half_rows(struct gpu_queue *queue, const struct half_rows *shape, const float *pinned, float *to,
                          bool add);

#ifdef __cplusplus
}
#endif
