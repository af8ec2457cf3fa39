/* config.json's quantization_config: which methods kmoe runs, and the blocks that FP8's scales cover. */
#include <json-c/json.h>
#include <string.h>

#include "daemon/checkpoint/families/family.h"

#define REMEDY "use the model's BF16 checkpoint, or a GGUF file of it"

static struct settings within(const struct settings *s, struct json_object *object) {
    return (struct settings){.origin = s->origin, .config = object, .faults = s->faults};
}

static void read_block(const struct settings *s, const char *key, struct blueprint *b) {
    struct json_object *list = json_object_object_get(s->config, key);
    if (!list) {
        b->fp8_block[0] = b->fp8_block[1] = 0;
        return;
    }
    bool valid = json_object_is_type(list, json_type_array) && json_object_array_length(list) == 2;
    for (size_t i = 0; valid && i < 2; i++) {
        double size = json_object_get_double(json_object_array_get_idx(list, i));
        valid = size >= 1 && size <= MAX_SETTING_COUNT && size == floor(size) && (i == 0 || (int)size % FP8_GROUP == 0);
        if (valid) b->fp8_block[i] = (int)size;
    }
    if (!valid)
        setting_refuse_size(s, key, NULL, "it must be a number of rows, and of columns that is a multiple of %d",
                            FP8_GROUP);
}

static void require(const struct settings *s, const char *key, bool holds, const char *wanted) {
    if (!holds) setting_refuse_size(s, key, NULL, "of compressed-tensors, kmoe runs only %s; " REMEDY, wanted);
}

static void read_compressed_tensors(const struct settings *s, struct blueprint *b) {
    struct excerpt format = setting_text(s, "format", NULL, "");
    bool packed = strcmp(format.text, "pack-quantized") == 0;
    require(s, "format", packed || strcmp(format.text, "float-quantized") == 0,
            "\"pack-quantized\" and \"float-quantized\"");
    struct json_object *transform = json_object_object_get(s->config, "transform_config");
    require(s, "transform_config",
            !json_object_is_type(transform, json_type_object) || !json_object_object_length(transform),
            "weights that need no transform");
    struct json_object *groups = json_object_object_get(s->config, "config_groups");
    if (s->faults->sizes_unknown || !json_object_is_type(groups, json_type_object)) return;
    json_object_object_foreach(groups, name, group) {
        (void)name;
        struct settings weights = within(s, json_object_object_get(group, "weights"));
        if (!weights.config) continue;
        require(&weights, "num_bits", setting_number(&weights, "num_bits", NULL, 8) == (packed ? 4 : 8),
                "INT4 and FP8");
        require(&weights, "symmetric", setting_flag(&weights, "symmetric", NULL, true), "symmetric weights");
        read_block(&weights, "block_structure", b);
    }
}

void configure_quantisation(const struct settings *model, struct json_object *config, struct blueprint *b) {
    struct settings s = within(model, json_object_object_get(config, "quantization_config"));
    if (!s.config) return;
    struct excerpt method = setting_text(&s, "quant_method", NULL, "unnamed");
    if (strcmp(method.text, "fp8") == 0) {
        read_block(&s, "weight_block_size", b);
    } else if (strcmp(method.text, "compressed-tensors") == 0) {
        read_compressed_tensors(&s, b);
    } else if (strcmp(method.text, "mxfp4") != 0) {
        s.faults->sizes_unknown = true;
        faults_add(s.faults,
                   "%s: kmoe cannot run the quantisation \"%s\", only fp8, mxfp4 and compressed-tensors; " REMEDY,
                   s.origin, method.text);
    }
}
