/* Divides each GPU's pool. */
#include "daemon/model/vram_pool.h"

#include "daemon/model/state.h"

bool pool_prepare(struct model *model, const struct batch_sequence *sequences, int count, struct error *error) {
    (void)model, (void)sequences, (void)count, (void)error;
    return true;
}

bool pool_borrow(struct model *model, int gpu, int64_t wanted, struct vram_loan *loan, struct error *error) {
    (void)error;
    *loan = (struct vram_loan){model->gpu->pool_memory(model->backend[gpu]),
                               min64(wanted, model->plan->device[gpu].staging / 128 * 128)};
    return true;
}

void pool_give_back(struct model *model, int gpu) {
    (void)model, (void)gpu;
}
