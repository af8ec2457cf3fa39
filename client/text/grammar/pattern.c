/* Regular expressions, as JSON Schema takes them from ECMAScript, as rules. */
#include <ctype.h>
#include <utf8proc.h>

#include "client/text/grammar/rules.h"

enum { MAX_DEPTH = 50, END = -1, A_CLASS = -2 };

struct regex_reader {
    struct grammar *grammar;
    const char *at, *end, *stop;
    int min, max; /* characters in the whole string */
    const char *fault;
};

/* A rule with its fewest and most characters. MAX_COUNT stands for more, too. */
struct regex_piece {
    grammar_rule rule;
    int64_t shortest, longest;
};

/* A piece and its quantifier. */
struct term {
    struct regex_piece piece;
    int64_t min, max;
};

static int64_t capped(int64_t count) {
    return count < MAX_COUNT ? count : MAX_COUNT;
}

static void refuse(struct regex_reader *reader, const char *fault) {
    if (!reader->fault) reader->fault = fault;
    reader->at = reader->end;
}

static bool skip(struct regex_reader *reader, const char *text) {
    size_t length = strlen(text);
    if ((size_t)(reader->end - reader->at) < length || memcmp(reader->at, text, length) != 0) return false;
    reader->at += length;
    return true;
}

static int peek(const struct regex_reader *reader) {
    return reader->at < reader->end && !reader->grammar->failed ? (uint8_t)*reader->at : END;
}

static int32_t read_character(struct regex_reader *reader) {
    int32_t character = 0;
    ssize_t length = utf8proc_iterate((const uint8_t *)reader->at, reader->end - reader->at, &character);
    if (length < 1) {
        refuse(reader, "it ends too soon");
        return 0;
    }
    reader->at += length;
    return character;
}

static int32_t read_hex(struct regex_reader *reader, int digits) {
    int32_t value = 0;
    for (int digit; digits-- && !reader->fault; reader->at += !reader->fault) {
        if (!isxdigit(digit = peek(reader))) refuse(reader, "an escape lacks hexadecimal digits");
        value = 16 * value + (isdigit(digit) ? digit - '0' : (digit | 32) - 'a' + 10);
    }
    return reader->fault ? 0 : value;
}

static void add_range(struct regex_reader *reader, struct array *ranges, int32_t low, int32_t high) {
    if (low <= high)
        grammar_append(reader->grammar, ranges, &(struct character_range){low, high}, 1,
                       sizeof(struct character_range));
}

/* \d, \w or \s, or with a capital, all other characters. */
static void add_class(struct regex_reader *reader, struct array *ranges, int letter) {
    static const struct character_range digits[] = {{'0', '9'}, {0}},
                                        word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0}},
                                        spaces[] = {{'\t', '\r'},
                                                    {' ', ' '},
                                                    {0xa0, 0xa0},
                                                    {0x1680, 0x1680},
                                                    {0x2000, 0x200a},
                                                    {0x2028, 0x2029},
                                                    {0x202f, 0x202f},
                                                    {0x205f, 0x205f},
                                                    {0x3000, 0x3000},
                                                    {0xfeff, 0xfeff},
                                                    {0}};
    const struct character_range *range = (letter | 32) == 'd' ? digits : (letter | 32) == 'w' ? word : spaces;
    int32_t next = 0;
    for (; range->high; next = range++->high + 1)
        add_range(reader, ranges, letter & 32 ? range->low : next, letter & 32 ? range->high : range->low - 1);
    if (!(letter & 32)) add_range(reader, ranges, next, LAST_CHARACTER);
}

/* One character, or A_CLASS, which it adds to the ranges. */
static int32_t read_member(struct regex_reader *reader, struct array *ranges) {
    static const char letters[] = "fnrtv0", meanings[] = "\f\n\r\t\v";
    if (!skip(reader, "\\")) return read_character(reader);
    int32_t letter = read_character(reader);
    if (letter >= 0x80 || !isalnum(letter)) return letter;
    if (letter == 'x') return read_hex(reader, 2);
    if (letter == 'u') {
        int32_t high = read_hex(reader, 4);
        if (high >> 10 != 0xd800 >> 10 || !skip(reader, "\\u")) return high;
        return 0x10000 + ((high & 0x3ff) << 10 | (read_hex(reader, 4) & 0x3ff));
    }
    const char *known = strchr(letters, letter);
    if (known) return meanings[known - letters];
    if (strchr("dDwWsS", letter))
        add_class(reader, ranges, letter);
    else
        refuse(reader, "back-references, \\b, \\p and such escapes are not supported");
    return A_CLASS;
}

static void read_set(struct regex_reader *reader, struct array *ranges) {
    while (!skip(reader, "]") && !reader->fault) {
        int32_t low = read_member(reader, ranges), high = low;
        if (low == A_CLASS) continue;
        if (reader->end - reader->at > 1 && reader->at[1] != ']' && skip(reader, "-"))
            high = read_member(reader, ranges);
        if (high == A_CLASS) add_range(reader, ranges, '-', '-');
        if (high == A_CLASS) high = low;
        if (high < low) refuse(reader, "a range of characters is out of order");
        add_range(reader, ranges, low, high);
    }
}

static struct regex_piece read_characters(struct regex_reader *reader) {
    struct array ranges = {0};
    bool negated = true;
    if (skip(reader, ".")) {
        add_range(reader, &ranges, '\n', '\n');
        add_range(reader, &ranges, '\r', '\r');
        add_range(reader, &ranges, 0x2028, 0x2029);
    } else if (skip(reader, "[")) {
        negated = skip(reader, "^");
        read_set(reader, &ranges);
    } else {
        negated = false;
        int32_t character = read_member(reader, &ranges);
        if (character != A_CLASS) add_range(reader, &ranges, character, character);
    }
    struct regex_piece piece = {grammar_characters(reader->grammar, ranges.items, ranges.count, negated, reader->stop),
                                1, 1};
    array_free(&ranges);
    return piece;
}

static struct regex_piece read_alternatives(struct regex_reader *reader, int depth);

static struct regex_piece read_atom(struct regex_reader *reader, int depth) {
    int next = peek(reader);
    if (next == '^' || next == '$') refuse(reader, "^ and $ are supported only at its ends");
    if (next == '*' || next == '+' || next == '?') refuse(reader, "a quantifier has nothing to repeat");
    if (!skip(reader, "(")) return read_characters(reader);
    if (skip(reader, "?") && !skip(reader, ":")) {
        bool named = (skip(reader, "<") || skip(reader, "P<")) && (isalpha(peek(reader)) || peek(reader) == '_');
        if (!named) refuse(reader, "look-ahead, look-behind and flags are not supported");
        while (!reader->fault && read_character(reader) != '>') continue;
    }
    if (depth == MAX_DEPTH) refuse(reader, "its groups nest too deeply");
    struct regex_piece piece = read_alternatives(reader, depth + 1);
    if (!skip(reader, ")")) refuse(reader, "a group is not closed");
    return piece;
}

static int64_t read_count(struct regex_reader *reader) {
    int64_t count = 0;
    while (isdigit(peek(reader))) count = capped(10 * count + (*reader->at++ - '0'));
    return count;
}

static struct term read_term(struct regex_reader *reader, int depth) {
    struct term term = {read_atom(reader, depth), 1, 1};
    if (skip(reader, "?")) {
        term.min = 0;
    } else if (skip(reader, "*") || skip(reader, "+")) {
        term.min = reader->at[-1] == '+';
        term.max = MAX_COUNT;
    } else if (reader->end - reader->at > 1 && (isdigit((uint8_t)reader->at[1]) || reader->at[1] == ',') &&
               skip(reader, "{")) {
        term.min = term.max = read_count(reader);
        if (skip(reader, ",")) term.max = peek(reader) == '}' ? MAX_COUNT : read_count(reader);
        if (!skip(reader, "}") || term.max < term.min) refuse(reader, "a count in braces is malformed");
    } else {
        return term;
    }
    skip(reader, "?");
    return term;
}

/* Makes the string's length fit its bounds. That is exact if a single character's count is all that varies. */
static void fit_length(struct regex_reader *reader, struct term *terms, size_t count, struct regex_piece whole) {
    int64_t max = reader->max < 0 ? MAX_COUNT : capped(reader->max);
    if (whole.shortest >= reader->min && whole.longest <= max) return;
    if (whole.shortest > max || whole.longest < reader->min) {
        if (count) terms[0] = (struct term){{NEVER, 0, 0}, 1, 1};
        return;
    }
    struct term *varied = NULL;
    for (struct term *term = terms; count--; term++) {
        if (term->min == term->max && term->piece.shortest == term->piece.longest) continue;
        if (varied || term->piece.shortest != 1 || term->piece.longest != 1)
            refuse(reader, "its length varies in too many ways for \"minLength\" and \"maxLength\"; put them in it");
        varied = term;
    }
    if (!varied) return;
    int64_t fixed = whole.shortest - varied->min;
    if (varied->min < reader->min - fixed) varied->min = reader->min - fixed;
    if (max < MAX_COUNT && varied->max > max - fixed) varied->max = max - fixed;
}

/* A pattern is searched for, so an end without an anchor takes any text. */
static void add_any_text(struct regex_reader *reader, struct array *terms) {
    struct term term = {{grammar_characters(reader->grammar, NULL, 0, true, reader->stop), 1, 1}, 0, MAX_COUNT};
    grammar_append(reader->grammar, terms, &term, 1, sizeof term);
}

static bool ends_sequence(int next) {
    return next == END || next == '|' || next == ')';
}

static struct regex_piece read_sequence(struct regex_reader *reader, int depth) {
    struct array terms = {0}, rules = {0};
    grammar_append(reader->grammar, &terms, &(struct term){{NOTHING, 0, 0}, 1, 1}, 1, sizeof(struct term));
    if (!depth && !skip(reader, "^")) add_any_text(reader, &terms);
    bool anchored = false;
    while (!ends_sequence(peek(reader)) && !(anchored = !depth && skip(reader, "$"))) {
        struct term term = read_term(reader, depth);
        grammar_append(reader->grammar, &terms, &term, 1, sizeof term);
    }
    if (!ends_sequence(peek(reader))) refuse(reader, "^ and $ are supported only at its ends");
    if (!depth && !anchored) add_any_text(reader, &terms);
    struct regex_piece whole = {0};
    struct term *term = terms.items;
    for (size_t i = 0; i < terms.count; i++) {
        whole.shortest = capped(whole.shortest + term[i].piece.shortest * term[i].min);
        whole.longest = capped(whole.longest + term[i].piece.longest * term[i].max);
    }
    if (!depth) fit_length(reader, term, terms.count, whole);
    for (size_t i = 0; i < terms.count; i++)
        grammar_collect(reader->grammar, &rules,
                        grammar_repeat(reader->grammar, term[i].piece.rule, (int)term[i].min, (int)term[i].max));
    whole.rule = grammar_collected(reader->grammar, &rules, RULE_SEQUENCE);
    array_free(&terms);
    return whole;
}

static struct regex_piece read_alternatives(struct regex_reader *reader, int depth) {
    struct array rules = {0};
    struct regex_piece whole = {.shortest = MAX_COUNT};
    do {
        struct regex_piece piece = read_sequence(reader, depth);
        grammar_collect(reader->grammar, &rules, piece.rule);
        if (piece.shortest < whole.shortest) whole.shortest = piece.shortest;
        if (piece.longest > whole.longest) whole.longest = piece.longest;
    } while (skip(reader, "|"));
    whole.rule = grammar_collected(reader->grammar, &rules, RULE_CHOICE);
    return whole;
}

const char *grammar_pattern(struct grammar *grammar, struct span pattern, int min, int max, const char *stop,
                            grammar_rule *rule) {
    struct regex_reader reader = {grammar, pattern.bytes, pattern.bytes + pattern.length, stop, min, max, NULL};
    *rule = read_alternatives(&reader, 0).rule;
    if (peek(&reader) != END) refuse(&reader, "a ) has no (");
    return reader.fault;
}
