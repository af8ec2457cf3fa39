/* Preloaded into the gateway, this stops the tokenizer in a text that has "HOLD" until the pipe $HELD_SEARCH has been
 * opened and closed, as if that text were very long. */
#include <dlfcn.h>
#include <fcntl.h>
#include <oniguruma.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int onig_search_with_param(OnigRegex regex, const OnigUChar *str, const OnigUChar *end, const OnigUChar *start,
                           const OnigUChar *range, OnigRegion *region, OnigOptionType option, OnigMatchParam *mp) {
    __typeof__(onig_search_with_param) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "onig_search_with_param");
    const char *path = getenv("HELD_SEARCH");
    int held = path && start == str && memmem(str, (size_t)(end - str), "HOLD", 4) ? open(path, O_RDONLY) : -1;
    if (held >= 0) {
        (void)!read(held, &(char){0}, 1);
        close(held);
    }
    return real(regex, str, end, start, range, region, option, mp);
}
