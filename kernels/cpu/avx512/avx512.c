/* The kernels for AVX-512 F, BW, DQ and VL. */
#define LANES 16
#define ISA avx512
#define VNNI 0

#include "kernels/cpu/vector/attend.h"
#include "kernels/cpu/vector/multiply_fp8.h"
#include "kernels/cpu/vector/multiply_quantised.h"

void install_avx512(struct cpu_kernels *table) {
    install_rows(table);
    install_quantised(table);
    table->multiply[INPUT_F32] = KERNEL(multiply_float);
    table->attend = KERNEL(attend);
}
