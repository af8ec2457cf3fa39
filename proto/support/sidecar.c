/* Tells a GGUF model from a sidecar by its name. */
#include "proto/support/sidecar.h"

#include <fnmatch.h>
#include <stdbool.h>
#include <string.h>

#define DRAFTER "@(mtp|dspark|dflash|eagle3)"

static bool matches(const char *pattern, const char *text) {
    return !fnmatch(pattern, text, FNM_EXTMATCH | FNM_CASEFOLD);
}

enum gguf_role gguf_role_of(const char *path) {
    const char *name = basename(path);
    if (*name == '.' || !matches("*.gguf", name)) return GGUF_ROLE_NONE;
    if (matches("*mmproj*", path) || matches("imatrix*", name) || matches(DRAFTER "[-_.]*", name))
        return GGUF_ROLE_SIDECAR;
    bool unsure = matches("*imatrix*", name) || matches("*[-_.]" DRAFTER "[-_.]*", name) || matches(DRAFTER "/*", path);
    return unsure ? GGUF_ROLE_UNSURE : GGUF_ROLE_MODEL;
}
