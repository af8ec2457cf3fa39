/* The kernels for AVX2 with FMA and F16C. */
#define LANES 8
#define ISA avx2
#define VNNI 0

#include "kernels/cpu/vector/attend.h"
#include "kernels/cpu/vector/multiply_fp8.h"
#include "kernels/cpu/vector/multiply_quantised.h"

void install_avx2(struct cpu_kernels *table) {
    install_rows(table);
    install_quantised(table);
    table->multiply[INPUT_F32] = KERNEL(multiply_float);
    table->attend = KERNEL(attend);
}
