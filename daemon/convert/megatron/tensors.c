/* The tensors of one rank's file: Megatron's names, and each one's part of the source. */
#include <stdio.h>

#include "daemon/checkpoint/role_table.h"
#include "daemon/convert/megatron/layout.h"
#include "daemon/convert/megatron/torch_file.h"

struct megatron_writer {
    const struct description *d;
    const struct megatron_options *o;
    struct rank rank;
    struct output *output;
    struct torch_file file;
    char prefix[64];         /* of the keys */
    struct view_stack stack; /* of the tensor that is being put together */
};

static void push(struct megatron_writer *w, struct view view) {
    output_stack(w->output, &w->stack, view);
}

static struct view own_rows(const struct megatron_writer *w, struct view view) {
    return view_row_part(view, w->rank.tensor, w->o->tensor_ranks);
}

static struct view own_cols(const struct megatron_writer *w, struct view view) {
    return view_col_part(view, w->rank.tensor, w->o->tensor_ranks);
}

static void finish_as(struct megatron_writer *w, const char *name, struct torch_shape shape, bool may_quantise) {
    char key[192];
    snprintf(key, sizeof key, "%s%s", w->prefix, name);
    (may_quantise && w->o->nf4 ? torch_add_nf4 : torch_add)(&w->file, key, w->stack, shape);
    w->stack = (struct view_stack){0};
}

static void finish(struct megatron_writer *w, const char *name) {
    finish_as(w, name, (struct torch_shape){2, {w->stack.rows, w->stack.cols}}, true);
}

static void add_matrix(struct megatron_writer *w, const char *name, struct view view) {
    push(w, view);
    finish(w, name);
}

/* An embedding or a router. */
static void add_exact(struct megatron_writer *w, const char *name, struct view view) {
    push(w, view);
    finish_as(w, name, (struct torch_shape){2, {view.rows, view.cols}}, false);
}

static void add_vector(struct megatron_writer *w, const char *name, const struct weight *weight) {
    push(w, view_of(weight, 0));
    finish_as(w, name, (struct torch_shape){1, {weight->cols}}, false);
}

static void add_up_projections(struct megatron_writer *w, const struct weight *const *of) {
    const struct mixer_config *m = description_first_attention(w->d);
    int64_t heads = m->heads / w->o->tensor_ranks, first = w->rank.tensor * heads, plain = m->key_dim - m->rope->dims;
    struct view queries = view_of(of[W_Q], 0);
    if (!w->o->split_latent) {
        add_matrix(w, "self_attention.linear_q_up_proj.weight", own_rows(w, queries));
        for (int64_t h = first; h < first + heads; h++)
            push(w, view_of(of[W_K_EXPAND], h)), push(w, view_of(of[W_V_EXPAND], h));
        finish(w, "self_attention.linear_kv_up_proj.weight");
        return;
    }
    for (int64_t h = first; h < first + heads; h++) push(w, view_rows(queries, h * m->key_dim, plain));
    finish(w, "self_attention.linear_qk_nope.weight");
    for (int64_t h = first; h < first + heads; h++) push(w, view_rows(queries, h * m->key_dim + plain, m->rope->dims));
    finish(w, "self_attention.linear_qk_rope.weight");
    for (int64_t h = first; h < first + heads; h++) push(w, view_of(of[W_K_EXPAND], h));
    finish(w, "self_attention.linear_kv_nope.weight");
    for (int64_t h = first; h < first + heads; h++) push(w, view_of(of[W_V_EXPAND], h));
    finish(w, "self_attention.linear_v.weight");
}

/* A network's gate, up or down matrix, of which `matrices` is the first. */
static struct view mlp_part(const struct megatron_writer *w, const struct weight *const *matrices, int which,
                            int64_t expert) {
    struct view view = view_of(matrices[which], expert);
    if (w->o->extend_experts && role_part(matrices[which]->role) == PART_EXPERTS) return view;
    return which == 2 ? own_cols(w, view) : own_rows(w, view);
}

static void add_mlp(struct megatron_writer *w, const char *module, const struct weight *const *matrices,
                    int64_t expert) {
    char name[96];
    push(w, mlp_part(w, matrices, 0, expert));
    snprintf(name, sizeof name, "%s.linear_fc1.weight", module);
    add_matrix(w, name, mlp_part(w, matrices, 1, expert));
    snprintf(name, sizeof name, "%s.linear_fc2.weight", module);
    add_matrix(w, name, mlp_part(w, matrices, 2, expert));
}

static void add_experts(struct megatron_writer *w, const struct weight *const *matrices) {
    const struct megatron_options *o = w->o;
    int64_t count = matrices[0]->count / o->expert_ranks / (o->extend_experts ? o->tensor_ranks : 1);
    int64_t first = count * (o->extend_experts ? w->rank.expert * o->tensor_ranks + w->rank.tensor : w->rank.expert);
    if (!o->grouped_gemm) {
        for (int64_t i = 0; i < count; i++) {
            char module[64];
            snprintf(module, sizeof module, "mlp.experts.local_experts.%d", (int)i);
            add_mlp(w, module, matrices, first + i);
        }
        return;
    }
    /* weight1's shape only relabels [count][hidden, 2 * width]. */
    w->stack.across = 2;
    for (int64_t i = 0; i < 2 * count; i++)
        push(w, view_transposed(mlp_part(w, matrices, (int)(i % 2), first + i / 2)));
    finish_as(w, "mlp.experts.weight1", (struct torch_shape){2, {w->d->hidden, w->stack.cols * count}}, true);
    for (int64_t i = 0; i < count; i++) push(w, view_transposed(mlp_part(w, matrices, 2, first + i)));
    finish(w, "mlp.experts.weight2");
}

static void add_layer(struct megatron_writer *w, int layer) {
    const struct weight *const *of = w->d->layer[layer].of;
    add_vector(w, "input_layernorm.weight", of[W_ATTENTION_NORM]);
    push(w, view_of(of[W_Q_A], 0));
    add_matrix(w, "self_attention.linear_qkv.weight", view_of(of[W_KV_A], 0));
    add_vector(w, "self_attention.q_layernorm.weight", of[W_Q_A_NORM]);
    add_vector(w, "self_attention.kv_layernorm.weight", of[W_KV_A_NORM]);
    add_up_projections(w, of);
    add_matrix(w, "self_attention.linear_proj.weight", own_cols(w, view_of(of[W_O], 0)));
    add_vector(w, "pre_mlp_layernorm.weight", of[W_FFN_NORM]);
    if (of[W_GATE]) add_mlp(w, of[W_ROUTER] ? "mlp.shared_experts" : "mlp", dense_mlp_weights(of).of, 0);
    if (!of[W_ROUTER]) return;
    add_exact(w, "mlp.router.weight", view_of(of[W_ROUTER], 0));
    add_vector(w, "mlp.router.expert_bias", of[W_ROUTER_BIAS]);
    add_experts(w, routed_mlp_weights(of).of);
}

static void add_embedding(struct megatron_writer *w, const struct weight *own) {
    *w->prefix = '\0';
    add_exact(w, "embedding.word_embeddings.weight", own_rows(w, view_of(own ? own : w->d->global.of[W_EMBEDDING], 0)));
}

static void add_draft(struct megatron_writer *w, int number) {
    const struct weight *const *of = w->d->layer[w->d->layers + number].of;
    snprintf(w->prefix, sizeof w->prefix, "mtp.layers.%d.", number);
    add_vector(w, "enorm.weight", of[W_MTP_EMBEDDING_NORM]);
    add_vector(w, "hnorm.weight", of[W_MTP_HIDDEN_NORM]);
    add_matrix(w, "eh_proj.weight", own_rows(w, view_of(of[W_MTP_PROJECTION], 0)));
    snprintf(w->prefix, sizeof w->prefix, "mtp.layers.%d.transformer_layer.", number);
    add_layer(w, w->d->layers + number);
    snprintf(w->prefix, sizeof w->prefix, "mtp.final_layernorms.%d.", number);
    add_vector(w, "weight", of[W_MTP_OUTPUT_NORM]);
    if (w->o->pipeline_ranks > 1 && number == w->o->mtp_layers - 1) add_embedding(w, of[W_MTP_EMBEDDING]);
}

static void add_end(struct megatron_writer *w) {
    const struct weight *const *of = w->d->global.of;
    for (int number = 0; number < w->o->mtp_layers; number++) add_draft(w, number);
    *w->prefix = '\0';
    add_vector(w, w->o->mtp_layers ? "final_layernorm.weight" : "decoder.final_layernorm.weight", of[W_OUTPUT_NORM]);
    add_matrix(w, "output_layer.weight", own_rows(w, view_of(of[W_HEAD] ? of[W_HEAD] : of[W_EMBEDDING], 0)));
}

/* A rank's slots come in the order of their chunks, and each chunk has some. */
void megatron_lay_out_rank(const struct megatron_layout *layout, struct rank rank, struct output *output) {
    struct megatron_writer w = {layout->description, layout->options, rank, .output = output};
    torch_begin(&w.file, output);
    for (int s = 0; s < layout->slot_count; s++) {
        const struct layer_slot *slot = &layout->slots[s];
        if (slot->rank != rank.pipeline) continue;
        char dict[32];
        snprintf(dict, sizeof dict, "model%d", slot->chunk);
        if (slot->index == 0) torch_begin_dict(&w.file, layout->chunks > 1 ? dict : "model");
        if (s == 0) add_embedding(&w, NULL);
        snprintf(w.prefix, sizeof w.prefix, "decoder.layers.%d.", slot->index);
        if (slot->layer != SLOT_EMPTY) add_layer(&w, slot->layer);
        if (s == layout->slot_count - 1) add_end(&w);
    }
    torch_finish(&w.file);
}
