/* Python's two ways to fill in a string: % and str.format. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>

#include "client/text/jinja/runtime.h"

enum { MAX_PRECISION = 100 };

struct field {
    char align; /* '<', '>', '^', '=' for zeros after the sign, or 0 */
    char fill, sign, type;
    int64_t width, precision; /* -1 if not given */
};

struct format_cursor {
    struct work *work;
    const struct text *text;
    size_t at;
};

/* The next byte, if it is one of these, or else 0. */
static char take_any(struct format_cursor *cursor, const char *bytes) {
    char byte = cursor->at < cursor->text->length ? cursor->text->bytes[cursor->at] : '\0';
    if (!byte || !strchr(bytes, byte)) return 0;
    cursor->at++;
    return byte;
}

static int64_t take_count(struct format_cursor *cursor) {
    int64_t count = -1;
    for (char digit; count < INT32_MAX && (digit = take_any(cursor, "0123456789"));)
        count = (count < 0 ? 0 : 10 * count) + digit - '0';
    return count;
}

static const struct text *take_until(struct format_cursor *cursor, const char *stops) {
    size_t start = cursor->at;
    while (cursor->at < cursor->text->length &&
           !take_any(&(struct format_cursor){NULL, cursor->text, cursor->at}, stops))
        cursor->at++;
    work_scan(cursor->work, 4 * (cursor->at - start));
    return text_slice(cursor->work, cursor->text, start, cursor->at);
}

_Noreturn static void refuse_format(const struct format_cursor *cursor) {
    work_fail(cursor->work, "cannot read the format \"%.*s\" at byte %zu", QUOTED(cursor->text), cursor->at);
}

static void put_number(struct work *work, struct text_builder *out, struct value value, const struct field *field) {
    need_defined(work, value);
    if (!is_number(value)) work_fail(work, "the format %c needs a number, and has %s", field->type, value_type(value));
    if (field->precision > MAX_PRECISION) work_fail(work, "a format has more than %d decimals", MAX_PRECISION);
    work_spend(work, 16);
    if (field->sign && !signbit(real_of(value))) put_format(work, out, "%c", field->sign);
    if (strchr("eEfFgG", field->type))
        return put_format(work, out, (char[]){'%', '.', '*', field->type, 0},
                          field->precision < 0 ? 6 : (int)field->precision, real_of(value));
    value = filter_run(work, text_of(work, span_of("int"), false), value, (struct arguments){0});
    if (strchr("di", field->type)) return put_repr(work, out, value);
    int64_t number = need_count(work, value, "");
    put_format(work, out, (char[]){'%', 's', '%', 'l', 'l', field->type, 0}, number < 0 ? "-" : "", llabs(number));
}

static void put_field(struct work *work, struct text_builder *out, struct value value, const struct field *field) {
    struct text_builder *plain = builder_create(work);
    bool numeric = field->type != 's' && field->type != 'r';
    if (numeric)
        put_number(work, plain, value, field);
    else
        (field->type == 'r' ? put_repr : put_value)(work, plain, value);
    value = built_value(work, plain);
    if (!numeric && field->precision >= 0)
        value = get_slice(work, value, (struct value[]){NONE, integer_value(field->precision), NONE});
    int64_t lack = field->width - (int64_t)value_length(work, value);
    int64_t before = field->align == '<' ? 0 : field->align == '^' ? lack / 2 : lack;
    size_t sign = field->align == '=' && value.text->length && strchr("+- ", *value.text->bytes);
    put_slice(work, out, value.text, 0, sign);
    for (int64_t i = 0; i < before; i++) put_character(work, out, field->fill, false);
    put_slice(work, out, value.text, sign, value.text->length);
    for (int64_t i = before < 0 ? 0 : before; i < lack; i++) put_character(work, out, field->fill, false);
}

static struct value named_value(struct work *work, const struct list *dict, const struct text *name) {
    const struct value *found = dict ? dict_find(work, dict, string_value(name)) : NULL;
    if (!found) work_fail(work, "the format has no value for \"%.*s\"", QUOTED(name));
    return *found;
}

static struct value numbered_value(struct work *work, const struct list *values, size_t index) {
    if (index >= values->count) work_fail(work, "the format needs more than %zu values", values->count);
    return values->items[index];
}

static struct field read_percent_field(struct format_cursor *cursor) {
    struct field field = {.fill = ' ', .precision = -1};
    for (char flag; (flag = take_any(cursor, "-0+ "));) {
        if (flag == '-' || (flag == '0' && !field.align)) field.align = flag == '-' ? '<' : '=';
        if (flag == '+' || (flag == ' ' && !field.sign)) field.sign = flag;
    }
    field.width = take_count(cursor);
    if (take_any(cursor, ".") && (field.precision = take_count(cursor)) < 0) field.precision = 0;
    if (!(field.type = take_any(cursor, "srdixXoeEfFgG"))) refuse_format(cursor);
    if (field.align == '=' && strchr("sr", field.type)) field.align = '>';
    if (field.align == '=') field.fill = '0';
    return field;
}

struct value format_percent(struct work *work, const struct text *format, struct value values) {
    struct list given = values.kind == VALUE_TUPLE ? *values.list : (struct list){&values, 1, 1};
    struct format_cursor cursor = {work, format, 0};
    struct text_builder *out = builder_create(work);
    size_t used = 0;
    while (put_text(work, out, take_until(&cursor, "%")), take_any(&cursor, "%")) {
        if (take_any(&cursor, "%")) {
            put_slice(work, out, format, cursor.at - 1, cursor.at);
            continue;
        }
        struct value value;
        if (take_any(&cursor, "(")) {
            value = named_value(work, values.kind == VALUE_DICT ? values.list : NULL, take_until(&cursor, ")"));
            take_any(&cursor, ")");
        } else {
            value = numbered_value(work, &given, used++);
        }
        struct field field = read_percent_field(&cursor);
        put_field(work, out, value, &field);
    }
    if (used < given.count && values.kind != VALUE_DICT && values.kind != VALUE_LIST && values.kind != VALUE_UNDEFINED)
        work_fail(work, "the format uses only %zu of its %zu values", used, given.count);
    return built_value(work, out);
}

/* What follows a field's colon. */
static struct field read_brace_field(struct format_cursor *cursor, struct value value) {
    struct field field = {.fill = ' ', .precision = -1};
    struct format_cursor second = {NULL, cursor->text, cursor->at + 1};
    if ((field.align = take_any(&second, "<>^")) && isprint((uint8_t)cursor->text->bytes[cursor->at]) &&
        cursor->text->bytes[cursor->at] != '}')
        field.fill = cursor->text->bytes[cursor->at], cursor->at = second.at;
    else
        field.align = take_any(cursor, "<>^");
    field.sign = take_any(cursor, "+ ");
    if (take_any(cursor, "0")) field.fill = '0', field.align = field.align || !is_number(value) ? field.align : '=';
    field.width = take_count(cursor);
    if (take_any(cursor, ".")) field.precision = take_count(cursor);
    field.type = take_any(cursor, "sdxXoeEfFgG");
    if (!field.type)
        field.type = value.kind == VALUE_INTEGER ? 'd' : is_number(value) && field.precision >= 0 ? 'g' : 's';
    if (!field.align) field.align = is_number(value) ? '>' : '<';
    return field;
}

struct value format_braces(const struct builtin_call *call) {
    struct work *work = call->work;
    struct format_cursor cursor = {work, call->self.text, 0};
    struct text_builder *out = builder_create(work);
    size_t used = 0;
    for (char brace; put_text(work, out, take_until(&cursor, "{}")), (brace = take_any(&cursor, "{}"));) {
        if (take_any(&cursor, (char[]){brace, 0})) {
            put_slice(work, out, cursor.text, cursor.at - 1, cursor.at);
            continue;
        }
        if (brace == '}') refuse_format(&cursor);
        int64_t index = take_count(&cursor);
        const struct text *name = take_until(&cursor, "!:}");
        struct value value = name->length
                                 ? named_value(work, &call->given.named, name)
                                 : numbered_value(work, &call->given.positional, index < 0 ? used++ : (size_t)index);
        struct field field = {.type = 's', .precision = -1};
        if (take_any(&cursor, "!")) {
            struct text_builder *plain = builder_create(work);
            (take_any(&cursor, "rs") == 'r' ? put_repr : put_value)(work, plain, value);
            value = built_value(work, plain);
        }
        if (take_any(&cursor, ":")) field = read_brace_field(&cursor, value);
        if (!take_any(&cursor, "}")) refuse_format(&cursor);
        put_field(work, out, value, &field);
    }
    return built_value(work, out);
}
