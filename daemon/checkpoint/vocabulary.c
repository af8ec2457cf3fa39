/* A checkpoint's tokenizer and chat template, as the protocol's Tokenizer message. */
#include "daemon/checkpoint/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/checkpoint/vocabulary_builder.h"

const struct advice_key advice_keys[ADVICE_KEYS] = {
    {"top_k", "general.sampling.top_k", offsetof(struct advice, top_k), 1e9},
    {"top_p", "general.sampling.top_p", offsetof(struct advice, top_p), 1},
    {"min_p", "general.sampling.min_p", offsetof(struct advice, min_p), 1},
    {"temperature", "general.sampling.temp", offsetof(struct advice, temperature), 1e6},
    {"repetition_penalty", "general.sampling.penalty_repeat", offsetof(struct advice, repetition_penalty), 1e6},
};

void advice_set(struct advice *advice, const struct advice_key *key, double value) {
    if (!advice->given) *advice = (struct advice){.given = true, .temperature = 1};
    if (value >= 0 && value <= key->most) *(float *)((char *)advice + key->offset) = (float)value;
}

static bool take_result(struct builder *builder, struct vocabulary *vocabulary) {
    vocabulary->advice = builder->advice;
    vocabulary->eos_ids = malloc(sizeof builder->eos_ids);
    if (!vocabulary->eos_ids) return fail_memory(builder->error);
    memcpy(vocabulary->eos_ids, builder->eos_ids, sizeof builder->eos_ids);
    vocabulary->eos_count = builder->eos_count;
    if (!builder->token_count) return true;

    vocabulary->tokenizer = builder_pack(builder, &vocabulary->tokenizer_size);
    if (!vocabulary->tokenizer) return false;
    XXH128_canonical_t hash;
    XXH128_canonicalFromHash(&hash, XXH3_128bits(vocabulary->tokenizer, vocabulary->tokenizer_size));
    memcpy(vocabulary->hash, hash.digest, sizeof vocabulary->hash);
    return true;
}

bool vocabulary_load(const struct checkpoint *checkpoint, const char *usual_template, struct vocabulary *vocabulary,
                     struct error *error) {
    *vocabulary = (struct vocabulary){0};
    struct builder builder;
    builder_init(&builder, error);
    bool gguf = checkpoint->kind == CHECKPOINT_GGUF;
    bool ok = gguf ? vocabulary_from_gguf(&builder, &checkpoint->metadata)
                   : vocabulary_from_folder(&builder, checkpoint->folder);
    if (!ok && gguf) error_prefix(error, "%s", checkpoint->path);
    if (ok && usual_template && !builder.message.n_chat_templates)
        ok = builder_add_template(&builder, TEXT_OF("default"),
                                  (struct metadata_text){usual_template, (int64_t)strlen(usual_template)});
    ok = ok && take_result(&builder, vocabulary);
    builder_free(&builder);
    if (!ok) vocabulary_free(vocabulary);
    return ok;
}

void vocabulary_free(struct vocabulary *vocabulary) {
    free(vocabulary->tokenizer);
    free(vocabulary->eos_ids);
    *vocabulary = (struct vocabulary){0};
}
