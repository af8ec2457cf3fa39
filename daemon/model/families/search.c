/* Finding one weight among a checkpoint's tensors. */
#include "daemon/model/families/search.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/gguf.h"

struct tensor_name {
    char text[160];
};

static struct tensor_name name_of(const struct search *search, const struct weight *weight,
                                  const struct tensor_form *form, int64_t expert) {
    struct tensor_name name;
    char *at = name.text, *end = name.text + sizeof name.text;
    at += snprintf(at, end - at, "%s", weight->role == W_HEAD ? search->head_prefix : search->model_prefix);
    if (weight->layer >= 0) at += snprintf(at, end - at, "%s%d.", search->layer_prefix, weight->layer);
    const char *star = expert < 0 ? NULL : strchr(form->name, '*');
    if (star)
        snprintf(at, end - at, "%.*s%" PRId64 "%s", (int)(star - form->name), form->name, expert, star + 1);
    else
        snprintf(at, end - at, "%s", form->name);
    return name;
}

static bool applies(const struct search *search, const struct weight *weight, const struct tensor_form *form) {
    if (form->role != weight->role) return false;
    if (weight->role != W_GATE && weight->role != W_UP && weight->role != W_DOWN) return true;
    return (form->part == PART_SHARED) == search->blueprint->sparse[weight->layer];
}

/* The first form that the file has, or else the first that it could have had. */
static const struct tensor_form *find_form(const struct search *search, const struct weight *weight, bool *present) {
    const struct tensor_form *first = NULL;
    for (int list = 0; list < 2; list++) {
        for (const struct tensor_form *form = search->forms[list]; form && form->name; form++) {
            if (!applies(search, weight, form)) continue;
            *present = checkpoint_find(search->blueprint->checkpoint, name_of(search, weight, form, 0).text) != NULL;
            if (*present) return form;
            if (!first) first = form;
        }
    }
    return first;
}

/* A tensor as `count` blocks of `rows` by `cols`; each matrix of the weight begins at `first_row` of its block. */
struct stack {
    int64_t count, rows, cols, first_row;
};

static struct stack stack_of(const struct description *d, const struct weight *weight, const struct tensor_form *form) {
    struct stack stack = {.count = strchr(form->name, '*') ? 1 : weight->count,
                          .rows = form->transposed ? weight->cols : weight->rows,
                          .cols = form->transposed ? weight->rows : weight->cols};
    int64_t own = stack.rows;
    if (form->part == PART_FIRST_HALF || form->part == PART_SECOND_HALF) stack.rows = 2 * own;
    if (form->part == PART_HEAD_KEYS || form->part == PART_HEAD_VALUES)
        stack.rows = d->key_dim - d->rope.dims + d->value_dim;
    if (form->part == PART_SECOND_HALF || form->part == PART_HEAD_VALUES) stack.first_row = stack.rows - own;
    return stack;
}

static struct tensor_name show_shape(const int64_t *shape, int dimensions) {
    struct tensor_name shown = {""};
    for (int i = 0; i < dimensions; i++) {
        size_t used = strlen(shown.text);
        snprintf(shown.text + used, sizeof shown.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return shown;
}

/* A stack may be flattened to two dimensions, and any shape may begin with ones. */
static bool check_shape(const struct search *search, const struct tensor *tensor, const struct stack *stack) {
    int64_t shape[3] = {1, 1, 1}; /* all the outer dimensions as one, then the last two */
    for (int i = 0; i < tensor->dimensions; i++) {
        int from_end = tensor->dimensions - i;
        shape[from_end > 2 ? 0 : 3 - from_end] *= tensor->shape[i];
    }
    int64_t wanted[3] = {stack->count, stack->rows, stack->cols};
    if (shape[2] == stack->cols &&
        (shape[0] == 1 ? shape[1] == stack->count * stack->rows : shape[0] == stack->count && shape[1] == stack->rows))
        return true;
    int skipped = stack->count > 1 ? 0 : stack->rows > 1 ? 1 : 2;
    const struct checkpoint *checkpoint = search->blueprint->checkpoint;
    faults_add(search->faults, "%s: the tensor %s has the shape [%s], where the model's settings call for [%s]; %s",
               checkpoint->files[tensor->file].path, tensor->name, show_shape(tensor->shape, tensor->dimensions).text,
               show_shape(wanted + skipped, 3 - skipped).text,
               checkpoint->folder ? "use the config.json that came with these weights"
                                  : "convert or download it again");
    return false;
}

static bool check_type(const struct search *search, const struct tensor *tensor) {
    if (format_of(tensor->type)) return true;
    const struct checkpoint *checkpoint = search->blueprint->checkpoint;
    char type[64], known[256] = "";
    if (checkpoint->folder || gguf_type_of(tensor->type))
        snprintf(type, sizeof type, "%s", tensor->type_name);
    else
        snprintf(type, sizeof type, "number %" PRIu32, tensor->type);
    for (uint32_t id = 0; id < TYPE_ID_LIMIT; id++) {
        size_t used = strlen(known);
        if (format_of(id) && (!checkpoint->folder || format_of(id)->block_values == 1))
            snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", format_of(id)->name);
    }
    faults_add(search->faults, "%s: the tensor %s has the type %s, which %s; use a version of the model with only %s",
               checkpoint->files[tensor->file].path, tensor->name, type,
               gguf_type_is_ik(tensor->type) ? "is ik_llama.cpp's own" : "kmoe cannot run", known);
    return false;
}

static const struct tensor *take_tensor(const struct search *search, const char *name) {
    const struct checkpoint *checkpoint = search->blueprint->checkpoint;
    const struct tensor *tensor = checkpoint_find(checkpoint, name);
    if (tensor)
        search->used[tensor - checkpoint->tensors] = true;
    else
        faults_add(search->faults, "%s lacks the tensor %s; download all of the model's files from one revision",
                   checkpoint->path, name);
    return tensor;
}

static bool find_sources(const struct search *search, struct weight *weight, const struct tensor_form *form) {
    struct stack stack = stack_of(search->blueprint->description, weight, form);
    for (int64_t first = 0; first < weight->count; first += stack.count) {
        const struct tensor *tensor = take_tensor(search, name_of(search, weight, form, first).text);
        if (!tensor || !check_type(search, tensor) || !check_shape(search, tensor, &stack)) return false;
        if (!weight->sources) weight->sources = calloc(weight->count, sizeof *weight->sources);
        if (!weight->name) weight->name = strdup(name_of(search, weight, form, -1).text);
        if (!weight->sources || !weight->name) {
            faults_add(search->faults, "out of memory");
            return false;
        }
        int64_t row_bytes = format_row_bytes(tensor->type, stack.cols);
        for (int64_t i = 0; i < stack.count; i++)
            weight->sources[first + i] =
                (struct source){.file = tensor->file,
                                .offset = tensor->offset + (i * stack.rows + stack.first_row) * row_bytes,
                                .type = tensor->type,
                                .transposed = form->transposed};
    }
    return true;
}

/* The file's type where that can be. Blocks cannot be transposed, nor a stack mix types, so those are encoded anew. */
static enum weight_type memory_type(const struct weight *weight) {
    if (weight->vector || weight->role == W_ROUTER) return TYPE_F32;
    bool mixed = false, quantized = false;
    for (int64_t i = 0; i < weight->count; i++) {
        mixed |= weight->sources[i].type != weight->sources[0].type;
        quantized |= format_of(weight->sources[i].type)->block_values > 1;
    }
    if (!quantized) return mixed ? TYPE_F32 : weight->sources[0].type;
    if (!mixed && !weight->sources[0].transposed) return weight->sources[0].type;
    return weight->cols % format_of(TYPE_Q8_0)->block_values == 0 ? TYPE_Q8_0 : TYPE_BF16;
}

bool search_weight(const struct search *search, struct weight *weight, bool required) {
    bool present = false;
    const struct tensor_form *form = find_form(search, weight, &present);
    if (!form || (!present && !required)) return false;
    if (find_sources(search, weight, form) && weight->sources) {
        weight->type = memory_type(weight);
        return true;
    }
    free(weight->sources);
    free(weight->name);
    return false;
}
