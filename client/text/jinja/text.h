/* A template's strings, each byte with its trust. */
#pragma once

#include "client/text/jinja/work.h"

/* Starts out zero. What has been put stays where it is, so texts may point into it. */
struct text_builder {
    char *bytes;
    uint8_t *trust;
    size_t length, room;
};

/* Valid UTF-8, which never changes. No NUL follows it. */
struct text {
    const char *bytes;
    size_t length;
    const uint8_t *trust; /* [length], or NULL if `trusted` holds for all */
    bool trusted;
    struct text_builder *source; /* NULL, or where it was built */
};

/* For "%.*s" in a message. */
#define QUOTED(text) (int)((text)->length < 200 ? (text)->length : 200), (text)->bytes

/* Borrows the bytes. */
const struct text *text_of(struct work *work, struct span bytes, bool trusted);
const struct text *text_slice(struct work *work, const struct text *text, size_t start, size_t end);
const struct text *text_join(struct work *work, const struct text *left, const struct text *right);

static inline bool text_equals(const struct text *text, struct span other) {
    return text->length == other.length && !memcmp(text->bytes, other.bytes, other.length);
}

static inline struct span text_bytes(const struct text *text) {
    return (struct span){text->bytes, text->length};
}

static inline bool text_trust_at(const struct text *text, size_t at) {
    return text->trust ? text->trust[at] : text->trusted;
}

/* The character at byte `*at`, which then moves past it. */
int32_t text_next(const struct text *text, size_t *at);
/* The character that ends at byte `*at`, which then moves to its start. */
int32_t text_previous(const struct text *text, size_t *at);
/* Of the first `bytes` bytes. */
size_t text_characters(struct work *work, const struct text *text, size_t bytes);
/* The byte at which a character starts, or the length. */
size_t text_offset(struct work *work, const struct text *text, size_t character);

/* The first byte at or after `from` where `word` is, or the last that ends by `until`. SIZE_MAX if there is none. */
size_t text_find(struct work *work, const struct text *text, const struct text *word, size_t from);
size_t text_find_last(struct work *work, const struct text *text, const struct text *word, size_t until);

/* As Python's str.isspace. */
bool is_python_space(int32_t character);

struct text_builder *builder_create(struct work *work);
void put_slice(struct work *work, struct text_builder *builder, const struct text *text, size_t start, size_t end);
void put_text(struct work *work, struct text_builder *builder, const struct text *text);
void put_character(struct work *work, struct text_builder *builder, int32_t character, bool trusted);
/* These two put ASCII that is not trusted. */
void put_ascii(struct work *work, struct text_builder *builder, const char *ascii);
void put_format(struct work *work, struct text_builder *builder, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
const struct text *builder_text(struct work *work, struct text_builder *builder);
