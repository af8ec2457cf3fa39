/* A GPU's operations for experts that are streamed to it from RAM. */
#pragma once

#include "daemon/backend/backend.h"

/* Experts of one layer, in consecutive slots of one half of the staging memory. */
struct streamed_round {
    int layer, half;
    int count;
    int32_t *experts; /* [count] */
    char *slots;      /* each of expert_gpu_bytes */
};

/* All but finish_copies only queue work. */
struct gpu_streaming {
    /* As the operation `begin`, for a step that the GPU keeps at `kept`. If it `is_there`, nothing crosses the bus. */
    void (*begin_kept)(struct backend *backend, const struct step *step, void *kept, bool is_there);
    /* pairs [experts], on the GPU: how many of the tokens have chosen each expert. */
    void (*count_pairs)(struct backend *backend, const struct routed_rows *routed, int tokens, float *pairs);
    /* Copies the round's experts from `first` to `end`, beside the kernels. A round is copied in order, and after the
     * half's last round has been released. */
    void (*copy_round)(struct backend *backend, const struct streamed_round *round, int first, int end);
    /* Computes a round whose copies have all been queued. The job's MLP does not run. `pairs` is as count_pairs gives
     * it, in host memory. */
    void (*run_round)(struct backend *backend, const struct streamed_round *round, const struct feed_forward *job,
                      const float *pairs);
    /* Once the kernels that are queued now have ended, the half may be filled again. */
    void (*release_round)(struct backend *backend, const struct streamed_round *round);
    /* Waits for the copies of rounds that will not be run. */
    void (*finish_copies)(struct backend *backend);
    /* to [rows][copies][width] gets each row of from [rows][width] so many times. */
    void (*repeat_rows)(struct backend *backend, const float *from, float *to, int rows, int64_t width, int copies);
    /* Fills borrowed memory with zeros. */
    void (*clear)(struct backend *backend, void *memory, int64_t bytes);
};
