/* Reading JSON strictly, and within limits. */
#include "client/text/json/read.h"

#include "client/text/tokenizer.h"

enum { MAX_DEPTH = 128, MAX_BYTES = 1 << 30, MAX_VALUES = 4 << 20 };

static bool is_digit_at(struct span text, size_t at) {
    return at < text.length && text.bytes[at] >= '0' && text.bytes[at] <= '9';
}

/* Whether this byte, outside strings, has the neighbours that it needs in a number. */
static bool fits_number(struct span text, size_t at) {
    char byte = text.bytes[at], before = at ? text.bytes[at - 1] : ' ',
         after = at + 1 < text.length ? text.bytes[at + 1] : ' ';
    bool exponent = (byte == 'e' || byte == 'E') && is_digit_at(text, at - 1);
    if (byte == '.') return is_digit_at(text, at - 1) && is_digit_at(text, at + 1);
    if (byte == '-' || byte == '+' || exponent)
        return is_digit_at(text, at + 1) || (exponent && (after == '-' || after == '+'));
    bool leads = byte == '0' &&
                 (strchr("[,: \n\r\t", before) || (before == '-' && (at < 2 || (text.bytes[at - 2] | 32) != 'e')));
    return !leads || !is_digit_at(text, at + 1);
}

/* json-c's strict mode still takes NaN, "1.", "00", single quotes and control characters. It also spends hundreds of
 * bytes on a value that has two. Returns what is wrong, or NULL, and sets `at`. */
static const char *screen(struct span text, size_t *at) {
    bool quoted = false;
    size_t values = 0;
    for (*at = 0; *at < text.length; ++*at) {
        char byte = text.bytes[*at];
        if (quoted && (uint8_t)byte < ' ') return "a control character in a string, which needs an escape";
        if (byte == '"') quoted = !quoted;
        if (quoted) *at += byte == '\\';
        if (quoted || byte == '"') continue;
        if (!byte || !strchr("{}[],: \n\r\t0123456789+-.eEtrufalsn", byte)) return "unexpected character";
        if (!fits_number(text, *at)) return "a malformed number";
        values += byte == '{' ? 8 : byte == '[' ? 2 : byte == ',';
        if (values > MAX_VALUES) return "too many values";
    }
    return NULL;
}

size_t json_tree_bytes(struct span text) {
    enum { ARRAY_BYTES = 224, VALUE_BYTES = 128 };
    size_t bytes = VALUE_BYTES + text.length;
    bool quoted = false;
    for (size_t at = 0; at < text.length; at++) {
        char byte = text.bytes[at];
        if (byte == '"') quoted = !quoted;
        if (quoted) at += byte == '\\';
        if (quoted) continue;
        if (byte == '{') bytes += JSON_OBJECT_BYTES;
        if (byte == ':') bytes += JSON_MEMBER_BYTES;
        if (byte == '[') bytes += ARRAY_BYTES;
        if (byte == ',') bytes += VALUE_BYTES;
    }
    return bytes;
}

bool json_read(struct span text, struct json_object **value, struct error *error) {
    *value = NULL;
    size_t at = text.length > MAX_BYTES ? MAX_BYTES : utf8_valid_length(text);
    const char *fault = at == MAX_BYTES ? "too long" : at < text.length ? "not UTF-8" : screen(text, &at);
    struct json_tokener *tokener =
        fault || !memory_take(json_tree_bytes(text)) ? NULL : json_tokener_new_ex(MAX_DEPTH + 1);
    if (!fault && !tokener) fault = "out of memory";
    if (tokener) {
        json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
        *value = json_tokener_parse_ex(tokener, text.bytes, (int)text.length);
        at = json_tokener_get_parse_end(tokener);
        if (json_tokener_get_error(tokener) == json_tokener_continue) *value = json_tokener_parse_ex(tokener, "", 1);
        if (json_tokener_get_error(tokener)) fault = json_tokener_error_desc(json_tokener_get_error(tokener));
        json_tokener_free(tokener);
    }
    if (fault && error) error_set(error, "%s at byte %zu", fault, at);
    return !fault;
}

struct span json_text(struct json_object *value) {
    if (!json_object_is_type(value, json_type_string)) return span_of("");
    return (struct span){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

size_t json_count(struct json_object *value) {
    return json_object_is_type(value, json_type_array) ? json_object_array_length(value) : 0;
}
