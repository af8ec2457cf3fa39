/* A walk through JSON. It reads brackets, plain strings and sizes itself, and leaves all else to json-c. */
#include "daemon/checkpoint/safetensors/json_walk.h"

#include <ctype.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <string.h>

#include "daemon/checkpoint/checkpoint.h"
#include "kernels/arithmetic.h"

enum { MAX_OTHER_BYTES = 1 << 20, SIZE_DIGITS = 18 };

static char next(struct json_walk *walk) {
    while (isspace((uint8_t)walk->text[walk->at])) walk->at++;
    return walk->failed ? '\0' : walk->text[walk->at];
}

static bool take(struct json_walk *walk, char mark) {
    bool found = next(walk) == mark;
    walk->at += found;
    return found;
}

static bool expect(struct json_walk *walk, char mark) {
    walk->failed = !take(walk, mark);
    return !walk->failed;
}

static struct json_object *parse_value(struct json_walk *walk) {
    struct json_tokener *tokener = walk->failed ? NULL : json_tokener_new_ex(MAX_JSON_DEPTH);
    walk->failed = !tokener;
    if (!tokener) return NULL;
    int length = (int)min64(walk->length - walk->at, MAX_OTHER_BYTES);
    struct json_object *value = json_tokener_parse_ex(tokener, walk->text + walk->at, length);
    walk->failed = json_tokener_get_error(tokener) != json_tokener_success;
    walk->at += min64((int64_t)json_tokener_get_parse_end(tokener), length);
    json_tokener_free(tokener);
    return value;
}

void walk_skip(struct json_walk *walk) {
    json_object_put(parse_value(walk));
}

bool walk_enter(struct json_walk *walk, char bracket) {
    return walk->opened = take(walk, bracket);
}

static bool advance(struct json_walk *walk, char closing) {
    bool first = walk->opened;
    walk->opened = false;
    return !walk->failed && !take(walk, closing) && (first || expect(walk, ','));
}

bool walk_item(struct json_walk *walk) {
    return advance(walk, ']');
}

bool walk_member(struct json_walk *walk, struct metadata_text *key) {
    if (!advance(walk, '}')) return false;
    walk->failed = !walk_string(walk, key);
    return expect(walk, ':');
}

bool walk_string(struct json_walk *walk, struct metadata_text *string) {
    if (next(walk) != '"') {
        walk_skip(walk);
        return false;
    }
    char *start = walk->text + walk->at + 1;
    *string = (struct metadata_text){start, (int64_t)strcspn(start, "\"\\")};
    if (start[string->length] == '"') {
        walk->at += string->length + 2;
    } else {
        struct json_object *decoded = parse_value(walk);
        string->length = json_object_get_string_len(decoded);
        if (decoded) memcpy(start, json_object_get_string(decoded), string->length);
        json_object_put(decoded);
    }
    if (!walk->failed) start[string->length] = '\0';
    return !walk->failed;
}

bool walk_size(struct json_walk *walk, int64_t *size) {
    const char *digits = next(walk) ? walk->text + walk->at : "";
    int count = 0;
    for (*size = 0; count < SIZE_DIGITS && isdigit((uint8_t)digits[count]); count++)
        *size = 10 * *size + digits[count] - '0';
    bool plain = count && !isalnum((uint8_t)digits[count]) && digits[count] != '.';
    if (plain)
        walk->at += count;
    else
        walk_skip(walk);
    return plain;
}

bool walk_end(struct json_walk *walk, const char *what, struct error *error) {
    next(walk);
    if (!walk->failed && walk->at == walk->length) return true;
    int64_t line = 1;
    for (int64_t i = 0; i < walk->at; i++) line += walk->text[i] == '\n';
    return fail(error, "%s is not valid JSON: %s line %" PRId64 "; download it again", what,
                walk->at == walk->length ? "it ends early, at" : "there is a mistake in", line);
}
