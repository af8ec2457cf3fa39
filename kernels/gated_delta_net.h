/* Gated DeltaNet, a linear attention: a layer whose recurrent state is one matrix S [key_dim, value_dim] for each value
 * head.
 *
 * Queries, keys and values pass through a causal convolution and SiLU, and the first two are scaled to unit length.
 * Each token then does:  S *= decay;  S += key x rate * (value - key . S);  out = query . S / sqrt(key_dim).
 * The result goes through RMSNorm, and is multiplied by the SiLU or the sigmoid of a gate.
 *
 * Kimi Delta Attention (KDA) is the same with a decay for each row of S, that is for each channel of the key. */
#pragma once

#include "kernels/portable.h"

#define DELTA_LENGTH_EPSILON 1e-6F

enum { DELTA_QUERY, DELTA_KEY, DELTA_VALUE, DELTA_PARTS };
enum { DELTA_PADDING = 32 };

/* A token's row has all queries, keys, values and gates, and then all rates and decays. */
struct delta_shape {
    int key_heads, value_heads, key_dim, value_dim, taps;
    bool tiled;          /* value head j has key head j % key_heads, and not j / (value_heads / key_heads) */
    bool inputs_by_head; /* the first four are together for each key head instead */
    bool rates_by_head;  /* likewise the last two */
    bool sigmoid_gate;   /* the output gate's activation, in place of SiLU */
    bool separate_taps;  /* queries, keys and values each have a table of the convolution's weights */
    int decay_rank;      /* KDA, whose decays come from a latent of so many values; otherwise 0 */
    int gate_rank;       /* likewise for the gates; 0 if one matrix gives them */
    float lower_bound;   /* negative, under the logarithm of a decay; 0 for none */
};

/* Of the convolution: all queries, keys and values. The gates follow them in a row. */
PORTABLE int delta_channels(const struct delta_shape *s) {
    return 2 * s->key_heads * s->key_dim + s->value_heads * s->value_dim;
}

PORTABLE int delta_first_rate(const struct delta_shape *s) {
    return delta_channels(s) + s->value_heads * s->value_dim;
}

PORTABLE int delta_padded(int values) {
    return (values + DELTA_PADDING - 1) / DELTA_PADDING * DELTA_PADDING;
}

/* Of one value head. */
PORTABLE int delta_decays(const struct delta_shape *s) {
    return s->decay_rank ? s->key_dim : 1;
}

PORTABLE int delta_first_decay(const struct delta_shape *s) {
    int end = delta_first_rate(s) + s->value_heads;
    return s->decay_rank ? delta_padded(end) : end;
}

PORTABLE int64_t delta_row_floats(const struct delta_shape *s) {
    return delta_padded(delta_first_decay(s) + s->value_heads * delta_decays(s));
}

/* The channels in the table that has this part's convolution. */
PORTABLE int delta_table_channels(const struct delta_shape *s, int part) {
    if (!s->separate_taps) return delta_channels(s);
    return part == DELTA_VALUE ? s->value_heads * s->value_dim : s->key_heads * s->key_dim;
}

/* A value head's state is S and the convolution's last inputs, in a form of the kernel's own. Heads that share a key
 * each keep its inputs, so that no two write the same state. */
PORTABLE int64_t delta_head_floats(const struct delta_shape *s) {
    int64_t key = delta_padded(s->key_dim), value = delta_padded(s->value_dim);
    return key * value + (s->taps - 1) * (2 * key + value);
}

/* Where a value head's inputs begin in a row, and in the convolution's weights. */
struct delta_head {
    int column[DELTA_PARTS], channel[DELTA_PARTS];
    int gate, rate, decay;
};

PORTABLE struct delta_head delta_head_of(const struct delta_shape *s, int head) {
    int each = s->value_heads / s->key_heads, key_head = s->tiled ? head % s->key_heads : head / each;
    int keys = s->key_heads * s->key_dim, rates = delta_first_rate(s), within = head % each;
    int query = key_head * s->key_dim, value = 2 * keys + head * s->value_dim;
    struct delta_head h = {{query, keys + query, value},
                           {query, keys + query, value},
                           delta_channels(s) + head * s->value_dim,
                           rates + head,
                           delta_first_decay(s) + head * delta_decays(s)};
    if (s->separate_taps) h.channel[DELTA_KEY] -= keys, h.channel[DELTA_VALUE] -= 2 * keys;
    if (s->inputs_by_head) {
        h.column[DELTA_QUERY] = key_head * 2 * (s->key_dim + each * s->value_dim);
        h.column[DELTA_KEY] = h.column[DELTA_QUERY] + s->key_dim;
        h.column[DELTA_VALUE] = h.column[DELTA_KEY] + s->key_dim + within * s->value_dim;
        h.gate = h.column[DELTA_VALUE] + each * s->value_dim;
    }
    if (s->rates_by_head) {
        h.rate = rates + key_head * 2 * each + within;
        h.decay = h.rate + each;
    }
    return h;
}

/* `scale` is negative. */
PORTABLE float delta_log_decay(const struct delta_shape *s, float input, float bias, float scale) {
    return s->lower_bound < 0 ? s->lower_bound * logistic(-scale * (input + bias)) : scale * softplus(input + bias);
}

PORTABLE float delta_decay(const struct delta_shape *s, float input, float bias, float scale) {
    return expf(delta_log_decay(s, input, bias, scale));
}

/* The factor by which the output gate multiplies. */
PORTABLE float delta_gate(const struct delta_shape *s, float gate) {
    return (s->sigmoid_gate ? 1 : gate) * logistic(gate);
}
