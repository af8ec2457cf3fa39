/* One line a message on standard error. */
#include "proto/support/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static enum log_level threshold = LOG_LEVEL_INFO;
static FILE *copy;
static bool to_journal;
static atomic_bool passing;

#define CLEAR_LINE "\r\033[K"

void log_set_level(enum log_level level) {
    threshold = level;
}

bool log_shows(enum log_level level) {
    return level <= threshold;
}

void log_detect_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    char own[48];
    if (!stream || fstat(STDERR_FILENO, &status) != 0) return;
    snprintf(own, sizeof own, "%llu:%llu", (unsigned long long)status.st_dev, (unsigned long long)status.st_ino);
    to_journal = strcmp(stream, own) == 0;
}

void log_set_file(FILE *file) {
    copy = file;
}

static void write_copy(const char *label, const char *text) {
    if (!copy) return;
    char when[32];
    time_t now = time(NULL);
    strftime(when, sizeof when, "%F %T", localtime_r(&now, &(struct tm){0}));
    fprintf(copy, "%s %s%s\n", when, label, text);
    fflush(copy);
}

void log_to_file_only(const char *text) {
    write_copy("", text);
}

void log_show_passing(const char *text) {
    passing = true;
    fprintf(stderr, CLEAR_LINE "%s", text);
}

void log_write(enum log_level level, const char *format, ...) {
    static const char *const labels[] = {"error: ", "warning: ", "", ""};
    if (level > threshold) return;
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (char *at = text; to_journal && (at = strchr(at, '\n'));) *at = ' ';
    if (to_journal)
        fprintf(stderr, "<%c>%s\n", "3467"[level], text);
    else
        fprintf(stderr, "%s%s: %s%s\n", atomic_exchange(&passing, false) ? CLEAR_LINE : "",
                program_invocation_short_name, labels[level], text);
    write_copy(labels[level], text);
}
