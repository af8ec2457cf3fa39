/* What may follow `is`. */
#include "client/text/jinja/runtime.h"

#define KIND(name) (1 << VALUE_##name)
enum {
    NUMBERS = KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL),
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION),
};

static struct value has_kind(const struct builtin_call *call) {
    return boolean_value(call->builtin->variant >> call->self.kind & 1);
}

static struct value is_boolean(const struct builtin_call *call) {
    return boolean_value(call->self.kind == VALUE_BOOLEAN && call->self.integer == call->builtin->variant);
}

static struct value compares(const struct builtin_call *call) {
    return operate(call->work, call->builtin->variant, call->self, call->at[0]);
}

/* The variant is the remainder. */
static struct value leaves(const struct builtin_call *call) {
    struct value divisor = call->at[0].kind ? call->at[0] : integer_value(2);
    struct value rest = operate(call->work, OPERATOR_REMAINDER, call->self, divisor);
    return boolean_value(value_equal(call->work, rest, integer_value(call->builtin->variant)));
}

static struct value has_case(const struct builtin_call *call) {
    return string_method(call->work, call->builtin->variant ? "isupper" : "islower", call->self, ABSENT, ABSENT);
}

static struct value is_same(const struct builtin_call *call) {
    struct value left = call->self, right = call->at[0];
    if (left.kind != right.kind || left.kind == VALUE_UNDEFINED) return boolean_value(false);
    return boolean_value(left.kind <= VALUE_STRING ? value_equal(call->work, left, right) : left.list == right.list);
}

static struct value is_escaped(const struct builtin_call *call) {
    return boolean_value(call->self.markup);
}

static struct value names_builtin(const struct builtin_call *call) {
    if (call->self.kind != VALUE_STRING) return boolean_value(false);
    return boolean_value(call->builtin->variant ? filter_find(call->self.text)
                                                : builtin_find(value_tests, call->self.text));
}

const struct builtin value_tests[] = {
    {"defined", has_kind, NULL, ~KIND(UNDEFINED)},
    {"undefined", has_kind, NULL, KIND(UNDEFINED)},
    {"none", has_kind, NULL, KIND(NONE)},
    {"string", has_kind, NULL, KIND(STRING)},
    {"mapping", has_kind, NULL, KIND(DICT)},
    {"boolean", has_kind, NULL, KIND(BOOLEAN)},
    {"integer", has_kind, NULL, KIND(INTEGER)},
    {"float", has_kind, NULL, KIND(REAL)},
    {"number", has_kind, NULL, NUMBERS},
    {"sequence", has_kind, NULL, SEQUENCES},
    {"iterable", has_kind, NULL, SEQUENCES | KIND(GENERATOR) | KIND(LOOP)},
    {"callable", has_kind, NULL, CALLABLES},
    {"false", is_boolean, NULL, false},
    {"true", is_boolean, NULL, true},
    {"even", leaves, NULL, 0},
    {"odd", leaves, NULL, 1},
    {"divisibleby", leaves, "num", 0},
    {"lower", has_case, NULL, false},
    {"upper", has_case, NULL, true},
    {"sameas", is_same, "other", 0},
    {"escaped", is_escaped, NULL, 0},
    {"filter", names_builtin, NULL, true},
    {"test", names_builtin, NULL, false},
    {"in", compares, "seq", OPERATOR_IN},
    {"==", compares, "other", OPERATOR_EQUAL},
    {"eq", compares, "other", OPERATOR_EQUAL},
    {"equalto", compares, "other", OPERATOR_EQUAL},
    {"!=", compares, "other", OPERATOR_UNEQUAL},
    {"ne", compares, "other", OPERATOR_UNEQUAL},
    {"<", compares, "other", OPERATOR_LESS},
    {"lt", compares, "other", OPERATOR_LESS},
    {"lessthan", compares, "other", OPERATOR_LESS},
    {"<=", compares, "other", OPERATOR_AT_MAX},
    {"le", compares, "other", OPERATOR_AT_MAX},
    {">", compares, "other", OPERATOR_GREATER},
    {"gt", compares, "other", OPERATOR_GREATER},
    {"greaterthan", compares, "other", OPERATOR_GREATER},
    {">=", compares, "other", OPERATOR_AT_MIN},
    {"ge", compares, "other", OPERATOR_AT_MIN},
    {0},
};
