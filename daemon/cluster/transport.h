/* What kmoed needs of MPI, which a module gives it. One thread at a time calls it. */
#pragma once

#include <stdint.h>

#include "proto/support/error.h"

enum transfer_state { TRANSFER_DONE, TRANSFER_PENDING, TRANSFER_FAILED };

/* The caller numbers its transfers, below `transfers`, and uses a number again once that transfer has ended. */
struct mpi_module {
    uint64_t interface; /* MPI_INTERFACE, which the build derives from this file */
    bool (*start)(int transfers, struct error *error);
    /* Only if every rank calls it. Pending receives are given up. */
    void (*finish)(void);
    void (*send)(int transfer, int rank, int tag, const void *bytes, int size);
    void (*receive)(int transfer, int rank, int tag, void *bytes, int max);
    /* Moves all transfers on. Once a receive is done, `size` is what came. */
    enum transfer_state (*test)(int transfer, int *size, struct error *error);
};
