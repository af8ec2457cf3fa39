/* How both backends cut the indexer's tokens into batches. */
#pragma once

#include "daemon/backend/backend.h"

/* More than a reply's token and its drafts, which get the scores that they would get alone. */
enum { MIN_SHARED_SCAN = 8 };

/* The tokens of one long run are `shared`: each key is read once for many of them. */
struct select_batch {
    struct token_range range;
    bool shared;
};

/* The batch from token `done` of the operands' range on, with up to `max` tokens. */
static inline struct select_batch select_batch_at(const struct step *step, const struct select_operands *o, int done,
                                                  int64_t max) {
    int first = o->range.first + done, end = (int)min64(first + max, o->range.first + o->range.count), next = first;
    bool may_share = o->shape.candidates.use != CANDIDATES_READ;
    for (int run; next < end && ((run = step_run(step, next, end)) < MIN_SHARED_SCAN || !may_share);) next += run;
    int count = next > first ? next - first : step_run(step, first, end);
    return (struct select_batch){{first, count, o->range.row + done}, next == first};
}
