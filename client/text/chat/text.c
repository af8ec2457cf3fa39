/* Finding words in a text that has yet to end. */
#include "client/text/chat/text.h"

static size_t unfinished_start(struct span text, struct span word) {
    size_t start = text.length < word.length ? 0 : text.length - word.length + 1;
    while (start < text.length && memcmp(text.bytes + start, word.bytes, text.length - start) != 0) start++;
    return start;
}

struct word_match find_word(struct span text, const struct span *words, int count) {
    struct word_match best = {-1, text.length};
    size_t end = text.length;
    for (int i = 0; i < count; i++) {
        const char *found = words[i].length ? memmem(text.bytes, end, words[i].bytes, words[i].length) : NULL;
        size_t start = found ? (size_t)(found - text.bytes) : 0;
        if (!found || (start + words[i].length == end && start >= best.start)) continue;
        best = (struct word_match){i, start};
        end = start + words[i].length;
    }
    for (int i = 0; best.index < 0 && i < count; i++) {
        size_t start = words[i].length ? unfinished_start(text, words[i]) : text.length;
        if (start < best.start) best.start = start;
    }
    return best;
}
