/* Finds filters, tests and methods by name, and matches arguments to their parameters. */
#include "client/text/jinja/runtime.h"

const struct builtin *builtin_find(const struct builtin *table, const struct text *name) {
    for (; name->length && table->name; table++)
        if (*table->name == *name->bytes && text_equals(name, span_of(table->name))) return table;
    return NULL;
}

static void bind_arguments(struct builtin_call *call) {
    const struct builtin *builtin = call->builtin;
    const struct arguments *given = &call->given;
    size_t count = 0, named = 0;
    bool optional = false;
    for (const char *rest = builtin->parameters ? builtin->parameters : ""; *rest; count++) {
        if (*rest == '[') optional = true, rest++;
        struct text name = {.bytes = rest, .length = strcspn(rest, " ]")};
        rest += name.length + strspn(rest + name.length, " ]");
        const struct value *found = count < given->positional.count
                                        ? &given->positional.items[count]
                                        : dict_find(call->work, &given->named, string_value(&name));
        if (!found && !optional) work_fail(call->work, "%s needs the argument %.*s", builtin->name, QUOTED(&name));
        if (found) call->at[count] = *found;
        named += found && count >= given->positional.count;
    }
    if (given->positional.count > count || 2 * named < given->named.count)
        work_fail(call->work, "%s has an argument too many; it takes (%s)", builtin->name,
                  builtin->parameters ? builtin->parameters : "");
}

struct value builtin_run(struct work *work, const struct builtin *builtin, struct value self, struct arguments given) {
    struct builtin_call call = {.work = work, .builtin = builtin, .self = self, .given = given};
    if (!builtin->parameters || *builtin->parameters != '*') bind_arguments(&call);
    work_enter(work);
    struct value result = builtin->run(&call);
    work_leave(work);
    return result;
}

const struct builtin *filter_find(const struct text *name) {
    const struct builtin *filter = builtin_find(value_filters, name);
    if (!filter) filter = builtin_find(text_filters, name);
    return filter ? filter : builtin_find(list_filters, name);
}

struct value filter_run(struct work *work, const struct text *name, struct value self, struct arguments given) {
    const struct builtin *filter = filter_find(name);
    if (!filter) work_fail(work, "there is no filter \"%.*s\"", QUOTED(name));
    return builtin_run(work, filter, self, given);
}

bool test_run(struct work *work, const struct text *name, struct value self, struct arguments given) {
    const struct builtin *test = builtin_find(value_tests, name);
    if (!test) work_fail(work, "there is no test \"%.*s\"", QUOTED(name));
    return value_true(builtin_run(work, test, self, given));
}

struct value string_method(struct work *work, const char *name, struct value self, struct value first,
                           struct value second) {
    struct text word = {.bytes = name, .length = strlen(name)};
    const struct builtin *method = builtin_find(string_methods, &word);
    struct value values[] = {first, second};
    size_t count = second.kind ? 2 : first.kind ? 1 : 0;
    return builtin_run(work, method ? method : builtin_find(letter_methods, &word),
                       string_value(value_text(work, self)), (struct arguments){.positional = {values, count, count}});
}
