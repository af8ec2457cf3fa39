/* Counts a layer's bytes and operations. Each step takes as long as the slower of the two. */
#include "daemon/placement/layer_costs.h"

#include "daemon/placement/rates.h"
#include "daemon/placement/workspace.h"

double layer_dense_seconds(const struct plan *plan, const struct description *d, int layer, enum part part,
                           struct layer_span span) {
    int device = part == PART_ATTENTION ? plan->layer[layer].attention : plan->layer[layer].feed_forward;
    double tokens = (double)span.tokens / span.chunks, seconds = 0;
    for (int role = 0; role < ROLE_COUNT; role++) {
        const struct weight *w = d->layer[layer].of[role];
        if (!w || w->vector || role_has(w->role, ROLE_TAP) || role_part(w->role) != part || w->role == W_K_EXPAND)
            continue;
        seconds += (double)w->count * rates_seconds(&plan->rates, device, w, tokens);
    }
    return seconds * span.chunks;
}

static double attended_keys(const struct mixer_config *m, double depth) {
    double selected = m->selects ? (double)m->index.top_k * fmax(m->index.block, 1) : INFINITY;
    if (m->kind != MIXER_COMPRESSED) return fmin(m->window ? fmin(depth, m->window) : depth, selected);
    return fmin(depth, m->window) + (m->ratio ? fmin(depth / m->ratio, selected) : 0);
}

static double scanned_keys(const struct layer *layer, double depth) {
    return layer->of[W_INDEX_Q] ? indexer_scan_count(&layer->mixer.index, layer->mixer.ratio, (int)depth) : 0;
}

double layer_kv_bytes(const struct plan *plan, const struct description *d, int layer, double depth) {
    const struct layer *l = &d->layer[layer];
    enum cache_type type = plan->capacity.cache_type;
    int64_t row = cache_row_bytes(type, l->needs.key_dim);
    if (l->needs.separate_values) row += cache_row_bytes(type, l->needs.value_dim);
    return attended_keys(&l->mixer, depth) * (double)(l->needs.kv_heads * row) +
           scanned_keys(l, depth) * (double)cache_row_bytes(CACHE_F16, l->mixer.index.dim);
}

/* For each token. */
static double multiply_adds(const struct layer *l, struct layer_span span, int64_t slice) {
    const struct mixer_config *m = &l->mixer;
    if (layer_is_recurrent(l)) return 3.0 * m->delta.value_heads * m->delta.key_dim * m->delta.value_dim;
    double keys = attended_keys(m, span.depth), width = l->needs.key_dim + l->needs.value_dim;
    /* Dense MLA may expand its cache, once for each slice of a chunk. */
    double slices = span.chunks * ceil((double)span.tokens / span.chunks / (double)slice);
    if (m->kind == MIXER_MLA && keys == span.depth)
        width = fmin(width, (m->key_dim + m->value_dim) * (1 + (double)m->kv_rank * slices / span.tokens));
    return keys * m->heads * width + scanned_keys(l, span.depth) * m->index.heads * m->index.dim;
}

double layer_mixing_seconds(const struct plan *plan, const struct description *d, int layer, struct layer_span span) {
    const struct rates *rates = &plan->rates;
    const struct layer *l = &d->layer[layer];
    int device = plan->layer[layer].attention;
    double bytes = layer_kv_bytes(plan, d, layer, span.depth) + 2.0 * sizeof(float) * (double)l->needs.state_floats;
    double operations = 2 * multiply_adds(l, span, workspace_slice(d, &plan->capacity)) * span.tokens;
    if (device != DEVICE_HOST)
        return fmax(span.chunks * bytes / rates->gpu[device].memory, operations / rates->gpu[device].attention);
    return fmax(span.chunks * bytes / rates->ram, operations / rates->cpu[CPU_ATTENTION_TYPE].operations);
}
