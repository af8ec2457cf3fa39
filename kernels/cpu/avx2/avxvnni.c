/* The quantised matmuls with AVX-VNNI. */
#define LANES 8
#define ISA avxvnni
#define VNNI 1

#include "kernels/cpu/vector/matmul_quantised.h"

void install_avxvnni(struct cpu_kernels *table) {
    install_quantised(table);
}
