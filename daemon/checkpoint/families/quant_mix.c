/* The named mixes of types. Each spends its bits about where llama.cpp's of that name does. */
#include "daemon/checkpoint/families/quant_mix.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "daemon/checkpoint/faults.h"
#include "daemon/checkpoint/role_table.h"

static const struct quant_mix mixes[] = {
    {"Q2_K", NULL, 10, TYPE_Q2_K, TYPE_Q6_K, TYPE_Q4_K, TYPE_Q3_K, TYPE_Q3_K, FINER_IN_ALL},
    {"Q3_K_S", NULL, 11, TYPE_Q3_K, TYPE_Q6_K, TYPE_Q3_K, TYPE_Q3_K, TYPE_Q3_K, FINER_IN_ALL},
    {"Q3_K_M", "Q3_K", 12, TYPE_Q3_K, TYPE_Q6_K, TYPE_Q4_K, TYPE_Q4_K, TYPE_Q4_K, FINER_IN_ALL},
    {"Q3_K_L", NULL, 13, TYPE_Q3_K, TYPE_Q6_K, TYPE_Q5_K, TYPE_Q5_K, TYPE_Q5_K, FINER_IN_ALL},
    {"Q4_K_S", NULL, 14, TYPE_Q4_K, TYPE_Q6_K, TYPE_Q5_K, TYPE_Q4_K, TYPE_Q5_K, FINER_IN_FIRST},
    {"Q4_K_M", "int4", 15, TYPE_Q4_K, TYPE_Q6_K, TYPE_Q6_K, TYPE_Q4_K, TYPE_Q6_K, FINER_IN_SOME},
    {"Q5_K_S", NULL, 16, TYPE_Q5_K, TYPE_Q6_K, TYPE_Q5_K, TYPE_Q5_K, TYPE_Q5_K, FINER_IN_ALL},
    {"Q5_K_M", "Q5_K", 17, TYPE_Q5_K, TYPE_Q6_K, TYPE_Q6_K, TYPE_Q5_K, TYPE_Q6_K, FINER_IN_SOME},
    {"Q6_K", NULL, 18, TYPE_Q6_K, TYPE_Q6_K, TYPE_Q6_K, TYPE_Q6_K, TYPE_Q6_K, FINER_IN_ALL},
    {"Q8_0", "int8", 7, TYPE_Q8_0, TYPE_Q8_0, TYPE_Q8_0, TYPE_Q8_0, TYPE_Q8_0, FINER_IN_ALL},
    {"BF16", NULL, 32, TYPE_BF16, TYPE_BF16, TYPE_BF16, TYPE_BF16, TYPE_BF16, FINER_IN_ALL},
};

static void list_name(char *list, size_t size, const char *name) {
    size_t used = strlen(list);
    snprintf(list + used, size - used, "%s%s", used ? ", " : "", name);
}

const struct quant_mix *quant_mix_find(const char *name, struct error *error) {
    char known[256] = "int4, int8";
    for (const struct quant_mix *mix = mixes; mix < mixes + sizeof mixes / sizeof *mixes; mix++) {
        if (!strcasecmp(name, mix->name) || (mix->alias && !strcasecmp(name, mix->alias))) return mix;
        list_name(known, sizeof known, mix->name);
    }
    error_set(error, "\"%s\" is no mix of types; write one of %s", excerpt_of(name, (int64_t)strlen(name)).text, known);
    return NULL;
}

bool quant_type_find(const char *name, enum weight_type *type, struct error *error) {
    char known[256] = "";
    for (*type = 0; *type < TYPE_FIRST_OWN; ++*type) {
        const struct format *format = format_of(*type);
        if (!format || !format->encode || format_is_integer(*type)) continue;
        if (*type == TYPE_F16) continue; /* which would clip large weights */
        if (!strcasecmp(name, format->name)) return true;
        list_name(known, sizeof known, format->name);
    }
    return fail(error, "\"%s\" is no type that kmoe writes; write one of %s",
                excerpt_of(name, (int64_t)strlen(name)).text, known);
}

static bool is_float(enum weight_type type) {
    return format_of(type)->block_values == 1 || type == TYPE_FP8;
}

bool quant_is_open(const struct weight *weight) {
    if (weight->vector || role_has(weight->role, ROLE_STAYS_F32)) return false;
    for (int64_t i = 0; i < weight->count; i++)
        if (!is_float(weight->sources[i].type)) return false;
    return true;
}

enum weight_type quant_fitting(enum weight_type type, const struct weight *weight) {
    if (weight_placed_cols(weight) % format_of(type)->block_values == 0) return type;
    if (weight_placed_cols(weight) % format_of(TYPE_Q8_0)->block_values)
        return format_of(weight->type)->block_values == 1 ? weight->type : TYPE_BF16;
    return type == TYPE_Q6_K ? TYPE_Q8_0 : type == TYPE_Q5_K ? TYPE_Q5_1 : type == TYPE_Q4_K ? TYPE_Q5_0 : TYPE_Q4_0;
}

/* "Some" are the first and the last eighth, and each third layer between. */
static bool is_finer(const struct quant_mix *mix, int layer, int layers) {
    if (mix->finer_layers == FINER_IN_ALL || layer < layers / 8) return true;
    return mix->finer_layers == FINER_IN_SOME && (layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2);
}

static enum weight_type wanted_type(const struct quant_mix *mix, const struct description *d,
                                    const struct weight *weight) {
    /* Every block's input goes through these. */
    if (role_has(weight->role, ROLE_LOW_RANK_GATE) && !is_float(mix->usual)) return TYPE_Q8_0;
    switch (weight->role) {
    case W_HEAD:
    case W_MTP_HEAD:
        return mix->head;
    case W_EMBEDDING:
        return d->global.of[W_HEAD] ? mix->usual : mix->head;
    case W_K:
        return d->routing.experts ? mix->values : mix->usual;
    case W_V:
        return mix->values;
    case W_O:
        return mix->output;
    case W_DOWN:
    case W_EXPERT_DOWN:
        return is_finer(mix, weight->layer, d->layers) ? mix->finer : mix->usual;
    /* These are small, and prefill and decode must agree on the keys, though each reads another orientation. */
    case W_KV_A:
    case W_K_ABSORB:
    case W_K_EXPAND:
    case W_V_EXPAND:
    /* These decide what is remembered, and what is attended to. */
    case W_POOL_VALUES:
    case W_POOL_GATES:
    case W_INDEX_K:
    case W_INDEX_GATES:
    case W_INDEX_Q:
    case W_INDEX_WEIGHTS:
    case W_DELTA_RATES:
    case W_DELTA_DECAYS:
    case W_DELTA_RATES_BY_HEAD:
    case W_DELTA_DECAY_A:
    case W_DELTA_GATE_A:
        return is_float(mix->usual) ? mix->usual : TYPE_Q8_0;
    case W_DELTA_GATES:
        return is_float(mix->usual) || !layer_mixer(d, weight->layer)->delta.gate_rank ? mix->usual : TYPE_Q8_0;
    default:
        return mix->usual;
    }
}

enum weight_type quant_mix_type(const struct quant_mix *mix, const struct description *d, const struct weight *weight) {
    return quant_fitting(wanted_type(mix, d, weight), weight);
}

bool quant_mix_apply(const struct quant_mix *mix, struct description *d, struct error *error) {
    if (!mix) return true;
    bool any = false;
    for (struct weight *weight = d->weights; weight < d->weights + d->weight_count; weight++) {
        if (!quant_is_open(weight) || weight_placed_cols(weight) % format_of(TYPE_Q8_0)->block_values) continue;
        weight->type = quant_mix_type(mix, d, weight);
        any = true;
    }
    return any || fail(error,
                       "--quant has nothing to do: each matrix of %s is quantised already, or has a width that is no "
                       "multiple of 32; leave out --quant",
                       d->name);
}
