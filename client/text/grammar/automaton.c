/* A grammar as an automaton over bytes, built as far as it is used. */
#include "client/text/grammar/automaton.h"

enum { MAX_VISITS = 1 << 18, MAX_WORK = 1 << 25, MAX_BYTES = 128 << 20 };
enum { FINISHED }; /* the frame after the root */

const char TOO_AMBIGUOUS[] = "the schema leaves too many ways open at once; simplify it";

struct stack_frame {
    uint32_t rule, progress, parent;
};

/* In a text or a string, the low bits of the progress are a place within a character, and the rest a count: of the
 * stop's bytes that have come, or of characters. */
enum { PLACE_BITS = 5, PLACE_MASK = (1 << PLACE_BITS) - 1 };

enum string_state {
    BETWEEN,
    TAIL_1,
    TAIL_2,
    TAIL_3,
    AFTER_E0,
    AFTER_ED,
    AFTER_F0,
    AFTER_F4,
    ESCAPE,
    HEX_4,
    AFTER_D,
    HEX_3,
    HEX_2,
    HEX_1,
    HIGH_2,
    HIGH_1,
    LOW_ESCAPE,
    LOW_U,
    LOW_D,
    LOW_3,
    NOWHERE
};

/* Valid UTF-8. */
static const struct {
    uint8_t from, low, high, to;
} utf8_moves[] = {
    {BETWEEN, 0x00, 0x7f, BETWEEN},  {BETWEEN, 0xc2, 0xdf, TAIL_1},  {BETWEEN, 0xe0, 0xe0, AFTER_E0},
    {BETWEEN, 0xed, 0xed, AFTER_ED}, {BETWEEN, 0xe1, 0xef, TAIL_2},  {BETWEEN, 0xf0, 0xf0, AFTER_F0},
    {BETWEEN, 0xf4, 0xf4, AFTER_F4}, {BETWEEN, 0xf1, 0xf3, TAIL_3},  {TAIL_1, 0x80, 0xbf, BETWEEN},
    {TAIL_2, 0x80, 0xbf, TAIL_1},    {TAIL_3, 0x80, 0xbf, TAIL_2},   {AFTER_E0, 0xa0, 0xbf, TAIL_1},
    {AFTER_ED, 0x80, 0x9f, TAIL_1},  {AFTER_F0, 0x90, 0xbf, TAIL_2}, {AFTER_F4, 0x80, 0x8f, TAIL_2},
};

#define HEX "0123456789abcdefABCDEF"

/* JSON's escapes, in which surrogates come in pairs. The first move that fits is taken. */
static const struct {
    const char *bytes;
    uint8_t from, to;
} escape_moves[] = {
    {"\"\\/bfnrt", ESCAPE, BETWEEN},
    {"u", ESCAPE, HEX_4},
    {"dD", HEX_4, AFTER_D},
    {HEX, HEX_4, HEX_3},
    {"01234567", AFTER_D, HEX_2},
    {"89abAB", AFTER_D, HIGH_2},
    {HEX, HEX_3, HEX_2},
    {HEX, HEX_2, HEX_1},
    {HEX, HEX_1, BETWEEN},
    {HEX, HIGH_2, HIGH_1},
    {HEX, HIGH_1, LOW_ESCAPE},
    {"\\", LOW_ESCAPE, LOW_U},
    {"u", LOW_U, LOW_D},
    {"dD", LOW_D, LOW_3},
    {"cdefCDEF", LOW_3, HEX_2},
};

static enum string_state move_in_text(enum string_state place, uint8_t byte) {
    for (size_t i = 0; i < sizeof utf8_moves / sizeof *utf8_moves; i++)
        if (utf8_moves[i].from == place && byte >= utf8_moves[i].low && byte <= utf8_moves[i].high)
            return utf8_moves[i].to;
    return NOWHERE;
}

static enum string_state move_in_string(enum string_state place, uint8_t byte) {
    if (byte < ' ' || (place == BETWEEN && byte == '"')) return NOWHERE;
    if (place < ESCAPE) return place == BETWEEN && byte == '\\' ? ESCAPE : move_in_text(place, byte);
    for (size_t i = 0; i < sizeof escape_moves / sizeof *escape_moves; i++)
        if (escape_moves[i].from == place && strchr(escape_moves[i].bytes, byte)) return escape_moves[i].to;
    return NOWHERE;
}

static struct stack_frame get_frame(const struct automaton *automaton, uint32_t number) {
    return ((const struct stack_frame *)automaton->frames.words.items)[number];
}

static const struct rule *get_rule(const struct automaton *automaton, uint32_t number) {
    return (const struct rule *)automaton->grammar->rules.items + number;
}

static void append(struct automaton *automaton, struct array *array, uint32_t word) {
    struct error error;
    if (!array_append(array, &word, 1, sizeof word, &error)) automaton->fault = "out of memory";
}

static uint32_t number_frame(struct automaton *automaton, uint32_t rule, uint32_t progress, uint32_t parent) {
    int32_t number = interner_add(&automaton->frames, (uint32_t[]){rule, progress, parent}, 3);
    if (number < 0) automaton->fault = "out of memory";
    if ((size_t)number == automaton->visits.count) append(automaton, &automaton->visits, 0);
    return automaton->fault ? FINISHED : (uint32_t)number;
}

static void reach(struct automaton *automaton, uint32_t frame) {
    append(automaton, &automaton->pending, frame);
}

static void enter(struct automaton *automaton, grammar_rule rule, uint32_t parent) {
    if (get_rule(automaton, (uint32_t)rule)->possible)
        reach(automaton, number_frame(automaton, (uint32_t)rule, 0, parent));
}

/* Where there is no most, counts past the least are all alike. */
static uint32_t count_on(const struct rule *rule, uint32_t count) {
    return count + (rule->max >= 0 || count < (uint32_t)rule->min);
}

/* Follows a frame as far as it goes without reading. */
static void expand(struct automaton *automaton, uint32_t number) {
    struct stack_frame frame = get_frame(automaton, number);
    const struct rule *rule = get_rule(automaton, frame.rule);
    const grammar_rule *children = automaton->grammar->children.items;
    bool between = (frame.progress & PLACE_MASK) == BETWEEN, reads = true;
    uint32_t count = rule->kind == RULE_STRING ? frame.progress >> PLACE_BITS : frame.progress;
    if (number == FINISHED) {
        /* It stays in the state, to show that the reply may end. */
    } else if (rule->kind == RULE_CHOICE) {
        for (int32_t i = 0; i < rule->count; i++) enter(automaton, children[rule->first + i], frame.parent);
        reads = false;
    } else if (rule->kind == RULE_SEQUENCE) {
        /* The last child goes straight on to the parent, so that long chains of rules make no deep stack. */
        uint32_t next = count + 1 < (uint32_t)rule->count ? number_frame(automaton, frame.rule, count + 1, frame.parent)
                                                          : frame.parent;
        if (rule->count) enter(automaton, children[(uint32_t)rule->first + count], next);
        if (!rule->count) reach(automaton, next);
        reads = false;
    } else if (rule->kind == RULE_REPEAT) {
        if (count >= (uint32_t)rule->min) reach(automaton, frame.parent);
        if (count != (uint32_t)rule->max)
            enter(automaton, rule->first, number_frame(automaton, frame.rule, count_on(rule, count), frame.parent));
        reads = false;
    } else if (rule->kind == RULE_STRING) {
        if (between && count >= (uint32_t)rule->min) reach(automaton, frame.parent);
        reads = !between || count != (uint32_t)rule->max;
    } else if (rule->kind == RULE_TEXT && between) {
        reach(automaton, frame.parent);
    }
    if (reads) append(automaton, &automaton->found, number);
}

static int compare_words(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

/* The state of the frames that were found. */
static int32_t number_state(struct automaton *automaton) {
    struct array *found = &automaton->found, *steps = &automaton->steps;
    if (automaton->work > MAX_WORK || automaton_bytes(automaton) > MAX_BYTES) automaton->fault = TOO_AMBIGUOUS;
    if (found->count) qsort(found->items, found->count, sizeof(uint32_t), compare_words);
    int32_t state = automaton->fault ? DEAD : interner_add(&automaton->states, found->items, found->count);
    found->count = 0;
    struct error error;
    if (state < 0 || !array_reserve(steps, 1, 256 * sizeof(int32_t), &error)) automaton->fault = "out of memory";
    if (automaton->fault) return DEAD;
    if ((size_t)state == steps->count)
        memset((int32_t *)steps->items + 256 * steps->count++, state == DEAD ? DEAD : UNKNOWN, 256 * sizeof(int32_t));
    return state;
}

/* The state that the frames that were reached lead to. */
static int32_t settle(struct automaton *automaton) {
    struct array *pending = &automaton->pending;
    if (!pending->count) return DEAD;
    automaton->search++;
    for (size_t visits = 0; pending->count && !automaton->fault; automaton->work += 8) {
        uint32_t frame = ((uint32_t *)pending->items)[--pending->count],
                 *seen = (uint32_t *)automaton->visits.items + frame;
        if (*seen == automaton->search) continue;
        *seen = automaton->search;
        expand(automaton, frame);
        if (++visits > MAX_VISITS) automaton->fault = TOO_AMBIGUOUS;
    }
    pending->count = 0;
    return number_state(automaton);
}

/* How much of the stop the text ends with, after this byte. */
static uint32_t stop_progress(const uint8_t *stop, uint32_t matched, uint8_t byte) {
    for (uint32_t length = matched + 1; length; length--)
        if (stop[length - 1] == byte && !memcmp(stop, stop + matched + 1 - length, length - 1)) return length;
    return 0;
}

static void read_byte(struct automaton *automaton, struct stack_frame frame, uint8_t byte) {
    const struct rule *rule = get_rule(automaton, frame.rule);
    const uint8_t *bytes = automaton->grammar->bytes.items;
    enum string_state place = frame.progress & PLACE_MASK;
    uint32_t count = frame.progress >> PLACE_BITS;
    if (rule->kind == RULE_BYTE && bytes[rule->first + byte / 8] >> byte % 8 & 1) reach(automaton, frame.parent);
    if (rule->kind == RULE_LITERAL && bytes[(uint32_t)rule->first + frame.progress] == byte)
        reach(automaton, frame.progress + 1 == (uint32_t)rule->count
                             ? frame.parent
                             : number_frame(automaton, frame.rule, frame.progress + 1, frame.parent));
    if (rule->kind == RULE_STRING) {
        if (place == BETWEEN) count = count_on(rule, count);
        place = move_in_string(place, byte);
    } else if (rule->kind == RULE_TEXT) {
        place = move_in_text(place, byte);
        if (rule->count && (count = stop_progress(bytes + rule->first, count, byte)) == (uint32_t)rule->count) return;
    } else {
        return;
    }
    if (place != NOWHERE)
        reach(automaton, number_frame(automaton, frame.rule, count << PLACE_BITS | place, frame.parent));
}

int32_t automaton_find_step(struct automaton *automaton, int32_t state, uint8_t byte) {
    if (automaton->fault) return DEAD;
    size_t count;
    const uint32_t *frames = interner_get(&automaton->states, state, &count);
    for (size_t i = 0; i < count; i++) read_byte(automaton, get_frame(automaton, frames[i]), byte);
    automaton->work += count;
    int32_t next = settle(automaton);
    return ((int32_t *)automaton->steps.items)[(size_t)state * 256 + byte] = next;
}

int32_t automaton_step_token(struct automaton *automaton, int32_t state, int32_t id) {
    size_t count;
    const uint32_t *frames = interner_get(&automaton->states, state, &count);
    for (size_t i = 0; i < count; i++) {
        struct stack_frame frame = get_frame(automaton, frames[i]);
        const struct rule *rule = get_rule(automaton, frame.rule);
        if (rule->kind == RULE_TOKEN && rule->first == id) reach(automaton, frame.parent);
    }
    return settle(automaton);
}

void automaton_mark_tokens(const struct automaton *automaton, int32_t state, uint8_t *mask, size_t size) {
    size_t count;
    const uint32_t *frames = interner_get(&automaton->states, state, &count);
    for (size_t i = 0; i < count; i++) {
        const struct rule *rule = get_rule(automaton, get_frame(automaton, frames[i]).rule);
        if (rule->kind == RULE_TOKEN && (size_t)rule->first / 8 < size) mask[rule->first / 8] |= 1 << rule->first % 8;
    }
}

bool automaton_may_end(const struct automaton *automaton, int32_t state) {
    size_t count;
    const uint32_t *frames = interner_get(&automaton->states, state, &count);
    return count && *frames == FINISHED;
}

struct state_survey automaton_survey(const struct automaton *automaton, int32_t state) {
    size_t count;
    const uint32_t *frames = interner_get(&automaton->states, state, &count);
    const uint8_t *bytes = automaton->grammar->bytes.items;
    struct state_survey survey = {.control = NO_CONTROL};
    for (uint32_t i = 0, latest = 0; i < count; i++) {
        struct stack_frame frame = get_frame(automaton, frames[i]);
        const struct rule *rule = get_rule(automaton, frame.rule);
        if (rule->kind == RULE_TOKEN && rule->first != survey.control)
            survey.control = survey.control == NO_CONTROL ? rule->first : SEVERAL_CONTROLS;
        if (rule->kind != RULE_LITERAL || frame.rule < latest) continue;
        latest = frame.rule;
        survey.first_listed = bytes[(uint32_t)rule->first + frame.progress];
    }
    return survey;
}

int32_t automaton_without_strings(struct automaton *automaton, int32_t state, size_t *room) {
    size_t count;
    const uint32_t *frames = interner_get(&automaton->states, state, &count);
    *room = 0;
    for (size_t i = 0; i < count; i++) {
        struct stack_frame frame = get_frame(automaton, frames[i]);
        const struct rule *rule = get_rule(automaton, frame.rule);
        size_t left = rule->max < 0 ? SIZE_MAX : (uint32_t)rule->max - (frame.progress >> PLACE_BITS);
        if (rule->kind != RULE_STRING || (frame.progress & PLACE_MASK) != BETWEEN)
            append(automaton, &automaton->found, frames[i]);
        else if (left > *room)
            *room = left;
    }
    return number_state(automaton);
}

static void open_empty(struct automaton *automaton, const struct grammar *grammar) {
    *automaton = (struct automaton){.grammar = grammar};
    number_frame(automaton, NEVER, 0, FINISHED);
    number_state(automaton);
}

int32_t automaton_open(struct automaton *automaton, const struct grammar *grammar) {
    open_empty(automaton, grammar);
    enter(automaton, grammar->root, FINISHED);
    return settle(automaton);
}

void automaton_close(struct automaton *automaton) {
    interner_free(&automaton->frames);
    interner_free(&automaton->states);
    array_free(&automaton->steps);
    array_free(&automaton->pending);
    array_free(&automaton->found);
    array_free(&automaton->visits);
}

size_t automaton_bytes(const struct automaton *automaton) {
    return interner_bytes(&automaton->frames) + interner_bytes(&automaton->states) +
           automaton->steps.count * 256 * sizeof(int32_t);
}

/* A parent's number is below its child's, so one pass down marks the frames to keep, and one up renumbers them. */
int32_t automaton_shrink(struct automaton *automaton, int32_t state) {
    struct automaton old = *automaton;
    open_empty(automaton, old.grammar);
    size_t count;
    const uint32_t *frames = interner_get(&old.states, state, &count);
    uint32_t *kept = memset(old.visits.items, 0, old.visits.count * sizeof *kept);
    for (size_t i = 0; i < count; i++) kept[frames[i]] = 1;
    for (uint32_t number = (uint32_t)old.visits.count; --number;) kept[get_frame(&old, number).parent] |= kept[number];
    kept[FINISHED] = FINISHED;
    for (uint32_t number = 1; number < old.visits.count; number++) {
        struct stack_frame frame = get_frame(&old, number);
        if (kept[number]) kept[number] = number_frame(automaton, frame.rule, frame.progress, kept[frame.parent]);
    }
    for (size_t i = 0; i < count; i++) append(automaton, &automaton->found, kept[frames[i]]);
    automaton_close(&old);
    return number_state(automaton);
}
