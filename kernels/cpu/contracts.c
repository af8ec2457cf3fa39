/* The CPU kernels' contracts, and the wrappers that assert them for every instruction set. */
#include "kernels/cpu/contracts.h"

#include <stdio.h>
#include <stdlib.h>

#include "kernels/formats/layout.h"

#define REQUIRE(condition)                                                                                             \
    if (!(condition)) return #condition

static bool is_aligned(const void *pointer) {
    return pointer && (uintptr_t)pointer % LINE_BYTES == 0;
}

static bool takes_form(enum weight_type type, enum input_form form) {
    if (form == INPUT_BF16) return type == TYPE_BF16 || layout_is_fp8(type) || layout_is_narrow(type);
    return form == (layout_is_float(type) ? INPUT_F32 : layout_is_wide(type) ? INPUT_WIDE : INPUT_NARROW);
}

const char *matmul_violation(const struct matmul *p) {
    enum weight_type type = p->matrix.type;
    REQUIRE(format_of(type) && !format_is_integer(type));
    REQUIRE(takes_form(type, p->form));
    REQUIRE(is_aligned(p->matrix.panels));
    REQUIRE(p->matrix.cols % layout_width_unit(type) == 0);
    REQUIRE(p->first_row >= 0 && p->first_row % MATMUL_ROWS == 0);
    REQUIRE(p->rows >= 0 && p->first_row + p->rows <= p->matrix.rows);
    REQUIRE(p->tokens >= 0 && p->input && p->output);
    return NULL;
}

const char *attention_violation(const struct attention *a) {
    REQUIRE(a->tokens > 0 && a->heads > 0 && a->tokens * a->heads <= ATTENTION_ROWS);
    REQUIRE(a->tail_dim >= 0 && a->tail_dim <= a->key_dim && (!a->tail_dim || a->tails.values));
    REQUIRE(a->first_key >= 0 && a->window >= 0);
    REQUIRE(a->keys && a->values && (a->listed ? a->tokens == 1 : a->pages != NULL));
    REQUIRE(a->values != a->keys || a->value_dim <= a->key_dim);
    REQUIRE(!a->resume || a->log_sums.values);
    REQUIRE(is_aligned(a->scratch));
    return NULL;
}

const char *gated_delta_net_violation(const struct gdn_operands *operands) {
    REQUIRE(operands->tokens >= 0);
    REQUIRE(operands->head >= 0 && operands->head < operands->shape.value_heads);
    REQUIRE(is_aligned(operands->state));
    REQUIRE(is_aligned(operands->scratch));
    return NULL;
}

const char *scan_violation(const struct scan *scan) {
    REQUIRE(scan->heads > 0 && scan->dim > 0 && scan->ratio > 0);
    REQUIRE(scan->first >= 0 && scan->count >= 0);
    REQUIRE(scan->tokens > 0 && scan->tokens <= (scan->candidates ? 1 : SCAN_TOKENS));
    REQUIRE(!scan->group || (MAX_SCORE_GROUP % scan->group == 0 && scan->first % scan->group == 0));
    REQUIRE(is_aligned(scan->scratch));
    return NULL;
}

static void enforce(const char *kernel, const char *violation) {
    if (!violation) return;
    fprintf(stderr, "the %s kernel requires %s\n", kernel, violation);
    abort();
}

static struct cpu_kernels unchecked[MAX_KERNEL_TABLES];

/* A kernel is not told its table, so each table has wrappers of its own. */
#define FOR_EACH_TABLE(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define WRAPPERS(index)                                                                                                \
    static void checked_matmul_##index(const struct matmul *p) {                                                       \
        enforce("matmul", matmul_violation(p));                                                                        \
        unchecked[index].matmul[p->form](p);                                                                           \
    }                                                                                                                  \
    static void checked_attend_##index(const struct attention *a) {                                                    \
        enforce("attention", attention_violation(a));                                                                  \
        unchecked[index].attend(a);                                                                                    \
    }                                                                                                                  \
    static void checked_gdn_##index(const struct gdn_operands *operands) {                                             \
        enforce("Gated DeltaNet", gated_delta_net_violation(operands));                                                \
        unchecked[index].gated_delta_net(operands);                                                                    \
    }                                                                                                                  \
    static void checked_scan_##index(const struct scan *scan) {                                                        \
        enforce("indexer", scan_violation(scan));                                                                      \
        unchecked[index].scan(scan);                                                                                   \
    }
FOR_EACH_TABLE(WRAPPERS)

#define WRAPPER_ROW(index)                                                                                             \
    {.matmul = {checked_matmul_##index},                                                                               \
     .attend = checked_attend_##index,                                                                                 \
     .gated_delta_net = checked_gdn_##index,                                                                           \
     .scan = checked_scan_##index},
static const struct cpu_kernels wrappers[] = {FOR_EACH_TABLE(WRAPPER_ROW)};
_Static_assert(sizeof wrappers == sizeof unchecked, "FOR_EACH_TABLE counts to MAX_KERNEL_TABLES");

void contracts_enforce(struct cpu_kernels *table, int index) {
    unchecked[index] = *table;
    for (int form = 0; form < INPUT_FORM_COUNT; form++)
        if (table->matmul[form]) table->matmul[form] = wrappers[index].matmul[0];
    table->attend = wrappers[index].attend;
    table->gated_delta_net = wrappers[index].gated_delta_net;
    table->scan = wrappers[index].scan;
}
