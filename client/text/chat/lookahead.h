/* Looking ahead in a text that is still arriving. A decision is written as if the text were whole, and is put off if
 * it was `starved`. So it cannot depend on how the text was cut into pieces. */
#pragma once

#include "client/text/chat/text.h"

enum { MAX_LOOKAHEAD = 1024, AHEAD_NOTHING = -1 };

struct lookahead {
    struct span text; /* what has not been passed */
    bool last;        /* no text will follow */
    bool clipped;     /* more follows, but is too far off to count */
    bool starved;     /* an answer depended on text that has yet to come */
};

static inline struct lookahead ahead_of(struct span text, bool last) {
    bool clipped = text.length > MAX_LOOKAHEAD;
    return (struct lookahead){span_slice(text, 0, clipped ? MAX_LOOKAHEAD : text.length), last || clipped, clipped,
                              false};
}

/* The next byte, or AHEAD_NOTHING. */
static inline int ahead_byte(struct lookahead *ahead) {
    if (ahead->text.length) return (uint8_t)*ahead->text.bytes;
    ahead->starved = ahead->starved || !ahead->last;
    return AHEAD_NOTHING;
}

static inline bool ahead_is_end(struct lookahead *ahead) {
    return ahead_byte(ahead) == AHEAD_NOTHING && !ahead->clipped;
}

static inline void ahead_pass(struct lookahead *ahead, size_t length) {
    ahead->text = span_slice(ahead->text, length, ahead->text.length);
}

/* Whether the next byte is one of these. */
static inline bool ahead_is_any(struct lookahead *ahead, const char *bytes) {
    int byte = ahead_byte(ahead);
    return byte > 0 && strchr(bytes, byte);
}

static inline void ahead_skip_any(struct lookahead *ahead, const char *bytes) {
    while (ahead_is_any(ahead, bytes)) ahead_pass(ahead, 1);
}

static inline void ahead_skip_blanks(struct lookahead *ahead) {
    ahead_skip_any(ahead, " \n\r\t");
}

/* Passes the word if it comes next. "" never does. */
static inline bool ahead_skip(struct lookahead *ahead, const char *word) {
    size_t length = 0;
    while (word[length] && length < ahead->text.length && word[length] == ahead->text.bytes[length]) length++;
    if (word[length] && length == ahead->text.length) ahead->starved = ahead->starved || !ahead->last;
    if (word[length] || !length) return false;
    ahead_pass(ahead, length);
    return true;
}
