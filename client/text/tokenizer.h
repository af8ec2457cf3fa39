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

    /* The state of kmoe_tokenize. */
    struct bpe bpe;
    struct steps_work work;
    bool with_control;
    struct array ids;
    struct error error;
};

/* Takes over `message`, which protobuf-c unpacked, even on failure. NULL sets the error. */
struct kmoe_tokenizer *tokenizer_create(Kmoe__Tokenizer *message, struct error *error);
