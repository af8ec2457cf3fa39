/* The numbers in a range, as rules over their digits. */
#include <math.h>
#include <stdio.h>

#include "client/text/grammar/rules.h"

/* Integers fit in 64 bits. Decimals of 15 digits are distinct doubles, so none rounds on to an exclusive bound. */
enum { INTEGER_DIGITS = 18, DECIMAL_DIGITS = 15, FRACTION_DIGITS = 17 };

struct number_builder {
    struct grammar *grammar;
    int multiple;
    grammar_rule digits[10], digit, point;
    grammar_rule *free_endings; /* [digits left][remainder], or -1 */
    /* The numbers of one width, as integers: `whole` digits before the point and `width` in all. */
    int whole, width;
    char low[INTEGER_DIGITS + 8], high[INTEGER_DIGITS + 8];
};

/* Any `left` digits that make a multiple of what stands before them, which leaves `remainder`. */
static grammar_rule free_integer(struct number_builder *builder, int left, int remainder) {
    if (!left) return remainder ? NEVER : NOTHING;
    if (builder->multiple <= 1) return grammar_repeat(builder->grammar, builder->digit, left, left);
    grammar_rule *known = &builder->free_endings[left * builder->multiple + remainder], choices[10];
    if (*known >= 0) return *known;
    for (int digit = 0; digit < 10; digit++)
        choices[digit] = SEQUENCE(builder->grammar, builder->digits[digit],
                                  free_integer(builder, left - 1, (10 * remainder + digit) % builder->multiple));
    return *known = grammar_choice(builder->grammar, choices, 10);
}

static grammar_rule free_ending(struct number_builder *builder, int at, int remainder) {
    struct grammar *grammar = builder->grammar;
    if (at > builder->whole) return grammar_repeat(grammar, builder->digit, 0, builder->width - at);
    grammar_rule places = grammar_repeat(grammar, builder->digit, 1, builder->width - builder->whole);
    return SEQUENCE(grammar, free_integer(builder, builder->whole - at, remainder),
                    OPTIONAL(grammar, SEQUENCE(grammar, builder->point, places)));
}

/* The digits from `at` on, where those before are the low bound's, the high one's, or both. */
static grammar_rule ending(struct number_builder *builder, int at, int remainder, bool on_low, bool on_high) {
    on_low = on_low && builder->low[at + (int)strspn(builder->low + at, "0")];
    on_high = on_high && builder->high[at + (int)strspn(builder->high + at, "9")];
    if (!on_low && !on_high) return free_ending(builder, at, remainder);
    int low = on_low ? builder->low[at] - '0' : 0, high = on_high ? builder->high[at] - '0' : 9;
    grammar_rule choices[10] = {NEVER};
    for (int digit = low; digit <= high; digit++) {
        int next = builder->multiple ? (10 * remainder + digit) % builder->multiple : 0;
        choices[digit] = SEQUENCE(builder->grammar, builder->digits[digit],
                                  ending(builder, at + 1, next, on_low && digit == low, on_high && digit == high));
    }
    grammar_rule more = SEQUENCE(builder->grammar, at == builder->whole ? builder->point : NOTHING,
                                 grammar_choice(builder->grammar, choices, 10));
    return at >= builder->whole && !on_low ? OPTIONAL(builder->grammar, more) : more;
}

static int64_t power_of_ten(int exponent) {
    int64_t power = 1;
    while (exponent--) power *= 10;
    return power;
}

/* The least integer that, with `places` of its digits after the point, is not below the bound. The value is the
 * double that a reader gets: both sides of the division are exact. */
static int64_t min_scaled(struct number_bound bound, int places) {
    int64_t scale = power_of_ten(places), limit = power_of_ten(places ? DECIMAL_DIGITS : INTEGER_DIGITS);
    long double estimate = bound.value * scale;
    if (estimate > limit) return limit;
    if (estimate < -limit) return -limit;
    for (int64_t scaled = (int64_t)estimate - 2;; scaled++) {
        long double value = places ? (long double)((double)scaled / (double)scale) : (long double)scaled;
        if (bound.exclusive ? value > bound.value : value >= bound.value) return scaled;
    }
}

static struct number_bound negated(struct number_bound bound) {
    return (struct number_bound){-bound.value, bound.exclusive};
}

static grammar_rule magnitudes(struct number_builder *builder, struct number_bound low, struct number_bound high,
                               bool zero) {
    grammar_rule widths[INTEGER_DIGITS] = {NEVER};
    for (int whole = 1; whole <= INTEGER_DIGITS; whole++) {
        int places = builder->multiple || whole > DECIMAL_DIGITS ? 0 : DECIMAL_DIGITS - whole;
        int64_t first = whole > 1 ? power_of_ten(whole + places - 1) : !zero, last = power_of_ten(whole + places) - 1;
        int64_t min = min_scaled(low, places), max = -min_scaled(negated(high), places);
        if (first < min) first = min;
        if (last > max) last = max;
        if (first > last) continue;
        builder->whole = whole;
        builder->width = whole + places;
        snprintf(builder->low, sizeof builder->low, "%0*lld", builder->width, (long long)first);
        snprintf(builder->high, sizeof builder->high, "%0*lld", builder->width, (long long)last);
        widths[whole - 1] = ending(builder, 0, 0, true, true);
    }
    return grammar_choice(builder->grammar, widths, INTEGER_DIGITS);
}

static grammar_rule any_number(struct grammar *grammar, grammar_rule digit, bool fractions) {
    grammar_rule minus = grammar_literal(grammar, "-"), zero = grammar_literal(grammar, "0");
    grammar_rule whole =
        SEQUENCE(grammar, grammar_byte_range(grammar, '1', '9'), grammar_repeat(grammar, digit, 0, INTEGER_DIGITS - 1));
    if (!fractions) return CHOICE(grammar, zero, SEQUENCE(grammar, OPTIONAL(grammar, minus), whole));
    grammar_rule fraction =
        SEQUENCE(grammar, grammar_literal(grammar, "."), grammar_repeat(grammar, digit, 1, FRACTION_DIGITS));
    grammar_rule exponent =
        SEQUENCE(grammar, CHOICE(grammar, grammar_literal(grammar, "e"), grammar_literal(grammar, "E")),
                 CHOICE(grammar, NOTHING, minus, grammar_literal(grammar, "+")), grammar_repeat(grammar, digit, 1, 2));
    return SEQUENCE(grammar, OPTIONAL(grammar, minus), CHOICE(grammar, zero, whole), OPTIONAL(grammar, fraction),
                    OPTIONAL(grammar, exponent));
}

grammar_rule grammar_number(struct grammar *grammar, const struct number_range *range) {
    struct number_builder builder = {
        .grammar = grammar, .multiple = range->multiple, .digit = grammar_byte_range(grammar, '0', '9')};
    if (range->low.value == -INFINITY && range->high.value == INFINITY && range->multiple <= 1)
        return any_number(grammar, builder.digit, !range->multiple);
    size_t size = (size_t)(INTEGER_DIGITS + 1) * (size_t)(range->multiple + 1) * sizeof(grammar_rule);
    if (!(builder.free_endings = malloc(size))) return grammar_fail(grammar, "out of memory");
    memset(builder.free_endings, 0xff, size);
    builder.point = grammar_literal(grammar, ".");
    for (int digit = 0; digit < 10; digit++)
        builder.digits[digit] = grammar_bytes(grammar, (struct span){&"0123456789"[digit], 1});
    grammar_rule positive = magnitudes(&builder, range->low, range->high, true);
    grammar_rule negative = magnitudes(&builder, negated(range->high), negated(range->low), false);
    free(builder.free_endings);
    return CHOICE(grammar, positive, SEQUENCE(grammar, grammar_literal(grammar, "-"), negative));
}
