/* Options from a configuration file of "name = value" lines. */
#include "proto/support/option.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 1 << 20 };

struct option_reader {
    const struct option_spec *table;
    void *values;
    const bool *given;
    const char *path;
    int line;
    int *line_of; /* [rows]: where each option was set, or 0 */
};

/* The bytes of a space, a tab, or the no-break space that comes with text pasted from a web page; otherwise 0. */
static int blank_at(const char *text) {
    if (*text == ' ' || *text == '\t') return 1;
    return strncmp(text, "\xc2\xa0", 2) ? 0 : 2;
}

static char *trim(char *text) {
    while (blank_at(text)) text += blank_at(text);
    char *end = text;
    for (char *at = text; *at;) {
        int blank = blank_at(at);
        at += blank ? blank : 1;
        if (!blank) end = at;
    }
    *end = 0;
    return text;
}

/* What follows the "=", without its quotes and comment. A # inside a word, as in a path, starts no comment. */
static char *unquote(char *text, struct error *error) {
    text = trim(text);
    if (!strncmp(text, "“", strlen("“")) || !strncmp(text, "‘", strlen("‘"))) {
        error_set(error, "the value is in curly quotes; use straight ones, or none");
        return NULL;
    }
    if (*text == '"' || *text == '\'') {
        char *close = strchr(text + 1, *text);
        const char *rest = close ? trim(close + 1) : NULL;
        if (!rest || (*rest && *rest != '#')) {
            error_set(error, "the value opens with %c and does not end with one", *text);
            return NULL;
        }
        *close = 0;
        return text + 1;
    }
    for (char *mark = strchr(text, '#'); mark; mark = strchr(mark + 1, '#')) {
        if (mark > text && mark[-1] != ' ' && mark[-1] != '\t') continue;
        *mark = 0;
        break;
    }
    return trim(text);
}

static bool set_value(const struct option_reader *reader, const struct option_spec *option, const char *value,
                      struct error *error) {
    const char *slash = strrchr(reader->path, '/');
    if (option->kind != OPTION_PATH || !slash || *value == '/' || !strncmp(value, "~/", 2))
        return option_set(option, reader->values, value, error);
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%.*s/%s", (int)(slash - reader->path), reader->path, value) >= PATH_MAX)
        return fail(error, "the path is too long");
    return option_set(option, reader->values, path, error);
}

static bool read_line(struct option_reader *reader, char *line, struct error *error) {
    line = trim(line);
    if (!*line || *line == '#' || *line == ';') return true;
    char *equals = strchr(line, '=');
    if (!equals) return fail(error, "\"%.80s\" has no \"=\"; write NAME = VALUE", line);
    *equals = 0;
    const char *name = trim(line);
    if (!strncmp(name, "--", 2)) name += 2;
    const struct option_spec *option = option_find(reader->table, name, strlen(name));
    if (!option) return fail(error, "unknown key \"%.80s\"; the keys are the flags that --help lists", name);
    if (option->command_line_only) return fail(error, "%s works only on the command line, as --%s", name, option->name);

    ptrdiff_t row = option - reader->table;
    if (reader->line_of[row] && option->kind != OPTION_LIST)
        return fail(error, "%s is already set on line %d; remove one of the two", name, reader->line_of[row]);
    reader->line_of[row] = reader->line;
    const char *value = unquote(equals + 1, error);
    if (!value) return false;
    if (!*value) return fail(error, "%s has no value; give one, or remove the line", name);
    if ((reader->given && reader->given[row]) || set_value(reader, option, value, error)) return true;
    error_prefix(error, "%s", name);
    return false;
}

static bool read_lines(struct option_reader *reader, char *text, struct error *error) {
    if (!strncmp(text, "\xef\xbb\xbf", 3)) text += 3;
    while (*text) {
        char *end = text + strcspn(text, "\r\n");
        char *next = end + (strncmp(end, "\r\n", 2) ? *end != 0 : 2);
        *end = 0;
        reader->line++;
        if (!read_line(reader, text, error)) {
            error_prefix(error, "%s, line %d", reader->path, reader->line);
            return false;
        }
        text = next;
    }
    return true;
}

/* `text` is zeroed, with room for MAX_FILE_BYTES + 1. */
static bool read_text(const char *path, char *text, struct error *error) {
    FILE *file = fopen(path, "re");
    if (!file) return fail(error, "cannot open the configuration file %s: %s", path, strerror(errno));
    size_t size = fread(text, 1, MAX_FILE_BYTES + 1, file);
    int cause = ferror(file) ? errno : 0;
    fclose(file);
    if (cause) return fail(error, "cannot read the configuration file %s: %s", path, strerror(cause));
    if (size > MAX_FILE_BYTES) return fail(error, "%s is over 1 MiB, too large for a configuration file", path);
    if (strlen(text) < size) return fail(error, "%s holds NUL bytes, as UTF-16 does; save it as UTF-8 text", path);
    return true;
}

bool options_read_file(const struct option_spec *table, void *values, const bool *given, const char *path,
                       struct error *error) {
    size_t rows = 0;
    while (table[rows].name) rows++;
    struct option_reader reader = {table, values, given, path, 0, calloc(rows + 1, sizeof(int))};
    char *text = calloc(MAX_FILE_BYTES + 1, 1);
    bool ok = (text && reader.line_of) || fail_memory(error);
    ok = ok && read_text(path, text, error) && read_lines(&reader, text, error);
    free(text);
    free(reader.line_of);
    return ok;
}
