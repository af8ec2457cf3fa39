/* Finding one weight among a checkpoint's tensors. */
#include "daemon/checkpoint/families/search.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/stored.h"
#include "daemon/checkpoint/role_table.h"
#include "kernels/arithmetic.h"
#include "kernels/formats/panel.h"

struct tensor_name {
    char text[160];
};

static struct tensor_name name_of(const struct search *search, const struct weight *weight,
                                  const struct tensor_form *form, int64_t expert) {
    struct tensor_name name;
    char *at = name.text, *end = name.text + sizeof name.text;
    int draft = weight->layer - search->blueprint->description->layers;
    if (form->name[0] == '/') {
        snprintf(at, end - at, "%s", form->name + 1);
        return name;
    }
    if (draft >= 0 && search->mtp_prefix) {
        at += snprintf(at, end - at, "%s%d.", search->mtp_prefix, draft);
    } else if (weight->layer == 0 && search->first_layer_prefix) {
        at += snprintf(at, end - at, "%s", search->first_layer_prefix);
    } else {
        at += snprintf(at, end - at, "%s", weight->role == W_HEAD ? search->head_prefix : search->model_prefix);
        if (weight->layer >= 0) at += snprintf(at, end - at, "%s%d.", search->layer_prefix, weight->layer);
        if (weight->layer >= 0 && search->layer_suffix) at += snprintf(at, end - at, "%s", search->layer_suffix);
    }
    const char *star = expert < 0 ? NULL : strchr(form->name, '*');
    if (star)
        snprintf(at, end - at, "%.*s%" PRId64 "%s", (int)(star - form->name), form->name, expert, star + 1);
    else
        snprintf(at, end - at, "%s", form->name);
    return name;
}

static bool is_qkv_part(const struct tensor_form *form) {
    return form->part == PART_QUERIES || form->part == PART_KEYS || form->part == PART_VALUES;
}

static bool applies(const struct search *search, const struct weight *weight, const struct tensor_form *form) {
    if (form->role != weight->role) return false;
    if (is_qkv_part(form)) return layer_mixer(search->blueprint->description, weight->layer)->kind == MIXER_GQA;
    if (weight->role == W_O) {
        const struct mixer_config *m = layer_mixer(search->blueprint->description, weight->layer);
        return (form->part == PART_RECURRENT) == (m->kind == MIXER_GATED_DELTA_NET && !m->delta.decay_rank);
    }
    if (weight->role == W_DELTA_DECAYS || weight->role == W_DELTA_GATES) {
        const struct delta_shape *delta = &layer_mixer(search->blueprint->description, weight->layer)->delta;
        return (form->part == PART_LOW_RANK) ==
               ((weight->role == W_DELTA_GATES ? delta->gate_rank : delta->decay_rank) > 0);
    }
    /* Most families' norm after attention is the MLP's input norm. Where there are both, that name is taken. */
    if (weight->role == W_FFN_NORM)
        return !search->blueprint->post_attention_norm || !strstr(form->name, "post_attention");
    if (!role_has(weight->role, ROLE_DENSE_MLP) || form->part == PART_FIRST_HALF || form->part == PART_SECOND_HALF)
        return true;
    return (form->part == PART_SHARED) ==
           (search->blueprint->sparse[weight->layer] && !search->blueprint->parallel_mlp);
}

/* The first form that the file has, or else the first that it could have had. */
static const struct tensor_form *find_form(const struct search *search, const struct weight *weight, bool *present) {
    const struct tensor_form *first = NULL;
    for (int list = 0; list < 2; list++) {
        for (const struct tensor_form *form = search->forms[list]; form && form->name; form++) {
            if (!applies(search, weight, form)) continue;
            *present = stored_find(search->blueprint->checkpoint, name_of(search, weight, form, 0).text) != NULL;
            if (*present) return form;
            if (!first) first = form;
        }
    }
    return first;
}

/* A tensor as `count` blocks of `rows` by `cols`; each matrix of the weight begins at `first_row` of its block, and
 * a vector at `first_col`. */
struct stack {
    int64_t count, rows, cols, first_row, first_col;
};

static struct stack qkv_stack(const struct description *d, const struct weight *weight, enum tensor_part part) {
    const struct mixer_config *m = layer_mixer(d, weight->layer);
    int64_t queries = (int64_t)m->heads * mixer_query_width(m), keys = (int64_t)m->kv_heads * m->key_dim;
    int64_t all = queries + (m->values_from_keys ? keys : mixer_cache_width(m));
    int64_t first = part == PART_QUERIES ? 0 : part == PART_KEYS ? queries : queries + keys;
    return weight->vector ? (struct stack){1, 1, all, 0, first} : (struct stack){1, all, weight->cols, first, 0};
}

static int64_t mla_expanded_rows(const struct mixer_config *m) {
    return m->key_dim - m->rope->dims + m->value_dim;
}

static struct stack stack_of(const struct description *d, const struct weight *weight, const struct tensor_form *form) {
    if (is_qkv_part(form)) return qkv_stack(d, weight, form->part);
    struct stack stack = {.count = strchr(form->name, '*') ? 1 : weight->count,
                          .rows = form->transposed ? weight->cols : weight->rows,
                          .cols = form->transposed ? weight->rows : weight->cols};
    if (form->part == PART_EVEN || form->part == PART_ODD) *(form->transposed ? &stack.cols : &stack.rows) *= 2;
    if (weight->vector && weight->rows == 1) stack = (struct stack){stack.count, 1, stack.rows * stack.cols, 0, 0};
    int64_t own = stack.rows;
    if (form->part == PART_FIRST_HALF || form->part == PART_SECOND_HALF) stack.rows = 2 * own;
    if (form->part == PART_HEAD_KEYS || form->part == PART_HEAD_VALUES)
        stack.rows = mla_expanded_rows(layer_mixer(d, weight->layer));
    if (form->part == PART_BEFORE_GATES || form->part == PART_GATES)
        stack.rows = delta_first_rate(&layer_mixer(d, weight->layer)->delta);
    if (form->part == PART_INDEX_QUERIES || form->part == PART_INDEX_KEY) {
        const struct indexer_shape *index = &layer_mixer(d, weight->layer)->index;
        stack.rows = (int64_t)(index->heads + 1) * index->dim;
    }
    if (form->part == PART_BEFORE_INJECT || form->part == PART_INJECT) stack.rows = d->streams.rank + d->streams.count;
    if (form->part == PART_SECOND_HALF || form->part == PART_HEAD_VALUES || form->part == PART_INJECT ||
        form->part == PART_GATES || form->part == PART_INDEX_KEY)
        stack.first_row = stack.rows - own;
    return stack;
}

/* A stack may be flattened to two dimensions, and any shape may begin with ones. A convolution has a 1 between its
 * two. */
static bool check_shape(struct search *search, const struct stored *stored, const struct stack *stack) {
    int64_t shape[3] = {1, 1, 1}; /* all the outer dimensions as one, then the last two */
    for (int i = 0; i < stored->dimensions; i++) {
        int from_end = stored->dimensions - i;
        shape[from_end > 2 ? 0 : 3 - from_end] *= stored->shape[i];
    }
    if (stack->count == 1 && shape[1] == 1) shape[1] = shape[0], shape[0] = 1;
    int64_t wanted[3] = {stack->count, stack->rows, stack->cols};
    if (shape[2] == stack->cols &&
        (shape[0] == 1 ? shape[1] == stack->count * stack->rows : shape[0] == stack->count && shape[1] == stack->rows))
        return true;
    int skipped = stack->count > 1 ? 0 : stack->rows > 1 ? 1 : 2;
    return stored_refuse(search, stored->tensor, "has the shape [%s], where the model's settings call for [%s]; %s",
                         show_shape(stored->shape, stored->dimensions).text,
                         show_shape(wanted + skipped, 3 - skipped).text,
                         search->blueprint->checkpoint->folder ? "use the config.json that came with these weights"
                                                               : "convert or download it again");
}

static bool check_limits(struct search *search, const struct tensor *tensor, const struct weight *weight,
                         const struct source *source) {
    if (weight->cols > MAX_ROW_VALUES)
        return stored_refuse(search, tensor, "has rows of %" PRId64 " values, over the limit of %d", weight->cols,
                             MAX_ROW_VALUES);
    if (weight->vector && weight->cols % format_of(source->type)->block_values)
        return stored_refuse(search, tensor, "is quantised in blocks that cross its parts; convert it again");
    if (source_is_decoded_whole(source) && source->alternating)
        return stored_refuse(search, tensor,
                             "is quantised along its outputs; use the model as it was published, or a GGUF file of it");
    int64_t values = round_up(weight->rows, PANEL_ROWS) * weight->cols, max = MAX_DECODED_VALUES;
    if (!source_is_decoded_whole(source))
        max = MAX_TRANSPOSED_BYTES / source_step(source) / format_of(source->type)->block_bytes;
    return !source->transposed || values <= max ||
           stored_refuse(search, tensor, "has matrices of %" PRId64 " values to transpose, over the limit of %" PRId64,
                         values, max);
}

/* A matrix may not have rows under two global scales. AWQ's words, and GPTQ's of zero points, span 8 rows. */
static bool check_packing(struct search *search, const struct stored *stored, const struct stack *stack,
                          const struct weight *weight, const struct source *source) {
    const struct tensor *tensor = stored->tensor;
    int64_t own = (source->transposed ? weight->cols : weight->rows) * source_step(source);
    int64_t count = stored_global_count(stored), all = stack->count * stack->rows, part = count ? all / count : all;
    if (count > 1 && (all % count || (part % stack->rows && (part != own || stack->first_row % own))))
        return stored_refuse(search, stored->globals,
                             "has %" PRId64 " scales, which are not one for all or one for each matrix of %s; download "
                             "it again",
                             count, tensor->name);
    if (is_integer_block_type(stored->type) &&
        (source->alternating || (source_is_by_column(source) && (stack->rows | stack->first_row | own) % 8)))
        return stored_refuse(search, tensor,
                             "is packed across its parts; use the model's BF16 checkpoint, or a GGUF file of it");
    return !stored->integers.layout || tensor->bytes / stored_matrices(stored) <= MAX_SCATTERED_BYTES ||
           stored_refuse(search, tensor, "has a matrix of packed integers over the limit of %d MiB",
                         MAX_SCATTERED_BYTES >> 20);
}

/* Gemma 4's routers and down projections have tensors of that name with roles of their own. */
static bool may_have_gguf_scale(const struct blueprint *b, const struct weight *weight) {
    return b->checkpoint->kind == CHECKPOINT_GGUF && !(weight->role == W_ROUTER && b->router_norm) &&
           !(weight->role == W_EXPERT_DOWN && b->expert_scales);
}

/* Matrix `i` of a tensor. */
static struct source source_within(const struct stored *stored, const struct stack *stack,
                                   const struct tensor_form *form, int64_t i) {
    struct source source = stored_source(stored, i * stack->rows + stack->first_row);
    source.offset += source_row_bytes(&source, stack->first_col);
    source.transposed = form->transposed;
    source.alternating = form->part == PART_EVEN || form->part == PART_ODD;
    source.second = form->part == PART_ODD;
    return source;
}

/* The sources from `first` on that one tensor has. Where there are faults already, it is only checked. */
static bool find_sources(struct search *search, struct weight *weight, struct tensor_form form, int64_t first) {
    struct stored stored;
    search->expected_cols = form.transposed ? weight->rows : weight->cols;
    if (!stored_take(search, name_of(search, weight, &form, first).text, weight->role == W_ROUTER_TABLE, &stored))
        return false;
    if (stored.type == TYPE_MXFP4 && stored.scales.type != SCALE_NONE && role_part(weight->role) == PART_EXPERTS)
        form.transposed = false;
    struct stack stack = stack_of(search->blueprint->description, weight, &form);
    if (may_have_gguf_scale(search->blueprint, weight) && !stored_take_gguf_scale(search, &stored)) return false;
    if (!check_shape(search, &stored, &stack)) return false;
    struct source source = source_within(&stored, &stack, &form, 0);
    if (!check_limits(search, stored.tensor, weight, &source) ||
        !check_packing(search, &stored, &stack, weight, &source))
        return false;
    if (search->faults->count) return false;
    if (!weight->sources) weight->sources = calloc(weight->count, sizeof *weight->sources);
    if (!weight->name) weight->name = strdup(name_of(search, weight, &form, -1).text);
    if (!weight->sources || !weight->name) {
        faults_add(search->faults, "out of memory");
        return false;
    }
    for (int64_t i = 0; i < stack.count; i++) weight->sources[first + i] = source_within(&stored, &stack, &form, i);
    return true;
}

/* A tensor for each expert is checked up to the first that is missing. */
static bool find_all_sources(struct search *search, struct weight *weight, const struct tensor_form *form) {
    int64_t tensors = strchr(form->name, '*') ? weight->count : 1, missing = search->missing;
    bool ok = true;
    for (int64_t i = 0; i < tensors && search->missing == missing; i++) ok &= find_sources(search, weight, *form, i);
    return ok;
}

bool search_weight(struct search *search, struct weight *weight, bool required) {
    bool present = false;
    const struct tensor_form *form = find_form(search, weight, &present);
    if (!form || (!present && !required)) return false;
    if (find_all_sources(search, weight, form) && weight->sources) {
        choose_memory_form(search, weight);
        return true;
    }
    free(weight->sources);
    free(weight->name);
    return false;
}

bool search_has(const struct search *search, const struct weight *weight) {
    bool present = false;
    return find_form(search, weight, &present) && present;
}
