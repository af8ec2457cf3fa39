/* Byte-pair encoding: a word is a linked list of symbols, and a heap holds the pairs of neighbours that could join. */
#include "client/text/bpe.h"

/* Symbol i covers [i, i + width) of the word's units: bytes when joining by scores, and first tokens by merges. */
struct symbol {
    int32_t id;     /* -1 for a character that has no token */
    uint32_t width; /* 0 once it has joined the one before */
    uint32_t previous;
};

struct merge_candidate {
    float cost; /* the lowest joins first, and then the leftmost */
    uint32_t left;
    uint32_t width; /* of both symbols: if that has changed, the candidate is stale */
    int32_t id;
};

static bool precedes(struct merge_candidate a, struct merge_candidate b) {
    return a.cost < b.cost || (a.cost == b.cost && a.left < b.left);
}

static void heap_push(struct array *array, struct merge_candidate candidate) {
    struct merge_candidate *heap = array->items;
    size_t at = array->count++;
    for (; at && precedes(candidate, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = candidate;
}

static struct merge_candidate heap_pop(struct array *array) {
    struct merge_candidate *heap = array->items, top = heap[0], last = heap[--array->count];
    size_t at = 0;
    for (size_t child = 1; child < array->count; at = child, child = 2 * at + 1) {
        child += child + 1 < array->count && precedes(heap[child + 1], heap[child]);
        if (!precedes(heap[child], last)) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return top;
}

/* Offers the symbol at `left` and the one after it. */
static void offer_pair(struct bpe *bpe, struct span word, uint32_t left) {
    const Kmoe__Tokenizer *message = bpe->pieces->message;
    const struct symbol *symbols = bpe->symbols.items;
    uint32_t right = left + symbols[left].width;
    if (right == bpe->symbols.count) return;
    uint32_t width = symbols[left].width + symbols[right].width;
    if (message->n_scores) {
        int32_t id = pieces_find(bpe->pieces, span_slice(word, left, left + width));
        if (id >= 0) heap_push(&bpe->candidates, (struct merge_candidate){-message->scores[id], left, width, id});
    } else {
        int32_t rank = pieces_find_merge(bpe->pieces, symbols[left].id, symbols[right].id);
        if (rank < 0) return;
        int32_t id = (int32_t)message->merges[3 * (size_t)rank + 2];
        heap_push(&bpe->candidates, (struct merge_candidate){(float)rank, left, width, id});
    }
}

/* The heap starts with fewer pairs than symbols, and each join takes one and adds at most two. */
static bool join_symbols(struct bpe *bpe, struct span word, struct error *error) {
    struct symbol *symbols = bpe->symbols.items;
    uint32_t count = (uint32_t)bpe->symbols.count;
    if (!array_reserve(&bpe->candidates, count, sizeof(struct merge_candidate), error)) return false;
    for (uint32_t at = 0, previous = 0; at < count; previous = at, at += symbols[at].width) {
        symbols[at].previous = previous;
        offer_pair(bpe, word, at);
    }
    while (bpe->candidates.count) {
        struct merge_candidate best = heap_pop(&bpe->candidates);
        struct symbol *left = &symbols[best.left];
        uint32_t right = best.left + left->width, after = best.left + best.width;
        if (!left->width || right == count || right + symbols[right].width != after) continue;
        if (!array_reserve(&bpe->candidates, 2, sizeof(struct merge_candidate), error)) return false;
        symbols[right].width = 0;
        left->id = best.id;
        left->width = best.width;
        if (after < count) symbols[after].previous = best.left;
        if (best.left) offer_pair(bpe, word, left->previous);
        offer_pair(bpe, word, best.left);
    }
    return true;
}

/* The byte or the character that starts at `at`. */
static struct span unit_at(const struct pieces *pieces, struct span word, size_t at) {
    return (struct span){word.bytes + at, pieces->message->byte_level ? 1 : character_length(word.bytes[at])};
}

static int32_t unit_id(const struct pieces *pieces, struct span unit) {
    return pieces->message->byte_level ? pieces->byte_ids[(uint8_t)*unit.bytes] : pieces_find(pieces, unit);
}

/* Adds `id` to the `count` ids of a word, or if it is -1, what stands for `unit`. Returns the new count. */
static size_t spell(const struct pieces *pieces, int32_t id, struct span unit, int32_t *ids, size_t count) {
    if (id >= 0) {
        ids[count] = id;
        return count + 1;
    }
    size_t spelled = 0;
    for (; spelled < unit.length && pieces->byte_ids[(uint8_t)unit.bytes[spelled]] >= 0; spelled++)
        ids[count + spelled] = pieces->byte_ids[(uint8_t)unit.bytes[spelled]];
    if (spelled == unit.length) return count + spelled;
    int32_t unknown = pieces->message->unknown_id;
    if (unknown < 0 || (pieces->message->fuse_unknown && count && ids[count - 1] == unknown)) return count;
    ids[count] = unknown;
    return count + 1;
}

/* SentencePiece joins texts, so a character with no token of its own may still become part of one. */
static bool encode_by_scores(struct bpe *bpe, struct span word, struct array *all, struct error *error) {
    int32_t *ids = (int32_t *)all->items + all->count;
    struct symbol *symbols = bpe->symbols.items;
    bpe->symbols.count = word.length;
    for (size_t at = 0; at < word.length; at += symbols[at].width) {
        struct span unit = unit_at(bpe->pieces, word, at);
        symbols[at] = (struct symbol){unit_id(bpe->pieces, unit), (uint32_t)unit.length, 0};
    }
    if (!join_symbols(bpe, word, error)) return false;
    size_t count = 0;
    for (size_t at = 0; at < word.length; at += symbols[at].width)
        count = spell(bpe->pieces, symbols[at].id, span_slice(word, at, at + symbols[at].width), ids, count);
    all->count += count;
    return true;
}

/* Hugging Face joins tokens, so such a character is spelled first. */
static bool encode_by_merges(struct bpe *bpe, struct span word, struct array *all, struct error *error) {
    int32_t *ids = (int32_t *)all->items + all->count;
    struct symbol *symbols = bpe->symbols.items;
    size_t count = 0;
    for (size_t at = 0; at < word.length;) {
        struct span unit = unit_at(bpe->pieces, word, at);
        count = spell(bpe->pieces, unit_id(bpe->pieces, unit), unit, ids, count);
        at += unit.length;
    }
    bpe->symbols.count = count;
    for (size_t at = 0; at < count; at++) symbols[at] = (struct symbol){ids[at], 1, 0};
    if (!join_symbols(bpe, word, error)) return false;
    count = 0;
    for (size_t at = 0; at < bpe->symbols.count; at += symbols[at].width) ids[count++] = symbols[at].id;
    all->count += count;
    return true;
}

bool bpe_encode(struct bpe *bpe, struct span word, struct array *ids, struct error *error) {
    const Kmoe__Tokenizer *message = bpe->pieces->message;
    int32_t whole = message->whole_words ? pieces_find(bpe->pieces, word) : -1;
    if (whole >= 0) return array_append(ids, &whole, 1, sizeof whole, error);
    bpe->symbols.count = 0;
    return array_reserve(ids, word.length, sizeof(int32_t), error) &&
           array_reserve(&bpe->symbols, word.length, sizeof(struct symbol), error) &&
           (message->n_scores ? encode_by_scores : encode_by_merges)(bpe, word, ids, error);
}

void bpe_free(struct bpe *bpe) {
    array_free(&bpe->symbols);
    array_free(&bpe->candidates);
}
