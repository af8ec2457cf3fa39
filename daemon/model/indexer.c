/* Sparse attention's indexer, which selects the top k of a token's entries or blocks, for any kind of attention. */
#include "daemon/model/mixer.h"

#define LAYER_NORM_EPSILON 1e-6F

/* A CUDA graph serves steps at every position, so in one every token counts as sparse. */
bool token_is_sparse(const struct pass *pass, const struct mixer_config *m, int token) {
    bool drops_tail = m->index.block > 1 && m->index.tail == TAIL_DROPPED;
    return m->selects &&
           (pass->step->graph_sized || drops_tail || indexer_selects(&m->index, m->ratio, pass->step->position[token]));
}

bool any_token_is_sparse(const struct pass *pass, const struct mixer_config *m, int first, int end) {
    for (int t = first; m->selects && t < end; t++)
        if (token_is_sparse(pass, m, t)) return true;
    return false;
}

static bool must_select(const struct mixer_pass *p) {
    return p->of[W_INDEX_Q] &&
           any_token_is_sparse(p->pass, p->config, p->wanted.first, p->wanted.first + p->wanted.count);
}

void indexer_add_targets(const struct mixer_pass *p, struct projection *hidden, struct projection *query_latent) {
    if (!must_select(p)) return;
    add_target(hidden, p->of[W_INDEX_WEIGHTS], NULL, p->buffers->index_weights,
               indexer_weight_stride(&p->config->index));
    add_target(query_latent, p->of[W_INDEX_Q], NULL, p->buffers->index_query, p->of[W_INDEX_Q]->rows);
}

/* A row of buffers.index_keys has the key, and then any gates. */
static int64_t key_stride(const struct mixer_pass *p) {
    return (int64_t)(p->of[W_INDEX_GATES] ? 2 : 1) * p->config->index.dim;
}

void indexer_add_key_targets(const struct mixer_pass *p, struct projection *hidden) {
    add_target(hidden, p->of[W_INDEX_K], NULL, p->buffers->index_keys, key_stride(p));
    add_target(hidden, p->of[W_INDEX_GATES], NULL, p->buffers->index_keys + p->config->index.dim, key_stride(p));
}

/* See enum index_keys. RoPE is on a key's first values. */
static void store_keys(const struct mixer_pass *p) {
    const struct mixer_config *m = p->config;
    float *rows = p->buffers->index_keys;
    bool gated = m->index.keys == INDEX_KEYS_GATED, mean = m->index.keys == INDEX_KEYS_MEAN;
    struct compressor keys = {.ratio = m->ratio,
                              .width = m->index.dim,
                              .values = rows,
                              .gates = gated ? rows + m->index.dim : NULL,
                              .mean = mean,
                              .stride = key_stride(p),
                              .states = p->cache->states,
                              .state_stride = p->cache->state_floats,
                              .inputs = p->cache->index_inputs};
    MIXER_RUN(p, store_compressed_kv,
              &(struct compressed_kv_operands){.slice = p->slice,
                                               .compressor = keys,
                                               .position_bias = p->of[W_INDEX_BIAS],
                                               .norm = p->of[W_INDEX_NORM],
                                               .norm_bias = p->of[W_INDEX_NORM_BIAS],
                                               .norm_first = gated ? rows : NULL,
                                               .epsilon = p->of[W_INDEX_NORM_BIAS] ? LAYER_NORM_EPSILON : p->epsilon,
                                               .rope = mean ? m->entry_rope : m->rope,
                                               .interleaved = m->index.interleaved,
                                               .type = CACHE_F16,
                                               .pages = p->cache->index});
}

void indexer_select(const struct mixer_pass *p, int first_rotated) {
    if (!must_select(p)) return;
    const struct indexer_shape *shape = &p->config->index;
    MIXER_RUN(p, select,
              &(struct select_operands){.range = p->wanted,
                                        .shape = *shape,
                                        .ratio = p->config->ratio,
                                        .queries = p->buffers->index_query,
                                        .weights = p->of[W_INDEX_WEIGHTS] ? p->buffers->index_weights : NULL,
                                        .weight_stride = indexer_weight_stride(shape),
                                        .query_norm = p->of[W_INDEX_Q_NORM],
                                        .epsilon = p->epsilon,
                                        .rope = p->config->rope,
                                        .first_rotated = first_rotated,
                                        .keys = p->cache->index,
                                        .candidates = p->buffers->candidates,
                                        .selected = p->buffers->selected});
}

void indexer_select_blocks(const struct mixer_pass *p) {
    if (p->of[W_INDEX_K]) store_keys(p);
    indexer_select(p, 0);
}

int alike_until(const struct mixer_pass *p, int first, int end) {
    bool sparse = token_is_sparse(p->pass, p->config, first);
    int next = first + 1;
    while (next < end && token_is_sparse(p->pass, p->config, next) == sparse) next++;
    return next;
}

void attend_selected(const struct mixer_pass *p, struct attention_operands attention) {
    const struct indexer_shape *index = &p->config->index;
    struct key_lists lists = {.row_bytes = p->cache->page.key,
                              .top_k = index->top_k,
                              .block = index->block,
                              .tail = index->tail,
                              .per_head = index->per_head};
    struct token_range range = attention.range;
    attention.selected = p->buffers->selected;
    for (int first = range.first, end = range.first + range.count, next; first < end; first = next) {
        next = alike_until(p, first, end);
        attention.range = part_of(range, first, next);
        attention.lists = token_is_sparse(p->pass, p->config, first) ? &lists : NULL;
        MIXER_RUN(p, attend, &attention);
    }
}

struct key_lists sparse_key_lists(const struct mixer_pass *p, const uint8_t *entries) {
    return (struct key_lists){.recent = p->cache->keys,
                              .entries = entries,
                              .row_bytes = p->cache->page.key,
                              .window = p->cache->window,
                              .ratio = p->config->ratio,
                              .top_k = p->config->selects ? p->config->index.top_k : 0};
}
