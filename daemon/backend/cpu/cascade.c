#include "daemon/backend/cpu/cascade.h"

/* A shorter prefix saves less than its spans cost. */
enum { MIN_PREFIX_KEYS = 256 };

/* Up to `limit`, of the keys before both tokens. */
static int common_keys(const struct step *step, int token, int other, int limit) {
    const int32_t *pages = step->pages + step->first_page[token], *others = step->pages + step->first_page[other];
    int count = 0, end = (int)min64(limit, step->position[other]) / PAGE_TOKENS;
    while (count < end && pages[count] == others[count]) count++;
    return count * PAGE_TOKENS;
}

/* The next block joins as long as more keys are then spared a second read. */
static struct cascade grow(const struct step *step, const struct query_block *blocks, int first, int count,
                           int max_tokens) {
    const int token = blocks[first].first;
    struct cascade cascade = {first, 1, blocks[first], 0, step->position[token] + 1};
    for (const struct query_block *next = blocks + first + 1; next < blocks + count; next++) {
        if (cascade.queries.count + next->count > max_tokens) break;
        int keys = common_keys(step, token, next->first, cascade.keys ? cascade.keys : step->position[token]);
        if (keys < MIN_PREFIX_KEYS || (int64_t)keys * cascade.blocks <= (int64_t)cascade.keys * (cascade.blocks - 1))
            break;
        cascade.keys = keys;
        cascade.blocks++;
        cascade.queries.count += next->count;
        cascade.longest = (int)max64(cascade.longest, step->position[next->first] + 1);
    }
    return cascade;
}

void cascades_find(const struct step *step, const struct query_block *blocks, int count, int max_tokens,
                   struct cascade *cascades) {
    for (int b = 0; b < count;) {
        const struct cascade cascade = grow(step, blocks, b, count, max_tokens);
        while (b < cascade.first_block + cascade.blocks) cascades[b++] = cascade;
    }
}
