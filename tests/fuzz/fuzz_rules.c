/* A KTransformers rules file, matched against a small DeepSeek model. */
#include "daemon/placement/rules/rules.h"
#include "tests/fuzz/trials.h"

static bool is_device(const struct pins *pins, int device) {
    return device == DEVICE_ANY || (device >= 0 && device <= pins->gpus);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct description d;
    static struct checkpoint *checkpoint;
    struct error error = {""};
    if (!checkpoint) require((checkpoint = preflight(FAMILIES "deepseek-v2", NULL, &d, NULL, &error)));
    struct pins pins;
    require(pins_create(&pins, &d, &error));
    clear_folder();
    if (rules_pin(put_file("rules.yaml", data, size, 0), &d, &pins, &error)) {
        require(pins.gpus <= MAX_GPUS && is_device(&pins, pins.embedding) && is_device(&pins, pins.head));
        for (const struct layer_plan *layer = pins.layer; layer < pins.layer + d.layers; layer++)
            require(is_device(&pins, layer->attention) && is_device(&pins, layer->feed_forward) &&
                    is_device(&pins, layer->prefill));
        for (int i = 0; i < d.layers * d.routing.experts; i++) require(is_device(&pins, pins.expert[i]));
    } else {
        require(error.message[0]);
    }
    pins_free(&pins);
    return 0;
}
