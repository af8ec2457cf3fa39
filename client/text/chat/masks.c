/* What structured output sends the daemon: the next token's mask, and drafts with theirs. */
#include "client/text/chat/run.h"
#include "client/text/grammar/grammar.h"

static bool is_empty(const uint8_t *mask, size_t size) {
    return !*mask && !memcmp(mask, mask + 1, size - 1);
}

static bool fill_mask(const struct chat_run_state *run, uint8_t *mask, size_t size, struct error *error) {
    if (!grammar_mask(run->matcher, mask, size, error)) return false;
    bool may_end = grammar_may_end(run->matcher);
    const int32_t *ends = run->turn->end_ids.items;
    for (const int32_t *end = ends; ends && end < ends + run->turn->end_ids.count; end++)
        if ((size_t)*end / 8 < size) mask[*end / 8] = (mask[*end / 8] & ~(1 << *end % 8)) | may_end << *end % 8;
    return true;
}

bool run_fill_mask(void *context, uint8_t *mask, size_t size) {
    struct chat_run_state *run = context;
    if (!fill_mask(run, mask, size, run->error)) return false;
    /* A model with no EOS has nothing left to choose. */
    run->complete = grammar_may_end(run->matcher) && is_empty(mask, size);
    return !run->complete;
}

static bool allows(const uint8_t *mask, size_t size, int32_t id) {
    return id >= 0 && (size_t)id / 8 < size && mask[id / 8] >> id % 8 & 1;
}

/* At each position, the likelier of the grammar's guess and the daemon's. The daemon's hold while all before them were
 * taken. */
static void add_drafts(const struct chat_run_state *run, struct kmoe_drafts *drafts) {
    const uint8_t *mask = drafts->next_mask;
    size_t size = drafts->mask_size, proposed = drafts->proposed_count;
    struct error ignored; /* it comes again if the reply gets there */
    float all_accepted = 1;
    for (size_t at = 0; at < drafts->max_count; drafts->count = ++at) {
        struct grammar_guess best = grammar_guess(run->guesser);
        if (!allows(mask, size, best.id)) best.chance = 0;
        if (at < proposed && allows(mask, size, drafts->proposed_ids[at]) && drafts->proposed_chances[at] > best.chance)
            best = (struct grammar_guess){drafts->proposed_ids[at], drafts->proposed_chances[at]};
        if (at < proposed && best.id != drafts->proposed_ids[at]) proposed = 0;
        all_accepted *= best.chance;
        uint8_t *next = drafts->masks + at * size;
        if (!(best.chance > 0) || all_accepted < drafts->min_chance || !grammar_draft(run->guesser, best.id) ||
            !fill_mask(run, next, size, &ignored) || is_empty(next, size))
            return;
        drafts->ids[at] = best.id;
        mask = next;
    }
}

bool run_draft(void *context, struct kmoe_drafts *drafts) {
    const struct chat_run_state *run = context;
    if (!grammar_look_ahead(run->guesser)) return true;
    add_drafts(run, drafts);
    grammar_look_back(run->guesser);
    return true;
}
