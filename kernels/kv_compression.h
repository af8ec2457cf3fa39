/* Compressed KV, as in DeepSeek-V4: each channel of an entry is the mean of its tokens' values, weighted by the softmax
 * of their gates.
 *
 * With `overlaps`, a row has two sets of channels. An entry then covers the second set of its own tokens and the first
 * set of the previous entry's. The softmax is online, so a sequence's state is just the running sums of two entries,
 * and no result depends on where passes end.
 *
 * An MTP layer has no states, since its rows are overwritten where drafts fail. It keeps each token's inputs in the KV
 * cache's pages instead, and sums an open entry again from those. */
#pragma once

#include <float.h>

#include "kernels/key_list.h"

struct compressor_sum {
    float largest, total, weighted;
};

/* The floats of a state: compressor_sum [2][width], by the parity of the entry. */
PORTABLE int64_t compressor_state_floats(int width) {
    return (int64_t)6 * width;
}

/* The compressor's operands, for some consecutive tokens of a step. */
struct compressor {
    int ratio, width;
    bool overlaps;
    const float *bias;           /* optional: [ratio][channels], added to the gates */
    const float *values, *gates; /* [tokens][channels]. Without gates or `mean`, an entry is its last token's values */
    bool mean;                   /* in place of gates: all tokens weigh the same */
    int64_t stride;
    float *states; /* of slot 0 */
    int64_t state_stride;
    int tokens;
    const int32_t *position, *first_page, *state_from, *state_to; /* as in struct step */
    const int32_t *pages;                                         /* likewise */
    float *inputs; /* optional, in place of `states` and without `overlaps`: pages of rows of `stride` floats */
    struct page_map page_map;
};

PORTABLE bool compressor_pools(const struct compressor *p) {
    return p->gates || p->mean;
}

PORTABLE bool compressor_has_states(const struct compressor *p) {
    return compressor_pools(p) && !p->inputs;
}

/* The first token of this one's run, or the earliest that matters to it. */
PORTABLE int compressor_run_start(const struct compressor *p, int token) {
    int first = token;
    while (first && token - first < 2 * p->ratio && p->first_page[first - 1] == p->first_page[token]) first--;
    return first;
}

PORTABLE struct compressor_sum *compressor_state(const struct compressor *p, int slot, int entry, int channel) {
    return (struct compressor_sum *)(p->states + slot * p->state_stride) + (entry % 2 * p->width + channel);
}

PORTABLE int compressor_entry_start(const struct compressor *p, int entry) {
    return (p->overlaps && entry ? entry - 1 : entry) * p->ratio;
}

/* Adds a token. Its gates are as far from its values as the first token's are. */
PORTABLE struct compressor_sum compressor_add_token(const struct compressor *p, struct compressor_sum sum,
                                                    const float *values, int position, int column) {
    int channels = p->overlaps ? 2 * p->width : p->width;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): kept inputs are read only where there are some */
    float gate = p->gates ? values[p->gates - p->values + column] : 0, value = values[column];
    if (p->bias) gate += p->bias[position % p->ratio * channels + column];
    float factor = expf(-fabsf(gate - sum.largest));
    bool higher = gate > sum.largest;
    sum.total = higher ? sum.total * factor + 1 : sum.total + factor;
    sum.weighted = higher ? sum.weighted * factor + value : sum.weighted + factor * value;
    sum.largest = higher ? gate : sum.largest;
    return sum;
}

/* The row of `inputs` for a position in the token's sequence. */
PORTABLE float *compressor_input(const struct compressor *p, int token, int position) {
    return p->inputs + entry_offset(1, p->pages + p->first_page[token], position, 4 * p->stride, &p->page_map) / 4;
}

/* An entry's running sums before the token `first`. */
PORTABLE struct compressor_sum compressor_carried(const struct compressor *p, int first, int entry, int channel) {
    struct compressor_sum sum = {-FLT_MAX, 0, 0};
    int start = compressor_entry_start(p, entry);
    if (start < p->position[first] && !p->inputs) return *compressor_state(p, p->state_from[first], entry, channel);
    for (int position = start; position < p->position[first]; position++)
        sum = compressor_add_token(p, sum, compressor_input(p, first, position), position, channel);
    return sum;
}

/* Adds the entry's tokens among `first` to `last`. */
PORTABLE struct compressor_sum compressor_add(const struct compressor *p, struct compressor_sum sum, int first,
                                              int last, int entry, int channel) {
    int origin = p->position[first] - first, start = compressor_entry_start(p, entry) - origin;
    for (int t = start > first ? start : first; t <= last; t++) {
        int column = p->overlaps && origin + t >= entry * p->ratio ? p->width + channel : channel;
        sum = compressor_add_token(p, sum, p->values + t * p->stride, origin + t, column);
    }
    return sum;
}

/* A channel of the entry that `token` ends. `first` is its compressor_run_start. */
PORTABLE float compressor_result(const struct compressor *p, int first, int token, int channel) {
    if (!compressor_pools(p)) return p->values[token * p->stride + channel];
    int entry = p->position[token] / p->ratio;
    struct compressor_sum sum =
        compressor_add(p, compressor_carried(p, first, entry, channel), first, token, entry, channel);
    return sum.weighted / sum.total;
}

/* With `inputs`: writes a token's row there. */
PORTABLE void compressor_keep(const struct compressor *p, int token, int first_column, int step) {
    float *row = compressor_input(p, token, p->position[token]);
    for (int i = first_column; i < p->stride; i += step) row[i] = p->values[token * p->stride + i];
}

/* Otherwise: writes a channel of each state that the run from `first` on saves. One may replace the state that the run
 * began with, so this comes after every compressor_result. */
PORTABLE void compressor_save(const struct compressor *p, int first, int channel) {
    int open = p->position[first] / p->ratio;
    struct compressor_sum carried[2] = {compressor_carried(p, first, open, channel),
                                        compressor_carried(p, first, open + 1, channel)};
    struct compressor_sum nothing = {-FLT_MAX, 0, 0};
    for (int t = first; t < p->tokens && p->first_page[t] == p->first_page[first]; t++) {
        if (p->state_to[t] < 0) continue;
        for (int next = (p->position[t] + 1) / p->ratio, entry = next; entry < next + 2; entry++)
            *compressor_state(p, p->state_to[t], entry, channel) =
                compressor_add(p, entry - open < 2 ? carried[entry - open] : nothing, first, t, entry, channel);
    }
}
