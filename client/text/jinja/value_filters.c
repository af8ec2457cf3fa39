/* Filters on numbers and on values of any kind, and JSON. */
#include <math.h>
#include <stdio.h>

#include "client/text/jinja/runtime.h"
#include "client/text/json/read.h"

static struct value or_default(const struct builtin_call *call) {
    bool lacking = call->self.kind == VALUE_UNDEFINED || (value_true(call->at[1]) && !value_true(call->self));
    return !lacking ? call->self : call->at[0].kind ? call->at[0] : literal_value(call->work, "");
}

static struct value length(const struct builtin_call *call) {
    return integer_value(value_length(call->work, call->self));
}

static struct value attribute(const struct builtin_call *call) {
    const struct text *name = need_text(call->work, call->at[0], "the name");
    struct value found = get_attribute(call->work, call->self, name, false);
    return call->self.kind == VALUE_DICT && found.kind != VALUE_FUNCTION ? undefined_value(name) : found;
}

static struct value need_number(const struct builtin_call *call) {
    need_defined(call->work, call->self);
    if (is_number(call->self)) return call->self;
    work_fail(call->work, "%s needs a number, and has %s", call->builtin->name, value_type(call->self));
}

static struct value absolute(const struct builtin_call *call) {
    struct value number = need_number(call);
    if (number.kind == VALUE_REAL) return real_value(fabs(number.real));
    return integer_value(number.integer < 0 ? -number.integer : number.integer);
}

/* A C string, without the white space around it and the underscores between its digits. */
static const char *digits_of(const struct builtin_call *call) {
    const struct text *text = string_method(call->work, "strip", call->self, ABSENT, ABSENT).text;
    char *digits = work_allocate(call->work, text->length + 1, 1), *end = digits;
    work_scan(call->work, 4 * text->length);
    for (size_t i = 0; i < text->length; i++)
        if (text->bytes[i] != '_' || !i || i + 1 == text->length || text->bytes[i - 1] == '_')
            *end++ = text->bytes[i] ? text->bytes[i] : '?';
    return digits;
}

static bool read_real(const struct builtin_call *call, double *real) {
    need_defined(call->work, call->self);
    if (is_number(call->self)) return *real = real_of(call->self), true;
    if (call->self.kind != VALUE_STRING) return false;
    const char *digits = digits_of(call);
    char *end;
    *real = strtod(digits, &end);
    return *digits && !*end && !strpbrk(digits, "xX(");
}

static struct value to_real(const struct builtin_call *call) {
    double real;
    return read_real(call, &real) ? real_value(real) : call->at[0].kind ? call->at[0] : real_value(0);
}

static struct value to_integer(const struct builtin_call *call) {
    if (is_whole(call->self)) return integer_value(call->self.integer);
    int64_t base = call->at[1].kind ? need_count(call->work, call->at[1], "the base") : 10;
    if (call->self.kind == VALUE_STRING && base >= 2 && base <= 36) {
        const char *digits = digits_of(call);
        char *end;
        long long integer = strtoll(digits, &end, (int)base);
        if (*digits && !*end && integer != INT64_MAX && integer != INT64_MIN) return integer_value(integer);
    }
    double real;
    if (read_real(call, &real) && fabs(real) < 0x1p126) return integer_value((whole)real);
    return call->at[0].kind ? call->at[0] : integer_value(0);
}

/* printf rounds the exact binary value to even, as Python does. */
static struct value round_to(const struct builtin_call *call) {
    struct value number = need_number(call);
    int64_t decimals = call->at[0].kind ? need_count(call->work, call->at[0], "the precision") : 0;
    const struct text *method = call->at[1].kind ? need_text(call->work, call->at[1], "the method") : NULL;
    if (llabs(decimals) > 30) work_fail(call->work, "round takes a precision from -30 to 30");
    double scale = pow(10, (double)llabs(decimals)), real = real_of(number);
    double scaled = decimals < 0 ? real / scale : real * scale;
    bool common = !method || text_equals(method, span_of("common"));
    if (common && decimals >= 0) {
        char text[400];
        snprintf(text, sizeof text, "%.*f", (int)decimals, real);
        work_spend(call->work, 16);
        return is_whole(number) ? integer_value(number.integer) : real_value(strtod(text, NULL));
    }
    if (!common && !text_equals(method, span_of("ceil")) && !text_equals(method, span_of("floor")))
        work_fail(call->work, "round's method must be common, ceil or floor");
    scaled = common ? nearbyint(scaled) : (*method->bytes == 'c' ? ceil(scaled) : floor(scaled)) + 0.0;
    real = decimals < 0 ? scaled * scale : scaled / scale;
    return common && is_whole(number) && fabs(real) < 0x1p126 ? integer_value((whole)real) : real_value(real);
}

/* transformers' own filter, which keeps the order of keys and escapes no HTML. */
static struct value to_json(const struct builtin_call *call) {
    struct work *work = call->work;
    struct json_style style = {.ascii = value_true(call->at[0]), .sorted = value_true(call->at[3])};
    struct value indent = call->at[1];
    if (is_whole(indent)) indent = operate(work, OPERATOR_MULTIPLY, literal_value(work, " "), indent);
    if (is_given(indent)) style.indent = need_text(work, indent, "the indent");
    style.comma = literal_value(work, style.indent ? "," : ", ").text;
    style.colon = literal_value(work, ": ").text;
    if (is_given(call->at[2])) {
        struct list pair = value_items(work, call->at[2]);
        if (pair.count != 2) work_fail(work, "tojson takes two separators, and has %zu", pair.count);
        style.comma = need_text(work, pair.items[0], "a separator");
        style.colon = need_text(work, pair.items[1], "a separator");
    }
    struct text_builder *out = builder_create(work);
    put_json(work, out, call->self, &style, 0);
    return built_value(work, out);
}

/* Gives each string a copy of its bytes. */
static void own_strings(struct work *work, struct value *value) {
    if (value->kind == VALUE_STRING) {
        struct text_builder *copy = builder_create(work);
        put_text(work, copy, value->text);
        *value = built_value(work, copy);
    }
    if (value->kind != VALUE_LIST && value->kind != VALUE_DICT) return;
    for (size_t i = 0; i < value->list->count; i++) own_strings(work, &value->list->items[i]);
}

static bool try_import(struct work *work, struct json_object *json, struct value *value) {
    if (setjmp(work->escape)) return false;
    *value = value_from_json(work, json);
    own_strings(work, value);
    return true;
}

static struct value from_json(const struct builtin_call *call) {
    struct work *work = call->work;
    const struct text *text = need_text(work, call->self, "what from_json reads");
    struct json_object *json;
    work_spend(work, 16 + text->length);
    if (!json_read(text_bytes(text), &json, NULL)) work_fail(work, "\"%.*s\" is not JSON", QUOTED(text));
    /* A failure stops here first, so that `json` is freed. */
    jmp_buf outer;
    struct value value;
    memcpy(outer, work->escape, sizeof outer);
    bool ok = try_import(work, json, &value);
    memcpy(work->escape, outer, sizeof outer);
    json_object_put(json);
    if (!ok) longjmp(work->escape, JINJA_FAILED);
    return value;
}

const struct builtin value_filters[] = {
    {"length", length, NULL, 0},
    {"count", length, NULL, 0},
    {"tojson", to_json, "[ensure_ascii indent separators sort_keys]", 0},
    {"from_json", from_json, NULL, 0},
    {"fromjson", from_json, NULL, 0},
    {"default", or_default, "[default_value boolean]", 0},
    {"d", or_default, "[default_value boolean]", 0},
    {"attr", attribute, "name", 0},
    {"abs", absolute, NULL, 0},
    {"int", to_integer, "[default base]", 0},
    {"float", to_real, "[default]", 0},
    {"round", round_to, "[precision method]", 0},
    {0},
};
