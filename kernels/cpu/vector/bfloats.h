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
