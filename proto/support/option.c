/* Option values, the command line and the help text. */
#include "proto/support/option.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "proto/support/llama_flags.h"
#include "proto/support/size.h"

static bool parse_flag(const char *text, bool *value, struct error *error) {
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        if (strcasecmp(text, words[i]) != 0) continue;
        *value = i % 2;
        return true;
    }
    return fail(error, "\"%s\" is neither true nor false", text);
}

static bool check_bounds(const char *text, double value, double min, double max, struct error *error) {
    if (value < min) return fail(error, "%s is too small; the least is %.10g", text, min);
    if (value > max) return fail(error, "%s is too large; the most is %.10g", text, max);
    return true;
}

static bool bounded(const struct option_spec *option) {
    return option->min != 0 || option->max != 0;
}

static bool parse_int(const struct option_spec *option, const char *text, int *value, struct error *error) {
    char *end;
    long long number = strtoll(text, &end, 10);
    if (end == text || *end) return fail(error, "\"%s\" is not a whole number; write it in digits alone", text);
    if (bounded(option) && !check_bounds(text, (double)number, option->min, option->max, error)) return false;
    if (!check_bounds(text, (double)number, INT_MIN, INT_MAX, error)) return false;
    *value = (int)number;
    return true;
}

static bool parse_real(const struct option_spec *option, const char *text, double *value, struct error *error) {
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !isfinite(number)) return fail(error, "\"%s\" is not a number like 2 or 0.7", text);
    if (bounded(option) && !check_bounds(text, number, option->min, option->max, error)) return false;
    *value = number;
    return true;
}

static bool parse_uint64(const char *text, uint64_t *value, struct error *error) {
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 10);
    if (end == text || *end || errno || strchr(text, '-'))
        return fail(error, "\"%s\" is not a whole number from 0 to 2^64 - 1", text);
    *value = number;
    return true;
}

static bool replace_text(char **value, const char *prefix, const char *text, struct error *error) {
    char *copy;
    if (asprintf(&copy, "%s%s", prefix, text) < 0) return fail_memory(error);
    free(*value);
    *value = copy;
    return true;
}

static bool parse_path(const char *text, char **value, struct error *error) {
    if (!*text) return fail(error, "the path is empty");
    const char *home = getenv("HOME");
    if (home && !strncmp(text, "~/", 2)) return replace_text(value, home, text + 1, error);
    return replace_text(value, "", text, error);
}

static bool append_item(struct option_list *list, const char *text, struct error *error) {
    char **items = reallocarray(list->items, (size_t)list->count + 1, sizeof *items);
    if (!items) return fail_memory(error);
    list->items = items;
    items[list->count] = strdup(text);
    if (!items[list->count]) return fail_memory(error);
    list->count++;
    return true;
}

bool option_set(const struct option_spec *option, void *values, const char *text, struct error *error) {
    void *member = (char *)values + option->offset;
    switch (option->kind) {
    case OPTION_FLAG:
        return parse_flag(text, member, error);
    case OPTION_TEXT:
        return replace_text(member, "", text, error);
    case OPTION_PATH:
        return parse_path(text, member, error);
    case OPTION_INT:
        return parse_int(option, text, member, error);
    case OPTION_REAL:
        return parse_real(option, text, member, error);
    case OPTION_UINT64:
        return parse_uint64(text, member, error);
    case OPTION_SIZE:
        return size_parse(text, member, error);
    case OPTION_LIST:
        return append_item(member, text, error);
    }
    return fail(error, "the option has no kind");
}

bool options_set_defaults(const struct option_spec *table, void *values, struct error *error) {
    for (const struct option_spec *option = table; option->name; option++)
        if (option->fallback && !option_set(option, values, option->fallback, error)) return false;
    return true;
}

const struct option_spec *option_find(const struct option_spec *table, const char *name, size_t length) {
    for (const struct option_spec *option = table; option->name; option++) {
        if (strlen(option->name) != length) continue;
        size_t same = 0;
        while (same < length && option->name[same] == (name[same] == '_' ? '-' : tolower((unsigned char)name[same])))
            same++;
        if (same == length) return option;
    }
    return NULL;
}

/* The option that "--name", "--name=value" or "-n" names, and any value that comes with it. */
static const struct option_spec *find_flag(const struct option_spec *table, const char *argument, const char **value) {
    *value = NULL;
    if (argument[1] == '-') {
        const char *end = strchrnul(argument, '=');
        if (*end) *value = end + 1;
        return option_find(table, argument + 2, (size_t)(end - argument) - 2);
    }
    for (const struct option_spec *option = table; option->name; option++)
        if (option->letter == argument[1] && !argument[2]) return option;
    return NULL;
}

/* A flag that the table lacks may be llama.cpp's name for one of its options. NULL sets the error. */
static const struct option_spec *find_other_name(const struct option_spec *table, const char *argument,
                                                 struct error *error) {
    size_t length = argument[1] == '-' ? strcspn(argument, "=") : strlen(argument);
    const struct llama_flag *flag = llama_flag_find(argument, length);
    const struct option_spec *option =
        flag && flag->option ? option_find(table, flag->option, strlen(flag->option)) : NULL;
    if (!flag)
        error_set(error, "unknown option %s; --help lists them", argument);
    else if (!option)
        error_set(error, "unknown option %.*s, which is llama.cpp's; %s", (int)length, argument, flag->advice);
    return option;
}

bool options_parse(const struct option_spec *table, void *values, bool *given, int *count, char **arguments,
                   bool stop_at_operand, struct error *error) {
    int operands = 0;
    bool reading = true;
    for (int i = 0; i < *count; i++) {
        char *argument = arguments[i];
        if (!reading || argument[0] != '-' || !argument[1]) {
            arguments[operands++] = argument;
            reading = reading && !stop_at_operand;
            continue;
        }
        if (!strcmp(argument, "--")) {
            reading = false;
            continue;
        }
        const char *value;
        const struct option_spec *option = find_flag(table, argument, &value);
        if (!option && !(option = find_other_name(table, argument, error))) return false;
        if (!value && option->kind == OPTION_FLAG) value = "true";
        if (!value && i + 1 == *count) return fail(error, "--%s needs a value: %s", option->name, option->value_name);
        if (!option_set(option, values, value ? value : arguments[++i], error)) {
            error_prefix(error, "--%s", option->name);
            return false;
        }
        if (given) given[option - table] = true;
    }
    *count = operands;
    return true;
}

enum { HELP_COLUMN = 30, HELP_WIDTH = 100 };

/* Breaks `text` at spaces into lines that start at the help column; the stream is at `column` now. */
static void print_wrapped(const char *text, int column, FILE *stream) {
    if (column >= HELP_COLUMN - 1) {
        fputc('\n', stream);
        column = 0;
    }
    do {
        const char *end = text + strlen(text);
        if (end - text > HELP_WIDTH - HELP_COLUMN) {
            const char *space = memrchr(text, ' ', HELP_WIDTH - HELP_COLUMN);
            if (space) end = space;
        }
        fprintf(stream, "%*s%.*s\n", HELP_COLUMN - column, "", (int)(end - text), text);
        text = *end ? end + 1 : end;
        column = 0;
    } while (*text);
}

void options_print_help(const struct option_spec *table, FILE *stream) {
    for (const struct option_spec *option = table; option->name; option++) {
        int column = option->letter ? fprintf(stream, "  -%c, ", option->letter) : fprintf(stream, "      ");
        column += fprintf(stream, "--%s", option->name);
        if (option->value_name) column += fprintf(stream, " %s", option->value_name);
        char text[1024];
        if (option->fallback)
            snprintf(text, sizeof text, "%s (default: %s)", option->help, option->fallback);
        else
            snprintf(text, sizeof text, "%s", option->help);
        print_wrapped(text, column, stream);
    }
}

void options_free(const struct option_spec *table, void *values) {
    for (const struct option_spec *option = table; option->name; option++) {
        void *member = (char *)values + option->offset;
        if (option->kind == OPTION_TEXT || option->kind == OPTION_PATH) {
            char **text = member;
            free(*text);
            *text = NULL;
        } else if (option->kind == OPTION_LIST) {
            struct option_list *list = member;
            for (int i = 0; i < list->count; i++) free(list->items[i]);
            free(list->items);
            *list = (struct option_list){0};
        }
    }
}
