/* The names, shapes and types of a model's tensors in GGUF, and which values of the source each has. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/family.h"
#include "daemon/checkpoint/role_table.h"
#include "daemon/convert/gguf/model.h"

/* The first of a role's forms is the one that llama.cpp writes, but for these. */
static const char *name_of(const struct description *d, int layer, enum role role) {
    const struct mixer_config *m = description_first_attention(d);
    if (gguf_engram_name(d, role)) return gguf_engram_name(d, role);
    if (role == W_Q && d->layer[layer].of[W_Q_A]) return "attn_q_b.weight";
    if (role == W_INDEX_Q && m->kind == MIXER_GQA) return "indexer.q_proj.weight";
    if (role == W_INDEX_K && m->kind == MIXER_GQA) return "indexer.k_proj.weight";
    if (role == W_FFN_NORM &&
        (is_qwen_hybrid(d) || !strcmp(d->architecture, "glm4moe") || !strcmp(d->architecture, "gpt-oss")))
        return "post_attention_norm.weight";
    if (role == W_DELTA_DECAYS && description_first_delta(d)->decay_rank) return "ssm_f_b.weight";
    if (role == W_DELTA_GATES && description_first_delta(d)->gate_rank) return "ssm_g_b.weight";
    if (!strcmp(d->architecture, "deepseek41") && (role == W_INDEX_K || role == W_INDEX_NORM)) return NULL;
    static const char *const compressed[ROLE_COUNT] = {[W_KV_A] = "attn_kv.weight",
                                                       [W_O] = "attn_output_b.weight",
                                                       [W_INDEX_K] = "indexer_compressor_kv.weight",
                                                       [W_INDEX_NORM] = "indexer_compressor_norm.weight"};
    return m->kind == MIXER_COMPRESSED ? compressed[role] : NULL;
}

static void name_tensor(const struct description *d, const struct weight *weight, struct gguf_tensor *tensor) {
    bool shared = role_has(weight->role, ROLE_DENSE_MLP) && d->layer[weight->layer].of[W_ROUTER];
    bool recurrent = weight->role == W_O && layer_is_recurrent(&d->layer[weight->layer]) && is_qwen_hybrid(d);
    enum tensor_part part = shared ? PART_SHARED : recurrent ? PART_RECURRENT : PART_WHOLE;
    const char *name = name_of(d, weight->layer, tensor->role);
    for (const struct tensor_form *form = gguf_forms; !name; form++)
        if (form->role == tensor->role && form->part == part) name = form->name;
    int used = weight->layer < 0 ? 0 : snprintf(tensor->name, sizeof tensor->name, "blk.%d.", weight->layer);
    snprintf(tensor->name + used, sizeof tensor->name - used, "%s", name);
}

/* llama.cpp reads a ".scale" beside these, and their rows keep their places. */
static bool takes_scale(enum role role) {
    return role == W_V || role == W_O || role == W_HEAD || role_has(role, ROLE_DENSE_MLP) ||
           role_part(role) == PART_EXPERTS;
}

static enum weight_type joined_type(const struct weight *weight) {
    enum weight_type type = weight->sources->type;
    return type == TYPE_INT4 ? TYPE_Q4_0 : is_integer_block_type(type) ? TYPE_Q4_1 : type;
}

/* Levels of 4 bits that have their scales apart. Blocks can hold them as they are. */
static bool is_joinable(const struct description *d, const struct weight *weight) {
    if (weight->role == W_O && layer_is_recurrent(&d->layer[weight->layer])) return false; /* its columns may move */
    if (weight->role == W_MTP_EMBEDDING_PROJECTION) return false;                          /* it is half of a tensor */
    for (const struct source *source = weight->sources; source < weight->sources + weight->count; source++)
        if (source->scales.type == SCALE_NONE || source->type == TYPE_FP8 || source->type != weight->sources->type ||
            source->transposed || source->integers.bits == 8 || source->integers.act_order)
            return false;
    if (weight->sources->type == TYPE_NVFP4)
        return takes_scale(weight->role) && weight->cols % format_of(TYPE_NVFP4)->block_values == 0;
    return weight->role != W_Q && weight->role != W_K && weight->role != W_KV_A; /* whose rows may change places */
}

static enum weight_type choose_type(const struct description *d, const struct weight *weight,
                                    const struct quant_mix *mix, const enum weight_type *expert_type) {
    if (weight->role == W_ROUTER_TABLE) return TYPE_I32;
    if (weight->vector || role_has(weight->role, ROLE_STAYS_F32)) return TYPE_F32;
    if (expert_type && role_part(weight->role) == PART_EXPERTS) return quant_fitting(*expert_type, weight);
    if (is_joinable(d, weight)) return joined_type(weight);
    return quant_is_open(weight) ? quant_mix_type(mix, d, weight) : quant_fitting(TYPE_Q8_0, weight);
}

/* It has `rows` of each of the weight's matrices. */
static void list_tensor(struct gguf_model *model, const struct weight *weight, enum role role, int64_t rows,
                        enum weight_type type) {
    struct gguf_tensor *tensor = &model->tensors[model->tensor_count++];
    *tensor = (struct gguf_tensor){.weight = weight, .role = role, .type = type};
    name_tensor(model->description, weight, tensor);
    if (role_part(role) == PART_EXPERTS || role == W_K_ABSORB || role == W_V_EXPAND)
        tensor->shape[tensor->dimensions++] = weight->count;
    bool kda_taps = role == W_DELTA_Q_TAPS || role == W_DELTA_K_TAPS || role == W_DELTA_V_TAPS;
    bool taps = kda_taps || role == W_DELTA_TAPS || role == W_NGRAM_TAPS;
    int64_t cols = kda_taps && weight->role == W_DELTA_TAPS ? weight->cols / DELTA_PARTS : weight->cols;
    if (weight->role == W_MTP_EMBEDDING_PROJECTION) cols *= 2;
    if (kda_taps) tensor->shape[tensor->dimensions++] = 1;
    if (taps) tensor->shape[tensor->dimensions++] = cols;
    if (kda_taps) tensor->shape[tensor->dimensions++] = 1;
    if (!weight->vector || rows > 1 || taps)
        tensor->shape[tensor->dimensions++] =
            role == W_O_GROUPS || role_has(role, ROLE_LOW_RANK_GATE) ? weight->count * rows : rows;
    if (!taps) tensor->shape[tensor->dimensions++] = cols;
    tensor->bytes = weight->count * rows * format_row_bytes(type, cols);
    if (type != TYPE_NVFP4) return;
    struct gguf_tensor *scale = &model->tensors[model->tensor_count++];
    *scale = (struct gguf_tensor){"", weight, role, TYPE_F32, 1, {weight->count}, 4 * weight->count, .is_scale = true};
    snprintf(scale->name, sizeof scale->name, "%.*sscale", (int)(strlen(tensor->name) - strlen("weight")),
             tensor->name);
}

bool gguf_list_tensors(struct gguf_model *model, const struct quant_mix *mix, const enum weight_type *expert_type,
                       struct error *error) {
    const struct description *d = model->description;
    model->tensors = calloc(2 * d->weight_count + 2 * d->layers + 2, sizeof *model->tensors);
    if (!model->tensors) return fail_memory(error);
    for (const struct weight *weight = d->weights; weight < d->weights + d->weight_count; weight++) {
        if (weight->role == W_K_EXPAND || gguf_folds_engram_norm(d, weight->role) ||
            weight->role == W_MTP_HIDDEN_PROJECTION || weight->layer >= d->layers + model->mtp_layers)
            continue;
        enum weight_type type = choose_type(d, weight, mix, expert_type);
        if (weight->role == W_DELTA_BY_HEAD) {
            list_tensor(model, weight, W_DELTA_QKV, delta_channels(description_first_delta(d)), type);
            list_tensor(model, weight, W_DELTA_GATES, weight->rows - delta_channels(description_first_delta(d)), type);
        } else if (weight->role == W_DELTA_TAPS && description_first_delta(d)->decay_rank) {
            list_tensor(model, weight, W_DELTA_Q_TAPS, weight->rows, type);
            list_tensor(model, weight, W_DELTA_K_TAPS, weight->rows, type);
            list_tensor(model, weight, W_DELTA_V_TAPS, weight->rows, type);
        } else if (weight->role == W_MTP_EMBEDDING_PROJECTION) {
            list_tensor(model, weight, W_MTP_PROJECTION, weight->rows, type);
        } else {
            list_tensor(model, weight, weight->role, weight->rows, type);
        }
    }
    gguf_list_ngram_table(model, mix);
    return true;
}

void gguf_list_rope_divisors(struct gguf_model *model) {
    int64_t pairs = model->description->ropes[0].dims / 2;
    model->tensors[model->tensor_count++] = (struct gguf_tensor){
        "rope_freqs.weight", NULL, ROLE_COUNT, TYPE_F32, 1, {pairs}, pairs * (int64_t)sizeof(float), 0, false};
}

/* The rows of one head; 0 if RoPE does not rotate this role's. */
static int64_t head_rows(const struct mixer_config *m, enum role role) {
    if (role == W_KV_A) return m->kv_rank + m->rope->dims;
    return role == W_Q || role == W_K || role == W_Q_BIAS || role == W_K_BIAS ? m->key_dim : 0;
}

static void stack_heads(const struct mixer_config *m, struct view view, int64_t each, struct output *output,
                        struct view_stack *stack) {
    int64_t before = m->kind == MIXER_MLA ? each - m->rope->dims : 0, after = each - before - m->rope->dims;
    for (int64_t row = 0; row < view.rows; row += each) {
        struct view rotated = view_rows(view, row + before, m->rope->dims);
        rotated.paired = true;
        if (before) output_stack(output, stack, view_rows(view, row, before));
        output_stack(output, stack, rotated);
        if (after) output_stack(output, stack, view_rows(view, row + each - after, after));
    }
}

/* GGUF has the MTP layer's two projections side by side. */
static void stack_mtp_projections(const struct layer *layer, struct output *output, struct view_stack *stack) {
    stack->across = 2;
    output_stack(output, stack, view_of(layer->of[W_MTP_EMBEDDING_PROJECTION], 0));
    output_stack(output, stack, view_of(layer->of[W_MTP_HIDDEN_PROJECTION], 0));
}

/* It has no name, since verify compares the matrices with their scales applied. */
static void add_global_scales(const struct gguf_tensor *tensor, struct output *output) {
    struct segment segment = {.kind = SEGMENT_VALUES, .type = TYPE_F32, .size = tensor->bytes};
    for (int64_t i = 0; i < tensor->weight->count; i++) {
        const struct global_scale *global = &tensor->weight->sources[i].global;
        struct view view = view_of_run(global->file, global->offset, scale_float_type(global->type), 1);
        view.change = global->divides ? CHANGE_INVERT : CHANGE_NOTHING;
        output_stack(output, &segment.stack, view);
    }
    output_add(output, segment);
}

void gguf_add_tensor_data(const struct gguf_model *model, const struct gguf_tensor *tensor, struct output *output) {
    if (gguf_add_ngram_data(model, tensor, output)) return;
    const struct weight *weight = tensor->weight;
    if (tensor->is_scale) {
        add_global_scales(tensor, output);
        return;
    }
    struct segment segment = {.kind = SEGMENT_LITERAL, .type = tensor->type, .size = tensor->bytes};
    if (weight) {
        bool kept = is_joinable(model->description, weight) && tensor->type == joined_type(weight);
        const struct mixer_config *mixer = layer_mixer(model->description, weight->layer < 0 ? 0 : weight->layer);
        int64_t each = model->pairs_rope ? head_rows(mixer, weight->role) : 0;
        segment.kind = kept ? SEGMENT_JOINED : SEGMENT_VALUES;
        segment.name = output_keep_text(output, tensor->name);
        if (each)
            stack_heads(mixer, view_of(weight, 0), each, output, &segment.stack);
        else if (weight->role == W_MTP_EMBEDDING_PROJECTION)
            stack_mtp_projections(&model->description->layer[weight->layer], output, &segment.stack);
        else if (!gguf_stack_delta(model, tensor, output, &segment.stack))
            for (int64_t i = 0; i < weight->count; i++) output_stack(output, &segment.stack, view_of(weight, i));
    } else {
        segment.literal = output_keep(output, model->rope_divisors, tensor->bytes);
    }
    output_add(output, segment);
}
