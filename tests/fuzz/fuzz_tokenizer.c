/* Each of a folder's tokenizer files, and the message that a client gets; then a text through the result. */
#include "tests/fuzz/trials.h"

#define JSON "tests/fixtures/models/llama"
#define TIKTOKEN "tests/fixtures/tiktoken"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const struct {
        const char *name, *other_folder, *other;
    } files[] = {{"tokenizer.json", JSON, "tokenizer_config.json"},
                 {"tokenizer_config.json", JSON, "tokenizer.json"},
                 {"tiktoken.model", TIKTOKEN, "tokenizer_config.json"},
                 {"tokenizer_config.json", TIKTOKEN, "tiktoken.model"}};
    if (!size--) return 0;
    size_t choice = *data++ % (COUNT_OF(files) + 1);
    if (choice == COUNT_OF(files)) {
        try_tokenizer(data, size);
        return 0;
    }
    struct checkpoint checkpoint = {.kind = CHECKPOINT_HUGGING_FACE, .folder = (char *)clear_folder()};
    link_file(files[choice].other_folder, files[choice].other);
    put_file(files[choice].name, data, size, 0);
    struct vocabulary vocabulary;
    struct error error = {""};
    if (vocabulary_load(&checkpoint, NULL, &vocabulary, &error))
        try_tokenizer(vocabulary.tokenizer, vocabulary.tokenizer_size);
    require(vocabulary.tokenizer || error.message[0]);
    vocabulary_free(&vocabulary);
    return 0;
}
