/* A checkpoint's tokenizer and chat template, as the protocol's Tokenizer message. */
#include "daemon/checkpoint/vocabulary/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/checkpoint/vocabulary/builder.h"

static bool take_result(struct vocabulary_builder *builder, struct vocabulary *vocabulary) {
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
    struct vocabulary_builder builder;
    builder_init(&builder, error);
    bool gguf = checkpoint->kind == CHECKPOINT_GGUF;
    bool ok = gguf ? vocabulary_from_gguf(&builder, &checkpoint->metadata)
                   : vocabulary_from_folder(&builder, checkpoint->folder);
    if (!ok && gguf) error_prefix(error, "%s", checkpoint->path);
    if (ok && usual_template && !builder.message.n_chat_templates)
        ok = builder_add_template(&builder, TEXT_OF("default"),
                                  (struct metadata_text){usual_template, (int64_t)strlen(usual_template)});
    ok = ok && take_result(&builder, vocabulary);
    if (ok) unused_log(&builder.unused, checkpoint->path, false);
    builder_free(&builder);
    if (!ok) vocabulary_free(vocabulary);
    return ok;
}

void vocabulary_free(struct vocabulary *vocabulary) {
    free(vocabulary->tokenizer);
    free(vocabulary->eos_ids);
    *vocabulary = (struct vocabulary){0};
}
