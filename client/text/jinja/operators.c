/* Arithmetic and comparisons. */
#include <math.h>

#include "client/text/jinja/runtime.h"

static bool raise_whole(whole base, whole exponent, whole *result) {
    for (*result = 1; exponent; exponent >>= 1) {
        if (exponent & 1 && __builtin_mul_overflow(*result, base, result)) return false;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return false;
    }
    return true;
}

/* Integers stay within 126 bits, so that only a product can overflow. */
static struct value on_wholes(struct work *work, enum operator_kind operation, whole left, whole right) {
    const whole max = (whole)1 << 126;
    whole result = 0;
    bool fits = true, divides = operation == OPERATOR_FLOOR || operation == OPERATOR_REMAINDER;
    bool rounds_down = divides && left % right && (left < 0) != (right < 0);
    switch (operation) {
    case OPERATOR_ADD:
        result = left + right;
        break;
    case OPERATOR_SUBTRACT:
        result = left - right;
        break;
    case OPERATOR_MULTIPLY:
        fits = !__builtin_mul_overflow(left, right, &result);
        break;
    case OPERATOR_FLOOR:
        result = left / right - rounds_down;
        break;
    case OPERATOR_REMAINDER:
        result = left % right + (rounds_down ? right : 0);
        break;
    default:
        fits = raise_whole(left, right, &result);
    }
    if (!fits || result >= max || result <= -max) work_fail(work, "an integer has more than 126 bits");
    return integer_value(result);
}

static double on_reals(enum operator_kind operation, double left, double right) {
    switch (operation) {
    case OPERATOR_ADD:
        return left + right;
    case OPERATOR_SUBTRACT:
        return left - right;
    case OPERATOR_MULTIPLY:
        return left * right;
    case OPERATOR_DIVIDE:
        return left / right;
    case OPERATOR_POWER:
        return pow(left, right);
    default:
        break;
    }
    double rest = fmod(left, right);
    rest = rest == 0 ? copysign(0, right) : (rest < 0) != (right < 0) ? rest + right : rest;
    return operation == OPERATOR_REMAINDER ? rest : copysign(round((left - rest) / right), left / right);
}

static struct value on_numbers(struct work *work, enum operator_kind operation, struct value left, struct value right) {
    bool divides = operation >= OPERATOR_DIVIDE && operation <= OPERATOR_REMAINDER,
         inverts = operation == OPERATOR_POWER && real_of(right) < 0;
    if ((divides && !value_true(right)) || (inverts && !value_true(left))) work_fail(work, "division by zero");
    if (is_whole(left) && is_whole(right) && operation != OPERATOR_DIVIDE && !inverts)
        return on_wholes(work, operation, left.integer, right.integer);
    return real_value(on_reals(operation, real_of(left), real_of(right)));
}

static void add_all(struct work *work, struct list *list, const struct list *more) {
    for (size_t i = 0; i < more->count; i++) list_add(work, list, more->items[i]);
}

static struct value repeat(struct work *work, struct value part, int64_t times) {
    if (part.kind == VALUE_STRING) {
        struct text_builder *out = builder_create(work);
        while (part.text->length && times-- > 0) put_text(work, out, part.text);
        return built_value(work, out);
    }
    struct value result = list_value(work, part.kind);
    while (part.list->count && times-- > 0) add_all(work, result.list, part.list);
    return result;
}

static struct value add(struct work *work, struct value left, struct value right) {
    if (left.kind == VALUE_STRING) {
        if (left.markup || right.markup) left = value_escaped(work, left), right = value_escaped(work, right);
        left.text = text_join(work, left.text, right.text);
        return left;
    }
    struct value result = list_value(work, left.kind);
    add_all(work, result.list, left.list);
    add_all(work, result.list, right.list);
    return result;
}

static bool is_nan(struct value value) {
    return value.kind == VALUE_REAL && isnan(value.real);
}

static bool holds(struct work *work, enum operator_kind operation, struct value left, struct value right) {
    if (operation <= OPERATOR_UNEQUAL) return value_equal(work, left, right) == (operation == OPERATOR_EQUAL);
    if (operation >= OPERATOR_IN) return value_contains(work, right, left) == (operation == OPERATOR_IN);
    int order = value_compare(work, left, right);
    if (is_nan(left) || is_nan(right)) return false;
    if (!order) return operation == OPERATOR_AT_MAX || operation == OPERATOR_AT_MIN;
    return (order < 0) == (operation <= OPERATOR_AT_MAX);
}

static bool is_sequence(struct value value) {
    return value.kind == VALUE_STRING || is_listed(value);
}

struct value operate(struct work *work, enum operator_kind operation, struct value left, struct value right) {
    if (operation >= OPERATOR_EQUAL) return boolean_value(holds(work, operation, left, right));
    if (operation == OPERATOR_JOIN)
        return string_value(text_join(work, value_text(work, left), value_text(work, right)));
    if (operation == OPERATOR_REMAINDER && left.kind == VALUE_STRING) return format_percent(work, left.text, right);
    if (work->lenient && operation == OPERATOR_ADD && (left.kind == VALUE_STRING) != (right.kind == VALUE_STRING))
        return string_value(text_join(work, value_plain_text(work, left), value_plain_text(work, right)));
    need_defined(work, left);
    need_defined(work, right);
    if (is_number(left) && is_number(right)) return on_numbers(work, operation, left, right);
    if (operation == OPERATOR_ADD && left.kind == right.kind && is_sequence(left)) return add(work, left, right);
    if (operation == OPERATOR_MULTIPLY && is_sequence(left) && is_whole(right))
        return repeat(work, left, need_count(work, right, ""));
    if (operation == OPERATOR_MULTIPLY && is_whole(left) && is_sequence(right))
        return repeat(work, right, need_count(work, left, ""));
    work_fail(work, "cannot compute %s %s %s", value_type(left), operator_spellings[operation], value_type(right));
}
