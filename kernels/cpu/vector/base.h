/* Every kernel, for an instruction set that others extend. */
#pragma once

#include "kernels/cpu/vector/attend.h"
#include "kernels/cpu/vector/multiply_fp8.h"
#include "kernels/cpu/vector/multiply_quantised.h"
#include "kernels/cpu/vector/recur.h"
#include "kernels/cpu/vector/scan.h"

static void install_base(struct cpu_kernels *table) {
    install_rows(table);
    install_quantised(table);
    table->multiply[INPUT_F32] = KERNEL(multiply_float);
    table->attend = KERNEL(attend);
    table->recur = KERNEL(recur);
    table->scan = KERNEL(scan);
}
