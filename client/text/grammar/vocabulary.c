/* A tokenizer's pieces, indexed for masks. */
#include "client/text/grammar/vocabulary.h"

#include "client/text/tokenizer.h"

struct vocabulary_entry {
    struct span text;
    int32_t id;
    bool plain;
};

bool is_control_token(const struct kmoe_tokenizer *tokenizer, int32_t id) {
    return tokenizer->message->kinds.data[id] == TOKEN_KIND(CONTROL);
}

/* SIZE_MAX if the text is not plain. */
static size_t plain_length(struct span text) {
    size_t characters = 0;
    if (utf8_valid_length(text) < text.length) return SIZE_MAX;
    for (size_t at = 0; at < text.length; at += character_length(text.bytes[at]), characters++)
        if ((uint8_t)text.bytes[at] < ' ' || text.bytes[at] == '"' || text.bytes[at] == '\\') return SIZE_MAX;
    return characters;
}

static int compare_entries(const void *left, const void *right) {
    struct span a = ((const struct vocabulary_entry *)left)->text, b = ((const struct vocabulary_entry *)right)->text;
    int order = memcmp(a.bytes, b.bytes, a.length < b.length ? a.length : b.length);
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

/* `path` has room for the longest text. A second token with the same bytes gets a last node of its own. */
static bool build_trie(struct array *trie, const struct vocabulary_entry *entries, size_t count, bool plain,
                       uint32_t *path, struct error *error) {
    struct span last = span_of("");
    for (size_t i = 0; i <= count; i++) {
        if (i < count && entries[i].plain != plain) continue;
        struct span text = i < count ? entries[i].text : span_of("");
        if (!array_reserve(trie, text.length, sizeof(struct trie_node), error)) return false;
        struct trie_node *nodes = trie->items;
        size_t shared = 0;
        while (shared + 1 < text.length && shared < last.length && text.bytes[shared] == last.bytes[shared]) shared++;
        for (size_t depth = shared; depth < last.length; depth++) nodes[path[depth]].after = (uint32_t)trie->count;
        for (size_t depth = shared; depth < text.length; depth++) {
            path[depth] = (uint32_t)trie->count++;
            nodes[path[depth]] = (struct trie_node){.id = depth + 1 == text.length ? entries[i].id : -1,
                                                    .depth = (uint16_t)depth,
                                                    .byte = (uint8_t)text.bytes[depth]};
        }
        last = text;
    }
    return true;
}

static size_t gather_entries(struct grammar_vocabulary *vocabulary, struct vocabulary_entry *entries, char *bytes) {
    const struct kmoe_tokenizer *tokenizer = vocabulary->tokenizer;
    size_t count = 0;
    for (int32_t id = 0; (size_t)id < tokenizer->pieces.count; id++) {
        struct span text = {bytes, is_control_token(tokenizer, id) ? 0 : decoder_piece(tokenizer, id, bytes)};
        if (!text.length || text.length > UINT16_MAX) continue;
        bytes += text.length;
        size_t length = plain_length(text);
        entries[count++] = (struct vocabulary_entry){text, id, length <= MAX_PLAIN_LENGTH};
        for (; length <= MAX_PLAIN_LENGTH; length++)
            vocabulary->plain_masks[length * vocabulary->mask_size + (size_t)id / 8] |= 1 << id % 8;
    }
    qsort(entries, count, sizeof *entries, compare_entries);
    return count;
}

struct grammar_vocabulary *grammar_vocabulary_create(const struct kmoe_tokenizer *tokenizer, struct error *error) {
    const struct pieces *pieces = &tokenizer->pieces;
    size_t mask_size = pieces->count / 8 + 1;
    struct grammar_vocabulary *vocabulary = calloc(1, sizeof *vocabulary);
    struct vocabulary_entry *entries = calloc(pieces->count + 1, sizeof *entries);
    char *bytes = malloc(pieces->offsets[pieces->count] + pieces->longest + 1);
    uint32_t *path = calloc(pieces->longest + 1, sizeof *path);
    if (vocabulary)
        *vocabulary = (struct grammar_vocabulary){
            .tokenizer = tokenizer, .mask_size = mask_size, .plain_masks = calloc(MAX_PLAIN_LENGTH + 1, mask_size)};
    bool ok = (vocabulary && vocabulary->plain_masks && entries && bytes && path) || fail_memory(error);
    if (ok) {
        size_t count = gather_entries(vocabulary, entries, bytes);
        ok = build_trie(&vocabulary->plain, entries, count, true, path, error) &&
             build_trie(&vocabulary->others, entries, count, false, path, error);
    }
    free(entries);
    free(bytes);
    free(path);
    if (ok) return vocabulary;
    grammar_vocabulary_free(vocabulary);
    return NULL;
}

void grammar_vocabulary_free(struct grammar_vocabulary *vocabulary) {
    if (!vocabulary) return;
    array_free(&vocabulary->plain);
    array_free(&vocabulary->others);
    free(vocabulary->plain_masks);
    free(vocabulary);
}
