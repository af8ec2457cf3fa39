/* Follows a reply through its grammar, and finds the tokens that may come next. */
#include "client/text/grammar/matcher.h"

#include "client/text/tokenizer.h"

enum { KEPT_BYTES = 32 << 20 };

struct grammar_matcher *grammar_matcher_create(struct grammar *grammar, const struct grammar_vocabulary *vocabulary,
                                               struct error *error) {
    size_t longest = vocabulary->tokenizer->pieces.longest;
    struct grammar_matcher *matcher =
        memory_take(KEPT_MASKS * vocabulary->mask_size) ? calloc(1, sizeof *matcher) : NULL;
    if (matcher) {
        matcher->vocabulary = vocabulary;
        matcher->state = automaton_open(&matcher->automaton, grammar);
        matcher->path = calloc(longest + 1, sizeof *matcher->path);
        matcher->piece = malloc(longest + 1);
        matcher->masks = calloc(KEPT_MASKS, vocabulary->mask_size);
        if (matcher->path && matcher->piece && matcher->masks) return matcher; /* the first mask reports a fault */
    }
    error_set(error, "out of memory");
    grammar_matcher_free(matcher);
    return NULL;
}

void grammar_matcher_free(struct grammar_matcher *matcher) {
    if (!matcher) return;
    memory_give(KEPT_MASKS * matcher->vocabulary->mask_size);
    automaton_close(&matcher->automaton);
    free(matcher->path);
    free(matcher->piece);
    free(matcher->masks);
    free(matcher);
}

static void walk(struct grammar_matcher *matcher, const struct array *trie, int32_t state, uint8_t *mask) {
    const struct trie_node *nodes = trie->items;
    int32_t *path = matcher->path;
    *path = state;
    for (size_t at = 0, count = trie->count; at < count;) {
        struct trie_node node = nodes[at];
        int32_t next = path[node.depth + 1] = automaton_step(&matcher->automaton, path[node.depth], node.byte);
        at = next == DEAD ? node.after : at + 1;
        if (next != DEAD && node.id >= 0) mask[(uint32_t)node.id / 8] |= 1 << (uint32_t)node.id % 8;
    }
}

static void find_mask(struct grammar_matcher *matcher, uint8_t *mask) {
    const struct grammar_vocabulary *vocabulary = matcher->vocabulary;
    size_t room, size = vocabulary->mask_size;
    int32_t rest = automaton_without_strings(&matcher->automaton, matcher->state, &room);
    memcpy(mask, vocabulary->plain_masks + (room < MAX_PLAIN_LENGTH ? room : MAX_PLAIN_LENGTH) * size, size);
    if (room < MAX_PLAIN_LENGTH) walk(matcher, &vocabulary->plain, rest, mask);
    walk(matcher, &vocabulary->others, matcher->state, mask);
    automaton_mark_tokens(&matcher->automaton, matcher->state, mask, size);
}

static bool is_sound(const struct grammar_matcher *matcher, struct error *error) {
    return !matcher->automaton.fault || fail(error, "cannot enforce structured output: %s", matcher->automaton.fault);
}

bool grammar_mask(struct grammar_matcher *matcher, uint8_t *mask, size_t size, struct error *error) {
    if (!is_sound(matcher, error)) return false;
    size_t known = matcher->vocabulary->mask_size, place = (size_t)matcher->state % KEPT_MASKS;
    uint8_t *kept = matcher->masks + place * known;
    if (matcher->mask_states[place] != matcher->state) find_mask(matcher, kept);
    matcher->mask_states[place] = matcher->state;
    memset(mask, 0, size);
    memcpy(mask, kept, size < known ? size : known);
    if (!is_sound(matcher, error)) return false;
    matcher->stuck = !*kept && !memcmp(kept, kept + 1, known - 1) && !grammar_may_end(matcher);
    return !matcher->stuck ||
           fail(error, "cannot enforce structured output: the model has no token for what must come next");
}

bool grammar_is_unenforceable(const struct grammar_matcher *matcher) {
    return matcher->stuck || matcher->automaton.fault == TOO_AMBIGUOUS;
}

bool grammar_may_end(const struct grammar_matcher *matcher) {
    return !matcher->automaton.fault && automaton_may_end(&matcher->automaton, matcher->state);
}

int32_t matcher_state_after(struct grammar_matcher *matcher, int32_t from, int32_t id) {
    const struct kmoe_tokenizer *tokenizer = matcher->vocabulary->tokenizer;
    if (id < 0 || (size_t)id >= tokenizer->pieces.count) return DEAD;
    int32_t state = automaton_step_token(&matcher->automaton, from, id);
    if (state != DEAD || is_control_token(tokenizer, id)) return state;
    size_t length = decoder_piece(tokenizer, id, matcher->piece);
    if (length) state = from;
    for (size_t i = 0; i < length; i++) state = automaton_step(&matcher->automaton, state, (uint8_t)matcher->piece[i]);
    return state;
}

void matcher_shrink(struct grammar_matcher *matcher) {
    matcher->state = automaton_shrink(&matcher->automaton, matcher->state);
    memset(matcher->mask_states, 0, sizeof matcher->mask_states);
}

bool grammar_accept(struct grammar_matcher *matcher, int32_t id, struct error *error) {
    if (!is_sound(matcher, error)) return false;
    int32_t state = matcher_state_after(matcher, matcher->state, id);
    if (!is_sound(matcher, error)) return false;
    if (state == DEAD) return fail(error, "the daemon sent token %d, which the mask forbids", id);
    matcher->state = state;
    matcher->automaton.work = 0;
    if (automaton_bytes(&matcher->automaton) > KEPT_BYTES) matcher_shrink(matcher);
    return is_sound(matcher, error);
}
