/* Values as text: Python's str, repr and json.dumps, and HTML's escapes. */
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

#include "client/text/jinja/value.h"

static void put_integer(struct work *work, struct text_builder *out, whole integer) {
    char digits[48] = "", *start = digits + sizeof digits - 1;
    if (integer < 0) put_ascii(work, out, "-");
    do *--start = (char)('0' + abs((int)(integer % 10)));
    while (integer /= 10);
    put_ascii(work, out, start);
}

/* The fewest digits that read back as the same number. */
static void put_real(struct work *work, struct text_builder *out, double real) {
    if (!isfinite(real)) return put_ascii(work, out, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
    char text[32];
    int decimals = -1;
    do snprintf(text, sizeof text, "%.*e", ++decimals, real);
    while (strtod(text, NULL) != real);
    work_spend(work, 8 * (size_t)decimals);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) return put_ascii(work, out, text);
    put_format(work, out, "%.*f", decimals > exponent ? decimals - exponent : 1, real);
}

static bool is_printable(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void put_quoted(struct work *work, struct text_builder *out, const struct text *text) {
    const char *quote = memchr(text->bytes, '\'', text->length) && !memchr(text->bytes, '"', text->length) ? "\"" : "'";
    size_t done = 0;
    work_scan(work, 4 * text->length);
    put_ascii(work, out, quote);
    for (size_t at = 0, start = 0; at < text->length; start = at) {
        int32_t character = text_next(text, &at);
        if (character != *quote && character != '\\' && is_printable(character)) continue;
        put_slice(work, out, text, done, start);
        done = at;
        if (character == *quote || character == '\\')
            put_format(work, out, "\\%c", character);
        else if (character == '\t' || character == '\n' || character == '\r')
            put_format(work, out, "\\%c", "tn..r"[character - '\t']);
        else
            put_format(work, out,
                       character < 0x100     ? "\\x%02x"
                       : character < 0x10000 ? "\\u%04x"
                                             : "\\U%08x",
                       character);
    }
    put_slice(work, out, text, done, text->length);
    put_ascii(work, out, quote);
}

static void put_members(struct work *work, struct text_builder *out, struct value value) {
    bool dict = value.kind >= VALUE_DICT, tuple = value.kind == VALUE_TUPLE;
    work_enter(work);
    put_ascii(work, out, value.kind == VALUE_NAMESPACE ? "<Namespace {" : dict ? "{" : tuple ? "(" : "[");
    for (size_t i = 0; i < value.list->count; i++) {
        if (i) put_ascii(work, out, dict && i % 2 ? ": " : ", ");
        put_repr(work, out, value.list->items[i]);
    }
    if (tuple && value.list->count == 1) put_ascii(work, out, ",");
    put_ascii(work, out, value.kind == VALUE_NAMESPACE ? "}>" : dict ? "}" : tuple ? ")" : "]");
    work_leave(work);
}

void put_repr(struct work *work, struct text_builder *out, struct value value) {
    switch (value.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return put_ascii(work, out, value_type(value));
    case VALUE_BOOLEAN:
        return put_ascii(work, out, value.integer ? "True" : "False");
    case VALUE_INTEGER:
        return put_integer(work, out, value.integer);
    case VALUE_REAL:
        return put_real(work, out, value.real);
    case VALUE_STRING:
        return put_quoted(work, out, value.text);
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_GENERATOR:
    case VALUE_DICT:
    case VALUE_NAMESPACE:
        return put_members(work, out, value);
    default:
        return put_format(work, out, "<%s>", value_type(value));
    }
}

void put_value(struct work *work, struct text_builder *out, struct value value) {
    if (value.kind == VALUE_STRING)
        put_text(work, out, value.text);
    else if (value.kind > VALUE_UNDEFINED)
        put_repr(work, out, value);
}

const struct text *value_text(struct work *work, struct value value) {
    if (value.kind == VALUE_STRING) return value.text;
    struct text_builder *out = builder_create(work);
    put_value(work, out, value);
    return builder_text(work, out);
}

struct value value_escaped(struct work *work, struct value value) {
    static const char special[] = "&<>'\"", *const names[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (value.markup) return value;
    const struct text *text = value_text(work, value);
    struct text_builder *out = builder_create(work);
    size_t done = 0;
    work_scan(work, 4 * text->length);
    for (size_t at = 0; at < text->length; at++) {
        const char *found = memchr(special, text->bytes[at], sizeof special - 1);
        if (!found) continue;
        put_slice(work, out, text, done, at);
        put_ascii(work, out, names[found - special]);
        done = at + 1;
    }
    put_slice(work, out, text, done, text->length);
    return (struct value){.kind = VALUE_STRING, .markup = true, .text = builder_text(work, out)};
}

static void put_json_string(struct work *work, struct text_builder *out, const struct text *text, bool ascii) {
    static const char special[] = "\"\\\b\f\n\r\t";
    size_t done = 0;
    work_scan(work, text->length);
    put_ascii(work, out, "\"");
    for (size_t at = 0, start = 0; at < text->length; start = at) {
        int32_t character = text_next(text, &at);
        if (character >= ' ' && character != '"' && character != '\\' && !(ascii && character > '~')) continue;
        put_slice(work, out, text, done, start);
        done = at;
        const char *found = character < 0x80 ? memchr(special, character, sizeof special - 1) : NULL;
        if (found)
            put_format(work, out, "\\%c", "\"\\bfnrt"[found - special]);
        else if (character < 0x10000)
            put_format(work, out, "\\u%04x", character);
        else
            put_format(work, out, "\\u%04x\\u%04x", 0xd7c0 + (character >> 10), 0xdc00 + (character & 0x3ff));
    }
    put_slice(work, out, text, done, text->length);
    put_ascii(work, out, "\"");
}

static void put_line_break(struct work *work, struct text_builder *out, const struct json_style *style, int level) {
    if (!style->indent) return;
    put_ascii(work, out, "\n");
    while (level--) put_text(work, out, style->indent);
}

static void put_json_key(struct work *work, struct text_builder *out, struct value key,
                         const struct json_style *style) {
    if (key.kind > VALUE_STRING) work_fail(work, "%s cannot be a key in JSON", value_type(key));
    if (key.kind != VALUE_STRING) put_ascii(work, out, "\"");
    put_json(work, out, key, style, 0);
    if (key.kind != VALUE_STRING) put_ascii(work, out, "\"");
    put_text(work, out, style->colon);
}

static void put_json_members(struct work *work, struct text_builder *out, struct value value,
                             const struct json_style *style, int level) {
    bool dict = value.kind == VALUE_DICT;
    struct list items = dict ? *dict_pairs(work, value.list).list : *value.list;
    if (dict && style->sorted) values_sort(work, items.items, value_items(work, value).items, items.count, false);
    work_enter(work);
    put_ascii(work, out, dict ? "{" : "[");
    for (size_t i = 0; i < items.count; i++) {
        if (i) put_text(work, out, style->comma);
        put_line_break(work, out, style, level + 1);
        if (dict) put_json_key(work, out, items.items[i].list->items[0], style);
        put_json(work, out, dict ? items.items[i].list->items[1] : items.items[i], style, level + 1);
    }
    if (items.count) put_line_break(work, out, style, level);
    put_ascii(work, out, dict ? "}" : "]");
    work_leave(work);
}

void put_json(struct work *work, struct text_builder *out, struct value value, const struct json_style *style,
              int level) {
    need_defined(work, value);
    if (value.kind == VALUE_NONE)
        put_ascii(work, out, "null");
    else if (value.kind == VALUE_BOOLEAN)
        put_ascii(work, out, value.integer ? "true" : "false");
    else if (value.kind == VALUE_REAL && !isfinite(value.real))
        put_ascii(work, out, isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
    else if (is_number(value))
        put_repr(work, out, value);
    else if (value.kind == VALUE_STRING)
        put_json_string(work, out, value.text, style->ascii);
    else if (is_listed(value) || value.kind == VALUE_DICT)
        put_json_members(work, out, value, style, level);
    else
        work_fail(work, "%s cannot be written as JSON", value_type(value));
}

const struct text *value_plain_text(struct work *work, struct value value) {
    if (value.kind == VALUE_STRING) return value.text;
    struct text_builder *out = builder_create(work);
    struct json_style style = {.comma = literal_value(work, ", ").text, .colon = literal_value(work, ": ").text};
    if (value.kind > VALUE_NONE) put_json(work, out, value, &style, 0);
    return builder_text(work, out);
}
