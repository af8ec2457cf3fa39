/* Finds and loads a module. */
#include "daemon/backend/module.h"

#include <dlfcn.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool load(const struct module *module, const uint64_t **symbol, struct error *error) {
    char program[PATH_MAX], path[PATH_MAX + 64];
    if (!realpath("/proc/self/exe", program)) return fail(error, "cannot find this program: %s", strerror(errno));
    snprintf(path, sizeof path, "%s/lib/kmoe/%s", dirname(dirname(program)), module->file);
    if (access(path, F_OK) != 0)
        return fail(error, "this build has no %s module (%s); %s", module->title, path, module->remedy);
    void *library = dlopen(path, RTLD_NOW | (module->global ? RTLD_GLOBAL : RTLD_LOCAL));
    *symbol = library ? dlsym(library, module->symbol) : NULL;
    if (!*symbol) return fail(error, "cannot load the %s module: %s", module->title, dlerror());
    return **symbol == module->interface ||
           fail(error, "%s is from another build of kmoe; install both from one build", path);
}

const void *module_load(const struct module *module, struct error *error) {
    const uint64_t *symbol;
    return load(module, &symbol, error) ? symbol : NULL;
}
