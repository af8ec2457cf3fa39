/* A safetensors header, beside the settings of a model with each way to store weights. */
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/trials.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const models[] = {FAMILIES "deepseek-v3-fp8", FAMILIES "kimi-k2-int4", FAMILIES "gpt-oss-mxfp4",
                                         FAMILIES "gpt-oss"};
    if (!size--) return 0;
    const char *folder = clear_folder();
    link_file(models[data[0] % COUNT_OF(models)], "config.json");
    /* A header with a wrong length gets no further, so most are given the right one. */
    size_t prefix = data[0] < 240 ? sizeof size : 0;
    uint8_t *file = malloc(prefix + size + 1);
    require(file);
    memcpy(mempcpy(file, &size, prefix), data + 1, size);
    put_file("model.safetensors", file, prefix + size, prefix ? 1 << 30 : 0);
    free(file);
    try_model(folder, NULL);
    return 0;
}
