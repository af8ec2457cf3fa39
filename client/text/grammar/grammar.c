/* Builds a grammar's rules. */
#include "client/text/grammar/rules.h"

enum { MAX_RULES = 1 << 20, MAX_BYTES = 64 << 20, MAX_INDENT = 40, MAX_PASSES = 100 };

bool grammar_append(struct grammar *grammar, struct array *array, const void *items, size_t count, size_t size) {
    if (grammar->rules.count >= MAX_RULES || (array->count + count) * size > MAX_BYTES)
        (void)grammar_fail(grammar, "the constraint is too large to enforce; simplify it");
    grammar->failed = grammar->failed || !array_append(array, items, count, size, &grammar->error);
    return !grammar->failed;
}

static grammar_rule add(struct grammar *grammar, struct rule rule) {
    if (!grammar_append(grammar, &grammar->rules, &rule, 1, sizeof rule)) return NEVER;
    return (grammar_rule)grammar->rules.count - 1;
}

static grammar_rule add_with(struct grammar *grammar, enum rule_kind kind, struct array *store, const void *items,
                             size_t count, size_t size) {
    struct rule rule = {.kind = kind, .first = (int32_t)store->count, .count = (int32_t)count};
    return grammar_append(grammar, store, items, count, size) ? add(grammar, rule) : NEVER;
}

struct grammar *grammar_create(void) {
    struct grammar *grammar = calloc(1, sizeof *grammar);
    if (!grammar) return NULL;
    add(grammar, (struct rule){.kind = RULE_CHOICE});
    add(grammar, (struct rule){.kind = RULE_SEQUENCE});
    grammar_rule blank = grammar_literal(grammar, " "), tab = grammar_literal(grammar, "\t");
    grammar_rule lines = grammar_repeat(grammar, grammar_literal(grammar, "\n"), 1, 2);
    grammar_rule indent = grammar_repeat(grammar, CHOICE(grammar, blank, tab), 0, MAX_INDENT);
    grammar->space = CHOICE(grammar, NOTHING, blank, SEQUENCE(grammar, lines, indent));
    return grammar;
}

void grammar_free(struct grammar *grammar) {
    if (!grammar) return;
    array_free(&grammar->rules);
    array_free(&grammar->children);
    array_free(&grammar->bytes);
    free(grammar);
}

grammar_rule grammar_bytes(struct grammar *grammar, struct span bytes) {
    return bytes.length ? add_with(grammar, RULE_LITERAL, &grammar->bytes, bytes.bytes, bytes.length, 1) : NOTHING;
}

grammar_rule grammar_literal(struct grammar *grammar, const char *text) {
    return grammar_bytes(grammar, span_of(text));
}

grammar_rule grammar_byte_set(struct grammar *grammar, const uint8_t set[32]) {
    if (!memcmp(set, (uint8_t[32]){0}, 32)) return NEVER;
    return add_with(grammar, RULE_BYTE, &grammar->bytes, set, 32, 1);
}

grammar_rule grammar_byte_range(struct grammar *grammar, int low, int high) {
    uint8_t set[32] = {0};
    for (int byte = low; byte <= high; byte++) set[byte / 8] |= 1 << byte % 8;
    return grammar_byte_set(grammar, set);
}

grammar_rule grammar_token(struct grammar *grammar, int32_t id) {
    return add(grammar, (struct rule){.kind = RULE_TOKEN, .first = id});
}

grammar_rule grammar_text(struct grammar *grammar, const char *stop) {
    return add_with(grammar, RULE_TEXT, &grammar->bytes, stop, stop ? strnlen(stop, MAX_STOP_LENGTH) : 0, 1);
}

grammar_rule grammar_space(struct grammar *grammar) {
    return grammar->space;
}

static grammar_rule counted(struct grammar *grammar, enum rule_kind kind, grammar_rule rule, int min, int max) {
    if (min >= MAX_COUNT || (max >= 0 && max < min)) return NEVER;
    if (!max) return NOTHING;
    return add(grammar, (struct rule){.kind = kind, .first = rule, .min = min, .max = max < MAX_COUNT ? max : -1});
}

grammar_rule grammar_string(struct grammar *grammar, int min, int max) {
    return counted(grammar, RULE_STRING, 0, min, max);
}

grammar_rule grammar_repeat(struct grammar *grammar, grammar_rule rule, int min, int max) {
    return min == 1 && max == 1 ? rule : counted(grammar, RULE_REPEAT, rule, min, max);
}

/* Leaves out the rule that makes no difference in a list of this kind. */
static grammar_rule list(struct grammar *grammar, enum rule_kind kind, const grammar_rule *rules, size_t count) {
    grammar_rule neutral = kind == RULE_CHOICE ? NEVER : NOTHING, last = neutral;
    struct rule rule = {.kind = kind, .first = (int32_t)grammar->children.count};
    for (size_t i = 0; i < count; i++) {
        if (rules[i] == neutral) continue;
        if (rules[i] == NEVER || !grammar_append(grammar, &grammar->children, &rules[i], 1, sizeof *rules))
            return NEVER;
        last = rules[i];
        rule.count++;
    }
    return rule.count > 1 ? add(grammar, rule) : last;
}

grammar_rule grammar_sequence(struct grammar *grammar, const grammar_rule *rules, size_t count) {
    return list(grammar, RULE_SEQUENCE, rules, count);
}

grammar_rule grammar_choice(struct grammar *grammar, const grammar_rule *rules, size_t count) {
    return list(grammar, RULE_CHOICE, rules, count);
}

void grammar_collect(struct grammar *grammar, struct array *rules, grammar_rule rule) {
    grammar_append(grammar, rules, &rule, 1, sizeof rule);
}

grammar_rule grammar_collected(struct grammar *grammar, struct array *rules, enum rule_kind kind) {
    grammar_rule rule = grammar->failed ? NEVER : list(grammar, kind, rules->items, rules->count);
    array_free(rules);
    return rule;
}

grammar_rule grammar_declare(struct grammar *grammar) {
    return add_with(grammar, RULE_SEQUENCE, &grammar->children, &(grammar_rule){NEVER}, 1, sizeof(grammar_rule));
}

void grammar_define(struct grammar *grammar, grammar_rule declared, grammar_rule rule) {
    if (grammar->failed) return;
    const struct rule *rules = grammar->rules.items;
    ((grammar_rule *)grammar->children.items)[rules[declared].first] = rule;
}

grammar_rule grammar_other_character(struct grammar *grammar, const char *excluded) {
    struct character_range ranges[16];
    size_t count = strnlen(excluded, sizeof ranges / sizeof *ranges);
    for (size_t i = 0; i < count; i++) ranges[i] = (struct character_range){excluded[i], excluded[i]};
    return grammar_characters(grammar, ranges, count, true, excluded);
}

struct grammar_checkpoint grammar_save(const struct grammar *grammar) {
    return (struct grammar_checkpoint){grammar->rules.count, grammar->children.count, grammar->bytes.count,
                                       grammar->failed};
}

bool grammar_undo_failure(struct grammar *grammar, struct grammar_checkpoint checkpoint) {
    if (!grammar->failed || checkpoint.failed) return false;
    grammar->rules.count = checkpoint.rules;
    grammar->children.count = checkpoint.children;
    grammar->bytes.count = checkpoint.bytes;
    grammar->failed = false;
    return true;
}

bool grammar_is_partial(const struct grammar *grammar) {
    return grammar->partial;
}

static bool is_possible(const struct grammar *grammar, const struct rule *rule) {
    const struct rule *rules = grammar->rules.items;
    if (rule->kind == RULE_REPEAT) return !rule->min || rules[rule->first].possible;
    if (rule->kind != RULE_CHOICE && rule->kind != RULE_SEQUENCE) return true;
    bool choice = rule->kind == RULE_CHOICE;
    const grammar_rule *children = grammar->children.items;
    for (int32_t i = 0; i < rule->count; i++)
        if (rules[children[rule->first + i]].possible == choice) return choice;
    return !choice;
}

/* The matcher enters only possible rules, so a reply never gets to where it cannot end. Rules come after those that
 * they hold, unless they were declared, and so few passes are needed. */
bool grammar_finish(struct grammar *grammar, grammar_rule root, struct error *error) {
    if (grammar->failed) return fail(error, "%s", grammar->error.message);
    struct rule *rules = grammar->rules.items;
    bool changed = true;
    for (int pass = 0; changed && pass < MAX_PASSES; pass++) {
        changed = false;
        for (struct rule *rule = rules; rule < rules + grammar->rules.count; rule++)
            if (!rule->possible && is_possible(grammar, rule)) rule->possible = changed = true;
    }
    grammar->root = root;
    return rules[root].possible ||
           fail(error, "no value fits the schema; look for keywords that contradict each other");
}
