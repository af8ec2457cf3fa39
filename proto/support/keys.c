/* Files of CURVE keys. No message quotes a line, which may be a secret. */
#include "proto/support/keys.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define Z85 "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
/* With the bytes of a no-break space and of a byte order mark. */
#define BLANKS " \t\r\xC2\xA0\xEF\xBB\xBF"

enum { MAX_FILE_BYTES = 4 << 20 };

static bool read_line(char *line, const char *kind, struct key_list *list, struct error *error) {
    char *rest;
    const char *word = strtok_r(line, BLANKS, &rest), *key = word ? strtok_r(NULL, BLANKS, &rest) : NULL;
    if (!word || *word == '#') return true;
    if (strcasecmp(word, *kind == 's' ? "public" : "secret") == 0)
        return fail(error,
                    "this is a %s key, where a %s one belongs; \"kmoe keygen NAME\" writes the secret one to NAME, "
                    "and the public one to NAME.pub",
                    *kind == 's' ? "public" : "secret", kind);
    if (strcasecmp(word, kind) != 0 || !key || strlen(key) != KEY_LETTERS || strspn(key, Z85) != KEY_LETTERS)
        return fail(error, "this is not \"%s\" and a key of %d characters, as \"kmoe keygen\" writes it", kind,
                    KEY_LETTERS);
    struct key *keys = reallocarray(list->keys, list->count + 1, sizeof *keys);
    if (!keys) return fail_memory(error);
    list->keys = keys;
    memcpy(&keys[list->count++], key, sizeof *keys);
    return true;
}

static bool read_lines(FILE *file, const char *path, const char *kind, struct key_list *list, struct error *error) {
    char *text = calloc(MAX_FILE_BYTES + 2, 1), *rest = text;
    if (!text) return fail_memory(error);
    size_t size = fread(text, 1, MAX_FILE_BYTES + 1, file);
    bool ok = ferror(file)            ? fail(error, "cannot read %s: %s", path, strerror(errno))
              : size > MAX_FILE_BYTES ? fail(error, "%s is over the limit of 4 MiB for a file of keys", path)
              : strlen(text) < size   ? fail(error, "%s is UTF-16, or no text at all; save it as UTF-8", path)
                                      : true;
    for (char *at = text; (at = strchr(at, '\r')); at++) *at = at[1] == '\n' ? ' ' : '\n';
    for (int number = 1; ok && rest; number++)
        if (!(ok = read_line(strsep(&rest, "\n"), kind, list, error))) error_prefix(error, "%s: line %d", path, number);
    free(text);
    return ok;
}

static bool read_keys(const char *path, const char *kind, struct key_list *list, struct error *error) {
    *list = (struct key_list){0};
    FILE *file = fopen(path, "re");
    if (!file) return fail(error, "cannot read the key file %s: %s", path, strerror(errno));
    struct stat status;
    bool ok = read_lines(file, path, kind, list, error);
    if (ok && *kind == 's' && fstat(fileno(file), &status) == 0 && status.st_mode & S_IROTH)
        ok = fail(error, "every user can read the secret key in %s; run \"chmod o-r\" on it", path);
    fclose(file);
    return ok;
}

bool keys_read_public(const char *path, struct key_list *list, struct error *error) {
    return read_keys(path, "public", list, error);
}

static bool read_one(const char *path, const char *kind, struct key *key, struct error *error) {
    struct key_list list;
    bool ok = read_keys(path, kind, &list, error) &&
              (list.count == 1 || fail(error, "%s has %d keys, and must have one", path, list.count));
    if (ok) *key = *list.keys;
    free(list.keys);
    return ok;
}

bool key_read_public(const char *path, struct key *key, struct error *error) {
    return read_one(path, "public", key, error);
}

bool key_read_secret(const char *path, struct key *key, struct error *error) {
    return read_one(path, "secret", key, error);
}
