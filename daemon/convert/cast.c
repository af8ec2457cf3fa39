/* kmoe-convert cast: a Hugging Face folder with its FP8 and FP4 weights in BF16. It needs to know no architecture. */
#include <fnmatch.h>
#include <glob.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/checkpoint/families/stored.h"
#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/index.h"
#include "daemon/convert/commands.h"
#include "proto/support/log.h"

#define INDEX "model.safetensors.index.json"
#define JSON_STYLE (JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE)

/* A tensor of the output. */
struct item {
    const struct tensor *tensor;
    struct scale_grid scales; /* of no type, unless it is FP8 or FP4 */
    int64_t grid_bytes;
    int64_t bytes, element_bytes;
    bool packed; /* two weights are in each byte */
};

/* The output has the source's shards, then the files beside them, the index, and config.json. */
struct cast {
    struct checkpoint *source;
    size_t folder_length; /* of the start of the source's paths */
    int64_t item_count;
    struct item *items; /* by file */
    int copied_count;
    int *copied; /* the source's files that the output has too */
    int shard_count;
};

static bool matches_any(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, 0) != 0) patterns++;
    return *patterns;
}

/* A safetensors file has no padding, so the widest types come first. */
static int compare_items(const void *left, const void *right) {
    const struct item *a = left, *b = right;
    if (a->tensor->file != b->tensor->file) return a->tensor->file - b->tensor->file;
    if (a->element_bytes != b->element_bytes) return (int)(b->element_bytes - a->element_bytes);
    if (a->tensor->offset != b->tensor->offset) return a->tensor->offset < b->tensor->offset ? -1 : 1;
    return strcmp(a->tensor->name, b->tensor->name);
}

static void list_scaled(struct cast *cast, struct search *search) {
    const struct checkpoint *source = cast->source;
    for (const struct tensor *tensor = source->tensors; tensor < source->tensors + source->tensor_count; tensor++) {
        struct stored stored;
        bool packed = !strcmp(tensor->type_name, "I8") && checkpoint_find_sibling(source, tensor->name, "scale");
        if (!packed && strcmp(tensor->type_name, "F8_E4M3") != 0) continue;
        if (!stored_take(search, tensor->name, false, &stored)) continue;
        if (stored.shape[stored.dimensions - 1] > MAX_ROW_VALUES)
            stored_refuse(search, tensor, "has rows of more values than the limit of %d", MAX_ROW_VALUES);
        cast->items[cast->item_count++] =
            (struct item){tensor, stored.scales, stored.grid_bytes, (packed ? 4 : 2) * tensor->bytes, 2, packed};
    }
}

/* The scales of activations and of the cache have no meaning beside BF16 weights. */
static void list_others(struct cast *cast, struct search *search) {
    static const char *const dropped[] = {"*.input_scale", "*activation_scale", "*.[kv]_scale", "*.kv_scale", NULL};
    static const char *const packed[] = {"*_scale_inv", "*.weight_scale", "*.weight_packed", NULL};
    const struct checkpoint *source = cast->source;
    for (int64_t i = 0; i < source->tensor_count; i++) {
        const struct tensor *tensor = &source->tensors[i];
        if (search->uses[i] != TENSOR_UNUSED || matches_any(tensor->name, dropped)) continue;
        if (strncmp(tensor->type_name, "F8_", 3) == 0 || matches_any(tensor->name, packed)) {
            if (!source->incomplete && !source->lacks_drafts)
                stored_refuse(search, tensor,
                              "(%s) is no part of a weight in FP8 (E4M3), so cast has no place for it; use "
                              "the files of one revision",
                              tensor->type_name);
            continue;
        }
        int64_t values = 1;
        for (int d = 0; tensor->bytes && d < tensor->dimensions; d++) values *= tensor->shape[d];
        cast->items[cast->item_count++] =
            (struct item){tensor, .bytes = tensor->bytes, .element_bytes = tensor->bytes / values};
    }
}

static void list_tensors(struct cast *cast, struct faults *faults) {
    const struct checkpoint *source = cast->source;
    struct json_object *text = json_object_object_get(source->config, "text_config");
    struct blueprint blueprint = {.checkpoint = source, .packs_fp4 = true};
    char *origin = path_join(source->folder, "config.json");
    struct search search = {&blueprint, .uses = calloc(source->tensor_count + 1, sizeof *search.uses),
                            .faults = faults};
    cast->items = calloc(source->tensor_count + 1, sizeof *cast->items);
    if (origin && search.uses && cast->items) {
        configure_quantisation(&(struct settings){origin, .faults = faults},
                               json_object_object_get(text, "quantization_config") ? text : source->config, &blueprint);
        if (!faults->sizes_unknown) list_scaled(cast, &search);
        if (!cast->item_count && !faults->count)
            faults_add(faults, "%s has no weights in FP8 (E4M3), so there is nothing to cast", source->path);
        if (cast->item_count) list_others(cast, &search);
        qsort(cast->items, cast->item_count, sizeof *cast->items, compare_items);
    } else {
        faults_add(faults, "out of memory");
    }
    free(search.uses);
    free(origin);
}

static bool add_companion(struct checkpoint *source, const char *path, struct error *error) {
    struct stat status;
    const char *name = basename(path);
    if (!strcmp(name, "config.json") || !strcmp(name, "hf_quant_config.json") ||
        fnmatch("*.index.json", name, 0) == 0 ||
        (stat(path, &status) == 0 && (!S_ISREG(status.st_mode) || status.st_size == 0)))
        return true;
    if (!index_add_file(source, strdup(path), error)) return false;
    int descriptor = file_open_weights(&source->files[source->file_count - 1], error);
    return descriptor >= 0 && close(descriptor) == 0;
}

/* The tokenizer, templates, code and licence join the checkpoint's files. */
static bool list_files(struct cast *cast, struct error *error) {
    struct checkpoint *source = cast->source;
    int weight_files = source->file_count;
    struct bytes pattern = {0};
    glob_t found = {0};
    pattern_add_literal(&pattern, source->folder);
    bytes_print(
        &pattern,
        "%s{*.{json,jinja,txt,model,tiktoken,py,md},LICENSE,LICENSE-*,NOTICE,additional_chat_templates/*.jinja}",
        cast->folder_length > strlen(source->folder) ? "/" : "");
    bool ok =
        (!pattern.failed && glob((char *)pattern.data, GLOB_BRACE, NULL, &found) != GLOB_NOSPACE) || fail_memory(error);
    for (size_t i = 0; ok && i < found.gl_pathc; i++) {
        bool again = false;
        for (size_t j = 0; j < i; j++) again |= strcmp(found.gl_pathv[i], found.gl_pathv[j]) == 0;
        ok = again || add_companion(source, found.gl_pathv[i], error);
    }
    globfree(&found);
    bytes_free(&pattern);
    if (!ok || !((cast->copied = calloc(source->file_count, sizeof *cast->copied)) || fail_memory(error))) return false;
    for (int64_t i = 0; i < cast->item_count; i++)
        if (i == 0 || cast->items[i].tensor->file != cast->items[i - 1].tensor->file)
            cast->copied[cast->copied_count++] = cast->items[i].tensor->file;
    cast->shard_count = cast->copied_count;
    for (int file = weight_files; file < source->file_count; file++) cast->copied[cast->copied_count++] = file;
    return true;
}

static const char *file_name(const struct cast *cast, int file) {
    return cast->source->files[file].path + cast->folder_length;
}

static void add_quoted(struct bytes *bytes, const char *text) {
    struct json_object *string = json_object_new_string(text);
    bytes->failed |= !string;
    bytes_print(bytes, "%s", json_object_to_json_string_ext(string, JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(string);
}

static int64_t item_size(const struct item *item, int dimension) {
    return item->tensor->shape[dimension] * (item->packed && dimension + 1 == item->tensor->dimensions ? 2 : 1);
}

static void add_header(const struct item *items, const struct item *end, struct output *output) {
    struct bytes header = {0}, text = {0};
    int64_t offset = 0;
    bytes_print(&text, "{\"__metadata__\":{\"format\":\"pt\"}");
    for (const struct item *item = items; item < end; offset += item++->bytes) {
        const struct tensor *tensor = item->tensor;
        bytes_print(&text, ",");
        add_quoted(&text, tensor->name);
        bytes_print(&text, ":{\"dtype\":\"%s\",\"shape\":[",
                    item->scales.type == SCALE_NONE ? tensor->type_name : "BF16");
        for (int d = 0; d < tensor->dimensions; d++) bytes_print(&text, "%s%" PRId64, d ? "," : "", item_size(item, d));
        bytes_print(&text, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", offset, offset + item->bytes);
    }
    bytes_print(&text, "}%*s", (int)(7 - text.size % 8), "");
    bytes_add_number(&header, text.size, 8);
    bytes_take(&header, &text);
    output_add_bytes(output, &header);
}

/* Floats that stay as they are pass through F32 too, where NaN is looked for. */
static void add_data(const struct item *item, struct output *output) {
    const struct tensor *tensor = item->tensor;
    bool scaled = item->scales.type != SCALE_NONE, opaque = !scaled && tensor->type == TENSOR_TYPE_OTHER;
    struct segment segment = {opaque ? SEGMENT_COPY : SEGMENT_VALUES, scaled || opaque ? TYPE_BF16 : tensor->type,
                              .size = item->bytes, .name = output_keep_text(output, tensor->name)};
    if (!item->bytes) return;
    if (!scaled) {
        int64_t count = opaque ? item->bytes : item->bytes / item->element_bytes;
        output_stack(output, &segment.stack, view_of_run(tensor->file, tensor->offset, segment.type, count));
    }
    for (int64_t i = 0; scaled && i < (tensor->dimensions == 3 ? tensor->shape[0] : 1); i++) {
        int64_t rows = tensor->shape[tensor->dimensions - 2], cols = item_size(item, tensor->dimensions - 1);
        struct source source = {tensor->file, tensor->offset, item->packed ? TYPE_MXFP4 : TYPE_FP8,
                                .scales = item->scales};
        source.offset += i * rows * source_row_bytes(&source, cols);
        source.scales.offset += i * item->grid_bytes;
        output_stack(output, &segment.stack,
                     view_of(&(struct weight){.rows = rows, .cols = cols, .sources = &source}, 0));
    }
    output_add(output, segment);
}

static void lay_out_shard(const struct cast *cast, int file, struct output *output) {
    const struct item *first = cast->items, *end;
    while (first->tensor->file != file) first++;
    for (end = first; end < cast->items + cast->item_count && end->tensor->file == file;) end++;
    add_header(first, end, output);
    for (; first < end; first++) add_data(first, output);
}

static void write_index(const struct cast *cast, struct bytes *text) {
    int64_t total = 0;
    for (int64_t i = 0; i < cast->item_count; i++) total += cast->items[i].bytes;
    bytes_print(text, "{\n  \"metadata\": {\n    \"total_size\": %" PRId64 "\n  },\n  \"weight_map\": {", total);
    for (int64_t i = 0; i < cast->item_count; i++) {
        bytes_print(text, "%s\n    ", i ? "," : "");
        add_quoted(text, cast->items[i].tensor->name);
        bytes_print(text, ": ");
        add_quoted(text, file_name(cast, cast->items[i].tensor->file));
    }
    bytes_print(text, "\n  }\n}\n");
}

static void edit_config(struct json_object *config) {
    if (!json_object_is_type(config, json_type_object)) return;
    json_object_object_del(config, "quantization_config");
    json_object_object_del(config, "expert_dtype");
    bool newer = json_object_object_get_ex(config, "dtype", NULL);
    if (newer) json_object_object_add(config, "dtype", json_object_new_string("bfloat16"));
    if (!newer || json_object_object_get_ex(config, "torch_dtype", NULL))
        json_object_object_add(config, "torch_dtype", json_object_new_string("bfloat16"));
    edit_config(json_object_object_get(config, "text_config"));
}

static void lay_out(const void *context, int index, struct output *output) {
    const struct cast *cast = context;
    if (index < cast->copied_count) {
        int file = cast->copied[index];
        bytes_print(&output->name, "%s", file_name(cast, file));
        if (index < cast->shard_count)
            lay_out_shard(cast, file, output);
        else
            output_add_copy(output, file, 0, cast->source->files[file].size);
        return;
    }
    struct bytes text = {0};
    bytes_print(&output->name, index == cast->copied_count ? INDEX : "config.json");
    if (index == cast->copied_count)
        write_index(cast, &text);
    else
        bytes_print(&text, "%s\n", json_object_to_json_string_ext(cast->source->config, JSON_STYLE));
    output_add_bytes(output, &text);
}

bool convert_to_bf16(const struct convert_options *options, conversion_user *use, struct error *error) {
    struct faults faults = {0};
    struct cast cast = {checkpoint_survey(options->input, CHECKPOINT_WHOLE, &faults),
                        .folder_length = strlen(options->input)};
    cast.folder_length += options->input[cast.folder_length - 1] != '/';
    if (cast.source && !source_is_folder(cast.source, error)) faults_add(&faults, "%s", error->message);
    if (cast.source && cast.source->config) list_tensors(&cast, &faults);
    bool ok = faults_none(&faults, error) && cast.source && list_files(&cast, error);
    if (ok) {
        if (cast.source->lacks_drafts)
            log_warning("%s lacks a shard for multi-token prediction, and so will the output", options->input);
        edit_config(cast.source->config);
        ok = use(&(struct conversion){cast.source,
                                      cast.copied_count + 2,
                                      lay_out,
                                      &cast,
                                      options->output,
                                      "kmoe-convert",
                                      {"model*.safetensors"},
                                      "cast"},
                 NULL, options, error);
    }
    free(cast.items);
    free(cast.copied);
    checkpoint_close(cast.source);
    return ok;
}
