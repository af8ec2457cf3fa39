/* Sparse attention: a token's key list is its sliding window, and then the layer's compressed KV entries, either all or
 * the indexer's top-k.
 *
 * An entry stands for `ratio` tokens, and lies in the page of the last. So a page's entries depend on no later token,
 * and prefix caching can share it like any other. */
#pragma once

#include "kernels/portable.h"

enum { LIST_PAGE = 64 };

/* One layer's. Rows are both key and value. */
struct key_lists {
    const uint8_t *recent, *entries;
    int64_t row_bytes;
    int window; /* of `recent`; 0 for none */
    int ratio;  /* 0 for no entries */
    int top_k;  /* a token that has more entries sees only the selected ones; 0 for no limit */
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

PORTABLE bool list_is_selected(const struct key_lists *lists, int position) {
    return lists->top_k && entry_count(lists->ratio, position) > lists->top_k;
}

PORTABLE int list_recent(const struct key_lists *lists, int position) {
    return position < lists->window ? position + 1 : lists->window;
}

PORTABLE int list_length(const struct key_lists *lists, int position) {
    return list_recent(lists, position) +
           (list_is_selected(lists, position) ? lists->top_k : entry_count(lists->ratio, position));
}

struct key_list_token {
    int position;
    const int32_t *pages, *window_pages; /* its sequence's */
    const int32_t *selected;             /* [top_k] */
};

PORTABLE const uint8_t *key_list_row(const struct key_lists *lists, const struct key_list_token *token, int index) {
    int entry = index - list_recent(lists, token->position);
    if (entry < 0)
        return lists->recent + entry_row(1, token->window_pages, token->position + 1 + entry) * lists->row_bytes;
    if (list_is_selected(lists, token->position)) entry = token->selected[entry];
    return lists->entries + entry_row(lists->ratio, token->pages, entry) * lists->row_bytes;
}

/* Integers in the order of the floats that have these bits. The two zeros are equal. */
PORTABLE uint32_t score_rank(uint32_t bits) {
    return bits > 0x80000000U ? ~bits : bits | 0x80000000U;
}
