/* Lets KMOE_EMULATE_DROP take out the waits of one host thread for another device. A call of transfer_await is named by
 * its address in the program, and the other two waits by their function. */
#include <cuda_runtime_api.h>

#include "daemon/model/gpu_threads.h"
#include "tests/emulator/clock/clock.h"

extern const char __executable_start; /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): ld's */

WRAPPED(bool, transfer_await)(struct pass *pass, struct message message) {
    int call = (int)((const char *)__builtin_return_address(0) - 1 - &__executable_start);
    if (emulator_drops_wait("address", call)) message.ticket = 0;
    return transfer_await(pass, message);
}

WRAPPED(void, transfer_receive)(struct pass *pass, int device, struct message message, float *to, bool add) {
    if (!pass->recording && emulator_drops_wait("transfer_receive", 0)) message.ticket = 0;
    transfer_receive(pass, device, message, to, add);
}

WRAPPED(unsigned, gpu_threads_busy)(const struct gpu_threads *threads) {
    return emulator_drops_wait("gpu_threads_busy", 0) ? 0 : gpu_threads_busy(threads);
}
