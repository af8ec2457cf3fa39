/* Gated DeltaNet's tensors, state and buffers. */
#include "daemon/checkpoint/mixers/mixers.h"

/* The first recurrent layer tells how all have their inputs. */
static void add_weights(struct search *search, int layer) {
    struct description *d = search->blueprint->description;
    struct delta_shape *delta = &d->layer[layer].mixer.delta;
    int64_t heads = delta->value_heads, values = heads * delta->value_dim;
    int first = 0;
    while (!layer_is_recurrent(&d->layer[first])) first++;
    delta->inputs_by_head = has_weight(search, first, W_DELTA_BY_HEAD);
    delta->rates_by_head = has_weight(search, first, W_DELTA_RATES_BY_HEAD);
    delta->tiled &= !delta->inputs_by_head && !delta->rates_by_head;
    if (delta->inputs_by_head) {
        add_matrix(search, layer, W_DELTA_BY_HEAD, delta_first_rate(delta), d->hidden);
    } else {
        add_matrix(search, layer, W_DELTA_QKV, delta_channels(delta), d->hidden);
        add_matrix(search, layer, W_DELTA_GATES, values, d->hidden);
    }
    if (delta->rates_by_head) {
        add_matrix(search, layer, W_DELTA_RATES_BY_HEAD, 2 * heads, d->hidden);
    } else {
        add_matrix(search, layer, W_DELTA_RATES, heads, d->hidden);
        add_matrix(search, layer, W_DELTA_DECAYS, heads, d->hidden);
    }
    add_table(search, layer, W_DELTA_TAPS, delta->taps, delta_channels(delta));
    add_vector(search, layer, W_DELTA_DECAY_BIAS, heads, true);
    add_vector(search, layer, W_DELTA_DECAY_SCALE, heads, true);
    add_vector(search, layer, W_DELTA_NORM, delta->value_dim, true);
    add_matrix(search, layer, W_O, d->hidden, values);
}

static struct mixer_needs needs(const struct description *d, const struct layer *layer) {
    (void)d;
    const struct delta_shape *delta = &layer->mixer.delta;
    return (struct mixer_needs){.state_floats = delta->value_heads * delta_head_floats(delta),
                                .attended = (int64_t)delta->value_heads * delta->value_dim,
                                .delta_rows = delta_row_floats(delta)};
}

const struct mixer_spec gated_delta_net_spec = {add_weights, needs};
