/* A tokenizer with a token for each byte. */
#include "tests/fuzz/bytes.h"

#include "tests/fuzz/trials.h"

struct kmoe_tokenizer *byte_tokenizer(const char *chat_template) {
    uint8_t pieces[BYTES], kinds[BYTES] = {0}, packed[4096];
    uint32_t lengths[BYTES];
    for (int i = 0; i < BYTES; i++) pieces[i] = (uint8_t)i, lengths[i] = 1;
    Kmoe__ChatTemplate template = KMOE__CHAT_TEMPLATE__INIT, *templates = &template;
    template.name = "default";
    template.source = (char *)chat_template;
    Kmoe__Tokenizer message = KMOE__TOKENIZER__INIT;
    message.pieces = (ProtobufCBinaryData){BYTES, pieces};
    message.kinds = (ProtobufCBinaryData){BYTES, kinds};
    message.piece_lengths = lengths;
    message.n_piece_lengths = BYTES;
    message.chat_templates = &templates;
    message.n_chat_templates = 1;
    message.byte_level = true;
    require(kmoe__tokenizer__get_packed_size(&message) <= sizeof packed);
    size_t size = kmoe__tokenizer__pack(&message, packed);
    struct error error;
    struct kmoe_tokenizer *tokenizer = tokenizer_create(kmoe__tokenizer__unpack(NULL, size, packed), &error);
    require(tokenizer);
    return tokenizer;
}
