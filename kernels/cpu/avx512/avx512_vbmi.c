/* The matmuls of codebook types, with AVX-512 VNNI and VBMI. */
#define LANES 16
#define ISA avx512_vbmi
#define VNNI 1
#define VBMI

#include "kernels/cpu/vector/matmul_quantised.h"

static void (*matmul_without_codebook)(const struct matmul *p);

static void KERNEL(matmul_wide)(const struct matmul *p) {
    (layout_has_codebook(p->matrix.type) ? KERNEL(matmul_quantised) : matmul_without_codebook)(p);
}

void install_avx512_vbmi(struct cpu_kernels *table) {
    prepare_permutations();
    matmul_without_codebook = table->matmul[INPUT_WIDE];
    table->matmul[INPUT_WIDE] = KERNEL(matmul_wide);
}
