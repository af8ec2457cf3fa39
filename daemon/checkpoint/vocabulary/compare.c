/* Whether two checkpoints number their tokens alike. */
#include "daemon/checkpoint/vocabulary/builder.h"

/* GGUF's list as it is, or a folder's tokenizer. */
struct token_list {
    const struct metadata_value *gguf;
    struct vocabulary_builder builder;
    int64_t count;
};

static bool read_tokens(struct token_list *list, const struct checkpoint *checkpoint) {
    list->gguf = metadata_find(&checkpoint->metadata, "tokenizer.ggml.tokens");
    if (list->gguf) list->count = list->gguf->count;
    if (checkpoint->folder && vocabulary_from_folder(&list->builder, checkpoint->folder))
        list->count = list->builder.token_count;
    return list->count > 0;
}

/* Empty for padding, which GGUF's converters name. */
static struct metadata_text spelling_of(const struct token_list *list, int64_t id) {
    struct metadata_text text = {"", 0};
    if (id < list->builder.token_count) text = list->builder.tokens[id].spelling;
    metadata_string(list->gguf, id, &text);
    if (text.length > 4 && !memcmp(text.bytes, "[PAD", 4)) text.length = 0;
    return text;
}

/* Fine-tunes rename some reserved tokens, and add a few. */
static enum token_agreement compare_tokens(const struct token_list *a, const struct token_list *b) {
    int64_t used = 0, same = 0;
    for (int64_t id = 0; id < a->count || id < b->count; id++) {
        struct metadata_text x = spelling_of(a, id), y = spelling_of(b, id);
        used += x.length || y.length;
        same += x.length && x.length == y.length && !memcmp(x.bytes, y.bytes, x.length);
    }
    return 10 * same >= 9 * used ? TOKENS_AGREE : TOKENS_DIFFER;
}

enum token_agreement vocabulary_compare(const struct checkpoint *model, const struct checkpoint *other) {
    struct error ignored;
    struct token_list a = {0}, b = {0};
    builder_init(&a.builder, &ignored);
    builder_init(&b.builder, &ignored);
    enum token_agreement agreement =
        read_tokens(&b, other) && read_tokens(&a, model) ? compare_tokens(&a, &b) : TOKENS_UNKNOWN;
    builder_free(&a.builder);
    builder_free(&b.builder);
    return agreement;
}
