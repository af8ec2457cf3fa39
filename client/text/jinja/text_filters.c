/* Filters that make text. */
#include <utf8proc.h>

#include "client/text/jinja/runtime.h"

static struct value to_string(const struct builtin_call *call) {
    return (struct value){.kind = VALUE_STRING,
                          .markup = call->self.markup || call->builtin->variant,
                          .text = value_text(call->work, call->self)};
}

static struct value escape(const struct builtin_call *call) {
    return value_escaped(call->work,
                         call->builtin->variant ? string_value(value_text(call->work, call->self)) : call->self);
}

static struct value as_method(const struct builtin_call *call, const char *name, struct value argument) {
    struct value result = string_method(call->work, name, call->self, argument, ABSENT);
    result.markup = call->self.markup;
    return result;
}

static struct value change_case(const struct builtin_call *call) {
    return as_method(call, call->builtin->name, ABSENT);
}

static struct value trim(const struct builtin_call *call) {
    return as_method(call, "strip", call->at[0]);
}

static struct value center(const struct builtin_call *call) {
    return as_method(call, "center", call->at[0].kind ? call->at[0] : integer_value(80));
}

static struct value replace(const struct builtin_call *call) {
    struct work *work = call->work;
    struct value values[] = {string_value(value_text(work, call->at[0])), string_value(value_text(work, call->at[1])),
                             call->at[2].kind ? call->at[2] : NONE};
    return builtin_run(work, builtin_find(string_methods, literal_value(work, "replace").text),
                       string_value(value_text(work, call->self)), (struct arguments){.positional = {values, 3, 3}});
}

/* Unlike the method, this starts a word only after white space, a hyphen or an opening bracket. */
static struct value title(const struct builtin_call *call) {
    struct work *work = call->work;
    const struct text *text = value_text(work, call->self);
    struct text_builder *out = builder_create(work);
    for (size_t start = 0, end; start < text->length; start = end) {
        size_t second = start + character_length(text->bytes[start]);
        for (end = start; end < text->length;) {
            int32_t character = text_next(text, &end);
            if (is_python_space(character) || (character && character < 0x80 && strchr("-({[<", character))) break;
        }
        struct value head = string_value(text_slice(work, text, start, second)),
                     rest = string_value(text_slice(work, text, second, end));
        put_value(work, out, string_method(work, "upper", head, ABSENT, ABSENT));
        put_value(work, out, string_method(work, "lower", rest, ABSENT, ABSENT));
    }
    return built_value(work, out);
}

static struct value indent(const struct builtin_call *call) {
    struct work *work = call->work;
    struct value margin = call->at[0].kind ? call->at[0] : integer_value(4);
    if (margin.kind != VALUE_STRING) margin = operate(work, OPERATOR_MULTIPLY, literal_value(work, " "), margin);
    const struct text *text =
        text_join(work, need_text(work, call->self, "what is indented"), literal_value(work, "\n").text);
    struct list lines = *string_method(work, "splitlines", string_value(text), ABSENT, ABSENT).list;
    struct text_builder *out = builder_create(work);
    for (size_t i = 0; i < lines.count; i++) {
        if (i) put_ascii(work, out, "\n");
        if (i ? value_true(call->at[2]) || value_true(lines.items[i]) : value_true(call->at[1]))
            put_value(work, out, margin);
        put_value(work, out, lines.items[i]);
    }
    return built_value(work, out);
}

static struct value shorten(const struct builtin_call *call) {
    struct work *work = call->work;
    struct value end = call->at[2].kind ? call->at[2] : literal_value(work, "...");
    int64_t length = call->at[0].kind ? need_count(work, call->at[0], "the length") : 255,
            leeway = is_given(call->at[3]) ? need_count(work, call->at[3], "the leeway") : 5,
            kept = length - (int64_t)value_length(work, end);
    if (kept < 0) work_fail(work, "truncate's length is less than that of its end");
    if ((int64_t)value_length(work, call->self) <= length + leeway) return call->self;
    struct value start = get_slice(work, call->self, (struct value[]){NONE, integer_value(kept), NONE});
    if (!value_true(call->at[1]))
        start = string_method(work, "rsplit", start, literal_value(work, " "), integer_value(1)).list->items[0];
    return operate(work, OPERATOR_ADD, start, end);
}

static struct value word_count(const struct builtin_call *call) {
    const struct text *text = value_text(call->work, call->self);
    size_t count = 0;
    work_scan(call->work, 4 * text->length);
    for (size_t at = 0, inside = false; at < text->length;) {
        int32_t character = text_next(text, &at);
        char category = *utf8proc_category_string(character);
        bool of_word = character == '_' || category == 'L' || category == 'N';
        count += of_word && !inside;
        inside = of_word;
    }
    return integer_value(count);
}

static struct value format(const struct builtin_call *call) {
    struct value values = list_value(call->work, call->given.named.count ? VALUE_DICT : VALUE_TUPLE);
    *values.list = call->given.named.count ? call->given.named : call->given.positional;
    return format_percent(call->work, value_text(call->work, call->self), values);
}

const struct builtin text_filters[] = {
    {"trim", trim, "[chars]", 0},
    {"string", to_string, NULL, false},
    {"safe", to_string, NULL, true},
    {"e", escape, NULL, false},
    {"escape", escape, NULL, false},
    {"forceescape", escape, NULL, true},
    {"lower", change_case, NULL, 0},
    {"upper", change_case, NULL, 0},
    {"capitalize", change_case, NULL, 0},
    {"title", title, NULL, 0},
    {"center", center, "[width]", 0},
    {"replace", replace, "old new [count]", 0},
    {"indent", indent, "[width first blank]", 0},
    {"truncate", shorten, "[length killwords end leeway]", 0},
    {"wordcount", word_count, NULL, 0},
    {"format", format, "*", 0},
    {0},
};
