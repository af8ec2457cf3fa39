/* The indexer's top-k, by radix selection: finds the lowest selected score digit by digit, in linear time. */
#include "kernels/cpu/select.h"

#include "kernels/formats/half.h"
#include "kernels/key_list.h"

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

void cpu_select_best(const float *scores, int count, int top_k, int32_t *selected) {
    uint64_t lowest = 0; /* its digits so far */
    int ties = top_k;    /* that are wanted, of the scores that begin with those */
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int tally[DIGITS] = {0}, digit = DIGITS - 1;
        for (int i = 0; i < count; i++) {
            uint32_t front = score_rank(float_bits(scores[i])) >> shift;
            if (front >> DIGIT_BITS == lowest) tally[front % DIGITS]++;
        }
        for (; tally[digit] < ties; digit--) ties -= tally[digit];
        lowest = lowest << DIGIT_BITS | (uint64_t)digit;
    }
    for (int i = 0, taken = 0; taken < top_k; i++) {
        uint32_t rank = score_rank(float_bits(scores[i]));
        selected[taken] = i;
        taken += rank > lowest || (rank == lowest && ties-- > 0);
    }
}
