/* A GGUF file's header, through its settings, tensors and tokenizer. The first byte says how much follows it. */
#include "tests/fuzz/trials.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    clear_folder();
    try_model(put_file("model.gguf", data + 1, size - 1, data[0] ? (int64_t)1 << data[0] % 40 : 0), NULL);
    return 0;
}
