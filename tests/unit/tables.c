#include "tests/unit/tables.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct cpu_kernels tables[14];
static int table_count;

const struct cpu_kernels *vector_table(int index) {
    return index < table_count ? &tables[index] : NULL;
}

#ifdef __x86_64__
/* tests/rules.mk builds these from the kernels' own sources, unless this CPU needs none but the last. */
__attribute__((weak)) void simde_avxvnni(struct cpu_kernels *table);
__attribute__((weak)) void simde_avx512(struct cpu_kernels *table);
__attribute__((weak)) void simde_avx512_vnni(struct cpu_kernels *table);
__attribute__((weak)) void simde_avx512_vbmi(struct cpu_kernels *table);
__attribute__((weak)) void simde_avx512_bf16(struct cpu_kernels *table);
void simde_amx(struct cpu_kernels *table);

static void add_if_missing(struct cpu_kernels *table, const char *name, void (*install)(struct cpu_kernels *)) {
    const struct cpu_kernels *native = NULL;
    for (int i = 0; i < table_count && !getenv("KMOE_EMULATE"); i++)
        if (strcmp(tables[i].name, name + strlen("SIMDe ")) == 0) native = &tables[i];
    if (native) {
        *table = *native;
        return;
    }
    if (!install) {
        fprintf(stderr, "the kernels for %s are not built; run make with KMOE_EMULATE=1\n", name);
        exit(1);
    }
    install(table);
    table->name = name;
    tables[table_count++] = *table;
}

static void add_simde_tables(void) {
#ifdef SIMDE_IS_UNSANITIZED /* the plain build has run these same objects */
    if (!getenv("KMOE_EMULATE")) return;
#endif
    if (!cpu_kernels_choose("avx2")) return;
    struct cpu_kernels table = *cpu_kernels_choose("avx2");
    add_if_missing(&table, "SIMDe avxvnni", simde_avxvnni);
    add_if_missing(&table, "SIMDe avx512", simde_avx512);
    add_if_missing(&table, "SIMDe avx512+vnni", simde_avx512_vnni);
    add_if_missing(&table, "SIMDe avx512+vnni+vbmi", simde_avx512_vbmi);
    add_if_missing(&table, "SIMDe avx512+vnni+vbmi+bf16", simde_avx512_bf16);
    add_if_missing(&table, "SIMDe amx", simde_amx);
}
#endif

int list_tables(void **state) {
    (void)state;
    for (; cpu_kernels_at(table_count + 1); table_count++) tables[table_count] = *cpu_kernels_at(table_count + 1);
#ifdef __x86_64__
    add_simde_tables();
#endif
    for (int i = 0; i < table_count; i++) printf("kernels: %s\n", tables[i].name);
    return 0;
}
