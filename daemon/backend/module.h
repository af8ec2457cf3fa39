/* The modules that kmoed loads at run time, from lib/kmoe beside the program's folder. */
#pragma once

#include <stdint.h>

#include "proto/support/error.h"

struct module {
    const char *title; /* for people */
    const char *file, *symbol;
    uint64_t interface; /* the first member of the struct that the symbol is */
    bool global;        /* its libraries load others that need their symbols */
    const char *remedy; /* where the file is absent */
};

/* The symbol, or NULL. */
const void *module_load(const struct module *module, struct error *error);
