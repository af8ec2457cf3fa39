/* Inside libkmoe: a tokenizer made from the protocol's message. */
#pragma once

#include "client/lib/kmoe.h"
#include "client/text/added.h"
#include "client/text/bpe.h"
#include "client/text/steps.h"

struct kmoe_tokenizer {
    Kmoe__Tokenizer *message;
    struct pieces pieces;
    struct added_set raw_tokens, normalized_tokens;
    struct steps normalizers, pre_tokenizers;

    /* What kmoe_tokenize lends to its caller. */
    struct array ids;
    struct error error;
};

/* Takes over `message`, which protobuf-c unpacked, even on failure. NULL sets the error. */
struct kmoe_tokenizer *tokenizer_create(Kmoe__Tokenizer *message, struct error *error);

/* A flag for kmoe_tokenize: the text follows a control token, and is not the start of the whole. */
enum { TEXT_LATER_PART = 1 << 16 };

/* kmoe_tokenize, but it appends to `ids`, and any number of threads may call it at once. */
enum kmoe_result tokenizer_encode(const struct kmoe_tokenizer *tokenizer, struct span text, unsigned flags,
                                  struct array *ids, struct error *error);

/* From now on, this added token is found only with KMOE_TEXT_CONTROL. It decodes as before. */
void tokenizer_make_control(struct kmoe_tokenizer *tokenizer, const Kmoe__AddedToken *token);

/* How many of the first bytes are whole characters. */
size_t utf8_valid_length(struct span text);

/* decoder.c. Writes the bytes that a token stands for, at most pieces.longest, and returns their number. A control
 * token's are its name. */
size_t decoder_piece(const struct kmoe_tokenizer *tokenizer, int32_t id, char *bytes);
bool decoder_is_inside_character(const struct kmoe_decoder *decoder);
