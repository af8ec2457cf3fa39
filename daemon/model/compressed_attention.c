/* Compressed attention (DeepSeek-V4's CSA and HCA). A token attends to a sliding window of keys, and to entries that
 * each compress several tokens: to all of them, or to those that the indexer selects. A key is also its value.
 *
 * In DeepSeek-V4.1 (CSA2), one layer makes the entries and the indexer's keys for several. */
#include "daemon/model/mixer.h"

/* A row of a compressor's inputs has values and then gates, each with room for two overlapping entries' channels. */
static struct compressor compressor_inputs(const struct mixer_pass *p, const float *rows, int width, float *states) {
    return (struct compressor){.ratio = p->config->ratio,
                               .width = width,
                               .overlaps = p->config->selects && !p->config->shares_entries,
                               .values = rows,
                               .gates = p->of[W_POOL_GATES] ? rows + (int64_t)2 * width : NULL,
                               .stride = (int64_t)4 * width,
                               .states = states,
                               .state_stride = p->cache->state_floats};
}

static void project_inputs(const struct mixer_pass *p) {
    const struct mixer_buffers *b = p->buffers;
    int64_t width = p->config->key_dim, index_width = p->config->index.dim;
    struct projection down = from_hidden(p), up = from_query_latent(p);
    if (!p->keys_only) add_target(&down, p->of[W_Q_A], NULL, b->query_latent, p->config->q_rank);
    add_target(&up, p->of[W_Q], NULL, b->query, p->of[W_Q]->rows);
    add_target(&down, p->of[W_KV_A], NULL, b->key_value, width);
    add_target(&down, p->of[W_POOL_VALUES], NULL, b->compressor, 4 * width);
    add_target(&down, p->of[W_POOL_GATES], NULL, b->compressor + 2 * width, 4 * width);
    if (!p->config->shares_entries) add_target(&down, p->of[W_INDEX_K], NULL, b->index_keys, 4 * index_width);
    add_target(&down, p->of[W_INDEX_GATES], NULL, b->index_keys + 2 * index_width, 4 * index_width);
    indexer_add_targets(p, &down, &up);
    MIXER_RUN(p, project, &down);
    if (!p->keys_only) MIXER_RUN(p, project, &up);
}

/* Queries and the key go through RMSNorm, and then RoPE on their ends. The queries' norm has no weights, if any. */
static void store_window(const struct mixer_pass *p) {
    const struct mixer_config *m = p->config;
    struct store_kv_operands job = {.range = p->slice, .rope = m->rope, .epsilon = p->epsilon, .cache = p->cache};
    job.keys = job.queries = (struct head_operand){.rows = heads_in(p->buffers->query, m->heads, m->key_dim, 0),
                                                   .heads = m->heads,
                                                   .width = m->key_dim,
                                                   .normed = m->key_dim,
                                                   .first_rotated = m->key_dim - m->rope->dims};
    job.keys.rows = heads_in(p->buffers->key_value, 1, m->key_dim, 0);
    job.keys.heads = 1;
    if (p->keys_only) job.queries.heads = 0;
    if (m->plain_queries) job.queries.normed = 0;
    job.keys.norm = p->of[W_KV_A_NORM];
    MIXER_RUN(p, store_kv, &job);
}

/* Writes a layer's entries or its indexer's keys, with RoPE on their ends. */
static struct compressed_kv_operands writing(const struct mixer_pass *p, struct compressor compressor, bool index) {
    const struct mixer_config *m = p->config;
    return (struct compressed_kv_operands){.slice = p->slice,
                                           .compressor = compressor,
                                           .position_bias = p->of[index ? W_INDEX_BIAS : W_POOL_BIAS],
                                           .norm = p->of[index ? W_INDEX_NORM : W_POOL_NORM],
                                           .epsilon = p->epsilon,
                                           .rope = m->entry_rope,
                                           .first_rotated = compressor.width - m->rope->dims,
                                           .interleaved = index ? m->index.interleaved : m->rope->interleaved,
                                           .type = index ? CACHE_F16 : p->cache->type,
                                           .pages = index ? p->cache->index : p->cache->entries};
}

static struct compressed_kv_operands own_entries(const struct mixer_pass *p) {
    return writing(p, compressor_inputs(p, p->buffers->compressor, p->config->key_dim, p->cache->states), false);
}

/* The indexer has a compressor of its own, whose state follows the other's. */
static void store_own_entries(const struct mixer_pass *p) {
    struct compressed_kv_operands entries = own_entries(p);
    MIXER_RUN(p, store_compressed_kv, &entries);
    if (!p->of[W_INDEX_K]) return;
    float *states = p->cache->states + compressor_state_floats(p->config->key_dim);
    struct compressed_kv_operands keys =
        writing(p, compressor_inputs(p, p->buffers->index_keys, p->config->index.dim, states), true);
    MIXER_RUN(p, store_compressed_kv, &keys);
}

/* Without pooling: an entry is the row of the token that ends it. */
static struct compressor whole_rows(const struct mixer_pass *p, const float *rows, int width, int64_t stride) {
    return (struct compressor){.ratio = p->config->ratio, .width = width, .values = rows, .stride = stride};
}

/* The source layer makes the entries, projects the indexer's keys from them, and leaves both in buffers.new_entries.
 * From there a later layer, which has no norms for them, fills the copy on its own device. */
static void store_shared_entries(const struct mixer_pass *p) {
    int width = p->config->key_dim, index_width = p->config->index.dim;
    int64_t stride = p->pass->model->extents.handoff[HANDOFF_ENTRIES];
    float *rows = p->buffers->new_entries + p->slice.first * stride;
    struct compressed_kv_operands entries = writing(p, whole_rows(p, rows, width, stride), false);
    struct compressed_kv_operands keys = writing(p, whole_rows(p, rows + width, index_width, stride), true);
    if (p->of[W_POOL_VALUES]) {
        entries = own_entries(p);
        keys.compressor = whole_rows(p, p->buffers->index_keys, index_width, index_width);
        entries.unrotated = rows;
        keys.unrotated = rows + width;
        entries.unrotated_stride = keys.unrotated_stride = stride;
    }
    MIXER_RUN(p, store_compressed_kv, &entries);
    struct projection to_keys = {.input = rows, .input_stride = stride, .tokens = p->slice.count, .scale = 1};
    add_target(&to_keys, p->of[W_INDEX_K], NULL, p->buffers->index_keys, index_width);
    if (to_keys.count) MIXER_RUN(p, project, &to_keys);
    MIXER_RUN(p, store_compressed_kv, &keys);
}

/* The values were rotated as keys, so each result is rotated back by its own token's position. */
static void attend(const struct mixer_pass *p) {
    const struct mixer_config *m = p->config;
    struct key_lists lists = sparse_key_lists(p, p->cache->entries);
    struct attention_operands attention = dense_attention(p);
    attention.lists = &lists;
    attention.selected = p->buffers->selected;
    if (m->bidirectional)
        attend_blocks(p, dense_attention(p));
    else
        MIXER_RUN(p, attend, &attention);
    MIXER_RUN(
        p, finish_heads,
        &(struct finish_heads_operands){
            .range = p->wanted, .results = attention.out, .heads = m->heads, .width = m->value_dim, .rope = m->rope});
}

float *compressed_attention_forward(const struct mixer_pass *p) {
    const struct mixer_buffers *b = p->buffers;
    const struct weight *groups = p->of[W_O_GROUPS];
    project_inputs(p);
    store_window(p);
    if (p->config->ratio && p->stores_entries)
        (p->config->shares_entries ? store_shared_entries : store_own_entries)(p);
    if (!p->wanted.count) return b->grouped;
    indexer_select(p, p->config->index.dim - p->config->rope->dims);
    attend(p);
    MIXER_RUN(p, project_heads, groups, heads_in(b->attended, groups->count, groups->cols, p->wanted.row),
              heads_in(b->grouped, groups->count, groups->rows, p->wanted.row), p->wanted.count);
    return b->grouped;
}
