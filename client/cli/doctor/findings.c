/* What the checks of kmoe doctor share: the machine's files, and how a finding is printed. */
#include "client/cli/doctor/findings.h"

#include <stdarg.h>
#include <unistd.h>

#include "client/cli/terminal.h"
#include "proto/support/kernel_files.h"

enum { MARGIN = 20, WIDTH = 100 };

static void print_wrapped(const char *text) {
    while (*text) {
        const char *space = strlen(text) > WIDTH - MARGIN ? memrchr(text, ' ', WIDTH - MARGIN + 1) : NULL;
        const char *end = space ? space : strlen(text) > WIDTH - MARGIN ? strchrnul(text, ' ') : text + strlen(text);
        terminal_write((struct span){text, (size_t)(end - text)}, stdout);
        text = end + (*end != '\0');
        printf("\n%*s", *text ? MARGIN : 0, "");
    }
}

void finding(struct doctor *doctor, enum verdict verdict, const char *topic, const char *format, ...) {
    static const char *const words[] = {"ok", "note", "change", "fault"}, *const colours[] = {"32", "36", "33", "1;31"};
    doctor->changes += verdict == VERDICT_CHANGE;
    doctor->faults += verdict == VERDICT_FAULT;
    if (terminal_has_colour(stdout))
        printf("\033[%sm%-8s\033[0m%-12s", colours[verdict], words[verdict], topic);
    else
        printf("%-8s%-12s", words[verdict], topic);
    struct file_line line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.text, sizeof line.text, format, arguments);
    va_end(arguments);
    print_wrapped(line.text);
}

void remedy(const char *format, ...) {
    printf("%*s$ ", MARGIN + 2, "");
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

struct file_line read_line(const struct doctor *doctor, const char *file, const char *key) {
    struct file_line line, value = {""};
    FILE *stream = kernel_file_open(doctor->root, file);
    while (stream && fgets(line.text, sizeof line.text, stream)) {
        if (strncmp(line.text, key, strlen(key)) != 0) continue;
        const char *rest = line.text + strlen(key);
        rest += strspn(rest, ": \t");
        snprintf(value.text, sizeof value.text, "%.*s", (int)strcspn(rest, "\n"), rest);
        break;
    }
    if (stream) fclose(stream);
    return value;
}

int64_t read_number(const struct doctor *doctor, const char *file, const char *key, int64_t absent) {
    return kernel_file_number(doctor->root, file, key, absent);
}

bool exists(const struct doctor *doctor, const char *file) {
    return !access(path_of("%s/%s", doctor->root, file).text, F_OK);
}

bool has_word(const char *text, const char *word) {
    for (const char *at = text; (at = strstr(at, word)); at++)
        if ((at == text || at[-1] == ' ') && strchr(" ", at[strlen(word)])) return true;
    return false;
}
