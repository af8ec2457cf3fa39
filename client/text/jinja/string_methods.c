/* A string's methods that search, cut and join. */
#include "client/text/jinja/runtime.h"

enum { LEFT = 1, RIGHT = 2, MUST_FIND = 4 };

static struct value part(const struct builtin_call *call, size_t start, size_t end) {
    return string_value(text_slice(call->work, call->self.text, start, end));
}

static bool is_stripped(const struct builtin_call *call, int32_t character) {
    if (!is_given(call->at[0])) return work_spend(call->work, 1), is_python_space(character);
    const struct text *set = need_text(call->work, call->at[0], "what is stripped");
    work_scan(call->work, set->length);
    for (size_t at = 0; at < set->length;)
        if (text_next(set, &at) == character) return true;
    return false;
}

static struct value strip(const struct builtin_call *call) {
    const struct text *text = call->self.text;
    size_t start = 0, end = text->length;
    for (size_t at = start; call->builtin->variant & LEFT && at < end && is_stripped(call, text_next(text, &at));)
        start = at;
    for (size_t at = end; call->builtin->variant & RIGHT && at > start && is_stripped(call, text_previous(text, &at));)
        end = at;
    return part(call, start, end);
}

static int64_t limit_of(const struct builtin_call *call, int index) {
    int64_t limit = is_given(call->at[index]) ? need_count(call->work, call->at[index], "the count") : -1;
    return limit < 0 ? INT64_MAX : limit;
}

/* Moves away from one end, past white space or past what is not. */
static size_t pass(const struct text *text, size_t at, bool backwards, bool space) {
    for (size_t next = at; at != (backwards ? 0 : text->length); at = next)
        if (is_python_space(backwards ? text_previous(text, &next) : text_next(text, &next)) != space) break;
    return at;
}

static void split_words(const struct builtin_call *call, struct list *parts, bool backwards) {
    const struct text *text = call->self.text;
    size_t far = backwards ? 0 : text->length, at = text->length - far;
    work_scan(call->work, text->length);
    for (int64_t left = limit_of(call, 1); (at = pass(text, at, backwards, true)) != far; left--) {
        size_t end = left ? pass(text, at, backwards, false) : far;
        list_add(call->work, parts, backwards ? part(call, end, at) : part(call, at, end));
        at = end;
    }
}

static const struct text *separator_of(const struct builtin_call *call) {
    const struct text *separator = need_text(call->work, call->at[0], "the separator");
    if (!separator->length) work_fail(call->work, "the separator of %s is empty", call->builtin->name);
    return separator;
}

static void split_at(const struct builtin_call *call, struct list *parts, bool backwards) {
    const struct text *text = call->self.text, *separator = separator_of(call);
    size_t start = 0, end = text->length;
    for (int64_t left = limit_of(call, 1); left; left--) {
        size_t found = backwards ? text_find_last(call->work, text, separator, end)
                                 : text_find(call->work, text, separator, start);
        if (found == SIZE_MAX) break;
        list_add(call->work, parts, backwards ? part(call, found + separator->length, end) : part(call, start, found));
        *(backwards ? &end : &start) = found + (backwards ? 0 : separator->length);
    }
    list_add(call->work, parts, part(call, start, end));
}

static struct value split(const struct builtin_call *call) {
    struct value parts = list_value(call->work, VALUE_LIST);
    bool backwards = call->builtin->variant == RIGHT;
    (is_given(call->at[0]) ? split_at : split_words)(call, parts.list, backwards);
    return backwards ? get_slice(call->work, parts, (struct value[]){NONE, NONE, integer_value(-1)}) : parts;
}

static struct value split_lines(const struct builtin_call *call) {
    const struct text *text = call->self.text;
    struct value lines = list_value(call->work, VALUE_LIST);
    size_t start = 0;
    work_scan(call->work, text->length);
    for (size_t at = 0, end = 0; at < text->length; end = at) {
        int32_t character = text_next(text, &at);
        if ((character < '\n' || character > '\r') && (character < 0x1c || character > 0x1e) && character != 0x85 &&
            character != 0x2028 && character != 0x2029)
            continue;
        at += character == '\r' && at < text->length && text->bytes[at] == '\n';
        list_add(call->work, lines.list, part(call, start, value_true(call->at[0]) ? at : end));
        start = at;
    }
    if (start < text->length) list_add(call->work, lines.list, part(call, start, text->length));
    return lines;
}

static struct value partition(const struct builtin_call *call) {
    const struct text *text = call->self.text, *separator = separator_of(call);
    bool backwards = call->builtin->variant == RIGHT;
    size_t start = backwards ? text_find_last(call->work, text, separator, text->length)
                             : text_find(call->work, text, separator, 0);
    size_t end = start + separator->length;
    if (start == SIZE_MAX) start = end = backwards ? 0 : text->length;
    struct value parts = pair_value(call->work, part(call, 0, start), part(call, start, end));
    list_add(call->work, parts.list, part(call, end, text->length));
    return parts;
}

/* What lies between the arguments `start` and `end`. */
static const struct text *window(const struct builtin_call *call) {
    if (!call->at[1].kind && !call->at[2].kind) return call->self.text;
    return get_slice(call->work, call->self, (struct value[]){call->at[1], call->at[2], NONE}).text;
}

static bool has_affix(const struct builtin_call *call, const struct text *text, struct value given) {
    const struct text *affix = need_text(call->work, given, "the prefix or suffix");
    work_scan(call->work, affix->length);
    return affix->length <= text->length &&
           !memcmp(text->bytes + (call->builtin->variant == RIGHT ? text->length - affix->length : 0), affix->bytes,
                   affix->length);
}

static struct value starts_with(const struct builtin_call *call) {
    const struct text *text = window(call);
    if (!is_listed(call->at[0])) return boolean_value(has_affix(call, text, call->at[0]));
    for (size_t i = 0; i < call->at[0].list->count; i++)
        if (has_affix(call, text, call->at[0].list->items[i])) return boolean_value(true);
    return boolean_value(false);
}

static struct value remove_affix(const struct builtin_call *call) {
    size_t length = call->self.text->length,
           cut = has_affix(call, call->self.text, call->at[0]) ? call->at[0].text->length : 0;
    return call->builtin->variant == RIGHT ? part(call, 0, length - cut) : part(call, cut, length);
}

static struct value find(const struct builtin_call *call) {
    const struct text *text = window(call), *word = need_text(call->work, call->at[0], "what is looked for");
    size_t found = call->builtin->variant & RIGHT ? text_find_last(call->work, text, word, text->length)
                                                  : text_find(call->work, text, word, 0);
    if (found != SIZE_MAX)
        return integer_value(
            text_characters(call->work, call->self.text, (size_t)(text->bytes - call->self.text->bytes) + found));
    if (call->builtin->variant & MUST_FIND) work_fail(call->work, "\"%.*s\" is not in the string", QUOTED(word));
    return integer_value(-1);
}

static struct value count(const struct builtin_call *call) {
    const struct text *text = window(call), *word = need_text(call->work, call->at[0], "what is counted");
    if (!word->length) return integer_value(text_characters(call->work, text, text->length) + 1);
    size_t found = 0;
    for (size_t at = 0; (at = text_find(call->work, text, word, at)) != SIZE_MAX; at += word->length) found++;
    return integer_value(found);
}

static struct value replace(const struct builtin_call *call) {
    struct work *work = call->work;
    const struct text *text = call->self.text, *old = need_text(work, call->at[0], "what is replaced"),
                      *new = need_text(work, call->at[1], "the replacement");
    struct text_builder *out = builder_create(work);
    size_t done = 0, from = 0;
    for (int64_t left = limit_of(call, 2); left && from <= text->length; left--) {
        size_t found = text_find(work, text, old, from);
        if (found == SIZE_MAX) break;
        put_slice(work, out, text, done, found);
        put_text(work, out, new);
        from = done = found + old->length;
        if (!old->length) from += found < text->length ? character_length(text->bytes[found]) : 1;
    }
    if (!done && !out->length) return call->self;
    put_slice(work, out, text, done, text->length);
    return built_value(work, out);
}

static struct value join(const struct builtin_call *call) {
    struct list items = value_items(call->work, call->at[0]);
    struct text_builder *out = builder_create(call->work);
    for (size_t i = 0; i < items.count; i++) {
        if (i) put_text(call->work, out, call->self.text);
        put_text(call->work, out, need_text(call->work, items.items[i], "each item that is joined"));
    }
    return built_value(call->work, out);
}

/* The variant is the side that the text keeps to. With none, zeros go after the sign. */
static struct value pad(const struct builtin_call *call) {
    struct work *work = call->work;
    const struct text *text = call->self.text;
    int side = call->builtin->variant;
    int64_t width = need_count(work, call->at[0], "the width"), lack = width - (int64_t)value_length(work, call->self);
    struct value fill = call->at[1].kind ? call->at[1] : literal_value(work, side ? " " : "0");
    if (value_length(work, string_value(need_text(work, fill, "the fill"))) != 1)
        work_fail(work, "the fill must be one character");
    if (lack <= 0) return call->self;
    int64_t before = side == LEFT ? 0 : side == (LEFT | RIGHT) ? lack / 2 + (lack & width & 1) : lack;
    size_t sign = !side && text->length && (*text->bytes == '-' || *text->bytes == '+');
    struct text_builder *out = builder_create(work);
    put_slice(work, out, text, 0, sign);
    for (int64_t i = 0; i < before; i++) put_text(work, out, fill.text);
    put_slice(work, out, text, sign, text->length);
    for (int64_t i = before; i < lack; i++) put_text(work, out, fill.text);
    return built_value(work, out);
}

const struct builtin string_methods[] = {
    {"strip", strip, "[chars]", LEFT | RIGHT},
    {"lstrip", strip, "[chars]", LEFT},
    {"rstrip", strip, "[chars]", RIGHT},
    {"split", split, "[sep maxsplit]", LEFT},
    {"rsplit", split, "[sep maxsplit]", RIGHT},
    {"splitlines", split_lines, "[keepends]", 0},
    {"partition", partition, "sep", LEFT},
    {"rpartition", partition, "sep", RIGHT},
    {"startswith", starts_with, "prefix [start end]", LEFT},
    {"endswith", starts_with, "suffix [start end]", RIGHT},
    {"removeprefix", remove_affix, "prefix", LEFT},
    {"removesuffix", remove_affix, "suffix", RIGHT},
    {"find", find, "sub [start end]", LEFT},
    {"rfind", find, "sub [start end]", RIGHT},
    {"index", find, "sub [start end]", LEFT | MUST_FIND},
    {"rindex", find, "sub [start end]", RIGHT | MUST_FIND},
    {"count", count, "sub [start end]", 0},
    {"replace", replace, "old new [count]", 0},
    {"join", join, "items", 0},
    {"ljust", pad, "width [fill]", LEFT},
    {"rjust", pad, "width [fill]", RIGHT},
    {"center", pad, "width [fill]", LEFT | RIGHT},
    {"zfill", pad, "width", 0},
    {"format", format_braces, "*", 0},
    {0},
};
