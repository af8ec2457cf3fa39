/* How a checkpoint stores a tensor. */
#include "daemon/checkpoint/families/stored.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "daemon/checkpoint/gguf/gguf.h"
#include "kernels/arithmetic.h"

/* The endings of the names of a tensor's levels and of its scales. */
static const struct packing {
    const char *levels, *dtype, *scales[2];
    enum weight_type type;
} packings[] = {
    {"", "F8_E4M3", {"_scale_inv", "_scale"}, TYPE_FP8},
    {"_packed", "I32", {"_scale", "_scale"}, TYPE_INT4},
    {"_blocks", "U8", {"_scales", "_scales"}, TYPE_MXFP4},
};

static const struct packing packed_fp4 = {"", "I8", {"_scale_inv", "_scale"}, TYPE_MXFP4};

static const struct tensor *find_with(const struct checkpoint *checkpoint, const char *name, const char *ending) {
    char joined[MAX_NAME_BYTES];
    snprintf(joined, sizeof joined, "%s%s", name, ending);
    return checkpoint_find(checkpoint, joined);
}

const struct tensor *stored_find(const struct checkpoint *checkpoint, const char *name) {
    const struct tensor *tensor = checkpoint_find(checkpoint, name);
    for (size_t i = 1; !tensor && checkpoint->folder && i < sizeof packings / sizeof *packings; i++)
        tensor = find_with(checkpoint, name, packings[i].levels);
    return tensor;
}

static enum tensor_use *use_of(const struct search *search, const struct tensor *tensor) {
    return &search->uses[tensor - search->blueprint->checkpoint->tensors];
}

static const struct tensor *mark_used(const struct search *search, const struct tensor *tensor) {
    if (tensor && *use_of(search, tensor) == TENSOR_UNUSED) *use_of(search, tensor) = TENSOR_USED;
    return tensor;
}

bool stored_refuse(struct search *search, const struct tensor *tensor, const char *format, ...) {
    if (*use_of(search, tensor) == TENSOR_REFUSED) return false;
    *use_of(search, tensor) = TENSOR_REFUSED;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    faults_add(search->faults, "%s: the tensor %s %s", search->blueprint->checkpoint->files[tensor->file].path,
               tensor->name, text);
    return false;
}

struct excerpt show_shape(const int64_t *shape, int dimensions) {
    struct excerpt shown = {""};
    for (int i = 0; i < dimensions; i++) {
        size_t used = strlen(shown.text);
        snprintf(shown.text + used, sizeof shown.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return shown;
}

/* A type is refused once, with the number of tensors that have it. */
static bool refuse_type(struct search *search, const struct tensor *tensor) {
    const struct checkpoint *checkpoint = search->blueprint->checkpoint;
    if (*use_of(search, tensor) == TENSOR_REFUSED) return false;
    int64_t others = 0;
    for (const struct tensor *other = checkpoint->tensors; other < checkpoint->tensors + checkpoint->tensor_count;
         other++) {
        if (other == tensor || other->type != tensor->type || other->type_name != tensor->type_name) continue;
        if (checkpoint->folder && other->dimensions != tensor->dimensions) continue;
        *use_of(search, other) = TENSOR_REFUSED;
        others++;
    }
    char type[64], also[64] = "", known[256] = "";
    if (checkpoint->folder || gguf_type_of(tensor->type).name)
        snprintf(type, sizeof type, "%s", tensor->type_name);
    else
        snprintf(type, sizeof type, "number %" PRIu32, tensor->type);
    if (others) snprintf(also, sizeof also, " (%" PRId64 " more have it)", others);
    for (uint32_t id = 0; id < TYPE_FIRST_OWN; id++) {
        size_t used = strlen(known);
        if (format_of(id) && !format_is_integer(id))
            snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", format_of(id)->name);
    }
    return stored_refuse(search, tensor, "has the type %s, which %s%s; use a version of the model with only %s", type,
                         gguf_type_is_ik(tensor->type) ? "is ik_llama.cpp's own" : "kmoe cannot run", also,
                         checkpoint->folder ? "F32, F16, BF16, FP8 (E4M3), MXFP4 and INT4" : known);
}

/* A file that could not be read may have had it. */
static bool refuse_missing(struct search *search, const char *name, const char *ending) {
    const struct checkpoint *checkpoint = search->blueprint->checkpoint;
    search->missing++;
    if (!checkpoint->incomplete && strcmp(search->last_missing.text, name) != 0)
        faults_add(search->faults, "%s lacks the tensor %s%s; download all of the model's files from one revision",
                   checkpoint->path, name, ending);
    snprintf(search->last_missing.text, sizeof search->last_missing.text, "%s", name);
    return false;
}

/* INT4 has eight weights in each I32. MXFP4 has two in each I8, or a last dimension of 16 bytes for each block. */
static bool unpack_shape(struct search *search, struct stored *stored) {
    const struct tensor *tensor = stored->tensor;
    int64_t *shape = stored->shape;
    bool flat = stored->type == TYPE_INT4 || strcmp(tensor->type_name, packed_fp4.dtype) == 0;
    if (!flat && stored->type == TYPE_MXFP4 && stored->dimensions > 1 && shape[stored->dimensions - 1] == 16)
        shape[--stored->dimensions - 1] *= 32;
    else if (flat && stored->dimensions > 0)
        shape[stored->dimensions - 1] *= stored->type == TYPE_INT4 ? 8 : 2;
    bool whole = flat ? !stored->dimensions || shape[stored->dimensions - 1] % 32 == 0
                      : stored->type != TYPE_MXFP4 || stored->dimensions < tensor->dimensions;
    if (whole && tensor->bytes && (stored->dimensions == 2 || stored->dimensions == 3)) return true;
    return stored_refuse(search, tensor,
                         "has the shape [%s], which is no matrix of whole blocks of %s; download it again",
                         show_shape(tensor->shape, tensor->dimensions).text, format_of(stored->type)->name);
}

static enum scale_type scale_type_of(const struct stored *stored, const struct tensor *scales) {
    if (strcmp(scales->type_name, "F8_E8M0") == 0 ||
        (stored->type == TYPE_MXFP4 && strcmp(scales->type_name, "U8") == 0))
        return stored->type == TYPE_INT4 ? SCALE_NONE : SCALE_E8M0;
    if (stored->type == TYPE_MXFP4) return SCALE_NONE;
    if (scales->type == TYPE_F32) return stored->type == TYPE_FP8 ? SCALE_F32 : SCALE_NONE;
    return scales->type == TYPE_BF16 ? SCALE_BF16 : scales->type == TYPE_F16 ? SCALE_F16 : SCALE_NONE;
}

/* FP8's blocks are the configuration's. Otherwise the scales' shape tells: one for all, some for each row, or one
 * for each block of DeepSeek's size. */
static bool fit_grid(struct search *search, const struct tensor *scales, struct stored *stored) {
    const int *given = search->blueprint->fp8_block;
    int64_t rows = stored->shape[stored->dimensions - 2], cols = stored->shape[stored->dimensions - 1];
    int64_t matrices = stored->dimensions == 3 ? stored->shape[0] : 1, bytes = scale_bytes(stored->scales.type);
    int64_t each = scales->bytes / bytes / matrices, across = max64(each / rows, 1);
    int64_t block[2] = {each == 1 ? rows : 1, round_up(ceil_div(cols, across), 32)};
    int64_t usual_across = ceil_div(cols, FP8_BLOCK);
    if (stored->type == TYPE_FP8 && each > 1 && each == ceil_div(rows, FP8_BLOCK) * usual_across &&
        scales->shape[scales->dimensions - 1] == usual_across)
        block[0] = block[1] = FP8_BLOCK;
    if (stored->type == TYPE_FP8 && given[0]) block[0] = given[0], block[1] = given[1];
    if (stored->type == TYPE_MXFP4) block[0] = 1, block[1] = 32;
    int64_t wanted[2] = {ceil_div(rows, block[0]), ceil_div(cols, block[1])};
    stored->scales.block_rows = block[0];
    stored->scales.block_cols = block[1];
    stored->grid_bytes = wanted[0] * wanted[1] * bytes;
    if (scales->bytes == matrices * stored->grid_bytes &&
        (wanted[1] == 1 || scales->shape[scales->dimensions - 1] == wanted[1]))
        return true;
    return stored_refuse(
        search, scales,
        "has the shape [%s], where blocks of %" PRId64 " by %" PRId64 " weights call for [%s]; use the "
        "config.json that came with these weights",
        show_shape(scales->shape, scales->dimensions).text, block[0], block[1], show_shape(wanted, 2).text);
}

static bool take_packed(struct search *search, const char *name, const struct packing *packing, struct stored *stored) {
    const struct checkpoint *checkpoint = search->blueprint->checkpoint;
    const struct tensor *scales = find_with(checkpoint, name, packing->scales[0]);
    if (!scales) scales = find_with(checkpoint, name, packing->scales[1]);
    scales = mark_used(search, scales ? scales : checkpoint_find_sibling(checkpoint, name, "scale"));
    mark_used(search, find_with(checkpoint, name, "_shape"));
    stored->type = packing->type;
    if (!scales) return refuse_missing(search, name, packing->scales[0]);
    stored->scales =
        (struct scale_grid){.file = scales->file, .type = scale_type_of(stored, scales), .offset = scales->offset};
    if (stored->scales.type == SCALE_NONE)
        return stored_refuse(search, scales,
                             "has the type %s, which kmoe cannot use for the scales of %s; use the model's "
                             "BF16 checkpoint, or a GGUF file of it",
                             scales->type_name, format_of(stored->type)->name);
    if (!unpack_shape(search, stored) || !fit_grid(search, scales, stored)) return false;
    if (stored->type == TYPE_INT4 && stored->scales.type == SCALE_F16) stored->type = TYPE_Q4_0;
    return true;
}

bool stored_take(struct search *search, const char *name, bool integers, struct stored *stored) {
    const struct tensor *tensor = mark_used(search, stored_find(search->blueprint->checkpoint, name));
    if (!tensor) return refuse_missing(search, name, "");
    *stored = (struct stored){.tensor = tensor, .dimensions = tensor->dimensions};
    memcpy(stored->shape, tensor->shape, sizeof stored->shape);
    const char *ending = tensor->name + strlen(name);
    if (integers) {
        stored->type = strcmp(tensor->type_name, "I64") == 0 ? TYPE_I64 : TYPE_I32;
        return strcmp(tensor->type_name, format_of(stored->type)->name) == 0 ||
               stored_refuse(search, tensor, "has the type %s, where I32 or I64 is needed; download it again",
                             tensor->type_name);
    }
    if (search->blueprint->packs_fp4 && search->blueprint->checkpoint->folder &&
        !strcmp(tensor->type_name, packed_fp4.dtype))
        return take_packed(search, name, &packed_fp4, stored);
    if (!*ending && tensor->type < TYPE_FIRST_OWN && format_of(tensor->type) && !format_is_integer(tensor->type)) {
        stored->type = tensor->type;
        return true;
    }
    for (size_t i = 0; i < sizeof packings / sizeof *packings; i++)
        if (strcmp(ending, packings[i].levels) == 0 && strcmp(tensor->type_name, packings[i].dtype) == 0)
            return take_packed(search, name, &packings[i], stored);
    return refuse_type(search, tensor);
}
