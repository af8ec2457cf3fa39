/* Runs statements: loops, macros, assignments and blocks. */
#include "client/text/jinja/runtime.h"

/* For the names that a template gets without setting them. */
#define NAME(word) string_value(word##_name)
#define DEFINE_NAME(word)                                                                                              \
    static const struct text word##_name[] = {{.bytes = #word, .length = sizeof #word - 1, .trusted = true}}
DEFINE_NAME(loop);
DEFINE_NAME(varargs);
DEFINE_NAME(kwargs);

static struct scope *inner_scope(struct work *work, struct scope *parent) {
    return NEW(work, struct scope, .parent = parent);
}

static void assign(struct work *work, struct scope *scope, const struct syntax_node *target, struct value value) {
    if (target->kind == NODE_NAME) return dict_set(work, &scope->names, string_value(target->name), value);
    if (target->kind == NODE_ATTRIBUTE) {
        struct value owner = evaluate(work, scope, target->subject);
        if (owner.kind != VALUE_NAMESPACE)
            work_fail(work, "only a namespace's attributes can be set, and %.*s is %s", QUOTED(target->subject->name),
                      value_type(owner));
        return dict_set(work, owner.list, string_value(target->name), value);
    }
    struct list items = value_items(work, value);
    size_t count = 0;
    for (const struct syntax_node *part = target->items; part; part = part->next, count++)
        if (count < items.count) assign(work, scope, part, items.items[count]);
    if (count != items.count) work_fail(work, "cannot unpack %zu values into %zu names", items.count, count);
}

bool loop_has(struct work *work, struct loop *loop, size_t index) {
    while (loop->kept.count <= index && loop->filtered < loop->source.count) {
        struct value item = loop->source.items[loop->filtered++];
        assign(work, loop->filter_scope, loop->node->target, item);
        if (value_true(evaluate(work, loop->filter_scope, loop->node->condition))) list_add(work, &loop->kept, item);
    }
    return index < loop->kept.count;
}

/* What a turn sets is gone at the next. As in Jinja, `else` runs unless some turn has reached the body's end. */
static enum flow run_loop(struct work *work, struct scope *scope, const struct syntax_node *node, struct value subject,
                          size_t depth, struct text_builder *out) {
    struct loop *loop = NEW(work, struct loop, .node = node, .scope = scope, .depth = depth);
    *(node->condition ? &loop->source : &loop->kept) = value_items(work, subject);
    if (node->condition) loop->filter_scope = inner_scope(work, scope);
    struct scope *turn = inner_scope(work, scope);
    bool ran = false;
    for (size_t i = 0; loop_has(work, loop, i); i++) {
        loop->index = i;
        turn->names.count = 0;
        work->line = node->line;
        dict_set(work, &turn->names, NAME(loop), (struct value){.kind = VALUE_LOOP, .loop = loop});
        assign(work, turn, node->target, loop->kept.items[i]);
        enum flow flow = execute(work, turn, node->body, out);
        if (flow == FLOW_BREAK) break;
        ran |= flow == FLOW_ON;
    }
    return ran || !node->other ? FLOW_ON : execute(work, inner_scope(work, scope), node->other, out);
}

struct value loop_call(struct work *work, const struct loop *outer, struct arguments given) {
    if (!value_true(outer->node->value)) work_fail(work, "only a loop that is marked recursive can be called");
    if (given.positional.count != 1) work_fail(work, "loop takes one argument");
    struct text_builder *out = builder_create(work);
    run_loop(work, outer->scope, outer->node, given.positional.items[0], outer->depth + 1, out);
    return built_value(work, out);
}

struct value macro_call(struct work *work, const struct macro *macro, struct arguments given) {
    struct scope *scope = inner_scope(work, macro->scope);
    struct value varargs = list_value(work, VALUE_TUPLE), kwargs = list_value(work, VALUE_DICT);
    int line = work->line;
    size_t count = 0;
    for (const struct syntax_node *parameter = macro->node->items; parameter; parameter = parameter->next, count++) {
        struct value name = string_value(parameter->name);
        const struct value *found =
            count < given.positional.count ? &given.positional.items[count] : dict_find(work, &given.named, name);
        dict_set(work, &scope->names, name,
                 found                ? *found
                 : parameter->subject ? evaluate(work, scope, parameter->subject)
                                      : undefined_value(parameter->name));
    }
    for (; count < given.positional.count; count++) list_add(work, varargs.list, given.positional.items[count]);
    for (size_t i = 0; i < given.named.count; i += 2) {
        struct value name = given.named.items[i];
        if (dict_find(work, &scope->names, name)) continue;
        dict_set(work, text_equals(name.text, span_of("caller")) ? &scope->names : kwargs.list, name,
                 given.named.items[i + 1]);
    }
    if (!dict_find(work, &scope->names, NAME(varargs))) dict_set(work, &scope->names, NAME(varargs), varargs);
    if (!dict_find(work, &scope->names, NAME(kwargs))) dict_set(work, &scope->names, NAME(kwargs), kwargs);
    struct text_builder *out = builder_create(work);
    execute(work, scope, macro->node->body, out);
    work->line = line;
    return built_value(work, out);
}

static struct value macro_value(struct work *work, struct scope *scope, const struct syntax_node *node) {
    return (struct value){.kind = VALUE_MACRO, .macro = NEW(work, struct macro, node, scope)};
}

static enum flow run_block(struct work *work, struct scope *scope, const struct syntax_node *node,
                           struct text_builder *out) {
    struct text_builder *inside = builder_create(work);
    enum flow flow = execute(work, inner_scope(work, scope), node->body, inside);
    if (flow) return flow;
    struct value text = evaluate_filters(work, scope, node->subject, built_value(work, inside));
    if (node->target)
        assign(work, scope, node->target, text);
    else
        put_value(work, out, text);
    return FLOW_ON;
}

static enum flow run_statement(struct work *work, struct scope *scope, const struct syntax_node *node,
                               struct text_builder *out) {
    const struct syntax_node *item = node->items;
    struct scope *inner;
    switch (node->kind) {
    case NODE_IF:
        while (item && item->condition && !value_true(evaluate(work, scope, item->condition))) item = item->next;
        return item ? execute(work, scope, item->body, out) : FLOW_ON;
    case NODE_FOR:
        return run_loop(work, scope, node, evaluate(work, scope, node->subject), 0, out);
    case NODE_BLOCK:
        return run_block(work, scope, node, out);
    case NODE_WITH:
        for (inner = inner_scope(work, scope); item; item = item->next)
            assign(work, inner, item->target, evaluate(work, scope, item->subject));
        return execute(work, inner, node->body, out);
    case NODE_BREAK:
        return FLOW_BREAK;
    case NODE_CONTINUE:
        return FLOW_CONTINUE;
    case NODE_PRINT:
        put_value(work, out, evaluate(work, scope, node->subject));
        break;
    case NODE_SET:
        assign(work, scope, node->target, evaluate(work, scope, node->subject));
        break;
    case NODE_MACRO:
        dict_set(work, &scope->names, string_value(node->name), macro_value(work, scope, node));
        break;
    case NODE_CALLER:
        put_value(work, out, evaluate_call(work, scope, node->subject, macro_value(work, scope, node->other)));
        break;
    default:
        evaluate(work, scope, node->subject);
    }
    return FLOW_ON;
}

enum flow execute(struct work *work, struct scope *scope, const struct syntax_node *chain, struct text_builder *out) {
    enum flow flow = FLOW_ON;
    work_enter(work);
    for (; chain && !flow; chain = chain->next) {
        work->line = chain->line;
        flow = run_statement(work, scope, chain, out);
    }
    work_leave(work);
    return flow;
}
