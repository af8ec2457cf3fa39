/* Multi-head latent attention (MLA), and its sparse form (DSA). The KV cache holds a latent and any rotated key for
 * each token. Tokens attend in the latent space, or in a long prefill to keys and values expanded from it. */
#include "daemon/backend/mla_expansion.h"
#include "daemon/model/mixer.h"

static void project_inputs(const struct mixer_pass *p) {
    const struct mixer_config *m = p->config;
    const struct mixer_buffers *b = p->buffers;
    struct projection down = from_hidden(p), up = from_query_latent(p);
    add_target(&down, p->of[W_Q_A], NULL, b->query_latent, m->q_rank);
    add_target(m->q_rank ? &up : &down, p->of[W_Q], NULL, b->query, p->of[W_Q]->rows);
    add_target(&down, p->of[W_KV_A], NULL, b->key_value, mixer_cache_width(m));
    indexer_add_key_targets(p, &down);
    indexer_add_targets(p, &down, &up);
    MIXER_RUN(p, project, &down);
    if (m->q_rank) MIXER_RUN(p, project, &up);
}

/* RoPE rotates the end of each query, and [RMSNorm(latent), RoPE(key)] goes to the KV cache. */
static void store_kv(const struct mixer_pass *p) {
    const struct mixer_config *m = p->config;
    int width = p->cache->key_dim;
    struct store_kv_operands job = {.range = p->slice, .rope = m->rope, .epsilon = p->epsilon, .cache = p->cache};
    job.queries = (struct head_operand){.rows = heads_in(p->buffers->query, m->heads, m->key_dim, 0),
                                        .heads = m->heads,
                                        .width = m->key_dim,
                                        .first_rotated = m->key_dim - m->rope->dims};
    job.keys = (struct head_operand){.rows = heads_in(p->buffers->key_value, 1, width, 0),
                                     .heads = 1,
                                     .width = width,
                                     .normed = m->kv_rank,
                                     .norm = p->of[W_KV_A_NORM],
                                     .first_rotated = m->kv_rank};
    MIXER_RUN(p, store_kv, &job);
}

/* Queries go to the latent space, and results come back from it. */
static void attend_absorbed(const struct mixer_pass *p, struct token_range range) {
    const struct mixer_config *m = p->config;
    const struct mixer_buffers *b = p->buffers;
    struct head_rows latent = heads_in(b->latent, m->heads, m->kv_rank, 0);
    struct attention_operands attention = dense_attention(p);
    attention.absorbed = true;
    attention.out = b->latent;
    for (int done = 0, count; done < range.count; done += count) {
        count = (int)min64(range.count - done, p->pass->model->extents.latent_rows);
        struct head_rows queries = heads_in(b->query, m->heads, m->key_dim, range.row + done);
        attention.queries = queries.values;
        attention.range = (struct token_range){range.first + done, count, 0};
        MIXER_RUN(p, project_heads, p->of[W_K_ABSORB], queries, latent, count);
        attend_selected(p, attention);
        MIXER_RUN(p, project_heads, p->of[W_V_EXPAND], latent,
                  heads_in(b->attended, m->heads, m->value_dim, range.row + done), count);
    }
}

/* For tokens of one sequence that are all sparse, or all dense. */
static bool expands(const struct mixer_pass *p, int first, int tokens) {
    if (token_is_sparse(p->pass, p->config, first)) return false;
    if (p->pass->device == DEVICE_HOST) return tokens >= MIN_EXPANDED_TOKENS;
    return gpu_expands_latents(p->config, tokens, p->pass->step->position[first]);
}

static void attend(const struct mixer_pass *p) {
    const struct pass *pass = p->pass;
    struct expanded_attention_operands expanded = {dense_attention(p), p->of[W_K_EXPAND], p->of[W_V_EXPAND],
                                                   p->of[W_K_ABSORB]};
    int end = p->wanted.first + p->wanted.count, done = p->wanted.first;
    for (int t = done, next; t < end; t = next) {
        next = alike_until(p, t, t + step_run(pass->step, t, end));
        if (!expands(p, t, next - t)) continue;
        attend_absorbed(p, part_of(p->wanted, done, t));
        expanded.attention.range = part_of(p->wanted, t, next);
        MIXER_RUN(p, attend_expanded, &expanded);
        done = next;
    }
    attend_absorbed(p, part_of(p->wanted, done, end));
}

float *mla_forward(const struct mixer_pass *p) {
    project_inputs(p);
    store_kv(p);
    indexer_select_blocks(p);
    attend(p);
    return p->buffers->attended;
}
