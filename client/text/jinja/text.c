/* A template's strings, each byte with its trust. */
#include "client/text/jinja/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

const struct text *text_of(struct work *work, struct span bytes, bool trusted) {
    return NEW(work, struct text, .bytes = bytes.bytes, .length = bytes.length, .trusted = trusted);
}

const struct text *text_slice(struct work *work, const struct text *text, size_t start, size_t end) {
    if (!start && end == text->length) return text;
    return NEW(work, struct text, text->bytes + start, end - start, text->trust ? text->trust + start : NULL,
               text->trusted, text->source);
}

/* A text that ends where its builder does grows in place, so that adding to a string in a loop takes linear time. */
const struct text *text_join(struct work *work, const struct text *left, const struct text *right) {
    if (!left->length || !right->length) return left->length ? left : right;
    struct text_builder *builder = left->source;
    if (!builder || left->bytes + left->length != builder->bytes + builder->length)
        put_text(work, builder = builder_create(work), left);
    size_t start = builder->length - left->length;
    put_text(work, builder, right);
    return text_slice(work, builder_text(work, builder), start, builder->length);
}

int32_t text_next(const struct text *text, size_t *at) {
    int32_t character = (uint8_t)text->bytes[*at];
    size_t length = character_length((char)character);
    if (length > 1) utf8proc_iterate((const uint8_t *)text->bytes + *at, (utf8proc_ssize_t)length, &character);
    *at += length;
    return character;
}

int32_t text_previous(const struct text *text, size_t *at) {
    while ((text->bytes[--*at] & 0xc0) == 0x80) continue;
    return text_next(text, &(size_t){*at});
}

size_t text_characters(struct work *work, const struct text *text, size_t bytes) {
    size_t count = 0;
    work_scan(work, bytes);
    for (size_t i = 0; i < bytes; i++) count += (text->bytes[i] & 0xc0) != 0x80;
    return count;
}

size_t text_offset(struct work *work, const struct text *text, size_t character) {
    size_t at = 0;
    for (; character && at < text->length; character--) at += character_length(text->bytes[at]);
    work_scan(work, at);
    return at;
}

size_t text_find(struct work *work, const struct text *text, const struct text *word, size_t from) {
    const char *found = memmem(text->bytes + from, text->length - from, word->bytes, word->length);
    work_scan(work, (found ? (size_t)(found - text->bytes) : text->length) - from + word->length);
    return found ? (size_t)(found - text->bytes) : SIZE_MAX;
}

size_t text_find_last(struct work *work, const struct text *text, const struct text *word, size_t until) {
    for (; until >= word->length; until--) {
        const char *start = text->bytes + until - word->length;
        if (until % 16 == 0) work_spend(work, 1);
        if (word->length && *start != *word->bytes) continue;
        work_scan(work, word->length);
        if (!memcmp(start, word->bytes, word->length)) return until - word->length;
    }
    return SIZE_MAX;
}

bool is_python_space(int32_t character) {
    if (character < 0x80) return (character >= '\t' && character <= '\r') || (character >= 0x1c && character <= ' ');
    utf8proc_category_t category = utf8proc_category(character);
    return character == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

struct text_builder *builder_create(struct work *work) {
    return work_allocate(work, 1, sizeof(struct text_builder));
}

static void make_room(struct work *work, struct text_builder *builder, size_t more) {
    size_t need = builder->length + more;
    if (need > work->max_text) work_fail(work, "the template makes a text of more than %zu MiB", work->max_text >> 20);
    size_t room = need + builder->length + 32 < work->max_text ? need + builder->length + 32 : work->max_text;
    char *bytes = work_allocate(work, room, 2);
    if (builder->length) {
        memcpy(bytes, builder->bytes, builder->length);
        memcpy(bytes + room, builder->trust, builder->length);
    }
    *builder = (struct text_builder){bytes, (uint8_t *)bytes + room, builder->length, room};
}

void put_slice(struct work *work, struct text_builder *builder, const struct text *text, size_t start, size_t end) {
    size_t length = end - start;
    work_spend(work, 1 + length / 256);
    if (!length) return;
    if (length > builder->room - builder->length) make_room(work, builder, length);
    memcpy(builder->bytes + builder->length, text->bytes + start, length);
    if (text->trust)
        memcpy(builder->trust + builder->length, text->trust + start, length);
    else
        memset(builder->trust + builder->length, text->trusted, length);
    builder->length += length;
}

void put_text(struct work *work, struct text_builder *builder, const struct text *text) {
    put_slice(work, builder, text, 0, text->length);
}

void put_character(struct work *work, struct text_builder *builder, int32_t character, bool trusted) {
    uint8_t bytes[4];
    size_t length = (size_t)utf8proc_encode_char(character, bytes);
    put_text(work, builder, &(struct text){.bytes = (char *)bytes, .length = length, .trusted = trusted});
}

void put_ascii(struct work *work, struct text_builder *builder, const char *ascii) {
    put_text(work, builder, &(struct text){.bytes = ascii, .length = strlen(ascii)});
}

void put_format(struct work *work, struct text_builder *builder, const char *format, ...) {
    char ascii[512]; /* the largest double with 100 decimals */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(ascii, sizeof ascii, format, arguments);
    va_end(arguments);
    put_ascii(work, builder, ascii);
}

const struct text *builder_text(struct work *work, struct text_builder *builder) {
    if (!builder->length) return text_of(work, span_of(""), false);
    return NEW(work, struct text, builder->bytes, builder->length, builder->trust, false, builder);
}
