/* Sparse attention's key lists. In GQA and MLA, a token's list has the blocks of the KV cache that the indexer selects.
 * In compressed attention it has a sliding window, and then the layer's compressed KV entries, either all or the
 * indexer's top-k.
 *
 * An entry stands for `ratio` tokens, and lies in the page of the last. So a page's entries depend on no later token,
 * and prefix caching can share it like any other. */
#pragma once

#include <stddef.h>

#include "kernels/page_map.h"

enum { LIST_PAGE = 64 };

/* What becomes of the tokens after a sequence's last whole block. */
enum block_tail {
    TAIL_DROPPED,
    TAIL_KEPT,  /* beside the top k */
    TAIL_SCORED /* as one more block */
};

/* One layer's. */
struct key_lists {
    const uint8_t *recent, *entries; /* compressed attention's rows, which are both key and value */
    int64_t row_bytes;
    int window; /* of `recent`; 0 for none */
    int ratio;  /* 0 for no entries */
    int top_k;  /* a token that has more entries or blocks sees only the selected ones; 0 for no limit */

    int block; /* if not 0, lists have blocks of so many tokens, in place of a window and entries */
    enum block_tail tail;
    bool per_head; /* each KV head has a selection of its own */
};

PORTABLE int entries_in_page(int ratio) {
    return (LIST_PAGE + ratio - 1) / ratio;
}

/* The number of complete entries, up to and including the token at this position. */
PORTABLE int entry_count(int ratio, int position) {
    return ratio ? (position + 1) / ratio : 0;
}

PORTABLE int64_t entry_row(int ratio, const int32_t *pages, int entry) {
    int last = entry * ratio + ratio - 1;
    return (int64_t)pages[last / LIST_PAGE] * entries_in_page(ratio) + last % LIST_PAGE / ratio;
}

/* In bytes. Without a map, that is entry_row() rows. */
PORTABLE int64_t entry_offset(int ratio, const int32_t *pages, int entry, int64_t row_bytes,
                              const struct page_map *map) {
    int last = entry * ratio + ratio - 1;
    return page_offset(map, pages[last / LIST_PAGE], entries_in_page(ratio) * row_bytes) +
           last % LIST_PAGE / ratio * row_bytes;
}

/* The entries or blocks that a token chooses from. */
PORTABLE int list_choices(const struct key_lists *lists, int position) {
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): only lists of blocks have a scored tail */
    if (lists->tail == TAIL_SCORED) return position / lists->block + 1;
    return entry_count(lists->block ? lists->block : lists->ratio, position);
}

PORTABLE bool list_is_selected(const struct key_lists *lists, int position) {
    return lists->top_k && list_choices(lists, position) > lists->top_k;
}

PORTABLE int list_recent(const struct key_lists *lists, int position) {
    return position < lists->window ? position + 1 : lists->window;
}

/* The most keys that a list has at this position, and at least 1. */
PORTABLE int list_max_length(const struct key_lists *lists, int position) {
    int chosen = list_is_selected(lists, position) ? lists->top_k : list_choices(lists, position);
    if (!lists->block) return list_recent(lists, position) + chosen;
    int length = chosen * lists->block + (lists->tail == TAIL_KEPT ? (position + 1) % lists->block : 0);
    return length > position ? position + 1 : length ? length : 1;
}

/* Where a token's selection for one KV head begins, in [tokens][1 or kv_heads][top_k]. */
PORTABLE int64_t list_selection_at(const struct key_lists *lists, int64_t token, int kv_heads, int kv_head) {
    return (lists->per_head ? token * kv_heads + kv_head : token) * lists->top_k;
}

struct key_list_token {
    int position;
    const int32_t *pages, *window_pages; /* its sequence's */
    const int32_t *selected;             /* [top_k], rising */
};

/* In a list of blocks: the position of a key. */
PORTABLE int list_position(const struct key_lists *lists, const struct key_list_token *token, int index) {
    if (!list_is_selected(lists, token->position)) return index;
    int place = index / lists->block;
    int block = place < lists->top_k ? token->selected[place] : list_choices(lists, token->position);
    return block * lists->block + index % lists->block;
}

/* Less than the most where the last block is not whole: a scored one ends at the token, and a dropped one is empty. */
PORTABLE int list_length(const struct key_lists *lists, const struct key_list_token *token) {
    int max = list_max_length(lists, token->position);
    if (lists->block && lists->tail == TAIL_DROPPED) return token->position + 1 < lists->block ? 0 : max;
    int future = lists->tail == TAIL_SCORED ? list_position(lists, token, max - 1) - token->position : 0;
    return future > 0 ? max - future : max;
}

/* In a list of compressed attention: a key. The optional `map` is for the entries. */
PORTABLE const uint8_t *key_list_row(const struct key_lists *lists, const struct key_list_token *token, int index,
                                     const struct page_map *map) {
    int entry = index - list_recent(lists, token->position);
    if (entry < 0)
        return lists->recent + entry_row(1, token->window_pages, token->position + 1 + entry) * lists->row_bytes;
    if (list_is_selected(lists, token->position)) entry = token->selected[entry];
    return lists->entries + entry_offset(lists->ratio, token->pages, entry, lists->row_bytes, map);
}

/* Integers in the order of the floats that have these bits. The two zeros are equal. */
PORTABLE uint32_t score_rank(uint32_t bits) {
    return bits > 0x80000000U ? ~bits : bits | 0x80000000U;
}
