/* Running a template's tree: scopes, calls, and what is built in. */
#pragma once

#include "client/text/jinja/syntax.h"

struct scope {
    struct list names; /* as a dict */
    struct scope *parent;
};

struct macro {
    const struct syntax_node *node;
    struct scope *scope;
};

/* A loop's filter is applied only as far as the loop has looked, since its body may change the answer. */
struct loop {
    const struct syntax_node *node;
    struct scope *scope, *filter_scope;
    struct list source, kept;
    size_t filtered; /* how many of `source` have been looked at */
    size_t index, depth;
    struct value last_seen; /* by loop.changed */
};

struct arguments {
    struct list positional, named; /* the second as a dict */
};

enum { MAX_PARAMETERS = 4 };

struct builtin_call {
    struct work *work;
    const struct builtin *builtin;
    struct value self;               /* what is filtered or tested, or has the method */
    struct value at[MAX_PARAMETERS]; /* by `parameters` */
    struct arguments given;
};

/* A filter, test, method or global function. A table of them ends with one that has no name. */
struct builtin {
    const char *name;
    struct value (*run)(const struct builtin_call *call);
    /* Names with spaces between. Those in brackets may be left out. With "*", the function reads `given` itself. */
    const char *parameters;
    int variant; /* tells apart those that share a function */
};

struct function {
    const struct builtin *builtin;
    struct value self;
};

extern const struct builtin text_filters[], list_filters[], value_filters[], value_tests[], global_functions[];
extern const struct builtin string_methods[], sequence_methods[], dict_methods[], loop_methods[];
/* They change their list or dict. As in transformers' sandbox, they are undefined until they are called. */
extern const struct builtin list_changes[], dict_changes[];

/* builtin.c */
const struct builtin *builtin_find(const struct builtin *table, const struct text *name);
const struct builtin *filter_find(const struct text *name);
struct value builtin_run(struct work *work, const struct builtin *builtin, struct value self, struct arguments given);
struct value filter_run(struct work *work, const struct text *name, struct value self, struct arguments given);
bool test_run(struct work *work, const struct text *name, struct value self, struct arguments given);
/* A string's method by name, with up to two arguments. */
struct value string_method(struct work *work, const char *name, struct value self, struct value first,
                           struct value second);
#define ABSENT ((struct value){.kind = VALUE_ABSENT})

/* access.c */
struct value get_attribute(struct work *work, struct value subject, const struct text *name, bool to_call);
struct value get_item(struct work *work, struct value subject, struct value key);
struct value get_slice(struct work *work, struct value subject, const struct value bounds[3]);

/* operators.c */
struct value operate(struct work *work, enum operator_kind operation, struct value left, struct value right);

/* formats.c: Python's % and str.format. */
struct value format_percent(struct work *work, const struct text *format, struct value values);
struct value format_braces(const struct builtin_call *call);

/* letters.c: a string's methods that bear on case and kinds of character. */
extern const struct builtin letter_methods[];

/* evaluate.c. `block` is what a filter with no subject takes. */
struct value evaluate(struct work *work, struct scope *scope, const struct syntax_node *node);
struct value evaluate_filters(struct work *work, struct scope *scope, const struct syntax_node *node,
                              struct value block);
struct value evaluate_call(struct work *work, struct scope *scope, const struct syntax_node *node, struct value caller);

/* execute.c */
enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE };
enum flow execute(struct work *work, struct scope *scope, const struct syntax_node *chain, struct text_builder *out);
struct value macro_call(struct work *work, const struct macro *macro, struct arguments given);
struct value loop_call(struct work *work, const struct loop *outer, struct arguments given);
bool loop_has(struct work *work, struct loop *loop, size_t index);
