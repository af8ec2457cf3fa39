/* Where a value between tags ends. These forms have no escapes, so a value may hold any mark, and models also leave
 * closing tags out. A closing tag ends a value only if another parameter or the end of the call follows. Where it is
 * missing, the value ends at the end of the call, or at the next parameter. White space is kept, but for the one line
 * end on each side that Qwen's form adds.
 *
 * In four cases the same text has two meanings. The first three are read as the value's end, the fourth as going on:
 * 1. It holds the tag of a parameter that the tool has and the call has yet to give, at the start of a line or after a
 *    closing tag. For GLM and DeepSeek that may be anywhere.
 * 2. It holds a closing tag that it has not opened, and straight after that any parameter's tag.
 * 3. It holds a closing tag outside any call of its own, and later the start of a call.
 * 4. It holds the start of a call, with a parameter, and not that call's end. */
#include "client/text/chat/parser_state.h"

enum value_verdict { VERDICT_TEXT, VERDICT_END, VERDICT_WAIT };
enum key_kind { KEY_NONE, KEY_OTHER, KEY_EXPECTED /* the tool has it, and the call has not yet given it */ };

static bool skip_mark(const struct parser *parser, struct lookahead *ahead, enum mark mark) {
    return ahead_skip(ahead, parser->marks[mark].text);
}

/* Whether a parameter's whole opening tag comes next. It passes nothing. */
static enum key_kind key_ahead(const struct parser *parser, struct lookahead *ahead, enum mark open) {
    struct span start = ahead->text;
    char key[MAX_NAME_LENGTH + 2] = ""; /* between two NULs, as in `given` */
    size_t length = 0;
    bool opened = skip_mark(parser, ahead, open), closed = false;
    while (opened && !(closed = skip_mark(parser, ahead, MARK_KEY_CLOSE)) && length < MAX_NAME_LENGTH &&
           ahead_byte(ahead) >= ' ') {
        key[++length] = *ahead->text.bytes;
        ahead_pass(ahead, 1);
    }
    ahead->text = start;
    if (!closed) return KEY_NONE;
    struct span bare = parser_bare_key(parser, (struct span){key + 1, length});
    memmove(key + 1, bare.bytes, length = bare.length);
    key[length + 1] = '\0';
    if (!is_declared_parameter(parser->schema, key + 1))
        return length && !strpbrk(key + 1, "<>") ? KEY_OTHER : KEY_NONE;
    struct span given = text_span(&parser->given);
    return memmem(given.bytes, given.length, key, length + 2) ? KEY_OTHER : KEY_EXPECTED;
}

/* Passes a call's opening marks and its name. The name is empty if there is none. */
static struct span skip_call_open(const struct parser *parser, struct lookahead *ahead) {
    bool wrapped = skip_mark(parser, ahead, MARK_WRAP_OPEN);
    if (wrapped) ahead_skip_blanks(ahead);
    if (!skip_mark(parser, ahead, MARK_CALL_OPEN) && !(wrapped && skip_mark(parser, ahead, MARK_OTHER_CALL_OPEN)))
        return span_of("");
    bool quoted = ahead_skip(ahead, "\"");
    struct span name = {ahead->text.bytes, 0};
    for (; ahead_byte(ahead) > 0 && is_name_byte(*ahead->text.bytes); name.length++) ahead_pass(ahead, 1);
    if (quoted) ahead_skip(ahead, "\"");
    skip_mark(parser, ahead, MARK_NAME_CLOSE);
    return parser_declared_name(parser, name);
}

/* Other text follows the marks, from `from` on. They were part of the value if its real end comes later. */
static enum value_verdict judge_by_rest(struct parser *parser, size_t from, bool closed, bool ends_call) {
    struct span rest = parser_rest(parser);
    struct span words[] = {span_of(parser->marks[MARK_VALUE_CLOSE].text),
                           span_of(parser->marks[ends_call ? MARK_CALL_OPEN : MARK_CALL_CLOSE].text)};
    size_t *searched = &parser->value.searched;
    for (*searched = *searched > from ? *searched : from;; *searched += words[1].length) {
        struct word_match match = find_word(span_slice(rest, *searched, rest.length), words, 2);
        *searched += match.start;
        if (match.index < 0) break;
        if (!match.index || !ends_call) return VERDICT_TEXT;
        struct lookahead ahead = ahead_of(span_slice(rest, *searched, rest.length), parser->ended);
        struct span name = skip_call_open(parser, &ahead);
        ahead_skip_blanks(&ahead);
        bool is_call = parser_has_tool(parser, name, NULL) || (name.length && key_ahead(parser, &ahead, MARK_KEY_OPEN));
        if (ahead.starved) return VERDICT_WAIT;
        if (is_call) return VERDICT_END;
    }
    if (!parser->ended) return VERDICT_WAIT;
    return !parser->cut || (closed && ends_call) ? VERDICT_END : VERDICT_TEXT;
}

/* `ahead` is at `mark`, which is `offset` bytes into parser_rest: 1 after a newline, and else 0. */
static enum value_verdict judge(struct parser *parser, struct lookahead *ahead, enum mark mark, size_t offset) {
    struct tagged_value *value = &parser->value;
    size_t length = ahead->text.length;
    if (mark == MARK_OTHER_KEY_OPEN) {
        value->has_other_tags = true;
        return VERDICT_TEXT;
    }
    if (mark == MARK_CALL_OPEN) {
        bool named = skip_call_open(parser, ahead).length;
        ahead_skip_blanks(ahead);
        if (named && key_ahead(parser, ahead, MARK_KEY_OPEN) && !ahead->starved) value->in_example = true;
        return VERDICT_TEXT;
    }
    bool closed = skip_mark(parser, ahead, MARK_VALUE_CLOSE), inner = closed && value->open_tags;
    ahead_skip_blanks(ahead);
    enum key_kind key = key_ahead(parser, ahead, MARK_KEY_OPEN);
    bool expected = key == KEY_EXPECTED && !value->in_example;
    if (mark == MARK_KEY_OPEN) {
        /* Only dialects with a tag of their own for the value write several parameters on a line. */
        bool apart = offset || !value->begun || parser->setup.dialect->marks[MARK_VALUE_OPEN];
        if (expected && apart) return VERDICT_END;
        value->open_tags += key && !ahead->starved;
        return VERDICT_TEXT;
    }
    if (key) return !inner || expected ? VERDICT_END : VERDICT_TEXT;
    if (closed && !inner && !value->has_other_tags && key_ahead(parser, ahead, MARK_OTHER_KEY_OPEN) == KEY_EXPECTED)
        return VERDICT_END;

    int closers = 0;
    for (; skip_mark(parser, ahead, MARK_CALL_CLOSE) || skip_mark(parser, ahead, MARK_WRAP_CLOSE); closers++)
        ahead_skip_blanks(ahead);
    if (ahead_is_end(ahead)) return !parser->cut || (closed && !inner) ? VERDICT_END : VERDICT_TEXT;
    if (value->in_example && (inner || !closed)) {
        value->in_example = closed || closers > 1 || ahead->starved;
        return VERDICT_TEXT;
    }
    size_t from = offset + length - ahead->text.length;
    if (parser_has_tool(parser, skip_call_open(parser, ahead), NULL)) return VERDICT_END;
    if (ahead->starved || (inner && !closers)) return VERDICT_TEXT;
    return judge_by_rest(parser, from, closed && !inner, closers);
}

bool parser_read_tagged(struct parser *parser, struct span *text) {
    static const enum mark marks[] = {MARK_VALUE_CLOSE, MARK_KEY_OPEN,  MARK_CALL_CLOSE,
                                      MARK_WRAP_CLOSE,  MARK_CALL_OPEN, MARK_OTHER_KEY_OPEN};
    enum { COUNT = sizeof marks / sizeof *marks };
    struct span words[COUNT], rest = parser_rest(parser);
    for (int i = 0; i < COUNT; i++) words[i] = span_of(parser->marks[marks[i]].text);
    struct tagged_value *value = &parser->value;
    bool padded = parser->setup.dialect->marks[MARK_PADDED_CLOSE];
    struct word_match match = find_word(ahead_of(rest, false).text, words, COUNT);
    if (match.index < 0 && parser_is_over(parser) && rest.length <= MAX_LOOKAHEAD) {
        *text = parser_take(parser, rest.length);
        text->length -= padded && rest.length && rest.bytes[rest.length - 1] == '\n';
        return parser->unfinished = true;
    }
    /* A newline waits with the mark after it, whose markup it may be. */
    size_t newline = match.start && rest.bytes[match.start - 1] == '\n';
    *text = parser_take(parser, match.start - newline);
    if (text->length) value->begun = true;
    if (text->length || match.index < 0) return false;

    enum mark mark = marks[match.index];
    struct lookahead ahead = ahead_of(span_slice(rest, newline, rest.length), parser->ended);
    enum value_verdict verdict = judge(parser, &ahead, mark, newline);
    if (ahead.starved || verdict == VERDICT_WAIT) return false;
    value->searched = 0;
    if (verdict == VERDICT_END) {
        bool closed = mark == MARK_VALUE_CLOSE;
        *text = parser_take(parser, newline + (closed ? words[match.index].length : 0));
        text->length = closed && !padded ? newline : 0;
        return true;
    }
    value->begun = true;
    value->open_tags -= mark == MARK_VALUE_CLOSE && value->open_tags;
    *text = parser_take(parser, newline + words[match.index].length);
    return false;
}
