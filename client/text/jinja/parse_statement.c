/* Parses a template's text and tags. */
#include "client/text/jinja/syntax.h"

static struct syntax_node *parse_statement(struct syntax *syntax);

static void close_tag(struct syntax *syntax, enum token_kind close) {
    if (syntax->token->kind != close) syntax_unexpected(syntax, "the end of the tag");
    syntax->token = syntax->token->next;
}

static bool at_end_tag(const struct lexer_token *token) {
    const struct text *word = token->next->spelling;
    return token->kind == TOKEN_TAG_OPEN && token->next->kind == TOKEN_NAME &&
           (token_is(token->next, "else") || token_is(token->next, "elif") ||
            (word->length > 3 && !memcmp(word->bytes, "end", 3)));
}

/* Up to the end of the source, or to the word in a tag that ends or divides a block. */
static const struct syntax_node *parse_chain(struct syntax *syntax) {
    const struct syntax_node *first = NULL, **end = &first;
    work_enter(syntax->work);
    while (syntax->token->kind != TOKEN_END && !at_end_tag(syntax->token)) {
        const struct lexer_token *token = syntax->token;
        struct syntax_node *node = token->kind == TOKEN_TAG_OPEN ? NULL : node_create(syntax, NODE_PRINT);
        syntax->token = token->next;
        if (token->kind == TOKEN_DATA) {
            node->subject =
                NEW(syntax->work, struct syntax_node, .line = token->line, .value = string_value(token->spelling));
        } else if (node) {
            node->subject = parse_tuple(syntax, true);
            close_tag(syntax, TOKEN_PRINT_CLOSE);
        } else {
            node = parse_statement(syntax);
            close_tag(syntax, TOKEN_TAG_CLOSE);
        }
        end = node_link(end, node);
    }
    syntax->token = syntax->token->next;
    work_leave(syntax->work);
    return first;
}

static const struct syntax_node *parse_body(struct syntax *syntax) {
    syntax_take(syntax, ":");
    close_tag(syntax, TOKEN_TAG_CLOSE);
    return parse_chain(syntax);
}

static struct syntax_node *end_block(struct syntax *syntax, struct syntax_node *block, const char *word) {
    if (syntax_take(syntax, word)) return block;
    syntax->work->line = syntax->token->kind == TOKEN_END ? block->line : syntax->token->line;
    if (syntax->token->kind == TOKEN_END) work_fail(syntax->work, "this %s has no %s", word + 3, word);
    work_fail(syntax->work, "found %.*s, where the %s of line %d needs its %s", QUOTED(syntax->token->spelling),
              word + 3, block->line, word);
}

/* A name, a namespace's attribute, or a tuple of targets. */
static struct syntax_node *parse_target(struct syntax *syntax) {
    struct syntax_node *tuple = node_create(syntax, NODE_TUPLE);
    work_enter(syntax->work);
    for (const struct syntax_node **end = &tuple->items;;) {
        struct syntax_node *node = node_create(syntax, NODE_NAME);
        if (syntax_take(syntax, "("))
            node = parse_target(syntax), syntax_expect(syntax, ")");
        else
            node->name = parse_name(syntax);
        if (node->kind == NODE_NAME && syntax_take(syntax, "."))
            node = NEW(syntax->work, struct syntax_node, .kind = NODE_ATTRIBUTE, .line = node->line, .subject = node,
                       .name = parse_name(syntax));
        bool more = syntax_take(syntax, ",");
        if (!more && !tuple->items) return work_leave(syntax->work), node;
        end = node_link(end, node);
        if (!more || token_is(syntax->token, "in") || token_is(syntax->token, "=") || token_is(syntax->token, ")"))
            return work_leave(syntax->work), tuple;
    }
}

static struct syntax_node *parse_if(struct syntax *syntax, struct syntax_node *node) {
    const struct syntax_node **end = &node->items;
    for (bool last = false; !last;) {
        last = node->items && syntax_take(syntax, "else");
        if (!last && node->items && !syntax_take(syntax, "elif")) break;
        struct syntax_node *branch = node_create(syntax, NODE_IF);
        if (!last) branch->condition = parse_tuple(syntax, true);
        branch->body = parse_body(syntax);
        end = node_link(end, branch);
    }
    return end_block(syntax, node, "endif");
}

/* A body in which `break` and `continue` are allowed, or are not. */
static const struct syntax_node *parse_fenced_body(struct syntax *syntax, bool in_loop) {
    bool outer = syntax->in_loop;
    syntax->in_loop = in_loop;
    const struct syntax_node *body = parse_body(syntax);
    syntax->in_loop = outer;
    return body;
}

static struct syntax_node *parse_for(struct syntax *syntax, struct syntax_node *node) {
    node->target = parse_target(syntax);
    syntax_expect(syntax, "in");
    node->subject = parse_tuple(syntax, false);
    if (syntax_take(syntax, "if")) node->condition = parse_expression(syntax);
    node->value = boolean_value(syntax_take(syntax, "recursive"));
    node->body = parse_fenced_body(syntax, true);
    if (syntax_take(syntax, "else")) node->other = parse_body(syntax);
    return end_block(syntax, node, "endfor");
}

static struct syntax_node *parse_block(struct syntax *syntax, struct syntax_node *node, const char *end) {
    node->kind = NODE_BLOCK;
    while (syntax_take(syntax, "|")) node->subject = parse_filter(syntax, node->subject);
    node->body = parse_body(syntax);
    return end_block(syntax, node, end);
}

static struct syntax_node *parse_set(struct syntax *syntax, struct syntax_node *node) {
    node->target = parse_target(syntax);
    if (!syntax_take(syntax, "=")) return parse_block(syntax, node, "endset");
    node->subject = parse_tuple(syntax, true);
    return node;
}

static struct syntax_node *parse_filter_block(struct syntax *syntax, struct syntax_node *node) {
    node->subject = parse_filter(syntax, NULL);
    return parse_block(syntax, node, "endfilter");
}

/* transformers marks the assistant's text with it, for training. */
static struct syntax_node *parse_generation(struct syntax *syntax, struct syntax_node *node) {
    return parse_block(syntax, node, "endgeneration");
}

static void parse_parameters(struct syntax *syntax, struct syntax_node *macro) {
    syntax_expect(syntax, "(");
    for (const struct syntax_node **end = &macro->items; !token_is(syntax->token, ")");) {
        struct syntax_node *parameter = node_create(syntax, NODE_KEYWORD);
        parameter->name = parse_name(syntax);
        if (syntax_take(syntax, "=")) parameter->subject = parse_expression(syntax);
        end = node_link(end, parameter);
        if (!syntax_take(syntax, ",")) break;
    }
    syntax_expect(syntax, ")");
}

static struct syntax_node *parse_macro(struct syntax *syntax, struct syntax_node *node) {
    node->name = parse_name(syntax);
    parse_parameters(syntax, node);
    node->body = parse_fenced_body(syntax, false);
    return end_block(syntax, node, "endmacro");
}

static struct syntax_node *parse_call(struct syntax *syntax, struct syntax_node *node) {
    struct syntax_node *macro = node_create(syntax, NODE_MACRO);
    macro->name = text_of(syntax->work, span_of("caller"), true);
    if (token_is(syntax->token, "(")) parse_parameters(syntax, macro);
    node->subject = parse_expression(syntax);
    if (node->subject->kind != NODE_CALL) syntax_unexpected(syntax, "a call");
    macro->body = parse_fenced_body(syntax, false);
    node->other = macro;
    return end_block(syntax, node, "endcall");
}

static struct syntax_node *parse_with(struct syntax *syntax, struct syntax_node *node) {
    for (const struct syntax_node **end = &node->items; syntax->token->kind != TOKEN_TAG_CLOSE;) {
        if (node->items) syntax_expect(syntax, ",");
        struct syntax_node *set = node_create(syntax, NODE_SET);
        set->target = parse_target(syntax);
        syntax_expect(syntax, "=");
        set->subject = parse_expression(syntax);
        end = node_link(end, set);
    }
    node->body = parse_body(syntax);
    return end_block(syntax, node, "endwith");
}

static struct syntax_node *parse_do(struct syntax *syntax, struct syntax_node *node) {
    node->subject = parse_tuple(syntax, true);
    return node;
}

static struct syntax_node *parse_jump(struct syntax *syntax, struct syntax_node *node) {
    if (!syntax->in_loop)
        work_fail(syntax->work, "%s is outside a loop", node->kind == NODE_BREAK ? "break" : "continue");
    return node;
}

static struct syntax_node *parse_statement(struct syntax *syntax) {
    static const struct {
        const char *word;
        enum node_kind kind;
        struct syntax_node *(*parse)(struct syntax *, struct syntax_node *);
    } tags[] = {
        {"if", NODE_IF, parse_if},
        {"for", NODE_FOR, parse_for},
        {"set", NODE_SET, parse_set},
        {"filter", NODE_BLOCK, parse_filter_block},
        {"generation", NODE_BLOCK, parse_generation},
        {"macro", NODE_MACRO, parse_macro},
        {"call", NODE_CALLER, parse_call},
        {"with", NODE_WITH, parse_with},
        {"do", NODE_DO, parse_do},
        {"break", NODE_BREAK, parse_jump},
        {"continue", NODE_CONTINUE, parse_jump},
    };
    struct syntax_node *node = node_create(syntax, NODE_DO);
    for (size_t i = 0; i < sizeof tags / sizeof *tags; i++) {
        node->kind = tags[i].kind;
        if (syntax_take(syntax, tags[i].word)) return tags[i].parse(syntax, node);
    }
    const struct text *word = parse_name(syntax);
    work_fail(syntax->work, "a chat template cannot use the tag \"%.*s\"", QUOTED(word));
}

const struct syntax_node *parse_template(struct work *work, const struct lexer_token *tokens) {
    struct syntax syntax = {.work = work, .token = tokens};
    const struct syntax_node *body = parse_chain(&syntax);
    work->line = syntax.token->line;
    if (syntax.token->kind != TOKEN_END)
        work_fail(work, "this %.*s belongs to no block", QUOTED(syntax.token->spelling));
    return body;
}
