/* Sets of characters as rules over their bytes. */
#include <stdio.h>
#include <utf8proc.h>

#include "client/text/grammar/rules.h"

enum { FIRST_SURROGATE = 0xd800, LAST_SURROGATE = 0xdfff, LONGEST_BARE_NAME = 64, LONGEST_NAME = 1024 };

struct spelling {
    struct grammar *grammar;
    const char *stop;
    uint8_t single[32]; /* the characters of one byte */
    struct array choices;
};

/* Splits the range until each byte of its UTF-8 has a range of its own. */
static void add_wide(struct spelling *spelling, int32_t low, int32_t high) {
    if (low > high) return;
    if (low >= FIRST_SURROGATE && high <= LAST_SURROGATE) return;
    int32_t split = -1;
    static const int32_t edges[] = {0x7ff, FIRST_SURROGATE - 1, LAST_SURROGATE, 0xffff};
    for (size_t i = 0; i < sizeof edges / sizeof *edges; i++)
        if (low <= edges[i] && edges[i] < high) split = edges[i];
    for (int32_t tail = 0x3f; split < 0 && (low & ~tail) != (high & ~tail); tail = tail << 6 | 0x3f)
        split = low & tail ? low | tail : (high & tail) != tail ? (high & ~tail) - 1 : -1;
    if (split >= 0) {
        add_wide(spelling, low, split);
        add_wide(spelling, split + 1, high);
        return;
    }
    uint8_t lows[4], highs[4];
    grammar_rule bytes[4];
    size_t length = (size_t)utf8proc_encode_char(low, lows);
    utf8proc_encode_char(high, highs);
    for (size_t i = 0; i < length; i++) bytes[i] = grammar_byte_range(spelling->grammar, lows[i], highs[i]);
    grammar_collect(spelling->grammar, &spelling->choices, grammar_sequence(spelling->grammar, bytes, length));
}

static void add_narrow(struct spelling *spelling, int byte) {
    static const char escaped[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *known = byte ? strchr(escaped, byte) : NULL;
    if (spelling->stop ? byte == *spelling->stop : !known && byte < ' ') {
        char escape[8];
        snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)byte);
        if (!spelling->stop)
            grammar_collect(spelling->grammar, &spelling->choices, grammar_literal(spelling->grammar, escape));
    } else if (known && !spelling->stop) {
        const char escape[] = {'\\', letters[known - escaped], '\0'};
        grammar_collect(spelling->grammar, &spelling->choices, grammar_literal(spelling->grammar, escape));
    } else {
        spelling->single[byte / 8] |= 1 << byte % 8;
    }
}

static void add_range(struct spelling *spelling, int32_t low, int32_t high) {
    for (; low <= high && low < 0x80; low++) add_narrow(spelling, low);
    add_wide(spelling, low, high);
}

static int compare_ranges(const void *left, const void *right) {
    return ((const struct character_range *)left)->low - ((const struct character_range *)right)->low;
}

grammar_rule grammar_characters(struct grammar *grammar, struct character_range *ranges, size_t count, bool negated,
                                const char *stop) {
    struct spelling spelling = {.grammar = grammar, .stop = stop};
    if (count) qsort(ranges, count, sizeof *ranges, compare_ranges);
    int32_t next = 0;
    for (const struct character_range *range = ranges; count--; range++) {
        if (negated)
            add_range(&spelling, next, range->low - 1);
        else
            add_range(&spelling, range->low > next ? range->low : next, range->high);
        if (range->high >= next) next = range->high + 1;
    }
    if (negated) add_range(&spelling, next, LAST_CHARACTER);
    grammar_collect(grammar, &spelling.choices, grammar_byte_set(grammar, spelling.single));
    return grammar_collected(grammar, &spelling.choices, RULE_CHOICE);
}

/* What a bare name does not hold. */
static const struct character_range not_in_words[] = {
    {0, '-' - 1}, {'-' + 1, '0' - 1}, {'9' + 1, 'A' - 1}, {'Z' + 1, '_' - 1}, {'`', '`'}, {'z' + 1, LAST_CHARACTER}};
enum { NOT_IN_WORDS = sizeof not_in_words / sizeof *not_in_words };

struct naming {
    struct grammar *grammar;
    const char *stop;
    grammar_rule rest; /* of a name that has left the known ones */
};

/* The names are sorted, and their first `depth` bytes are the same. */
static grammar_rule other_ending(const struct naming *naming, const char *const *names, size_t count, size_t depth) {
    struct grammar *grammar = naming->grammar;
    if (depth > LONGEST_NAME) return NEVER;
    struct array choices = {0}, taken = {0};
    if (naming->stop) grammar_append(grammar, &taken, not_in_words, NOT_IN_WORDS, sizeof *not_in_words);
    size_t first = 0;
    while (first < count && !names[first][depth]) first++;
    if (!first && (depth || !naming->stop)) grammar_collect(grammar, &choices, NOTHING);
    for (size_t end = first; first < count && !grammar->failed; first = end) {
        int32_t character;
        const char *at = names[first] + depth;
        ssize_t length = utf8proc_iterate((const uint8_t *)at, -1, &character);
        if (length < 1) break;
        while (end < count && !strncmp(names[end] + depth, at, (size_t)length)) end++;
        struct character_range range = {character, character};
        grammar_append(grammar, &taken, &range, 1, sizeof range);
        grammar_rule one = grammar_characters(grammar, &range, 1, false, naming->stop);
        grammar_collect(
            grammar, &choices,
            SEQUENCE(grammar, one, other_ending(naming, names + first, end - first, depth + (size_t)length)));
    }
    grammar_rule other = grammar_characters(grammar, taken.items, taken.count, true, naming->stop);
    grammar_collect(grammar, &choices, SEQUENCE(grammar, other, naming->rest));
    array_free(&taken);
    return grammar_collected(grammar, &choices, RULE_CHOICE);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

grammar_rule grammar_other_name(struct grammar *grammar, const char **names, size_t count, bool bare) {
    struct naming naming = {grammar, bare ? "<" : NULL, grammar_string(grammar, 0, -1)};
    if (!count && !bare) return naming.rest;
    if (bare) {
        struct character_range ranges[NOT_IN_WORDS];
        memcpy(ranges, not_in_words, sizeof ranges);
        grammar_rule letter = grammar_characters(grammar, ranges, NOT_IN_WORDS, true, naming.stop);
        naming.rest = grammar_repeat(grammar, letter, 0, LONGEST_BARE_NAME);
    }
    if (count) qsort(names, count, sizeof *names, compare_names);
    return other_ending(&naming, names, count, 0);
}
