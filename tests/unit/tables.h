/* Every table of vector kernels: those that this CPU runs, and those that it lacks through SIMDe. With $KMOE_EMULATE,
 * those that it has run through SIMDe too. */
#pragma once

#include "kernels/cpu/dispatch.h"

/* NULL past the last. */
const struct cpu_kernels *vector_table(int index);

/* As cmocka's setup. It prints the tables' names. */
int list_tables(void **state);

#define SCALAR cpu_kernels_at(0)
#define EACH_TABLE(table)                                                                                              \
    for (int table##_index = 0; vector_table(table##_index); table##_index++)                                          \
        for (const struct cpu_kernels *(table) = vector_table(table##_index); (table); (table) = NULL)
