/* Checks and indexes a tokenizer's pieces and merges. */
#include "client/text/pieces.h"

#include <math.h>
#include <xxhash.h>

struct span pieces_text(const struct pieces *pieces, int32_t id) {
    size_t length = pieces->message->piece_lengths[id];
    return (struct span){length ? (const char *)pieces->message->pieces.data + pieces->offsets[id] : "", length};
}

/* The slot that holds this piece, or the empty one where it belongs. */
static uint32_t *text_slot(const struct pieces *pieces, struct span text) {
    for (size_t at = XXH3_64bits(text.bytes, text.length);; at++) {
        uint32_t *slot = &pieces->by_text.values[at & pieces->by_text.mask];
        if (!*slot) return slot;
        struct span piece = pieces_text(pieces, (int32_t)*slot - 1);
        if (piece.length == text.length && !memcmp(piece.bytes, text.bytes, text.length)) return slot;
    }
}

static uint32_t *pair_slot(const struct pieces *pieces, uint32_t left, uint32_t right) {
    for (size_t at = ((uint64_t)left << 32 | right) * 0x9e3779b97f4a7c15 >> 36;; at++) {
        uint32_t *slot = &pieces->by_pair.values[at & pieces->by_pair.mask];
        if (!*slot) return slot;
        const uint32_t *merge = &pieces->message->merges[3 * (size_t)(*slot - 1)];
        if (merge[0] == left && merge[1] == right) return slot;
    }
}

int32_t pieces_find(const struct pieces *pieces, struct span text) {
    return text.length > pieces->longest ? -1 : (int32_t)*text_slot(pieces, text) - 1;
}

int32_t pieces_find_merge(const struct pieces *pieces, int32_t left, int32_t right) {
    return (int32_t)*pair_slot(pieces, (uint32_t)left, (uint32_t)right) - 1;
}

static bool all_below(const uint32_t *ids, size_t count, size_t limit) {
    for (size_t i = 0; i < count; i++)
        if (ids[i] >= limit) return false;
    return true;
}

static bool check_message(const Kmoe__Tokenizer *message, struct error *error) {
    size_t count = message->n_piece_lengths, bytes = 0;
    for (size_t id = 0; id < count; id++) bytes += message->piece_lengths[id];
    if (bytes != message->pieces.len || message->kinds.len != count || message->n_merges % 3 ||
        (message->n_scores && message->n_scores != count))
        return fail(error, "the lengths of its lists disagree");
    for (size_t id = 0; id < count; id++) {
        if (message->kinds.data[id] > TOKEN_KIND(UNUSED))
            return fail(error, "it has a kind of token that this client does not know; install the daemon's release");
        if (message->n_scores && isnan(message->scores[id])) return fail(error, "token %zu has no score", id);
    }
    bool known = message->unknown_id < (int64_t)count && all_below(message->merges, message->n_merges, count) &&
                 all_below(message->prefix_ids, message->n_prefix_ids, count) &&
                 all_below(message->suffix_ids, message->n_suffix_ids, count);
    for (size_t i = 0; i < message->n_added_tokens; i++) known = known && message->added_tokens[i]->id < count;
    return known || fail(error, "it names an id beyond its %zu tokens", count);
}

static bool slots_allocate(struct slots *slots, size_t count) {
    for (slots->mask = 1; slots->mask < 2 * count;) slots->mask = 2 * slots->mask + 1;
    slots->values = calloc(slots->mask + 1, sizeof *slots->values);
    return slots->values;
}

bool pieces_index(struct pieces *pieces, const Kmoe__Tokenizer *message, struct error *error) {
    *pieces = (struct pieces){.message = message, .count = message->n_piece_lengths};
    if (!check_message(message, error)) return false;
    pieces->offsets = calloc(pieces->count + 1, sizeof *pieces->offsets);
    if (!pieces->offsets || !slots_allocate(&pieces->by_text, pieces->count) ||
        !slots_allocate(&pieces->by_pair, message->n_merges / 3))
        return fail_memory(error);
    memset(pieces->byte_ids, -1, sizeof pieces->byte_ids);
    /* Of two equal pieces or merges, the earlier counts. */
    for (int32_t id = 0; (size_t)id < pieces->count; id++) {
        struct span text = pieces_text(pieces, id);
        pieces->offsets[id + 1] = pieces->offsets[id] + text.length;
        if (text.length > pieces->longest) pieces->longest = text.length;
        uint8_t kind = message->kinds.data[id], byte = (uint8_t)*text.bytes;
        bool spells_byte = text.length == 1 && kind == (message->byte_level ? TOKEN_KIND(NORMAL) : TOKEN_KIND(BYTE));
        if (spells_byte && pieces->byte_ids[byte] < 0) pieces->byte_ids[byte] = id;
        uint32_t *slot = kind == TOKEN_KIND(NORMAL) ? text_slot(pieces, text) : NULL;
        if (slot && !*slot) *slot = (uint32_t)id + 1;
    }
    for (size_t rank = 0; rank < message->n_merges / 3; rank++) {
        uint32_t *slot = pair_slot(pieces, message->merges[3 * rank], message->merges[3 * rank + 1]);
        if (!*slot) *slot = (uint32_t)rank + 1;
    }
    return true;
}

void pieces_free(struct pieces *pieces) {
    free(pieces->offsets);
    free(pieces->by_text.values);
    free(pieces->by_pair.values);
}
