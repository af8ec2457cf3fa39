/* kmoe-convert quantize: its options, and the files that a GGUF model is laid out in. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/convert/commands.h"
#include "daemon/convert/gguf/model.h"
#include "kernels/arithmetic.h"
#include "proto/support/log.h"

#define EXTENSION ".gguf"

enum { GGUF_VERSION = 3, QUANTIZATION_VERSION = 2, PART_HEADER_BYTES = 160 /* at most, beside the keys and tensors */ };

struct choices {
    const struct quant_mix *mix;
    enum weight_type expert_type, input_type; /* where the options give them */
};

struct quantize {
    struct gguf_model model;
    int parts;
    struct bytes folder, stem, file, strays[2], options;
};

static bool read_input_type(const char *name, enum weight_type *type, struct error *error) {
    static const struct {
        const char *name;
        enum weight_type type;
    } names[] = {{"fp8", TYPE_FP8}, {"bf16", TYPE_BF16}, {"fp16", TYPE_F16},
                 {"f16", TYPE_F16}, {"fp32", TYPE_F32},  {"f32", TYPE_F32}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        *type = names[i].type;
        if (strcasecmp(name, names[i].name) == 0) return true;
    }
    return fail(error, "--input-type is \"%s\"; write fp8, bf16, fp16 or fp32, or leave it out, as the files tell",
                name);
}

static bool read_choices(const struct convert_options *options, struct choices *choices, struct error *error) {
    const char *method = options->method ? options->method : "int4";
    /* KTransformers' moe_int4 and moe_int8 are the same for other CPUs. */
    choices->mix = quant_mix_find(strncasecmp(method, "moe_int", 7) == 0 ? method + 4 : method, error);
    bool ok =
        choices->mix && (!options->expert_type || quant_type_find(options->expert_type, &choices->expert_type, error));
    if (!ok) error_prefix(error, choices->mix ? "--expert-type" : "--quant-method");
    return ok && (!options->input_type || read_input_type(options->input_type, &choices->input_type, error));
}

bool quantize_check_options(const struct convert_options *options, struct error *error) {
    return read_choices(options, &(struct choices){0}, error);
}

static void name_needless(const struct convert_options *options) {
    char names[160];
    snprintf(names, sizeof names, "%s%s%s%s%s%s", options->input_type ? ", --input-type" : "",
             options->pools ? ", --threadpool-count" : "", options->no_merge ? ", --no-merge-safetensor" : "",
             options->resume_layer ? ", --resume-layer" : "", options->expert_batch ? ", --fp8-expert-batch" : "",
             options->gpu ? ", --gpu" : "");
    if (*names)
        log_info("no longer needed: %s. The output is one GGUF model for any NUMA layout, and the same command resumes "
                 "by itself",
                 names + 2);
}

/* A checkpoint is of the type that most of its layers' weights have. */
static bool check_input_type(const struct convert_options *options, enum weight_type given, const struct description *d,
                             struct error *error) {
    int64_t values[TYPE_ID_LIMIT] = {0};
    enum weight_type max = TYPE_F32;
    for (const struct weight *weight = d->weights; weight < d->weights + d->weight_count; weight++) {
        enum weight_type type = weight->sources[0].type;
        if (weight->layer >= 0 && weight->layer < d->layers)
            values[type] += weight->count * weight->rows * weight->cols;
        if (values[type] > values[max]) max = type;
    }
    if (values[TYPE_FP8]) max = TYPE_FP8;
    return max == given || fail(error, "--input-type is %s, but the weights in %s are %s; correct it, or leave it out",
                                options->input_type, options->input, format_of(max)->name);
}

static void add_tensor_entry(struct bytes *header, const struct gguf_tensor *tensor, int64_t offset) {
    gguf_add_string(header, text_of(tensor->name));
    bytes_add_number(header, tensor->dimensions, 4);
    for (int i = tensor->dimensions - 1; i >= 0; i--) bytes_add_number(header, tensor->shape[i], 8);
    bytes_add_number(header, tensor->type, 4);
    bytes_add_number(header, offset, 8);
}

/* A tensor that is larger than the limit gets a file to itself. */
static bool split(struct quantize *q, int64_t limit, struct error *error) {
    int64_t size = PART_HEADER_BYTES + q->model.keys.bytes.size;
    q->parts = 1;
    for (int i = 0; i < q->model.tensor_count; i++) {
        struct gguf_tensor *tensor = &q->model.tensors[i];
        int64_t more = round_up(tensor->bytes, GGUF_ALIGNMENT) + (int64_t)strlen(tensor->name) + 48;
        if (limit && size + more > limit) q->parts++, size = PART_HEADER_BYTES;
        tensor->part = q->parts - 1;
        size += more;
    }
    return q->parts <= MAX_FILES || fail(error, "--split-max-size would make over %d files; raise it", MAX_FILES);
}

static void add_header(const struct quantize *q, int part, struct output *output) {
    const struct gguf_model *model = &q->model;
    struct gguf_keys own = {0};
    if (q->parts > 1) {
        gguf_put_integer(&own, "split.no", METADATA_U16, part);
        gguf_put_integer(&own, "split.count", METADATA_U16, q->parts);
        gguf_put_integer(&own, "split.tensors.count", METADATA_I32, model->tensor_count);
    }
    struct bytes header = {0}, entries = {0};
    int64_t count = 0, offset = 0;
    for (const struct gguf_tensor *tensor = model->tensors; tensor < model->tensors + model->tensor_count; tensor++) {
        if (tensor->part != part) continue;
        add_tensor_entry(&entries, tensor, offset);
        offset += round_up(tensor->bytes, GGUF_ALIGNMENT);
        count++;
    }
    bytes_add(&header, "GGUF", 4);
    bytes_add_number(&header, GGUF_VERSION, 4);
    bytes_add_number(&header, count, 8);
    bytes_add_number(&header, own.count + (part == 0 ? model->keys.count : 0), 8);
    if (part == 0) bytes_add(&header, model->keys.bytes.data, model->keys.bytes.size);
    bytes_take(&header, &own.bytes);
    bytes_take(&header, &entries);
    output_add_bytes(output, &header);
}

static void add_padding(struct output *output) {
    struct bytes padding = {0};
    bytes_add(&padding, NULL, round_up(output->size, GGUF_ALIGNMENT) - output->size);
    output_add_bytes(output, &padding);
}

static void lay_out(const void *context, int part, struct output *output) {
    const struct quantize *q = context;
    const struct gguf_model *model = &q->model;
    if (q->parts > 1)
        bytes_print(&output->name, "%s-%05d-of-%05d" EXTENSION, q->stem.data, part + 1, q->parts);
    else
        bytes_print(&output->name, "%s", q->file.data);
    add_header(q, part, output);
    add_padding(output);
    for (const struct gguf_tensor *tensor = model->tensors; tensor < model->tensors + model->tensor_count; tensor++) {
        if (tensor->part != part) continue;
        gguf_add_tensor_data(model, tensor, output);
        add_padding(output);
    }
}

/* In a folder, the file has the model's name. */
static bool name_output(struct quantize *q, const struct convert_options *options, const struct choices *choices,
                        struct error *error) {
    const char *path = options->output, *name = basename(path), *dot = strrchr(name, '.');
    bool is_file = dot && dot > name && strcasecmp(dot, EXTENSION) == 0;
    if (is_file) {
        bytes_print(&q->folder, "%.*s", name == path ? 1 : (int)(name - path), name == path ? "." : path);
        bytes_print(&q->stem, "%.*s", (int)(dot - name), name);
    } else {
        const char *own = q->model.description->name + strspn(q->model.description->name, ".");
        bytes_print(&q->folder, "%s", path);
        bytes_print(&q->stem, "%s", *own ? own : "model");
    }
    if (q->stem.failed) return fail_memory(error);
    bytes_print(&q->file, "%s%s", q->stem.data, is_file ? dot : EXTENSION);
    for (int i = 0; i < 2; i++) {
        pattern_add_literal(&q->strays[i], (char *)q->stem.data);
        bytes_print(&q->strays[i], "%s" EXTENSION, i ? "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]" : "");
    }
    bytes_print(&q->options, "quantize --quant-method %s%s", choices->mix->name, options->no_drafts ? " --no-mtp" : "");
    if (options->expert_type) bytes_print(&q->options, " --expert-type %s", format_of(choices->expert_type)->name);
    if (options->split_size) bytes_print(&q->options, " --split-max-size %lld", (long long)options->split_size);
    if (options->pre_tokenizer) bytes_print(&q->options, " --tokenizer-pre %s", options->pre_tokenizer);
    return !(q->folder.failed || q->file.failed || q->strays[0].failed || q->strays[1].failed || q->options.failed) ||
           fail_memory(error);
}

/* The name of the source's folder is left out, so that the bytes do not depend on it. */
static bool plan(struct quantize *q, const struct convert_options *options, struct error *error) {
    struct gguf_model *model = &q->model;
    const struct description *d = model->description;
    struct choices choices = {0};
    model->mtp_layers = options->no_drafts ? 0 : d->mtp_layers;
    if (!read_choices(options, &choices, error) ||
        (options->input_type && !check_input_type(options, choices.input_type, d, error)))
        return false;
    if (d->layer[0].of[W_POST_FFN_NORM])
        return fail(error,
                    "%s (%s) has post-norms, so kmoe-convert cannot write or verify it as GGUF; run its folder with "
                    "\"kmoed --quant\", or use llama.cpp's converter",
                    d->name, d->family);
    if (options->expert_type && !d->routing.experts)
        return fail(error, "%s has no routed experts; leave out --expert-type", d->name);
    if (!gguf_list_tensors(model, choices.mix, options->expert_type ? &choices.expert_type : NULL, error) ||
        !gguf_put_settings(model, error))
        return false;
    gguf_put_text(&model->keys, "general.type", "model");
    gguf_put_integer(&model->keys, "general.file_type", METADATA_U32, choices.mix->file_type);
    gguf_put_integer(&model->keys, "general.quantization_version", METADATA_U32, QUANTIZATION_VERSION);
    return (options->no_tokenizer ||
            gguf_put_tokenizer(&model->keys, options->input, d->vocabulary, options->pre_tokenizer, error)) &&
           (!model->keys.bytes.failed || fail_memory(error)) && split(q, options->split_size, error) &&
           name_output(q, options, &choices, error);
}

bool convert_to_gguf(const struct convert_options *options, conversion_user *use, struct error *error) {
    struct description description;
    name_needless(options);
    struct checkpoint *source = source_open(options->input, &description, error);
    if (!source) return false;
    struct quantize q = {.model.description = &description};
    bool ok = gguf_read_ngram(&q.model, source, error) && plan(&q, options, error) &&
              use(&(struct conversion){source,
                                       q.parts,
                                       lay_out,
                                       &q,
                                       (char *)q.folder.data,
                                       (char *)q.file.data,
                                       {(char *)q.strays[0].data, (char *)q.strays[1].data},
                                       (char *)q.options.data},
                  &description, options, error);
    struct bytes *owned[] = {&q.folder,           &q.stem, &q.file, &q.strays[0], &q.strays[1], &q.options,
                             &q.model.keys.bytes, NULL};
    for (struct bytes **each = owned; *each; each++) bytes_free(*each);
    free(q.model.tensors);
    free(q.model.rope_divisors);
    free(q.model.engram_gates);
    description_free(&description);
    checkpoint_close(source);
    return ok;
}
