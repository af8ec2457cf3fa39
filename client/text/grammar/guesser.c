/* Guesses a reply's next tokens. It follows the grammar byte by byte for as long as that leaves one way, or leaves only
 * white space and optional members open, and tokenizes that text. The model may spell it in other tokens, so even
 * forced text is a guess. Each kind of guess has its own rate of hits. */
#include "client/text/grammar/matcher.h"
#include "client/text/grammar/spacing.h"
#include "client/text/tokenizer.h"

enum { MAX_GUESSED_BYTES = 96, FILLER_BYTES = 8, MAX_GUESSES = 16 };

/* For a control token, in the spacing. */
enum { CONTROL_BYTE = 1 };

/* From the surest down. A token has the weakest of its bytes'. */
enum evidence { FORCED, USUAL_GAP, NEXT_MEMBER, NEW_GAP, EVIDENCE_KINDS };

#define RATE_MEMORY 12.0F

struct guess_list {
    int count, next;
    int32_t ids[MAX_GUESSES];
    uint8_t evidence[MAX_GUESSES];
};

struct grammar_guesser {
    struct grammar_matcher *matcher;
    struct spacing_habits habits;
    struct spacing_place place;
    float rates[EVIDENCE_KINDS];
    struct guess_list scored; /* made at the reply's end, and compared with the tokens that come */
    bool given_up;            /* looking ahead has met the automaton's limits */

    /* While looking ahead. */
    struct guess_list ahead;
    int drafts;
    struct {
        struct spacing_place place;
        int32_t state;
        size_t work;
        bool stuck;
    } reply;
};

struct guessed_text {
    int32_t state;
    struct spacing_place place;
    size_t length;
    char bytes[MAX_GUESSED_BYTES + FILLER_BYTES];
    uint8_t evidence[MAX_GUESSED_BYTES];
    int32_t control; /* the control token that follows, or NO_CONTROL */
    enum evidence control_evidence;
};

struct grammar_guesser *grammar_guesser_create(struct grammar_matcher *matcher, struct error *error) {
    struct grammar_guesser *guesser = malloc(sizeof *guesser);
    if (!guesser) return (void)fail_memory(error), NULL;
    *guesser = (struct grammar_guesser){
        .matcher = matcher, .rates = {[FORCED] = 0.97F, [USUAL_GAP] = 0.95F, [NEXT_MEMBER] = 0.8F, [NEW_GAP] = 0.6F}};
    return guesser;
}

void grammar_guesser_free(struct grammar_guesser *guesser) {
    free(guesser);
}

/* No JSON or tag has either of these bytes but in a string or in prose. */
static bool is_free_text(struct automaton *automaton, int32_t state) {
    return automaton_step(automaton, state, '~') != DEAD && automaton_step(automaton, state, '^') != DEAD;
}

/* The token is one that the matcher allows. */
static void advance_place(struct grammar_guesser *guesser, struct spacing_habits *habits, int32_t id) {
    struct grammar_matcher *matcher = guesser->matcher;
    const struct kmoe_tokenizer *tokenizer = matcher->vocabulary->tokenizer;
    if (is_control_token(tokenizer, id)) return spacing_advance(&guesser->place, habits, CONTROL_BYTE, false);
    int32_t state = matcher->state;
    for (size_t i = 0, length = decoder_piece(tokenizer, id, matcher->piece); i < length; i++) {
        uint8_t byte = (uint8_t)matcher->piece[i];
        spacing_advance(&guesser->place, habits, byte, is_free_text(&matcher->automaton, state));
        state = automaton_step(&matcher->automaton, state, byte);
    }
}

void grammar_guesser_learn(struct grammar_guesser *guesser, int32_t id) {
    struct guess_list *scored = &guesser->scored;
    if (guesser->given_up || matcher_state_after(guesser->matcher, guesser->matcher->state, id) == DEAD) return;
    advance_place(guesser, &guesser->habits, id);
    if (scored->next == scored->count) return;
    bool hit = scored->ids[scored->next] == id;
    float *rate = &guesser->rates[scored->evidence[scored->next]];
    *rate += ((float)hit - *rate) / RATE_MEMORY;
    scored->next = hit ? scored->next + 1 : scored->count;
}

static bool append_byte(struct automaton *automaton, struct guessed_text *text, uint8_t byte, enum evidence evidence) {
    int32_t next = text->length < MAX_GUESSED_BYTES ? automaton_step(automaton, text->state, byte) : DEAD;
    if (next == DEAD) return false;
    spacing_advance(&text->place, NULL, byte, false);
    text->state = next;
    text->evidence[text->length] = (uint8_t)evidence;
    text->bytes[text->length++] = (char)byte;
    return true;
}

/* The bytes that may come next, each kind with its number and its last. */
struct next_bytes {
    int gaps, closers, others;
    uint8_t gap, closer, other;
};

static struct next_bytes next_bytes_of(struct automaton *automaton, int32_t state) {
    struct next_bytes next = {0};
    for (int byte = 1; byte < 256; byte++) {
        if (automaton_step(automaton, state, (uint8_t)byte) == DEAD) continue;
        if (is_gap_byte(byte))
            next.gaps++, next.gap = (uint8_t)byte;
        else if (is_closer(byte))
            next.closers++, next.closer = (uint8_t)byte;
        else
            next.others++, next.other = (uint8_t)byte;
    }
    return next;
}

/* The next byte that is no white space, or 0. An object is taken to have all its members, and an array at least one. */
static uint8_t likely_byte(const struct guessed_text *text, struct next_bytes next, uint8_t first_listed) {
    bool in_array = text->place.arrays & 1;
    if (!next.others) return next.closers == 1 ? next.closer : 0;
    if (next.others == 1) return next.closers && in_array && next.other == ',' ? 0 : next.other;
    return in_array || text->place.after_colon || is_gap_byte(first_listed) ? 0 : first_listed;
}

/* Appends what is left of the expected gap. Returns the evidence for the byte after it. */
static enum evidence append_gap(struct grammar_guesser *guesser, struct guessed_text *text, uint8_t next) {
    struct automaton *automaton = &guesser->matcher->automaton;
    struct gap gap = spacing_expect(&text->place, &guesser->habits, next), *done = &text->place.gap;
    enum evidence evidence = gap.known ? USUAL_GAP : NEW_GAP;
    size_t before = text->length;
    while (done->lines < gap.lines && append_byte(automaton, text, '\n', evidence)) continue;
    uint8_t blank = gap.lines && guesser->habits.tabs ? '\t' : ' ';
    while (done->lines == gap.lines && done->blanks < gap.blanks && append_byte(automaton, text, blank, evidence))
        continue;
    return text->length > before ? FORCED : evidence;
}

/* False once nothing more is likely. */
static bool extend_text(struct grammar_guesser *guesser, struct guessed_text *text) {
    struct automaton *automaton = &guesser->matcher->automaton;
    if (automaton_may_end(automaton, text->state) || is_free_text(automaton, text->state)) return false;
    struct next_bytes next = next_bytes_of(automaton, text->state);
    struct state_survey survey = automaton_survey(automaton, text->state);
    bool has_bytes = next.closers || next.others;
    if (survey.control == SEVERAL_CONTROLS || (survey.control != NO_CONTROL && has_bytes)) return false;
    if (survey.control == NO_CONTROL && !has_bytes)
        return next.gaps == 1 && append_byte(automaton, text, next.gap, FORCED);

    uint8_t byte = has_bytes ? likely_byte(text, next, survey.first_listed) : CONTROL_BYTE;
    enum evidence evidence = next.gaps ? append_gap(guesser, text, byte) : FORCED;
    if (next.closers + next.others > 1 && evidence < NEXT_MEMBER) evidence = NEXT_MEMBER;
    text->control = survey.control;
    text->control_evidence = evidence;
    return has_bytes && byte && append_byte(automaton, text, byte, evidence);
}

/* Some way for the text to go on, so that a last token that would join with what follows is seen to. */
static size_t append_filler(struct automaton *automaton, struct guessed_text *text) {
    static const char choices[] = "abcdefghijklmnopqrstuvwxyz123456789\",";
    size_t length = text->length;
    int32_t state = text->state;
    for (const char *choice = choices; *choice && length < text->length + FILLER_BYTES;) {
        int32_t next = automaton_step(automaton, state, (uint8_t)*choice++);
        if (next == DEAD) continue;
        text->bytes[length++] = choice[-1];
        state = next;
        choice = choices;
    }
    return length;
}

/* Returns the number of the text's bytes that the list spells. */
static size_t tokenize(struct grammar_matcher *matcher, struct guessed_text *text, struct guess_list *list) {
    const struct kmoe_tokenizer *tokenizer = matcher->vocabulary->tokenizer;
    struct span whole = {text->bytes,
                         text->control == NO_CONTROL ? append_filler(&matcher->automaton, text) : text->length};
    whole.length = utf8_valid_length(whole);
    struct array ids = {0};
    struct error ignored;
    size_t at = 0;
    if (tokenizer_encode(tokenizer, whole, TEXT_LATER_PART, &ids, &ignored)) ids.count = 0;
    for (; (size_t)list->count < ids.count && list->count < MAX_GUESSES; list->count++) {
        int32_t id = list->ids[list->count] = ((const int32_t *)ids.items)[list->count];
        size_t length = decoder_piece(tokenizer, id, matcher->piece);
        if (at + length > text->length || memcmp(matcher->piece, text->bytes + at, length) != 0) break;
        uint8_t *weakest = &list->evidence[list->count];
        for (*weakest = FORCED; length--; at++)
            if (text->evidence[at] > *weakest) *weakest = text->evidence[at];
    }
    array_free(&ids);
    return at;
}

static void make_guesses(struct grammar_guesser *guesser, struct guess_list *list) {
    struct guessed_text text = {.state = guesser->matcher->state, .place = guesser->place, .control = NO_CONTROL};
    while (extend_text(guesser, &text)) continue;
    *list = (struct guess_list){0};
    size_t spelled = text.length ? tokenize(guesser->matcher, &text, list) : 0;
    if (text.control == NO_CONTROL || spelled < text.length || list->count == MAX_GUESSES) return;
    list->evidence[list->count] = (uint8_t)text.control_evidence;
    list->ids[list->count++] = text.control;
}

bool grammar_look_ahead(struct grammar_guesser *guesser) {
    const struct grammar_matcher *matcher = guesser->matcher;
    guesser->reply.place = guesser->place;
    guesser->reply.state = matcher->state;
    guesser->reply.work = matcher->automaton.work;
    guesser->reply.stuck = matcher->stuck;
    guesser->ahead = (struct guess_list){0};
    guesser->drafts = 0;
    return !guesser->given_up && !matcher->automaton.fault;
}

void grammar_look_back(struct grammar_guesser *guesser) {
    struct grammar_matcher *matcher = guesser->matcher;
    guesser->place = guesser->reply.place;
    matcher->state = guesser->reply.state;
    matcher->automaton.work = guesser->reply.work;
    matcher->stuck = guesser->reply.stuck;
    guesser->given_up = matcher->automaton.fault;
    if (guesser->given_up) matcher_shrink(matcher);
}

struct grammar_guess grammar_guess(struct grammar_guesser *guesser) {
    struct guess_list *ahead = &guesser->ahead;
    if (ahead->next == ahead->count) make_guesses(guesser, ahead);
    if (!guesser->drafts) guesser->scored = *ahead;
    if (!ahead->count) return (struct grammar_guess){0};
    return (struct grammar_guess){ahead->ids[ahead->next], guesser->rates[ahead->evidence[ahead->next]]};
}

bool grammar_draft(struct grammar_guesser *guesser, int32_t id) {
    struct grammar_matcher *matcher = guesser->matcher;
    struct guess_list *ahead = &guesser->ahead;
    int32_t state = matcher_state_after(matcher, matcher->state, id);
    if (state == DEAD) return false;
    advance_place(guesser, NULL, id);
    matcher->state = state;
    matcher->automaton.work = 0;
    ahead->next = ahead->next < ahead->count && ahead->ids[ahead->next] == id ? ahead->next + 1 : ahead->count;
    guesser->drafts++;
    return true;
}
