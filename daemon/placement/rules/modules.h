/* A model as the tree of named modules that Hugging Face's classes build, which is what rules speak of. */
#pragma once

#include "daemon/placement/roles.h"

/* Bits, as one module may be of several kinds. */
enum module_kind {
    MODULE_OTHER = 1 << 0,
    MODULE_WHOLE = 1 << 1, /* the root, whose name is empty */
    MODULE_MODEL = 1 << 2,
    MODULE_LIST = 1 << 3,
    MODULE_LAYER = 1 << 4,
    MODULE_EMBEDDING = 1 << 5,
    MODULE_ROTARY = 1 << 6,
    MODULE_NORM = 1 << 7,
    MODULE_LINEAR = 1 << 8,
    MODULE_ATTENTION = 1 << 9,
    MODULE_MLP = 1 << 10,
    MODULE_MOE = 1 << 11,
    MODULE_ROUTER = 1 << 12,
    MODULE_EXPERTS = 1 << 13,
};

enum { MODULE_DEPTHS = 8 };

struct torch_module {
    char name[96];
    unsigned kinds;
    int depth;                   /* 0 for the root */
    int layer, expert;           /* that it is or lies within; -1 for none */
    const struct weight *matrix; /* NULL if it has none of its own */
};

/* Returns false to stop the walk. */
typedef bool module_visitor(void *context, const struct torch_module *module);

/* Visits parents before children, and the matrices of one part in a row. False if the visitor stopped it. */
bool modules_walk(const struct description *description, module_visitor *visit, void *context);

/* The kinds that a Python class such as torch.nn.Linear stands for, whatever its family; 0 if it is unknown. */
unsigned modules_of_class(const char *name);
