/* Tool calls that count only if the reply ends with them: those inside reasoning that is still open, and those with no
 * marker. If anything else follows, the model was drafting or quoting, and the text stays text. */
#include "client/text/chat/parser_state.h"

/* The text of a failed trial is read again, so a model that repeats itself must not start them without end. */
enum { MAX_DRAFTS = 32, MAX_FALSE_START = 64 };

/* Stops the trial's parser at whatever is no call to a tool of the request. */
static bool is_call_event(void *context, const struct chat_event *event) {
    if (event->kind == CHAT_TOOL_CALL) return parser_has_tool(context, span_of(event->call_name), NULL);
    return event->kind == CHAT_ARGUMENTS;
}

static bool end_trial(struct parser *parser, bool is_call) {
    struct call_trial trial = parser->trial;
    bool reasoning = trial.origin == read_reasoning;
    parser->drafts += trial.parser->called || trial.parser->given_up > MAX_FALSE_START;
    parser_free(trial.parser);
    parser->trial = (struct call_trial){0};
    if (is_call) {
        parser->only_calls = true;
        if (reasoning) parser->blanks.count = 0;
        return parser_begin_tool_calls(parser, !reasoning);
    }
    char lead = *parser_rest(parser).bytes;
    struct span first = parser_take(parser, is_control_byte(lead) ? 1 : character_length(lead));
    parser_put_text(parser, reasoning ? CHAT_REASONING : CHAT_CONTENT, first);
    return parser_enter(parser, trial.origin);
}

static bool read_trial(struct parser *parser) {
    struct call_trial *trial = &parser->trial;
    struct span rest = parser_rest(parser), fresh = span_slice(rest, trial->fed, rest.length);
    struct span close = span_of(trial->origin == read_reasoning ? parser->marks[MARK_THINK_CLOSE].text : "");
    struct word_match match = find_word(fresh, &close, 1);
    if (match.index >= 0 || parser->cut || parser->drafts >= MAX_DRAFTS) return end_trial(parser, false);
    if (!parser->ended) fresh.length = match.start;
    trial->fed += fresh.length;
    if (!parser_feed(trial->parser, fresh)) return end_trial(parser, false);
    return parser->ended && end_trial(parser, parser_finish(trial->parser, false) && trial->parser->called &&
                                                  !trial->parser->unfinished);
}

/* Each trial reads its text twice, so trials within trials would take exponential time. */
bool parser_begin_trial(struct parser *parser) {
    if (parser->only_calls) return parser_begin_tool_calls(parser, parser->state == read_content);
    struct parser_setup setup = parser->setup;
    setup.opening = OPENING_CONTINUED;
    setup.listener = is_call_event;
    setup.context = parser;
    parser->trial = (struct call_trial){.parser = parser_create(&setup), .origin = parser->state};
    if (!parser->trial.parser) return !(parser->stopped = true);
    parser->trial.parser->only_calls = true;
    parser_begin_tool_calls(parser->trial.parser, parser->state == read_content);
    return parser_enter(parser, read_trial);
}
