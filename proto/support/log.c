/* One line a message on standard error. */
#include "proto/support/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

static enum log_level threshold = LOG_LEVEL_INFO;

void log_set_level(enum log_level level) {
    threshold = level;
}

void log_write(enum log_level level, const char *format, ...) {
    static const char *const labels[] = {"error: ", "warning: ", "", ""};
    if (level > threshold) return;
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s%s\n", program_invocation_short_name, labels[level], text);
}
