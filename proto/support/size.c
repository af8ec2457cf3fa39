/* Byte counts as people write and read them. */
#include "proto/support/size.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char units[] = "KMGTP";

/* The power of 1024 that a suffix names, or -1. */
static int unit_power(const char *suffix) {
    if (!*suffix || !strcasecmp(suffix, "B")) return 0;
    const char *unit = strchr(units, toupper((unsigned char)*suffix));
    const char *rest = suffix + 1;
    if (!unit || (*rest && strcasecmp(rest, "B") != 0 && strcasecmp(rest, "iB") != 0)) return -1;
    return (int)(unit - units) + 1;
}

bool size_parse(const char *text, int64_t *bytes, struct error *error) {
    const char *start = text + strspn(text, " ");
    char *end;
    long double number = strtold(start, &end);
    bool decimal = end > start && end == start + strspn(start, "0123456789.");
    int power = unit_power(end + strspn(end, " "));
    if (!decimal || power < 0 || (power == 0 && number != floorl(number)))
        return fail(error, "\"%s\" is not a size; write one like 512M, 24G or 1.5TiB", text);
    number = ldexpl(number, 10 * power);
    if (number >= 0x1p62L) return fail(error, "the size \"%s\" is too large", text);
    *bytes = (int64_t)number;
    return true;
}

struct size_text size_format(int64_t bytes) {
    struct size_text out;
    if (bytes > -KIB && bytes < KIB) {
        snprintf(out.text, sizeof out.text, "%" PRId64 " byte%s", bytes, bytes == 1 ? "" : "s");
        return out;
    }
    double value = (double)bytes / 1024;
    const char *unit = units;
    for (; fabs(value) >= 1023.95 && unit[1]; unit++) value /= 1024;
    snprintf(out.text, sizeof out.text, "%.1f %ciB", value, *unit);
    return out;
}
