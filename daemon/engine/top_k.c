/* Top-k and top-p selection: a quickselect by weight. */
#include "daemon/engine/top_k.h"

#include <stdbool.h>
#include <stdlib.h>

static bool is_better(const struct token_candidate *a, const struct token_candidate *b) {
    return (a->logit > b->logit) | ((a->logit == b->logit) & (a->id < b->id));
}

static void swap(struct token_candidate *a, struct token_candidate *b) {
    struct token_candidate held = *a;
    *a = *b;
    *b = held;
}

/* Puts those of [first, end) that are better than the last before it, and returns its new place. The loop has no
 * branch, since half of them would be mispredicted. */
static int partition(struct token_candidate *candidates, int first, int end) {
    const struct token_candidate pivot = candidates[end - 1];
    int place = first;
    for (int i = first; i < end - 1; i++) {
        bool better = is_better(&candidates[i], &pivot);
        swap(&candidates[i], &candidates[place]);
        place += better;
    }
    swap(&candidates[end - 1], &candidates[place]);
    return place;
}

int candidates_keep(struct token_candidate *candidates, int count, double target) {
    /* All before `first` are kept, and none from `end` on. */
    int first = 0, end = count;
    uint64_t state = 1;
    while (first < end) {
        /* Scattered pivots, because vocabularies are roughly in order of frequency. */
        state = state * 6364136223846793005U + 1442695040888963407U;
        swap(&candidates[first + (int)((state >> 33) % (uint64_t)(end - first))], &candidates[end - 1]);
        int place = partition(candidates, first, end);
        double weight = 0;
        for (int i = first; i < place; i++) weight += candidates[i].weight;
        if (place > first && weight >= target) {
            end = place;
            continue;
        }
        target -= weight + candidates[place].weight;
        first = place + 1;
        if (target <= 0) break;
    }
    return first;
}

static int compare(const void *a, const void *b) {
    return is_better(b, a) - is_better(a, b);
}

void candidates_sort(struct token_candidate *candidates, int count) {
    qsort(candidates, (size_t)count, sizeof *candidates, compare);
}
