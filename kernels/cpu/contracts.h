/* What the CPU kernels require of their arguments. Callers validate users' input; the kernels only assert, and only in
 * the test builds, which define KMOE_ASSERTS. */
#pragma once

#include "kernels/cpu/dispatch.h"

enum { MAX_KERNEL_TABLES = 8 };

/* Each returns the text of the first condition that the arguments break, or NULL. */
const char *matmul_violation(const struct matmul *p);
const char *attention_violation(const struct attention *a);
const char *gated_delta_net_violation(const struct gdn_operands *operands);
const char *scan_violation(const struct scan *scan);

/* Wraps those four kernels of table number `index`, so that each aborts on a violation. Call it once for an index. */
void contracts_enforce(struct cpu_kernels *table, int index);
