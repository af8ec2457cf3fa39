/* A schema's arrays and objects. */
#include "client/text/grammar/schema.h"

static grammar_rule enclosed(struct schema_reader *reader, const char *open, grammar_rule inside, bool may_be_empty,
                             const char *close) {
    struct grammar *grammar = reader->grammar;
    if (has_syntax(reader, SYNTAX_ELEMENTS)) return may_be_empty ? OPTIONAL(grammar, inside) : inside;
    grammar_rule space = grammar_space(grammar), filled = SEQUENCE(grammar, space, inside, space);
    return SEQUENCE(grammar, grammar_literal(grammar, open), may_be_empty ? OPTIONAL(grammar, filled) : filled,
                    grammar_literal(grammar, close));
}

static grammar_rule scalar_value(struct schema_reader *reader, struct json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return text ? grammar_literal(reader->grammar, text) : grammar_fail(reader->grammar, "out of memory");
}

/* Whether the values inside lists and objects are in the model's own syntax too, and not JSON. */
static bool nests(const struct schema_reader *reader) {
    return reader->tags && reader->tags->syntax != SYNTAX_TAGS;
}

static grammar_rule element(struct schema_reader *reader, grammar_rule key, grammar_rule value) {
    const struct grammar_tags *tags = reader->tags;
    return SEQUENCE(reader->grammar, tags->before_name, key, tags->after_name, value, tags->after_value, key,
                    tags->after_name);
}

static grammar_rule as_item(struct schema_reader *reader, grammar_rule value) {
    if (!has_syntax(reader, SYNTAX_ELEMENTS)) return value;
    return element(reader, grammar_literal(reader->grammar, "item"), value);
}

static grammar_rule as_member(struct schema_reader *reader, grammar_rule key, grammar_rule value) {
    if (has_syntax(reader, SYNTAX_ELEMENTS)) return element(reader, key, value);
    return SEQUENCE(reader->grammar, key, reader->colon, value);
}

/* In Gemma's syntax, a name that could be misread may have quotes, though its template writes none. */
static grammar_rule quoted_name(struct schema_reader *reader, const char *name) {
    if (nests(reader)) {
        grammar_rule bare = grammar_literal(reader->grammar, name);
        bool plain = *name && !strpbrk(name, ":,{}[]()<\"'`#/\n\r\t ");
        return plain ? bare : schema_quoted(reader, bare);
    }
    struct json_object *string = json_object_new_string(name);
    grammar_rule rule = string ? scalar_value(reader, string) : grammar_fail(reader->grammar, "out of memory");
    json_object_put(string);
    return rule;
}

grammar_rule schema_value(struct schema_reader *reader, struct json_object *value, const char *stop) {
    struct grammar *grammar = reader->grammar;
    unsigned type = schema_type_of(value);
    if (type == TYPE_STRING && stop)
        return strstr(json_text(value).bytes, stop) ? NEVER
                                                    : schema_quoted(reader, grammar_bytes(grammar, json_text(value)));
    if (!(type & (TYPE_ARRAY | TYPE_OBJECT))) return scalar_value(reader, value);
    struct array rules = {0};
    if (!nests(reader)) stop = NULL;
    for (size_t i = 0; i < json_count(value); i++) {
        grammar_collect(grammar, &rules, i ? reader->comma : NOTHING);
        grammar_collect(grammar, &rules,
                        as_item(reader, schema_value(reader, json_object_array_get_idx(value, i), stop)));
    }
    if (type == TYPE_OBJECT) {
        json_object_object_foreach(value, name, member) {
            grammar_collect(grammar, &rules, rules.count ? reader->comma : NOTHING);
            grammar_collect(grammar, &rules,
                            as_member(reader, quoted_name(reader, name), schema_value(reader, member, stop)));
        }
    }
    bool empty = !rules.count;
    grammar_rule inside = empty ? NEVER : grammar_collected(grammar, &rules, RULE_SEQUENCE);
    return enclosed(reader, type == TYPE_ARRAY ? "[" : "{", inside, empty, type == TYPE_ARRAY ? "]" : "}");
}

/* Before draft 2020-12, a list in "items" did the work of "prefixItems". */
static struct json_object *prefix_of(struct json_object *schema) {
    struct json_object *items = keyword(schema, "items");
    return json_object_is_type(items, json_type_array) ? items : keyword(schema, "prefixItems");
}

struct json_object *schema_of_item(struct json_object *schema, size_t index) {
    struct json_object *prefix = prefix_of(schema), *rest = keyword(schema, "items");
    if (rest && rest == prefix) rest = keyword(schema, "additionalItems");
    return index < json_count(prefix) ? json_object_array_get_idx(prefix, index) : rest;
}

static grammar_rule item_rule(struct schema_reader *reader, const struct demands *demands, size_t index) {
    struct demands item = NO_DEMANDS;
    for (int i = 0; i < demands->count; i++) demands_add(reader, &item, schema_of_item(demands->parts[i], index));
    return as_item(reader, schema_rule(reader, &item, nests(reader) ? FORM_BARE : FORM_JSON));
}

grammar_rule schema_array(struct schema_reader *reader, const struct demands *demands) {
    struct grammar *grammar = reader->grammar;
    int min, max, fixed = 1;
    demands_counts(demands, "minItems", "maxItems", &min, &max);
    for (int i = 0; i < demands->count; i++) {
        struct json_object *part = demands->parts[i];
        if (json_object_get_boolean(keyword(part, "uniqueItems")) && (max < 0 || max > 1)) schema_defer(reader);
        if (json_count(prefix_of(part)) > (size_t)fixed) fixed = (int)json_count(prefix_of(part));
    }
    if (max >= 0 && max < min) return NEVER;
    if (max >= 0 && max < fixed) fixed = max;
    grammar_rule rest = max ? NOTHING : NEVER;
    if (max != fixed)
        rest = grammar_repeat(grammar, SEQUENCE(grammar, reader->comma, item_rule(reader, demands, (size_t)fixed)),
                              min > fixed ? min - fixed : 0, max < 0 ? -1 : max - fixed);
    for (int i = fixed - 1; i >= 0 && !grammar->failed; i--) {
        rest = SEQUENCE(grammar, i ? reader->comma : NOTHING, item_rule(reader, demands, (size_t)i), rest);
        if (i && i >= min) rest = OPTIONAL(grammar, rest);
    }
    return enclosed(reader, "[", rest, !min, "]");
}

struct demands demands_of_member(struct schema_reader *reader, const struct demands *demands, const char *name) {
    struct demands member = NO_DEMANDS;
    for (int i = 0; i < demands->count; i++) {
        struct json_object *listed = name ? keyword(keyword(demands->parts[i], "properties"), name) : NULL;
        if (!listed && has_keyword(demands->parts[i], "patternProperties")) continue;
        demands_add(reader, &member, listed ? listed : keyword(demands->parts[i], "additionalProperties"));
    }
    return member;
}

/* Whoever lists members wants those, unless they say that there may be more. */
bool demands_allow_others(const struct demands *demands) {
    return !demands_find(demands, "properties") || demands_find(demands, "additionalProperties") ||
           demands_find(demands, "patternProperties");
}

struct object_plan {
    struct schema_reader *reader;
    const struct demands *demands;
    bool tagged;
    struct array names;           /* in the schema's order */
    struct json_object *required; /* for each name, whether it is */
    size_t required_count;
    grammar_rule comma;
};

static void add_name(struct object_plan *plan, const char *name, bool required) {
    struct grammar *grammar = plan->reader->grammar;
    if (!has_keyword(plan->required, name)) grammar_append(grammar, &plan->names, &name, 1, sizeof name);
    plan->required_count += required && !keyword(plan->required, name);
    if (json_object_object_add(plan->required, name, required ? json_object_new_boolean(true) : NULL) ||
        (required && !keyword(plan->required, name)))
        (void)grammar_fail(grammar, "out of memory");
}

static void gather_names(struct object_plan *plan) {
    const struct demands *demands = plan->demands;
    for (int i = 0; i < demands->count; i++) {
        struct json_object *properties = keyword(demands->parts[i], "properties");
        if (!properties) continue;
        for (struct lh_entry *entry = json_object_get_object(properties)->head; entry; entry = entry->next)
            add_name(plan, lh_entry_k(entry), false);
    }
    for (int i = 0; i < demands->count; i++) {
        struct json_object *names = keyword(demands->parts[i], "required");
        for (size_t at = 0; at < json_count(names); at++)
            add_name(plan, json_text(json_object_array_get_idx(names, at)).bytes, true);
    }
}

static grammar_rule member_rule(const struct object_plan *plan, grammar_rule key, const char *name) {
    struct schema_reader *reader = plan->reader;
    struct demands member = demands_of_member(reader, plan->demands, name);
    if (!plan->tagged || nests(reader))
        return as_member(reader, key, schema_rule(reader, &member, nests(reader) ? FORM_BARE : FORM_JSON));
    const struct grammar_tags *tags = reader->tags;
    struct demands others = member;
    if (tags->typed) member.types &= TYPE_STRING, others.types &= ~TYPE_STRING;
    grammar_rule value = SEQUENCE(reader->grammar, tags->after_name, schema_rule(reader, &member, FORM_BARE));
    if (tags->typed)
        value = CHOICE(reader->grammar, value,
                       SEQUENCE(reader->grammar, tags->after_json_name, schema_rule(reader, &others, FORM_JSON)));
    return SEQUENCE(reader->grammar, tags->before_name, key, value, tags->after_value);
}

/* A member whose name the schema does not list. */
static grammar_rule other_member(const struct object_plan *plan) {
    struct schema_reader *reader = plan->reader;
    struct grammar *grammar = reader->grammar;
    struct demands name = NO_DEMANDS;
    for (int i = 0; i < plan->demands->count; i++)
        demands_add(reader, &name, keyword(plan->demands->parts[i], "propertyNames"));
    bool any_name = name.types & TYPE_STRING &&
                    (!name.count || (name.count == 1 &&
                                     json_object_object_length(name.parts[0]) == has_keyword(name.parts[0], "type")));
    bool bare = plan->tagged || nests(reader);
    if (!any_name && (plan->names.count || bare)) {
        schema_defer(reader);
        any_name = true;
    }
    if (!demands_allow_others(plan->demands) || !demands_of_member(reader, plan->demands, NULL).types) return NEVER;
    name.types &= TYPE_STRING;
    if (!any_name) return member_rule(plan, schema_rule(reader, &name, FORM_JSON), NULL);
    struct array sorted = {0};
    grammar_append(grammar, &sorted, plan->names.items, plan->names.count, sizeof(char *));
    grammar_rule quote = bare ? NOTHING : grammar_literal(grammar, "\"");
    grammar_rule other = grammar_other_name(grammar, sorted.items, sorted.count, bare);
    array_free(&sorted);
    return member_rule(plan, SEQUENCE(grammar, quote, other, quote), NULL);
}

/* Masks count members only where the count follows from their names: two that are not listed might be the same. */
static grammar_rule planned_object(struct object_plan *plan) {
    struct schema_reader *reader = plan->reader;
    struct grammar *grammar = reader->grammar;
    int min, max;
    demands_counts(plan->demands, "minProperties", "maxProperties", &min, &max);
    if (min > 1 && (size_t)min > plan->required_count) schema_defer(reader);
    if (max >= 0 && (size_t)max < plan->names.count) {
        schema_defer(reader);
        max = -1;
    }
    int others = max < 0 ? -1 : max - (int)plan->names.count;

    /* From the last member back: `first` starts the object there, and `rest` follows an earlier member. */
    grammar_rule other = other_member(plan), more = SEQUENCE(grammar, plan->comma, other);
    grammar_rule rest = grammar_repeat(grammar, more, 0, others);
    grammar_rule first = others ? SEQUENCE(grammar, other, grammar_repeat(grammar, more, 0, others - 1)) : NEVER;
    for (size_t i = plan->names.count; i-- && !grammar->failed;) {
        const char *name = ((const char **)plan->names.items)[i];
        bool required = keyword(plan->required, name);
        grammar_rule key = plan->tagged ? grammar_literal(grammar, name) : quoted_name(reader, name);
        grammar_rule from_here = SEQUENCE(grammar, member_rule(plan, key, name), rest);
        first = CHOICE(grammar, from_here, required ? NEVER : first);
        rest = CHOICE(grammar, SEQUENCE(grammar, plan->comma, from_here), required ? NEVER : rest);
    }
    bool may_be_empty = !min && !plan->required_count;
    if (plan->tagged) return may_be_empty ? OPTIONAL(grammar, first) : first;
    return enclosed(reader, "{", first, may_be_empty, "}");
}

/* As Jinja's dictsort, by which Gemma's template orders them. */
static int compare_without_case(const void *left, const void *right) {
    return strcasecmp(*(const char *const *)left, *(const char *const *)right);
}

grammar_rule schema_object(struct schema_reader *reader, const struct demands *demands, bool tagged) {
    struct object_plan plan = {.reader = reader,
                               .demands = demands,
                               .tagged = tagged,
                               .required = json_object_new_object(),
                               .comma = tagged ? NOTHING : reader->comma};
    if (!plan.required) return grammar_fail(reader->grammar, "out of memory");
    gather_names(&plan);
    if (has_syntax(reader, SYNTAX_QUOTED) && plan.names.count)
        qsort(plan.names.items, plan.names.count, sizeof(char *), compare_without_case);
    grammar_rule rule = schema_step(reader, plan.names.count) ? planned_object(&plan) : NEVER;
    array_free(&plan.names);
    json_object_put(plan.required);
    return rule;
}
