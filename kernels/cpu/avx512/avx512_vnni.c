/* The quantised matmuls with AVX-512 VNNI. */
#define LANES 16
#define ISA avx512_vnni
#define VNNI 1

#include "kernels/cpu/vector/matmul_quantised.h"

void install_avx512_vnni(struct cpu_kernels *table) {
    install_quantised(table);
}
