/* Words that hold two BF16 values. */
#pragma once

#include "kernels/cpu/vector/vector.h"

#ifdef BF16_DOT
/* Defined by the file that includes this one: sum + each lane's two BF16 products. */
INLINE vfloat dot_bfloats(vfloat sum, vuint a, vuint b);
#endif

/* Two floats in a word, cut to BF16. */
INLINE vuint cut_pair(vfloat low, vfloat high) {
#if LANES == 16
    enum { FIRST_OR_SECOND_AND_THIRD = 0xF8 };
    return (vuint)X86(ternarylogic_epi32)((x86_ints)((vuint)low >> 16), (x86_ints)high,
                                          (x86_ints)((vuint){0} + 0xFFFF0000), FIRST_OR_SECOND_AND_THIRD);
#else
    return (vuint)low >> 16 | ((vuint)high & 0xFFFF0000);
#endif
}

INLINE vuint round_pair(vfloat low, vfloat high) {
    return cut_pair((vfloat)((vuint)low + 0x8000), (vfloat)((vuint)high + 0x8000));
}

/* Cutting loses this on average, and it is under the least step of a BF16. So a factor that has it makes cut_pair
 * nearly as good as round_pair, at no cost, and values that BF16 holds stay exact. */
#define CUT_LOSS (1 + 0x1.7p-9F)

#if LANES == 16
/* factor * 2^x, to within 1.3e-4, which is enough for a BF16. It is exact for a whole x. */
INLINE vfloat power_of_two(vfloat x, float factor) {
    vfloat r = fraction(x);
    return scale_by(factor + r * (0.69511679F * factor + r * (0.22764499F * factor + r * (0.07706704F * factor))), x);
}
#endif
