/* The kernels for Arm's NEON with its dot product. */
#define LANES 4
#define ISA neon
#define VNNI 1

#include "kernels/cpu/vector/attend.h"
#include "kernels/cpu/vector/multiply_fp8.h"
#include "kernels/cpu/vector/multiply_quantised.h"

void install_neon(struct cpu_kernels *table) {
    install_rows(table);
    install_quantised(table);
    table->multiply[INPUT_F32] = KERNEL(multiply_float);
    table->attend = KERNEL(attend);
}
