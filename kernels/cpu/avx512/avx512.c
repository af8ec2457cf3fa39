/* The kernels for AVX-512 F, BW, DQ and VL. */
#define LANES 16
#define ISA avx512
#define VNNI 0

#include "kernels/cpu/vector/base.h"

void install_avx512(struct cpu_kernels *table) {
    install_base(table);
}
