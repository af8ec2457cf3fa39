/* What the user hands to kmoe: texts, and lists of token ids. */
#include "client/cli/input.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/command.h"
#include "proto/support/size.h"

#define INPUT_LIMIT (256 * MIB)
#define SPACE " \t\r\n\v\f"

const char *input_name(const char *path) {
    return strcmp(path, "-") != 0 ? path : "standard input";
}

static bool read_stream(FILE *stream, const char *name, struct input *input, struct error *error) {
    for (size_t room = 64 * KIB; !feof(stream); room = 2 * room > INPUT_LIMIT ? INPUT_LIMIT + 1 : 2 * room) {
        char *bytes = realloc(input->bytes, room + 1);
        if (!bytes) return fail_memory(error);
        input->bytes = bytes;
        input->length += fread(bytes + input->length, 1, room - input->length, stream);
        bytes[input->length] = '\0';
        if (ferror(stream)) return fail(error, "cannot read %s: %s", name, strerror(errno));
        if (input->length > INPUT_LIMIT)
            return fail(error, "%s is more than %s; split it", name, size_format(INPUT_LIMIT).text);
    }
    return true;
}

bool input_read(const char *path, struct input *input, struct error *error) {
    *input = (struct input){0};
    FILE *stream = strcmp(path, "-") != 0 ? fopen(path, "rbe") : stdin;
    if (!stream) return fail(error, "cannot open %s: %s", path, strerror(errno));
    bool ok = read_stream(stream, input_name(path), input, error);
    if (stream != stdin) fclose(stream);
    if (!ok || !input->bytes) return false;
    if (!strncmp(input->bytes, "\xff\xfe", 2) || !strncmp(input->bytes, "\xfe\xff", 2))
        return fail(error, "%s is UTF-16; save it as UTF-8", input_name(path));
    if (!strncmp(input->bytes, "\xef\xbb\xbf", 3)) {
        input->length -= 3;
        memmove(input->bytes, input->bytes + 3, input->length + 1);
    }
    return true;
}

/* White space, with the no-break space that comes with text copied from a page. */
static const char *skip_space(const char *at) {
    for (at += strspn(at, SPACE); !strncmp(at, "\xc2\xa0", 2); at += strspn(at, SPACE)) at += 2;
    return at;
}

static bool parse_ids(const char *text, struct id_list *list, struct error *error) {
    int32_t *ids = reallocarray(list->ids, list->count + strlen(text) / 2 + 1, sizeof *ids);
    if (!ids) return fail_memory(error);
    list->ids = ids;
    const char *at = skip_space(text);
    bool bracket = *at == '[';
    at = skip_space(at + bracket);
    while (*at && !(bracket && *at == ']')) {
        char *end;
        long long id = strtoll(at, &end, 10);
        if (*at == ',') return fail(error, "an id is missing before item %zu", list->count + 1);
        if (*at < '0' || *at > '9' || id > INT32_MAX || (skip_space(end) == end && !strchr(",]", *end))) {
            size_t length = strcspn(at, SPACE ",");
            return fail(error, "item %zu, \"%.*s\", is not a token id; write whole numbers from 0 up, as in 1,2,3",
                        list->count + 1, length < 40 ? (int)length : 40, at);
        }
        ids[list->count++] = (int32_t)id;
        at = skip_space(end);
        at = skip_space(at + (*at == ','));
    }
    if (bracket && !*at) return fail(error, "the list has no closing bracket; it may have been cut short");
    if (bracket && *skip_space(at + 1)) return fail(error, "there is more after the list's closing bracket");
    return true;
}

int ids_read(const char *argument, struct id_list *list, struct error *error) {
    if (*argument != '@') return parse_ids(argument, list, error) ? EXIT_SUCCESS : EXIT_USAGE;
    struct input input;
    bool ok = input_read(argument + 1, &input, error);
    if (ok && strlen(input.bytes) != input.length) {
        ok = fail(error, "%s is not UTF-8 text; write the ids as in 1,2,3", input_name(argument + 1));
    } else if (ok && !parse_ids(input.bytes, list, error)) {
        error_prefix(error, "%s", input_name(argument + 1));
        ok = false;
    }
    free(input.bytes);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
