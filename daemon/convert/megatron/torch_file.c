/* torch.save's archive: an entry for each storage, and a pickle that makes tensors of them. The pickle has only the
 * opcodes that torch.load takes with weights_only. */
#include "daemon/convert/megatron/torch_file.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "kernels/formats/nf4.h"

#define FOLDER "model_optim_rng/"

/* Opcodes, by their names in Python's pickle. */
#define PROTO_4 "\x80\x04"
#define MARK "("
#define EMPTY_DICT "}"
#define EMPTY_TUPLE ")"
#define TUPLE "t"
#define SETITEMS "u"
#define GLOBAL "c"
#define REDUCE "R"
#define BINPERSID "Q"
#define BINUNICODE "X"
#define BININT "J"
#define LONG1_OF_8 "\x8a\x08"
#define BINFLOAT "G"
#define NEWFALSE "\x89"
#define STOP "."

static const struct torch_dtype {
    const char *name, *storage;
    int bytes;
} BYTE = {"uint8", "Byte", 1}, FLOAT = {"float32", "Float", 4}, HALF = {"float16", "Half", 2},
  BFLOAT = {"bfloat16", "BFloat16", 2};

static void add_text(struct bytes *pickle, const char *text) {
    bytes_print(pickle, BINUNICODE);
    bytes_add_number(pickle, (int64_t)strlen(text), 4);
    bytes_print(pickle, "%s", text);
}

static void add_integer(struct bytes *pickle, int64_t value) {
    bytes_print(pickle, value > INT32_MAX ? LONG1_OF_8 : BININT);
    bytes_add_number(pickle, value, value > INT32_MAX ? 8 : 4);
}

static void add_record(struct torch_file *file, const char *name, const char *text) {
    struct bytes bytes = {0};
    bytes_print(&bytes, "%s", text);
    zip_add(&file->zip, name, literal_of(file->zip.output, &bytes, NULL));
}

void torch_begin(struct torch_file *file, struct output *output) {
    *file = (struct torch_file){.zip.output = output};
    add_record(file, FOLDER "version", "3\n");
    add_record(file, FOLDER "byteorder", "little");
    bytes_print(&file->pickle, PROTO_4 EMPTY_DICT MARK);
    add_text(&file->pickle, "checkpoint_version");
    bytes_add(&file->pickle, BINFLOAT "\x40\x08\0\0\0\0\0\0", 9); /* 3.0 */
    add_text(&file->pickle, "iteration");
    add_integer(&file->pickle, 1);
}

void torch_begin_dict(struct torch_file *file, const char *name) {
    if (*file->dict) bytes_print(&file->pickle, SETITEMS);
    snprintf(file->dict, sizeof file->dict, "%s", name);
    add_text(&file->pickle, name);
    bytes_print(&file->pickle, EMPTY_DICT MARK);
}

/* NF4's state is the start of its storage, up to a length that the storage ends with. */
static void add_tensor(struct torch_file *file, const char *key, const char *suffix, const struct torch_dtype *dtype,
                       struct segment segment, struct torch_shape shape) {
    struct bytes *pickle = &file->pickle;
    char name[320], entry[64];
    int start = snprintf(name, sizeof name, "%s/", file->dict);
    snprintf(name + start, sizeof name - start, "%s%s", key, suffix);
    snprintf(entry, sizeof entry, FOLDER "data/%" PRId64, file->storages++);
    segment.name = output_keep_text(file->zip.output, name);
    int64_t offset = zip_add(&file->zip, entry, segment);

    add_text(pickle, name + start);
    bytes_print(pickle, GLOBAL "torch._utils\n_rebuild_tensor_v2\n" MARK MARK);
    add_text(pickle, "storage");
    bytes_print(pickle, GLOBAL "torch\n%sStorage\n", dtype->storage);
    add_text(pickle, strrchr(entry, '/') + 1);
    add_text(pickle, "cpu");
    add_integer(pickle, segment.size / dtype->bytes);
    bytes_print(pickle, TUPLE BINPERSID);
    add_integer(pickle, 0);
    bytes_print(pickle, MARK);
    for (int i = 0; i < shape.dimensions; i++) add_integer(pickle, shape.sizes[i]);
    if (segment.kind == SEGMENT_NF4_STATE)
        bytes_add(&file->echoes, &(struct echo){offset + segment.size - 4, pickle->size - 4}, sizeof(struct echo));
    bytes_print(pickle, TUPLE MARK);
    if (shape.dimensions == 2) add_integer(pickle, shape.sizes[1]);
    add_integer(pickle, 1);
    bytes_print(pickle, TUPLE NEWFALSE GLOBAL "collections\nOrderedDict\n" EMPTY_TUPLE REDUCE TUPLE REDUCE);
}

static enum weight_type type_of(const struct output *output, struct view_stack stack) {
    enum weight_type type = TYPE_BF16;
    for (int64_t i = 0; !output->views.failed && i < stack.view_count; i++) {
        const struct view *view = BYTES_ITEMS(output->views, struct view) + stack.first_view + i;
        enum weight_type own = view->scales.type == SCALE_NONE ? view->type : TYPE_BF16;
        type = i == 0 || own == type ? own : TYPE_F32;
    }
    return type;
}

static const struct torch_dtype *dtype_of(enum weight_type type) {
    return type == TYPE_F32 ? &FLOAT : type == TYPE_F16 ? &HALF : &BFLOAT;
}

static struct segment segment_of(enum segment_kind kind, enum weight_type type, struct view_stack stack) {
    struct segment segment = {kind, type, .stack = stack};
    segment.size = segment_size(&segment);
    return segment;
}

void torch_add(struct torch_file *file, const char *key, struct view_stack stack, struct torch_shape shape) {
    enum weight_type type = type_of(file->zip.output, stack);
    add_tensor(file, key, "", dtype_of(type), segment_of(SEGMENT_VALUES, type, stack), shape);
}

static void add_list(struct torch_file *file, const char *key, const char *suffix, const struct torch_dtype *dtype,
                     struct segment segment) {
    add_tensor(file, key, suffix, dtype, segment, (struct torch_shape){1, {segment.size / dtype->bytes}});
}

static void add_table(struct torch_file *file, const char *key, const char *suffix, const float *table, int64_t size) {
    add_list(file, key, suffix, &FLOAT,
             (struct segment){SEGMENT_LITERAL, .size = size, .literal = output_keep(file->zip.output, table, size)});
}

void torch_add_nf4(struct torch_file *file, const char *key, struct view_stack stack, struct torch_shape shape) {
    enum weight_type type = type_of(file->zip.output, stack);
    struct segment codes = segment_of(SEGMENT_NF4_CODES, type, stack),
                   state = segment_of(SEGMENT_NF4_STATE, type, stack);
    char text[NF4_STATE_BYTES];
    snprintf(text, sizeof text,
             "{\"quant_type\": \"nf4\", \"blocksize\": %d, \"dtype\": \"%s\", \"shape\": [%" PRId64 ", %" PRId64
             "], \"nested_blocksize\": %d, \"nested_dtype\": \"float32\", \"nested_offset\": ",
             NF4_BLOCK, dtype_of(type)->name, shape.sizes[0], shape.sizes[1], NF4_GROUP);
    state.literal = output_keep_text(file->zip.output, text);
    float scale_levels[NF4_SCALE_LEVELS];
    nf4_scale_levels(scale_levels);

    add_tensor(file, key, "", &BYTE, codes, (struct torch_shape){2, {codes.size, 1}});
    add_list(file, key, ".absmax", &BYTE, segment_of(SEGMENT_NF4_SCALES, type, stack));
    add_list(file, key, ".nested_absmax", &FLOAT, segment_of(SEGMENT_NF4_GROUPS, type, stack));
    add_list(file, key, ".quant_state.bitsandbytes__nf4", &BYTE, state);
    add_table(file, key, ".quant_map", nf4_levels, sizeof nf4_levels);
    add_table(file, key, ".nested_quant_map", scale_levels, sizeof scale_levels);
}

void torch_finish(struct torch_file *file) {
    bytes_print(&file->pickle, SETITEMS SETITEMS STOP);
    zip_add(&file->zip, FOLDER "data.pkl", literal_of(file->zip.output, &file->pickle, &file->echoes));
    zip_finish(&file->zip);
}
