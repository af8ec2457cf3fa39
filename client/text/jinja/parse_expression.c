/* Parses expressions, with Jinja's precedence. */
#include <stdio.h>

#include "client/text/jinja/syntax.h"

const char *const operator_spellings[] = {"+",  "-",  "~", "*",  "/", "//", "%",  "**",
                                          "==", "!=", "<", "<=", ">", ">=", "in", "not in"};

struct syntax_node *node_create(struct syntax *syntax, enum node_kind kind) {
    syntax->work->line = syntax->token->line;
    return NEW(syntax->work, struct syntax_node, .kind = kind, .line = syntax->token->line);
}

const struct syntax_node **node_link(const struct syntax_node **end, struct syntax_node *node) {
    *end = node;
    return &node->next;
}

bool token_is(const struct lexer_token *token, const char *word) {
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_OPERATOR) && text_equals(token->spelling, span_of(word));
}

bool syntax_take(struct syntax *syntax, const char *word) {
    bool found = token_is(syntax->token, word);
    if (found) syntax->token = syntax->token->next;
    return found;
}

void syntax_unexpected(struct syntax *syntax, const char *expected) {
    const struct lexer_token *token = syntax->token;
    syntax->work->line = token->line;
    if (token->kind == TOKEN_PRINT_CLOSE || token->kind == TOKEN_TAG_CLOSE || token->kind == TOKEN_STRING)
        work_fail(syntax->work, "expected %s, and found %s", expected,
                  token->kind == TOKEN_STRING ? "a string" : "the end of the tag");
    work_fail(syntax->work, "expected %s, and found \"%.*s\"", expected, QUOTED(token->spelling));
}

void syntax_expect(struct syntax *syntax, const char *word) {
    if (syntax_take(syntax, word)) return;
    char quoted[16];
    snprintf(quoted, sizeof quoted, "\"%s\"", word);
    syntax_unexpected(syntax, quoted);
}

const struct text *parse_name(struct syntax *syntax) {
    const struct lexer_token *token = syntax->token;
    if (token->kind != TOKEN_NAME) syntax_unexpected(syntax, "a name");
    syntax->token = token->next;
    return token->spelling;
}

static struct syntax_node *wrap(struct syntax *syntax, enum node_kind kind, const struct syntax_node *subject) {
    struct syntax_node *node = node_create(syntax, kind);
    node->subject = subject;
    return node;
}

static struct syntax_node *constant(struct syntax *syntax, struct value value) {
    struct syntax_node *node = node_create(syntax, NODE_CONSTANT);
    node->value = value;
    return node;
}

/* Whether another item follows, in a list that `close` ends. */
static bool has_item(struct syntax *syntax, const char *close, bool first) {
    if (syntax_take(syntax, close)) return false;
    if (first) return true;
    if (!syntax_take(syntax, ",")) syntax_expect(syntax, close);
    return !syntax_take(syntax, close);
}

static struct syntax_node *parse_collection(struct syntax *syntax, enum node_kind kind) {
    struct syntax_node *node = node_create(syntax, kind);
    for (const struct syntax_node **end = &node->items;
         has_item(syntax, kind == NODE_DICT ? "}" : "]", !node->items);) {
        end = node_link(end, parse_expression(syntax));
        if (kind == NODE_DICT) syntax_expect(syntax, ":"), end = node_link(end, parse_expression(syntax));
    }
    return node;
}

static struct syntax_node *parse_primary(struct syntax *syntax) {
    if (syntax_take(syntax, "true") || syntax_take(syntax, "True")) return constant(syntax, boolean_value(true));
    if (syntax_take(syntax, "false") || syntax_take(syntax, "False")) return constant(syntax, boolean_value(false));
    if (syntax_take(syntax, "none") || syntax_take(syntax, "None")) return constant(syntax, NONE);
    if (syntax_take(syntax, "[")) return parse_collection(syntax, NODE_LIST);
    if (syntax_take(syntax, "{")) return parse_collection(syntax, NODE_DICT);
    if (syntax_take(syntax, "(")) {
        struct syntax_node *node =
            token_is(syntax->token, ")") ? node_create(syntax, NODE_TUPLE) : parse_tuple(syntax, true);
        syntax_expect(syntax, ")");
        return node;
    }
    const struct lexer_token *token = syntax->token;
    if (token->kind == TOKEN_NAME) {
        struct syntax_node *node = node_create(syntax, NODE_NAME);
        node->name = parse_name(syntax);
        return node;
    }
    if (token->kind != TOKEN_STRING && token->kind != TOKEN_NUMBER) syntax_unexpected(syntax, "a value");
    struct syntax_node *node = constant(syntax, token->value);
    for (token = token->next; node->value.kind == VALUE_STRING && token->kind == TOKEN_STRING; token = token->next)
        node->value.text = text_join(syntax->work, node->value.text, token->value.text);
    /* With no builder behind it, no rendering can add to it. */
    if (node->value.kind == VALUE_STRING) node->value.text = text_of(syntax->work, text_bytes(node->value.text), true);
    syntax->token = token;
    return node;
}

/* After the bracket. */
static struct syntax_node *parse_arguments(struct syntax *syntax, struct syntax_node *call) {
    for (const struct syntax_node **end = &call->items; has_item(syntax, ")", end == &call->items);) {
        struct syntax_node *argument = NULL;
        if (token_is(syntax->token, "*") || token_is(syntax->token, "**")) {
            argument = node_create(syntax, NODE_SPREAD);
            argument->operation = token_is(syntax->token, "*") ? OPERATOR_MULTIPLY : OPERATOR_POWER;
        } else if (syntax->token->kind == TOKEN_NAME && token_is(syntax->token->next, "=")) {
            argument = node_create(syntax, NODE_KEYWORD);
            argument->name = parse_name(syntax);
        }
        if (argument) syntax->token = syntax->token->next, argument->subject = parse_expression(syntax);
        end = node_link(end, argument ? argument : parse_expression(syntax));
    }
    return call;
}

static struct syntax_node *parse_bound(struct syntax *syntax) {
    return token_is(syntax->token, ":") || token_is(syntax->token, "]") ? constant(syntax, NONE)
                                                                        : parse_expression(syntax);
}

static struct syntax_node *parse_subscript(struct syntax *syntax, const struct syntax_node *subject) {
    struct syntax_node *node = wrap(syntax, NODE_ITEM, subject);
    struct syntax_node *first = token_is(syntax->token, ":") ? constant(syntax, NONE) : parse_expression(syntax);
    if (syntax_take(syntax, ":")) {
        node->kind = NODE_SLICE;
        const struct syntax_node **end = node_link(node_link(&node->items, first), parse_bound(syntax));
        node_link(end, syntax_take(syntax, ":") ? parse_bound(syntax) : constant(syntax, NONE));
    } else {
        node->other = first;
    }
    syntax_expect(syntax, "]");
    return node;
}

static struct syntax_node *parse_postfix(struct syntax *syntax, struct syntax_node *node) {
    for (;;) {
        if (syntax_take(syntax, "[")) {
            node = parse_subscript(syntax, node);
        } else if (syntax_take(syntax, "(")) {
            node = parse_arguments(syntax, wrap(syntax, NODE_CALL, node));
        } else if (!syntax_take(syntax, ".")) {
            return node;
        } else if (syntax->token->kind == TOKEN_NUMBER) {
            node = wrap(syntax, NODE_ITEM, node);
            node->other = parse_primary(syntax);
        } else {
            node = wrap(syntax, NODE_ATTRIBUTE, node);
            node->name = parse_name(syntax);
        }
    }
}

struct syntax_node *parse_filter(struct syntax *syntax, const struct syntax_node *subject) {
    struct syntax_node *node = wrap(syntax, NODE_FILTER, subject);
    node->name = parse_name(syntax);
    return syntax_take(syntax, "(") ? parse_arguments(syntax, node) : node;
}

/* A test's one argument needs no brackets. */
static struct syntax_node *parse_test(struct syntax *syntax, const struct syntax_node *subject) {
    bool negated = syntax_take(syntax, "not");
    struct syntax_node *node = wrap(syntax, NODE_TEST, subject);
    node->name = parse_name(syntax);
    const struct lexer_token *token = syntax->token;
    bool goes_on = token_is(token, "else") || token_is(token, "or") || token_is(token, "and") || token_is(token, "if");
    if (syntax_take(syntax, "("))
        parse_arguments(syntax, node);
    else if ((token->kind == TOKEN_NAME && !goes_on) || token->kind >= TOKEN_STRING || token_is(token, "[") ||
             token_is(token, "{"))
        node->items = parse_postfix(syntax, parse_primary(syntax));
    return negated ? wrap(syntax, NODE_NOT, node) : node;
}

static bool take_operator(struct syntax *syntax, enum operator_kind first, enum operator_kind last,
                          enum operator_kind *found) {
    for (*found = first; *found <= last; ++*found)
        if (syntax_take(syntax, operator_spellings[*found])) return true;
    return false;
}

static struct syntax_node *parse_signed(struct syntax *syntax) {
    enum operator_kind sign;
    if (!take_operator(syntax, OPERATOR_ADD, OPERATOR_SUBTRACT, &sign))
        return parse_postfix(syntax, parse_primary(syntax));
    struct syntax_node *node = node_create(syntax, NODE_BINARY);
    node->operation = sign;
    work_enter(syntax->work);
    node->other = parse_signed(syntax);
    work_leave(syntax->work);
    return node;
}

static struct syntax_node *parse_filtered(struct syntax *syntax) {
    for (struct syntax_node *node = parse_signed(syntax);;) {
        if (syntax_take(syntax, "|"))
            node = parse_filter(syntax, node);
        else if (syntax_take(syntax, "is"))
            node = parse_test(syntax, node);
        else if (syntax_take(syntax, "("))
            node = parse_arguments(syntax, wrap(syntax, NODE_CALL, node));
        else
            return node;
    }
}

static struct syntax_node *parse_arithmetic(struct syntax *syntax, size_t level) {
    static const enum operator_kind starts[] = {OPERATOR_ADD, OPERATOR_JOIN, OPERATOR_MULTIPLY, OPERATOR_POWER,
                                                OPERATOR_EQUAL};
    if (starts[level] == OPERATOR_EQUAL) return parse_filtered(syntax);
    struct syntax_node *node = parse_arithmetic(syntax, level + 1);
    for (enum operator_kind found; take_operator(syntax, starts[level], starts[level + 1] - 1, &found);) {
        node = wrap(syntax, NODE_BINARY, node);
        node->operation = found;
        node->other = parse_arithmetic(syntax, level + 1);
    }
    return node;
}

static struct syntax_node *parse_comparison(struct syntax *syntax) {
    struct syntax_node *first = parse_arithmetic(syntax, 0), *node = first;
    const struct syntax_node **end = NULL;
    for (enum operator_kind found;;) {
        if (!take_operator(syntax, OPERATOR_EQUAL, OPERATOR_IN, &found)) {
            if (!token_is(syntax->token, "not") || !token_is(syntax->token->next, "in")) return node;
            syntax->token = syntax->token->next->next;
            found = OPERATOR_NOT_IN;
        }
        if (!end) end = &(node = wrap(syntax, NODE_COMPARE, first))->items;
        struct syntax_node *link = node_create(syntax, NODE_BINARY);
        link->operation = found;
        link->other = parse_arithmetic(syntax, 0);
        end = node_link(end, link);
    }
}

static struct syntax_node *parse_negation(struct syntax *syntax) {
    if (!syntax_take(syntax, "not")) return parse_comparison(syntax);
    work_enter(syntax->work);
    struct syntax_node *node = wrap(syntax, NODE_NOT, parse_negation(syntax));
    work_leave(syntax->work);
    return node;
}

static struct syntax_node *parse_logic(struct syntax *syntax, enum node_kind kind) {
    struct syntax_node *node = NULL;
    do {
        struct syntax_node *operand = kind == NODE_OR ? parse_logic(syntax, NODE_AND) : parse_negation(syntax);
        if (node) (node = wrap(syntax, kind, node))->other = operand;
        if (!node) node = operand;
    } while (syntax_take(syntax, kind == NODE_OR ? "or" : "and"));
    return node;
}

struct syntax_node *parse_expression(struct syntax *syntax) {
    work_enter(syntax->work);
    struct syntax_node *node = parse_logic(syntax, NODE_OR);
    while (syntax_take(syntax, "if")) {
        node = wrap(syntax, NODE_CHOICE, node);
        node->condition = parse_logic(syntax, NODE_OR);
        if (syntax_take(syntax, "else")) node->other = parse_expression(syntax);
    }
    work_leave(syntax->work);
    return node;
}

struct syntax_node *parse_tuple(struct syntax *syntax, bool choices) {
    struct syntax_node *first = choices ? parse_expression(syntax) : parse_logic(syntax, NODE_OR);
    if (!token_is(syntax->token, ",")) return first;
    struct syntax_node *tuple = node_create(syntax, NODE_TUPLE);
    for (const struct syntax_node **end = node_link(&tuple->items, first); syntax_take(syntax, ",");) {
        enum token_kind next = syntax->token->kind;
        if (next == TOKEN_PRINT_CLOSE || next == TOKEN_TAG_CLOSE || token_is(syntax->token, ")")) break;
        end = node_link(end, choices ? parse_expression(syntax) : parse_logic(syntax, NODE_OR));
    }
    return tuple;
}
