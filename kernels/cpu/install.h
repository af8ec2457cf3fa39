/* Each instruction set overrides entries in a table that holds the kernels of the one that it extends. */
#pragma once

#include "kernels/cpu/dispatch.h"

void install_scalar(struct cpu_kernels *table);
void install_scalar_gated_residual(struct cpu_kernels *table); /* a part of that */
void install_scalar_ngram(struct cpu_kernels *table);          /* likewise */
void install_avx2(struct cpu_kernels *table);
void install_avxvnni(struct cpu_kernels *table);
void install_avx512(struct cpu_kernels *table);
void install_avx512_vnni(struct cpu_kernels *table);
void install_avx512_vbmi(struct cpu_kernels *table);
void install_avx512_bf16(struct cpu_kernels *table);
void install_amx(struct cpu_kernels *table);
void install_neon(struct cpu_kernels *table);
void install_neon_i8mm(struct cpu_kernels *table);
