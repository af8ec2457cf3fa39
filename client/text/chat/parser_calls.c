/* The reply parser's states for tool calls: what parts them, their names, and arguments that are JSON. */
#include <json.h>

#include "client/text/chat/fields.h"
#include "client/text/chat/parser_state.h"

enum member { MEMBER_OTHER, MEMBER_NAME, MEMBER_ARGUMENTS };

bool is_name_byte(char byte) {
    return (uint8_t)byte > ' ' && !is_control_byte(byte) && !strchr("<>[]{}\"`\\", byte);
}

static bool is_name(struct span name) {
    for (size_t i = 0; i < name.length; i++)
        if (!is_name_byte(name.bytes[i])) return false;
    return name.length && name.length <= LONGEST_NAME;
}

bool parser_announce(struct parser *parser, struct span name) {
    if (!is_name(name)) return false;
    char text[LONGEST_NAME + 1] = "";
    memcpy(text, name.bytes, name.length);
    parser->schema = NULL;
    /* With no mark before it, only a known name tells a call from an answer in JSON. */
    if (!json_object_object_get_ex(parser->setup.tools, text, &parser->schema) &&
        parser->setup.dialect->form == CALL_BARE_OBJECT)
        return false;
    parser->unsure = parser->has_arguments = false;
    parser->kept.count = 0;
    parser->called = parser->after_call = parser->trims = true;
    if (!parser->has_content) parser->blanks.count = 0;
    parser->stopped =
        parser->stopped ||
        !parser->setup.listener(parser->setup.context, &(struct chat_event){.kind = CHAT_CALL, .call_name = text});
    return true;
}

/* Reads on in a JSON value, and returns true at its end. What JSON cannot hold ends it too, so that a missing bracket
 * does not swallow the calls that follow. */
static bool scan(struct parser *parser, struct span *text) {
    struct scanner *scanner = &parser->scanner;
    struct span rest = parser_rest(parser);
    bool over = false;
    size_t length = 0;
    for (; !over && length < rest.length; length++) {
        char byte = rest.bytes[length];
        bool ends_word = !scanner->depth && (is_blank(byte) || byte == ',' || byte == '}' || byte == ']');
        if ((over = is_control_byte(byte) || (!scanner->quoted && (ends_word || byte == '<' || byte == '`')))) break;
        if (scanner->escaped)
            scanner->escaped = false;
        else if (byte == '"')
            over = !(scanner->quoted = !scanner->quoted) && !scanner->depth;
        else if (scanner->quoted)
            scanner->escaped = byte == '\\';
        else if (byte == '{' || byte == '[')
            scanner->depth++;
        else if (byte == '}' || byte == ']')
            over = !--scanner->depth;
    }
    *text = parser_take(parser, length);
    if (over) *scanner = (struct scanner){0};
    return over;
}

/* Adds to `piece`, and returns true at the value's end. */
static bool collect_value(struct parser *parser) {
    struct span text;
    bool over = scan(parser, &text);
    parser_append(parser, &parser->piece, text);
    return over;
}

static void put_arguments(struct parser *parser, struct span text) {
    parser->has_arguments = parser->has_arguments || text.length;
    parser_emit(parser, CHAT_ARGUMENTS, text);
}

static bool end_call(struct parser *parser) {
    if (parser->unsure) return parser_give_up(parser);
    if (!parser->has_arguments) put_arguments(parser, span_of("{}"));
    return parser_enter(parser, read_between_calls);
}

static bool stream_arguments(struct parser *parser) {
    struct span text;
    bool over = scan(parser, &text), in_object = parser->setup.dialect->form <= CALL_BARE_OBJECT;
    put_arguments(parser, text);
    return over && parser_enter(parser, in_object ? read_object_key : read_between_calls);
}

/* They are not JSON, and the caller gets them as they are. */
static bool stream_raw_arguments(struct parser *parser) {
    struct span text;
    int found = parser_read_to(parser, MARKS(MARK_CALL_CLOSE, MARK_CALL_OPEN, MARK_WRAP_CLOSE, MARK_END), &text);
    put_arguments(parser, text);
    if (found == FOUND_NOTHING_YET) return false;
    parser->at -= strlen(parser->marks[found].text);
    return end_call(parser);
}

bool read_arguments(struct parser *parser) {
    int found = parser_peek(parser, MARKS(MARK_ARGUMENTS_CLOSE));
    if (found != FOUND_OTHER) return found != FOUND_NOTHING_YET && end_call(parser);
    return parser_enter(parser, *parser_rest(parser).bytes == '{' ? stream_arguments : stream_raw_arguments);
}

/* A call as one object. */

static bool take_member(struct parser *parser) {
    struct json_object *value = NULL;
    struct span text = text_span(&parser->piece);
    bool string = *text.bytes == '"' && json_read(text, &value, NULL), ok = true;
    if (string) text = json_text(value);
    if (parser->member == MEMBER_NAME && parser->unsure) {
        ok = string && parser_announce(parser, text);
        if (ok) put_arguments(parser, text_span(&parser->early));
    } else if (parser->member == MEMBER_ARGUMENTS && !span_is(text, "null")) {
        if (parser->unsure && !parser->early.count) parser_append(parser, &parser->early, text);
        if (!parser->unsure && !parser->has_arguments) put_arguments(parser, text);
    }
    json_object_put(value);
    return ok ? parser_enter(parser, read_object_key) : parser_give_up(parser);
}

static bool read_member_value(struct parser *parser) {
    return collect_value(parser) && take_member(parser);
}

static bool read_member_colon(struct parser *parser) {
    if (parser_peek(parser, MARKS(MARK_COUNT)) == FOUND_NOTHING_YET) return false;
    char next = *parser_rest(parser).bytes;
    if (next == ':') return parser_take(parser, 1).length;
    bool streams = parser->member == MEMBER_ARGUMENTS && next == '{' && !parser->unsure && !parser->has_arguments;
    parser->piece.count = 0;
    return parser_enter(parser, streams ? stream_arguments : read_member_value);
}

static bool read_member_key(struct parser *parser) {
    if (!collect_value(parser)) return false;
    struct span key = text_span(&parser->piece);
    bool arguments = span_is(key, "\"arguments\"") || span_is(key, "\"parameters\"");
    parser->member = arguments ? MEMBER_ARGUMENTS : span_is(key, "\"name\"") ? MEMBER_NAME : MEMBER_OTHER;
    if (parser->unsure && !parser->member && !span_is(key, "\"id\"") && !span_is(key, "\"type\""))
        return parser_give_up(parser);
    return parser_enter(parser, read_member_colon);
}

bool read_object_key(struct parser *parser) {
    if (parser_peek(parser, MARKS(MARK_COUNT)) == FOUND_NOTHING_YET) return false;
    char next = *parser_rest(parser).bytes;
    parser->piece.count = 0;
    if (next == '"') return parser_enter(parser, read_member_key);
    parser_take(parser, next == ',' || next == '}');
    return next == ',' || end_call(parser);
}

/* A call whose name stands before its arguments. */

static struct span without_number(struct span name) {
    size_t end = name.length;
    while (end && name.bytes[end - 1] >= '0' && name.bytes[end - 1] <= '9') end--;
    return end && end < name.length && name.bytes[end - 1] == ':' ? span_slice(name, 0, end - 1) : name;
}

static bool read_name_close(struct parser *parser) {
    const struct dialect *dialect = parser->setup.dialect;
    int found = dialect->marks[MARK_NAME_CLOSE] ? parser_expect(parser, MARKS(MARK_NAME_CLOSE))
                                                : parser_peek(parser, MARKS(MARK_KEY_OPEN, MARK_CALL_CLOSE));
    if (found == FOUND_NOTHING_YET) return false;
    struct span name = text_span(&parser->piece);
    if (found == FOUND_OTHER || !parser_announce(parser, dialect->ids == IDS_NUMBERED ? without_number(name) : name))
        return parser_give_up(parser);
    return parser_enter(parser, dialect->form == CALL_TAGGED ? read_tags : read_arguments);
}

static bool read_name(struct parser *parser) {
    struct span rest = parser_rest(parser);
    size_t length = 0;
    while (length < rest.length && is_name_byte(rest.bytes[length])) length++;
    parser_append(parser, &parser->piece, parser_take(parser, length));
    return length < rest.length && parser_enter(parser, read_name_close);
}

static bool read_name_prefix(struct parser *parser) {
    return parser_expect(parser, MARKS(MARK_NAME_PREFIX)) != FOUND_NOTHING_YET && parser_enter(parser, read_name);
}

static bool begin_call(struct parser *parser, parser_state *state, size_t opener_length) {
    parser->unsure = true;
    parser->piece.count = parser->early.count = 0;
    parser_take(parser, opener_length);
    return parser_enter(parser, state);
}

bool read_between_calls(struct parser *parser) {
    int found = parser_peek(
        parser, MARKS(MARK_WRAP_OPEN, MARK_CALL_OPEN, MARK_ARGUMENTS_CLOSE, MARK_CALL_CLOSE, MARK_WRAP_CLOSE));
    if (found == FOUND_NOTHING_YET) return false;
    size_t length = found >= 0 ? strlen(parser->marks[found].text) : 1;
    if (found == MARK_CALL_OPEN) return begin_call(parser, read_name_prefix, length);
    char next = *parser_rest(parser).bytes;
    bool objects = parser->wrapped && parser->setup.dialect->form <= CALL_BARE_OBJECT;
    if (found == FOUND_OTHER && objects && next == '{') return begin_call(parser, read_object_key, 1);
    if (found == FOUND_OTHER && !(objects && next && strchr("[,;]}", next))) return parser_give_up(parser);
    if (found == MARK_WRAP_OPEN) parser->wrapped = parser->unsure = true;
    parser_take(parser, length);
    return found != MARK_WRAP_CLOSE || parser_give_up(parser);
}
