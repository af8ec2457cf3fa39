/* Builds the tables that this CPU can run. */
#include "kernels/cpu/dispatch.h"

#include <pthread.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "kernels/cpu/contracts.h"
#include "kernels/cpu/install.h"
#include "kernels/formats/layout.h"

/* With fewer tokens a matmul waits for memory, and rounding its inputs would gain nothing. Only on AMD's processors
 * are AVX-512's BF16 products faster than its FMAs. */
enum { BF16_MIN_TOKENS = 8 };

static struct cpu_kernels tables[MAX_KERNEL_TABLES];
static int table_count;
static const char *withheld;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static struct cpu_kernels *extend(const char *isa, const char *name, void (*install)(struct cpu_kernels *)) {
    struct cpu_kernels *table = &tables[table_count];
    if (table_count++) *table = table[-1];
    table->isa = isa;
    table->name = name;
    install(table);
    return table;
}

#ifdef __x86_64__
/* Linux lets a process use the tiles only once it has asked. */
static void add_amx(void) {
    enum { AMX_BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned unused, features = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    if (~features & AMX_BF16_TILE_INT8) return;
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0)
        extend("amx", "amx", install_amx);
    else
        withheld =
            "this CPU has AMX, and Linux does not grant it; that takes 5.16 or later, and leave to call arch_prctl";
}

/* __builtin_cpu_supports also checks that the kernel saves the registers. */
static void add_vector_tables(void) {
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
    if (!__builtin_cpu_supports("avx512vbmi")) return;
    const struct cpu_kernels *floats = extend("avx512", "avx512+vnni+vbmi", install_avx512_vbmi);
    if (!__builtin_cpu_supports("avx512bf16")) return;
    struct cpu_kernels *bfloats = extend("avx512", "avx512+vnni+vbmi+bf16", install_avx512_bf16);
    if (__builtin_cpu_is("amd"))
        bfloats->bf16_tokens = BF16_MIN_TOKENS;
    else
        bfloats->attend = floats->attend, bfloats->bf16_attention_rows = 0;
    add_amx();
}
#elif defined(__aarch64__)
static void add_vector_tables(void) {
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
    extend("neon", "neon+dotprod", install_neon);
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) extend("neon", "neon+dotprod+i8mm", install_neon_i8mm);
}
#else
static void add_vector_tables(void) {
}
#endif

static void build_tables(void) {
    extend("scalar", "scalar", install_scalar);
    add_vector_tables();
#ifdef KMOE_ASSERTS
    for (int i = 0; i < table_count; i++) contracts_enforce(&tables[i], i);
#endif
}

const char *cpu_kernels_withheld(void) {
    pthread_once(&once, build_tables);
    return withheld;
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
    bool widens = layout_is_fp8(type) || layout_is_narrow(type);
    int min = type == TYPE_BF16 ? kernels->bf16_tokens : widens ? kernels->widening_tokens : 0;
    if (min && tokens >= min) return INPUT_BF16;
    if (layout_is_float(type)) return INPUT_F32;
    return layout_is_wide(type) ? INPUT_WIDE : INPUT_NARROW;
}
