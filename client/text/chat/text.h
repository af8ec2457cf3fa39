/* Growing texts, and finding words in one that has yet to end. */
#pragma once

#include "client/text/span.h"

/* A NUL follows the bytes. */
static inline bool text_append(struct array *text, struct span more, struct error *error) {
    if (!array_reserve(text, more.length + 1, 1, error) || !array_append(text, more.bytes, more.length, 1, error))
        return false;
    ((char *)text->items)[text->count] = '\0';
    return true;
}

static inline struct span text_span(const struct array *text) {
    return text->count && text->items ? (struct span){text->items, text->count} : span_of("");
}

static inline void text_drop(struct array *text, size_t count) {
    if (count) memmove(text->items, (char *)text->items + count, text->count - count + 1);
    text->count -= count;
}

static inline bool is_blank(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

static inline struct span span_trim_end(struct span text) {
    while (text.length && is_blank(text.bytes[text.length - 1])) text.length--;
    return text;
}

static inline struct span span_trim_start(struct span text) {
    while (text.length && is_blank(*text.bytes)) text.bytes++, text.length--;
    return text;
}

static inline bool span_is(struct span text, const char *string) {
    return text.length == strlen(string) && !memcmp(text.bytes, string, text.length);
}

struct word_match {
    int index;    /* -1 if no word is there whole */
    size_t start; /* of the word, or else of an end of the text that may become one, or else the text's length */
};

/* The word that ends first, and there the longest, so that it does not matter how the text was cut. Empty words are
 * passed over. */
struct word_match find_word(struct span text, const struct span *words, int count);
