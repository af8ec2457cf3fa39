/* The MPI module. */
#include <mpi.h>
#include <stdlib.h>

#include "daemon/cluster/transport.h"
#include "daemon/interfaces.h"

static struct mpi_transfer {
    MPI_Request request;
    int result; /* of its start */
    bool receives;
} * transfers;
static int transfer_count;

static bool start(int count, struct error *error) {
    int threading;
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading) != MPI_SUCCESS)
        return fail(error, "MPI could not start; see mpirun's messages");
    if (threading < MPI_THREAD_SERIALIZED)
        return fail(error, "this MPI was built without threads; use Open MPI 4 or later");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (!(transfers = calloc(count, sizeof *transfers))) return fail_memory(error);
    for (; transfer_count < count; transfer_count++) transfers[transfer_count].request = MPI_REQUEST_NULL;
    return true;
}

static void finish(void) {
    for (struct mpi_transfer *t = transfers; t < transfers + transfer_count; t++) {
        if (t->request == MPI_REQUEST_NULL) continue;
        if (t->receives) MPI_Cancel(&t->request);
        MPI_Request_free(&t->request);
    }
    MPI_Finalize();
    free(transfers);
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): `test` ends the requests */
static void send(int number, int rank, int tag, const void *bytes, int size) {
    struct mpi_transfer *t = &transfers[number];
    t->receives = false;
    t->result = MPI_Isend(bytes, size, MPI_BYTE, rank, tag, MPI_COMM_WORLD, &t->request);
}

static void receive(int number, int rank, int tag, void *bytes, int max) {
    struct mpi_transfer *t = &transfers[number];
    t->receives = true;
    t->result = MPI_Irecv(bytes, max, MPI_BYTE, rank, tag, MPI_COMM_WORLD, &t->request);
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static enum transfer_state test(int number, int *size, struct error *error) {
    struct mpi_transfer *t = &transfers[number];
    MPI_Status status;
    int done = false, result = t->result == MPI_SUCCESS ? MPI_Test(&t->request, &done, &status) : t->result;
    if (result == MPI_SUCCESS && done && t->receives) result = MPI_Get_count(&status, MPI_BYTE, size);
    if (result == MPI_SUCCESS) return done ? TRANSFER_DONE : TRANSFER_PENDING;
    char text[MPI_MAX_ERROR_STRING] = "";
    MPI_Error_string(result, text, &(int){0});
    error_set(error, "%s", text);
    return TRANSFER_FAILED;
}

const struct mpi_module kmoe_mpi_module = {MPI_INTERFACE, start, finish, send, receive, test};
