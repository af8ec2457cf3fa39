/* Builds the tables that this CPU can run. */
#include "kernels/cpu/dispatch.h"

#include <pthread.h>
#include <string.h>

#include "kernels/cpu/install.h"
#include "kernels/formats/layout.h"

/* With fewer tokens a product waits for memory, and rounding its inputs would gain nothing. */
enum { BF16_LEAST_TOKENS = 8 };

static struct cpu_kernels tables[6];
static int table_count;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static struct cpu_kernels *extend(const char *isa, const char *name, void (*install)(struct cpu_kernels *)) {
    struct cpu_kernels *table = &tables[table_count];
    if (table_count++) *table = table[-1];
    table->isa = isa;
    table->name = name;
    install(table);
    return table;
}

/* __builtin_cpu_supports also checks that the kernel saves the registers. */
static void build_tables(void) {
    extend("scalar", "scalar", install_scalar);
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    extend("avx2", "avx2", install_avx2);
#if !defined(__clang__) || __clang_major__ >= 19
    if (__builtin_cpu_supports("avxvnni")) extend("avxvnni", "avxvnni", install_avxvnni);
#endif
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl") ||
        !__builtin_cpu_supports("avx512dq"))
        return;
    extend("avx512", "avx512", install_avx512);
    if (!__builtin_cpu_supports("avx512vnni")) return;
    extend("avx512", "avx512+vnni", install_avx512_vnni);
    if (!__builtin_cpu_supports("avx512bf16")) return;
    extend("avx512", "avx512+vnni+bf16", install_avx512_bf16)->prefers_bf16 = __builtin_cpu_is("amd");
#endif
}

const struct cpu_kernels *cpu_kernels_at(int index) {
    pthread_once(&once, build_tables);
    return index < table_count ? &tables[index] : NULL;
}

const struct cpu_kernels *cpu_kernels_choose(const char *isa) {
    const struct cpu_kernels *best = NULL, *table;
    for (int i = 0; (table = cpu_kernels_at(i)); i++)
        if (!isa || strcmp(table->isa, isa) == 0) best = table;
    return best;
}

enum input_form cpu_input_form(const struct cpu_kernels *kernels, enum weight_type type, int tokens) {
    if (type == TYPE_BF16 && kernels->prefers_bf16 && tokens >= BF16_LEAST_TOKENS) return INPUT_BF16;
    if (layout_is_float(type)) return INPUT_F32;
    return layout_is_wide(type) ? INPUT_WIDE : INPUT_NARROW;
}
