/* Evaluates expressions. */
#include "client/text/jinja/runtime.h"

static struct value look_up(struct work *work, const struct scope *scope, const struct text *name) {
    for (; scope; scope = scope->parent) {
        const struct value *found = dict_find(work, &scope->names, string_value(name));
        if (found) return *found;
    }
    const struct builtin *builtin = builtin_find(global_functions, name);
    if (!builtin) return undefined_value(name);
    return (struct value){.kind = VALUE_FUNCTION, .function = NEW(work, struct function, .builtin = builtin)};
}

static void spread(struct work *work, struct arguments *given, struct value values, bool named) {
    if (named && values.kind != VALUE_DICT) work_fail(work, "** needs a dict, and has %s", value_type(values));
    struct list items = named ? *values.list : value_items(work, values);
    for (size_t i = 0; i < items.count; i += 1 + named) {
        if (named)
            dict_set(work, &given->named, string_value(need_text(work, items.items[i], "a key")), items.items[i + 1]);
        else
            list_add(work, &given->positional, items.items[i]);
    }
}

static struct arguments evaluate_arguments(struct work *work, struct scope *scope, const struct syntax_node *call) {
    struct arguments given = {0};
    for (const struct syntax_node *item = call->items; item; item = item->next) {
        if (item->kind == NODE_KEYWORD)
            dict_set(work, &given.named, string_value(item->name), evaluate(work, scope, item->subject));
        else if (item->kind == NODE_SPREAD)
            spread(work, &given, evaluate(work, scope, item->subject), item->operation == OPERATOR_POWER);
        else
            list_add(work, &given.positional, evaluate(work, scope, item));
    }
    work->line = call->line;
    return given;
}

struct value evaluate_call(struct work *work, struct scope *scope, const struct syntax_node *node,
                           struct value caller) {
    const struct syntax_node *callee = node->subject;
    bool method = callee->kind == NODE_ATTRIBUTE;
    struct value owner = evaluate(work, scope, method ? callee->subject : callee);
    struct value function = method ? get_attribute(work, owner, callee->name, true) : owner;
    struct arguments given = evaluate_arguments(work, scope, node);
    if (caller.kind) dict_set(work, &given.named, literal_value(work, "caller"), caller);
    if (function.kind == VALUE_MACRO) return macro_call(work, function.macro, given);
    if (function.kind == VALUE_LOOP) return loop_call(work, function.loop, given);
    if (function.kind == VALUE_FUNCTION)
        return builtin_run(work, function.function->builtin, function.function->self, given);
    if (method && function.kind == VALUE_UNDEFINED)
        work_fail(work, "%s has no method \"%.*s\"", value_type(owner), QUOTED(callee->name));
    need_defined(work, function);
    work_fail(work, "%s cannot be called", value_type(function));
}

struct value evaluate_filters(struct work *work, struct scope *scope, const struct syntax_node *node,
                              struct value block) {
    if (!node) return block;
    if (node->kind != NODE_FILTER) return evaluate(work, scope, node);
    work_enter(work);
    struct value subject = evaluate_filters(work, scope, node->subject, block);
    work_leave(work);
    return filter_run(work, node->name, subject, evaluate_arguments(work, scope, node));
}

static struct value evaluate_collection(struct work *work, struct scope *scope, const struct syntax_node *node,
                                        enum value_kind kind) {
    struct value result = list_value(work, kind);
    for (const struct syntax_node *item = node->items; item; item = item->next) {
        struct value value = evaluate(work, scope, item);
        if (kind == VALUE_DICT)
            dict_set(work, result.list, value, evaluate(work, scope, item = item->next));
        else
            list_add(work, result.list, value);
    }
    return result;
}

static struct value evaluate_comparison(struct work *work, struct scope *scope, const struct syntax_node *node,
                                        struct value left) {
    for (const struct syntax_node *link = node->items; link; link = link->next) {
        struct value right = evaluate(work, scope, link->other);
        if (!value_true(operate(work, link->operation, left, right))) return boolean_value(false);
        left = right;
    }
    return boolean_value(true);
}

static struct value evaluate_sign(struct work *work, enum operator_kind sign, struct value number) {
    need_defined(work, number);
    if (!is_number(number)) work_fail(work, "%s cannot have a sign", value_type(number));
    return operate(work, OPERATOR_MULTIPLY, number, integer_value(sign == OPERATOR_ADD ? 1 : -1));
}

/* The kinds that start from the value of their subject. */
static struct value evaluate_upon(struct work *work, struct scope *scope, const struct syntax_node *node,
                                  struct value subject) {
    struct value values[3] = {0}, *next = values;
    work->line = node->line;
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return get_attribute(work, subject, node->name, false);
    case NODE_ITEM:
        return get_item(work, subject, evaluate(work, scope, node->other));
    case NODE_SLICE:
        for (const struct syntax_node *item = node->items; item; item = item->next)
            *next++ = evaluate(work, scope, item);
        return get_slice(work, subject, values);
    case NODE_TEST:
        return boolean_value(test_run(work, node->name, subject, evaluate_arguments(work, scope, node)));
    case NODE_NOT:
        return boolean_value(!value_true(subject));
    case NODE_AND:
        return value_true(subject) ? evaluate(work, scope, node->other) : subject;
    case NODE_OR:
        return value_true(subject) ? subject : evaluate(work, scope, node->other);
    case NODE_COMPARE:
        return evaluate_comparison(work, scope, node, subject);
    default:
        return operate(work, node->operation, subject, evaluate(work, scope, node->other));
    }
}

static struct value evaluate_node(struct work *work, struct scope *scope, const struct syntax_node *node) {
    switch (node->kind) {
    case NODE_CONSTANT:
        return node->value;
    case NODE_NAME:
        return look_up(work, scope, node->name);
    case NODE_LIST:
        return evaluate_collection(work, scope, node, VALUE_LIST);
    case NODE_TUPLE:
        return evaluate_collection(work, scope, node, VALUE_TUPLE);
    case NODE_DICT:
        return evaluate_collection(work, scope, node, VALUE_DICT);
    case NODE_CALL:
        return evaluate_call(work, scope, node, ABSENT);
    case NODE_FILTER:
        return evaluate_filters(work, scope, node, ABSENT);
    case NODE_CHOICE:
        if (value_true(evaluate(work, scope, node->condition))) return evaluate(work, scope, node->subject);
        return node->other ? evaluate(work, scope, node->other) : undefined_value(NULL);
    default:
        if (!node->subject) return evaluate_sign(work, node->operation, evaluate(work, scope, node->other));
        return evaluate_upon(work, scope, node, evaluate(work, scope, node->subject));
    }
}

struct value evaluate(struct work *work, struct scope *scope, const struct syntax_node *node) {
    work->line = node->line;
    work_enter(work);
    struct value value = evaluate_node(work, scope, node);
    work_leave(work);
    return value;
}
