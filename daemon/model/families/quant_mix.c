/* The mixes of types that --quant names. int4 spends its bits where llama.cpp's Q4_K_M does. */
#include "daemon/model/families/quant_mix.h"

static bool is_float(enum weight_type type) {
    return format_of(type)->block_values == 1 || type == TYPE_FP8;
}

/* The routers stay F32, and what has been quantised once is not rounded again. */
static bool may_quantise(const struct weight *weight) {
    if (weight->vector || weight->role == W_ROUTER || weight->role == W_SHARED_GATE) return false;
    for (int64_t i = 0; i < weight->count; i++)
        if (!is_float(weight->sources[i].type)) return false;
    return weight->cols % format_of(TYPE_Q8_0)->block_values == 0;
}

/* The first and the last eighth, and each third layer between. */
static bool is_sensitive_layer(int layer, int layers) {
    return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

static enum weight_type int4_type(const struct description *d, const struct weight *weight) {
    switch (weight->role) {
    case W_HEAD:
        return TYPE_Q6_K;
    case W_EMBEDDING:
        return d->global.of[W_HEAD] ? TYPE_Q4_K : TYPE_Q6_K;
    case W_V:
    case W_DOWN:
    case W_EXPERT_DOWN:
        return is_sensitive_layer(weight->layer, d->layers) ? TYPE_Q6_K : TYPE_Q4_K;
    /* These are small, and prefill and decode must agree on the keys, though each reads another orientation. */
    case W_KV_A:
    case W_K_ABSORB:
    case W_K_EXPAND:
    case W_V_EXPAND:
        return TYPE_Q8_0;
    default:
        return TYPE_Q4_K;
    }
}

static enum weight_type type_in_mix(enum quant_mix mix, const struct description *d, const struct weight *weight) {
    enum weight_type type = mix == QUANT_INT4 ? int4_type(d, weight) : TYPE_Q8_0;
    if (weight->cols % format_of(type)->block_values == 0) return type;
    return type == TYPE_Q4_K ? TYPE_Q5_0 : TYPE_Q8_0;
}

bool quant_mix_apply(enum quant_mix mix, struct description *d, struct error *error) {
    if (mix == QUANT_NONE) return true;
    bool any = false;
    for (struct weight *weight = d->weights; weight < d->weights + d->weight_count; weight++) {
        if (!may_quantise(weight)) continue;
        weight->type = type_in_mix(mix, d, weight);
        any = true;
    }
    return any || fail(error,
                       "--quant has nothing to do: each matrix of %s is quantised already, or has a width that is no "
                       "multiple of 32; leave out --quant",
                       d->name);
}
