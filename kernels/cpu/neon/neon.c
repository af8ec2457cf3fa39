/* The kernels for Arm's NEON with its dot product. */
#define LANES 4
#define ISA neon
#define VNNI 1

#include "kernels/cpu/vector/base.h"

void install_neon(struct cpu_kernels *table) {
    install_base(table);
}
