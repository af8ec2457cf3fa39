/* Token ids to text, a token at a time, never splitting a character. */
#include "client/text/tokenizer.h"

#define REPLACEMENT "\xef\xbf\xbd"
enum { MAX_CHARACTER_LENGTH = 4, REPLACEMENT_BYTES = 3 };

struct kmoe_decoder {
    const struct kmoe_tokenizer *tokenizer;
    char *piece; /* room for the longest, after `text` */
    unsigned flags;
    bool started;
    uint8_t held[MAX_CHARACTER_LENGTH]; /* the start of a character */
    size_t held_count;
    size_t length;
    char text[]; /* room for a replacement for each byte of the longest piece and for what was held, and a NUL */
};

struct kmoe_decoder *kmoe_decoder_open(const struct kmoe_tokenizer *tokenizer, unsigned flags) {
    size_t text_size = REPLACEMENT_BYTES * (tokenizer->pieces.longest + 1) + 1;
    struct kmoe_decoder *decoder = calloc(1, sizeof *decoder + text_size + tokenizer->pieces.longest);
    if (!decoder) return NULL;
    decoder->tokenizer = tokenizer;
    decoder->piece = decoder->text + text_size;
    decoder->flags = flags;
    return decoder;
}

void kmoe_decoder_close(struct kmoe_decoder *decoder) {
    free(decoder);
}

bool decoder_is_inside_character(const struct kmoe_decoder *decoder) {
    return decoder->held_count;
}

/* Puts these bytes in the place of those held. */
static void release(struct kmoe_decoder *decoder, const void *bytes, size_t count) {
    memcpy(decoder->text + decoder->length, bytes, count);
    decoder->length += count;
    decoder->held_count = 0;
}

/* The narrower ranges after four of the leads rule out overlong forms, surrogates and what is past U+10FFFF. */
static bool continues(const struct kmoe_decoder *decoder, uint8_t byte) {
    uint8_t lead = decoder->held_count == 1 ? decoder->held[0] : 0;
    return byte >= (lead == 0xe0   ? 0xa0
                    : lead == 0xf0 ? 0x90
                                   : 0x80) &&
           byte <= (lead == 0xed   ? 0x9f
                    : lead == 0xf4 ? 0x8f
                                   : 0xbf);
}

static void put_byte(struct kmoe_decoder *decoder, uint8_t byte) {
    bool first = !decoder->started;
    decoder->started = true;
    if (first && byte == ' ' && decoder->flags & KMOE_TEXT_PREFIX && decoder->tokenizer->message->strip_leading_space)
        return;
    if (decoder->held_count && !continues(decoder, byte)) release(decoder, REPLACEMENT, REPLACEMENT_BYTES);
    decoder->held[decoder->held_count++] = byte;
    uint8_t lead = decoder->held[0];
    if (lead >= 0x80 && (lead < 0xc2 || lead > 0xf4))
        release(decoder, REPLACEMENT, REPLACEMENT_BYTES);
    else if (decoder->held_count == character_length((char)lead))
        release(decoder, decoder->held, decoder->held_count);
}

static const char *take_text(struct kmoe_decoder *decoder, size_t *length) {
    decoder->text[decoder->length] = '\0';
    if (length) *length = decoder->length;
    decoder->length = 0;
    return decoder->text;
}

size_t decoder_piece(const struct kmoe_tokenizer *tokenizer, int32_t id, char *bytes) {
    if (id < 0 || (size_t)id >= tokenizer->pieces.count) return 0;
    bool control = tokenizer->message->kinds.data[id] == TOKEN_KIND(CONTROL);
    struct span piece = pieces_text(&tokenizer->pieces, id),
                marker = span_of(control ? "" : tokenizer->message->space_marker);
    size_t length = 0;
    for (size_t at = 0; at < piece.length;) {
        bool space = marker.length && piece.length - at >= marker.length &&
                     !memcmp(piece.bytes + at, marker.bytes, marker.length);
        bytes[length++] = space ? ' ' : piece.bytes[at];
        at += space ? marker.length : 1;
    }
    return length;
}

const char *kmoe_decode(struct kmoe_decoder *decoder, int32_t id, size_t *length) {
    size_t count = decoder_piece(decoder->tokenizer, id, decoder->piece);
    bool control = count && decoder->tokenizer->message->kinds.data[id] == TOKEN_KIND(CONTROL);
    if (control && !(decoder->flags & KMOE_TEXT_CONTROL)) count = 0;
    for (size_t i = 0; i < count; i++) put_byte(decoder, (uint8_t)decoder->piece[i]);
    return take_text(decoder, length);
}

const char *kmoe_decode_end(struct kmoe_decoder *decoder, size_t *length) {
    if (decoder->held_count) release(decoder, REPLACEMENT, REPLACEMENT_BYTES);
    decoder->started = false;
    return take_text(decoder, length);
}
