/* Finds added tokens in a text, by narrowing a sorted list a byte at a time. */
#include "client/text/added.h"

#include <utf8proc.h>

struct added_token {
    uint8_t *content; /* owned */
    size_t length;
    const Kmoe__AddedToken *token;
    bool control;
};

bool added_insert(struct added_set *set, const Kmoe__AddedToken *token, struct span content, bool control,
                  struct error *error) {
    if (!array_reserve(&set->entries, 1, sizeof(struct added_token), error)) return false;
    uint8_t *copy = malloc(content.length);
    if (!copy) return fail_memory(error);
    memcpy(copy, content.bytes, content.length);
    ((struct added_token *)set->entries.items)[set->entries.count++] =
        (struct added_token){copy, content.length, token, control};
    set->starts[*copy] = true;
    return true;
}

void added_make_control(struct added_set *set, const Kmoe__AddedToken *token) {
    struct added_token *entries = set->entries.items;
    for (size_t i = 0; i < set->entries.count; i++)
        entries[i].control = entries[i].control || entries[i].token == token;
}

static int compare_entries(const void *first, const void *second) {
    const struct added_token *a = first, *b = second;
    int order = memcmp(a->content, b->content, a->length < b->length ? a->length : b->length);
    if (order) return order;
    if (a->length != b->length) return a->length < b->length ? -1 : 1;
    return (a->token->id > b->token->id) - (a->token->id < b->token->id);
}

void added_sort(struct added_set *set) {
    if (set->entries.count) qsort(set->entries.items, set->entries.count, sizeof(struct added_token), compare_entries);
}

void added_free(struct added_set *set) {
    struct added_token *entries = set->entries.items;
    for (size_t i = 0; i < set->entries.count; i++) free(entries[i].content);
    free(entries);
}

/* The first of [low, high) whose byte at `depth` is `byte` or more. All of them are longer than `depth`. */
static const struct added_token *lower_bound(const struct added_token *low, const struct added_token *high,
                                             size_t depth, int byte) {
    while (low < high) {
        const struct added_token *middle = low + (high - low) / 2;
        if (middle->content[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const struct added_token *longest_prefix(const struct added_set *set, struct span text, bool with_control,
                                                const uint8_t *trusted) {
    const struct added_token *low = set->entries.items, *high = low + set->entries.count, *longest = NULL;
    for (size_t depth = 0; low < high && depth < text.length && (!trusted || trusted[depth]); depth++) {
        uint8_t byte = (uint8_t)text.bytes[depth];
        low = lower_bound(low, high, depth, byte);
        high = lower_bound(low, high, depth, byte + 1);
        for (; low < high && low->length == depth + 1; low++)
            if (with_control || !low->control) longest = low;
    }
    return longest;
}

/* -1 at the end of the text. */
static int32_t character_at(struct span text, size_t at) {
    int32_t character = -1;
    if (at < text.length)
        utf8proc_iterate((const uint8_t *)text.bytes + at, (utf8proc_ssize_t)(text.length - at), &character);
    return character;
}

/* Where the character before `at` starts. `at` is not 0. */
static size_t step_back(struct span text, size_t at) {
    while (--at && ((uint8_t)text.bytes[at] & 0xc0) == 0x80) continue;
    return at;
}

static bool is_space(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Letters, marks, digits, letter-like numbers, connectors and joiners. */
static bool is_word(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
           character == 0x200c || character == 0x200d;
}

struct added_match added_find(const struct added_set *set, struct span text, size_t from, bool with_control,
                              const uint8_t *trusted) {
    for (size_t start = from; start < text.length; start++) {
        if (!set->starts[(uint8_t)text.bytes[start]]) continue;
        const struct added_token *entry =
            longest_prefix(set, span_slice(text, start, text.length), with_control, trusted ? trusted + start : NULL);
        if (!entry) continue;
        const Kmoe__AddedToken *token = entry->token;
        size_t end = start + entry->length;
        if (token->single_word &&
            (is_word(character_at(text, end)) || (start && is_word(character_at(text, step_back(text, start)))))) {
            start = end - 1;
            continue;
        }
        while (token->strip_left && start > from && is_space(character_at(text, step_back(text, start))))
            start = step_back(text, start);
        while (token->strip_right && is_space(character_at(text, end))) end += character_length(text.bytes[end]);
        return (struct added_match){(int32_t)token->id, start, end};
    }
    return (struct added_match){-1, text.length, text.length};
}
