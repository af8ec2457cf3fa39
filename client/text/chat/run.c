/* Generates a reply: tokens to text, and text through the parser and the stop strings. */
#include "client/text/chat/run.h"

#include <math.h>
#include <stdio.h>

#include "client/text/grammar/grammar.h"
#include "proto/support/clock.h"

#define SILENT_SECONDS 0.5

/* What a `struct chat_call` points to. */
struct call_texts {
    char id[sizeof CALL_ID_PREFIX + CALL_ID_LETTERS], name[MAX_NAME_LENGTH + 1];
    struct array arguments;
};

static bool tell(struct chat_run_state *run, const struct chat_event *event) {
    run->last_event = clock_seconds();
    run->cancelled = run->cancelled || (run->listener && !run->listener(run->context, event));
    return !run->cancelled;
}

static bool add_text(struct chat_run_state *run, enum chat_event_kind kind, struct array *whole, struct span text) {
    size_t calls = run->job->call_texts.count;
    return !text.length || (text_append(whole, text, run->error) &&
                            tell(run, &(struct chat_event){.kind = kind, .text = text, .call = calls ? calls - 1 : 0}));
}

static bool release_content(struct chat_run_state *run, size_t length) {
    bool ok = add_text(run, CHAT_CONTENT, &run->job->content, span_slice(text_span(&run->held), 0, length));
    text_drop(&run->held, length);
    return ok;
}

/* How much of the text comes before llama-server's limits on lines end the reply. */
static size_t within_line_limits(struct chat_run_state *run, struct span text) {
    const struct chat_turn *turn = run->turn;
    bool late = turn->max_decode_ms > 0 && (clock_seconds() - run->first_token) * 1e3 > (double)turn->max_decode_ms;
    for (size_t i = 0; i < text.length; i++) {
        char byte = text.bytes[i];
        if (byte == '\n' ? late : run->in_indent && !is_blank(byte) && run->indent < turn->min_indent) return i;
        run->in_indent = byte == '\n' || (run->in_indent && is_blank(byte));
        run->indent = byte == '\n' ? 0 : run->indent + 1;
    }
    return text.length;
}

static bool add_content(struct chat_run_state *run, struct span whole) {
    struct chat_turn *turn = run->turn;
    struct span text = span_slice(whole, 0, within_line_limits(run, whole));
    if (run->job->reply.finish) return false;
    if (!text_append(&run->held, text, run->error)) return false;
    struct word_match match = find_word(text_span(&run->held), turn->stops, turn->stop_count);
    if (!release_content(run, match.start)) return false;
    if (match.index < 0 && text.length == whole.length) return true;
    if (match.index < 0) return run->complete = true, run->job->reply.finish = CHAT_FINISH_LENGTH, false;
    run->held.count = 0;
    run->complete = true;
    run->job->reply.finish = CHAT_FINISH_STOP_STRING;
    run->job->reply.stop_string = turn->stops[match.index];
    return false;
}

static bool add_call(struct chat_run_state *run, const char *name) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    struct chat_turn *turn = run->turn;
    size_t index = run->job->call_texts.count;
    if ((run->complete = index && turn->one_call)) return false;
    struct call_texts call = {.id = CALL_ID_PREFIX};
    for (size_t i = strlen(call.id); i + 1 < sizeof call.id; i++)
        call.id[i] = letters[arc4random_uniform(sizeof letters - 1)];
    snprintf(call.name, sizeof call.name, "%s", name);
    return array_reserve(&run->job->calls, index + 1, sizeof(struct chat_call), run->error) &&
           array_append(&run->job->call_texts, &call, 1, sizeof call, run->error) &&
           tell(run, &(struct chat_event){
                         .kind = CHAT_TOOL_CALL, .call = index, .call_id = call.id, .call_name = call.name});
}

/* Stop strings bear on the content alone: one in the reasoning would leave no answer. */
static bool on_parsed(void *context, const struct chat_event *event) {
    struct chat_run_state *run = context;
    if (event->kind == CHAT_CONTENT) return add_content(run, event->text);
    if (!release_content(run, run->held.count)) return false;
    if (event->kind == CHAT_TOOL_CALL) return add_call(run, event->call_name);
    if (event->kind == CHAT_REASONING) return add_text(run, CHAT_REASONING, &run->job->reasoning, event->text);
    struct call_texts *calls = run->job->call_texts.items;
    return add_text(run, CHAT_ARGUMENTS, &calls[run->job->call_texts.count - 1].arguments, event->text);
}

/* Appends the token's bytes, and then its text, to token_texts, which has room for them. */
static struct chat_token describe_token(struct chat_run_state *run, int32_t id, float logprob) {
    struct array *texts = &run->token_texts;
    char *bytes = (char *)texts->items + texts->count;
    size_t length = decoder_piece(run->turn->model->tokenizer, id, bytes);
    texts->count += length;
    text_append(texts, span_of(kmoe_decode(run->token_decoder, id, NULL)), run->error);
    text_append(texts, span_of(kmoe_decode_end(run->token_decoder, NULL)), run->error);
    texts->count++;
    return (struct chat_token){{bytes, length}, bytes + length, logprob};
}

static bool tell_logprobs(struct chat_run_state *run, const struct kmoe_token *token) {
    struct chat_token top[MAX_TOP_LOGPROBS];
    size_t each = 4 * run->turn->model->tokenizer->pieces.longest + 8;
    run->token_texts.count = 0;
    if (!array_reserve(&run->token_texts, (token->top_count + 1) * each, 1, run->error)) return false;
    struct chat_event event = {
        .kind = CHAT_LOGPROB, .token = describe_token(run, token->id, token->logprob), .top = top};
    for (; event.top_count < token->top_count && event.top_count < MAX_TOP_LOGPROBS; event.top_count++)
        top[event.top_count] =
            describe_token(run, token->top_ids[event.top_count], token->top_logprobs[event.top_count]);
    return tell(run, &event);
}

bool run_feed(struct chat_run_state *run, int32_t id) {
    if (run->guesser) grammar_guesser_learn(run->guesser, id);
    if (run->matcher && !grammar_accept(run->matcher, id, run->error)) return false;
    if (run->turn->thinking_budget >= 0 && !array_append(&run->tokens, &id, 1, sizeof id, run->error)) return false;
    const struct controls *controls = &run->turn->template->controls;
    struct span text;
    for (int i = 0; i < controls->count; i++) {
        if (controls->ids[i] != id) continue;
        text.bytes = kmoe_decode_end(run->decoder, &text.length);
        return parser_feed(run->parser, text) &&
               parser_feed(run->parser, (struct span){&(char){(char)(FIRST_CONTROL_BYTE + i)}, 1});
    }
    text.bytes = kmoe_decode(run->decoder, id, &text.length);
    return parser_feed(run->parser, text);
}

bool run_on_token(void *context, const struct kmoe_token *token) {
    struct chat_run_state *run = context;
    struct chat_reply *reply = &run->job->reply;
    if (run->turn->prompt_only) return true;
    if (!reply->completion_tokens++) run->first_token = clock_seconds();
    bool reasoning = parser_is_reasoning(run->parser);
    bool ok = (!run->turn->options.logprobs || tell_logprobs(run, token)) && run_feed(run, token->id);
    reply->reasoning_tokens += reasoning || parser_is_reasoning(run->parser);
    return ok && !budget_is_spent(run) &&
           (clock_seconds() < run->last_event + SILENT_SECONDS ||
            tell(run, &(struct chat_event){.kind = CHAT_WAITING}));
}

bool run_on_progress(void *context, bool queued, size_t computed_tokens) {
    (void)queued, (void)computed_tokens;
    return tell(context, &(struct chat_event){.kind = CHAT_WAITING});
}

bool run_on_restart(void *context) {
    return tell(context, &(struct chat_event){.kind = CHAT_WAITING, .restarting = true});
}

bool run_open(struct chat_run_state *run) {
    struct chat_turn *turn = run->turn;
    struct parser_setup setup = {.dialect = turn->template->dialect,
                                 .controls = &turn->template->controls,
                                 .opening = turn->opening,
                                 .tools = turn->tools,
                                 .json_content = turn->json_content,
                                 .listener = on_parsed,
                                 .context = run,
                                 .error = run->error};
    run->decoder = kmoe_decoder_open(turn->model->tokenizer, turn->opening == OPENING_CONTINUED ? 0 : KMOE_TEXT_PREFIX);
    run->token_decoder = kmoe_decoder_open(turn->model->tokenizer, KMOE_TEXT_CONTROL);
    if (!run->decoder || !run->token_decoder) return fail_memory(run->error);
    if (!(run->parser = parser_create(&setup))) return false;
    if (!turn->grammar) return true;
    const struct grammar_vocabulary *vocabulary = chat_model_vocabulary(turn->model, run->error);
    return vocabulary && (run->matcher = grammar_matcher_create(turn->grammar, vocabulary, run->error)) &&
           (!turn->guided_drafts || (run->guesser = grammar_guesser_create(run->matcher, run->error)));
}

void run_close(struct chat_run_state *run) {
    kmoe_decoder_close(run->decoder);
    kmoe_decoder_close(run->token_decoder);
    parser_free(run->parser);
    grammar_guesser_free(run->guesser);
    grammar_matcher_free(run->matcher);
    array_free(&run->held);
    array_free(&run->tokens);
    array_free(&run->continued);
    array_free(&run->token_texts);
}

/* A character that the limit has cut is left out. */
bool run_finish(struct chat_run_state *run, bool cut) {
    struct chat_reply *reply = &run->job->reply;
    struct span text;
    text.bytes = kmoe_decode_end(run->decoder, &text.length);
    cut = cut || run->turn->prompt_only;
    bool ok = (cut || parser_feed(run->parser, text)) && parser_finish(run->parser, cut);
    if (!(ok || run->complete) || !release_content(run, run->held.count)) return false;
    if (!reply->finish)
        reply->finish = cut                          ? CHAT_FINISH_LENGTH
                        : run->job->call_texts.count ? CHAT_FINISH_TOOL_CALLS
                                                     : CHAT_FINISH_STOP;
    return true;
}

void run_gather(struct chat_run_state *run) {
    struct chat_job *job = run->job;
    const struct call_texts *texts = job->call_texts.items;
    struct chat_call *calls = job->calls.items;
    for (size_t i = 0; i < job->call_texts.count; i++)
        calls[i] = (struct chat_call){texts[i].id, texts[i].name, text_span(&texts[i].arguments)};
    job->reply.calls = calls;
    job->reply.call_count = job->call_texts.count;
    job->reply.reasoning = text_span(&job->reasoning);
    job->reply.content = text_span(&job->content);
}

void chat_job_free(struct chat_job *job) {
    struct call_texts *calls = job->call_texts.items;
    for (size_t i = 0; i < job->call_texts.count; i++) array_free(&calls[i].arguments);
    array_free(&job->call_texts);
    array_free(&job->calls);
    array_free(&job->reasoning);
    array_free(&job->content);
}

bool run_explain(const struct chat_run_state *run, struct kmoe *client, enum kmoe_result result,
                 struct chat_failure *failure) {
    if (run->matcher && grammar_is_unenforceable(run->matcher))
        return fail_with(failure, KMOE_INVALID_ARGUMENT, structured_output_parameter(run->turn), "%s",
                         run->error->message);
    if (*run->error->message) return fail_with(failure, KMOE_FAILED, "", "%s", run->error->message);
    if (run->cancelled) return fail_with(failure, KMOE_CANCELLED, "", "the request was cancelled");
    const char *parameter = result != KMOE_CONTEXT_EXCEEDED   ? ""
                            : run->turn->input == CHAT_PROMPT ? "prompt"
                                                              : "messages";
    return fail_with(failure, result, parameter, "%s", kmoe_message(client));
}

static bool on_scored(void *context, const struct kmoe_token *token) {
    struct chat_run_state *run = context;
    struct kmoe_token first = {.id = *(const int32_t *)run->turn->ids.items, .logprob = NAN};
    return (run->last_event || tell_logprobs(run, &first)) && (!token || tell_logprobs(run, token));
}

bool chat_score_prompt(struct chat_turn *turn, struct kmoe *client, chat_listener *listener, void *context,
                       struct chat_failure *failure) {
    struct error error = {""};
    struct chat_run_state run = {.turn = turn, .listener = listener, .context = context, .error = &error};
    enum kmoe_result result = run_open(&run) ? KMOE_OK : KMOE_FAILED;
    if (!result && turn->ids.count == 1 && !on_scored(&run, NULL)) result = KMOE_CANCELLED;
    if (!result && turn->ids.count > 1)
        result =
            connection_score(client, turn->ids.items, turn->ids.count, 1, turn->options.top_logprobs, on_scored, &run);
    if (result) run_explain(&run, client, result, failure);
    run_close(&run);
    return !result;
}
