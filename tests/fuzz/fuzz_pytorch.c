/* A drafter's pytorch_model.bin: its archive, and the pickle in that. Each tensor must lie within the file. */
#include "daemon/checkpoint/draft/draft.h"
#include "tests/fuzz/trials.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *folder = clear_folder();
    put_file("pytorch_model.bin", data, size, 0);
    struct error error = {""};
    struct checkpoint *draft = draft_open(folder, &error);
    require(draft || *error.message);
    for (int64_t i = 0; draft && i < draft->tensor_count; i++) {
        const struct tensor *tensor = &draft->tensors[i];
        require(tensor->offset >= 0 && tensor->bytes >= 0 && tensor->offset + tensor->bytes <= (int64_t)size);
    }
    checkpoint_close(draft);
    return 0;
}
