/* The kernels for AVX2 with FMA and F16C. */
#define LANES 8
#define ISA avx2
#define VNNI 0

#include "kernels/cpu/vector/base.h"

void install_avx2(struct cpu_kernels *table) {
    install_base(table);
}
