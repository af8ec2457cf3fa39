/* A string's methods that bear on case and on kinds of character. */
#include <utf8proc.h>

#include "client/text/jinja/runtime.h"

enum casing { LOWER, UPPER, CAPITAL, TITLE, SWAPPED };
enum { SHARP_S = 0xdf, DOTTED_I = 0x130, DOT_ABOVE = 0x307, SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };

static bool is_in(int32_t character, utf8proc_category_t first, utf8proc_category_t last) {
    return utf8proc_category(character) >= first && utf8proc_category(character) <= last;
}

static bool is_cased(int32_t character) {
    return is_in(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

static struct value change_case(const struct builtin_call *call) {
    const struct text *text = call->self.text;
    enum casing casing = call->builtin->variant;
    struct text_builder *out = builder_create(call->work);
    bool in_word = false;
    for (size_t at = 0, start = 0; at < text->length; start = at) {
        int32_t character = text_next(text, &at), changed, second = 0;
        bool heads = casing == TITLE ? !in_word : casing == CAPITAL && !start;
        if (heads || casing == UPPER ||
            (casing == SWAPPED && !is_in(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT))) {
            changed = heads ? utf8proc_totitle(character) : utf8proc_toupper(character);
            if (character == SHARP_S) changed = 'S', second = heads ? 's' : 'S';
        } else {
            changed = utf8proc_tolower(character);
            if (character == DOTTED_I) second = DOT_ABOVE;
            if (character == SIGMA && in_word && (at == text->length || !is_cased(text_next(text, &(size_t){at}))))
                changed = FINAL_SIGMA;
        }
        put_character(call->work, out, changed, text_trust_at(text, start));
        if (second) put_character(call->work, out, second, text_trust_at(text, start));
        in_word = is_cased(character);
    }
    return built_value(call->work, out);
}

enum class { LETTERS, DIGITS, NUMERALS, LETTERS_OR_NUMERALS, SPACES, ASCII, LOWER_CASE, UPPER_CASE };

static bool is_of_class(int32_t character, enum class class) {
    switch (class) {
    case LETTERS:
        return is_in(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
    case DIGITS:
        return utf8proc_category(character) == UTF8PROC_CATEGORY_ND;
    case NUMERALS:
        return is_in(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
    case LETTERS_OR_NUMERALS:
        return is_of_class(character, LETTERS) || is_of_class(character, NUMERALS);
    case SPACES:
        return is_python_space(character);
    case ASCII:
        return character < 0x80;
    case LOWER_CASE:
        return utf8proc_category(character) == UTF8PROC_CATEGORY_LL;
    default:
        return utf8proc_category(character) == UTF8PROC_CATEGORY_LU;
    }
}

static struct value is_all(const struct builtin_call *call) {
    const struct text *text = call->self.text;
    enum class class = call->builtin->variant;
    bool any = class == ASCII;
    work_scan(call->work, 4 * text->length);
    for (size_t at = 0; at < text->length;) {
        int32_t character = text_next(text, &at);
        if (class >= LOWER_CASE && !is_cased(character)) continue;
        if (!is_of_class(character, class)) return boolean_value(false);
        any = true;
    }
    return boolean_value(any);
}

const struct builtin letter_methods[] = {
    {"lower", change_case, NULL, LOWER},
    {"upper", change_case, NULL, UPPER},
    {"capitalize", change_case, NULL, CAPITAL},
    {"title", change_case, NULL, TITLE},
    {"swapcase", change_case, NULL, SWAPPED},
    {"isalpha", is_all, NULL, LETTERS},
    {"isdigit", is_all, NULL, DIGITS},
    {"isdecimal", is_all, NULL, DIGITS},
    {"isnumeric", is_all, NULL, NUMERALS},
    {"isalnum", is_all, NULL, LETTERS_OR_NUMERALS},
    {"isspace", is_all, NULL, SPACES},
    {"isascii", is_all, NULL, ASCII},
    {"islower", is_all, NULL, LOWER_CASE},
    {"isupper", is_all, NULL, UPPER_CASE},
    {0},
};
