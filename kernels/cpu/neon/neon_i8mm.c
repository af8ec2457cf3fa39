/* The quantised matmuls with Arm's 8-bit matrix instructions. */
#define LANES 4
#define ISA neon_i8mm
#define VNNI 1
#define I8MM

#include "kernels/cpu/vector/matmul_quantised.h"

static int64_t KERNEL(burst_squares)(void) {
    static const uint8_t inputs[8] = {1};
    vint sums[BURST_CHAINS] = {0};
    for (int round = 0; round < BURST_ROUNDS; round++) {
        UNROLLED
        for (int i = 0; i < BURST_CHAINS; i++) {
            sums[i] = dot_square(sums[i], (vuint){0}, inputs, inputs);
            KEEP(sums[i]);
        }
    }
    return (int64_t)BURST_ROUNDS * BURST_CHAINS * LANES * 8;
}

void install_neon_i8mm(struct cpu_kernels *table) {
    install_quantised(table);
    table->burst[INPUT_NARROW] = table->burst[INPUT_WIDE] = KERNEL(burst_squares);
}
