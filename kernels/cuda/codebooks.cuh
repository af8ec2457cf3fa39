/* The codebooks of IQ1, IQ2 and IQ3 in the form that a GPU looks up, which the compiler works out.
 *
 * An entry is one word, since the look-ups of a warp conflict in shared memory's banks, and wider ones twice as often.
 * In IQ3 it is four magnitudes, a byte each. In IQ1 and IQ2 it has weight j in nibble j, as a selector for permute().
 */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/formats/codebook.h"

constexpr int MAX_CODEBOOK_WORDS = 2048;

LAYOUT_FUNCTION bool is_iq1(weight_type type) {
    return type == TYPE_IQ1_S || type == TYPE_IQ1_M;
}

LAYOUT_FUNCTION int codebook_words(weight_type type) {
    return layout_has_codebook(type) ? 1 << codebook_index_bits(type) : 0;
}

struct alignas(16) Codebooks {
    uint32_t words[CODEBOOK_ENTRIES];
};

constexpr Codebooks widened_codebooks() noexcept {
    constexpr uint32_t ENTRIES[CODEBOOK_ENTRIES] = {
#include "kernels/formats/codebook_entries.h"
    };
    constexpr weight_type TYPES[] = {TYPE_IQ1_S, TYPE_IQ2_XXS, TYPE_IQ2_XS, TYPE_IQ2_S, TYPE_IQ3_XXS, TYPE_IQ3_S};
    Codebooks books = {};
    for (weight_type type : TYPES) {
        const int weights = codebook_entry_weights(type), bits = 32 / weights;
        uint32_t values[8] = {};
        for (int i = 0; i < 8; i++) values[i] = bits == 4 ? i : nibble_value(type, i);
        for (int e = codebook_start(type), end = e + codebook_words(type); e < end; e++)
            for (int j = 0; j < weights; j++)
                books.words[e] |= values[ENTRIES[e] >> (j % 4 * 8 + j / 4 * 4) & 7] << bits * j;
    }
    return books;
}

static __device__ const Codebooks gpu_codebooks = widened_codebooks();

DEVICE_FUNCTION const uint32_t *global_codebook(weight_type type) {
    return gpu_codebooks.words + codebook_start(type);
}

/* The whole block calls this, and then needs a barrier. `shared` is aligned to 16 bytes. */
DEVICE_FUNCTION void share_codebook(weight_type type, uint32_t *shared) {
    const uint32_t *words = global_codebook(type);
    in_batches<4>(
        4 * thread_index(), codebook_words(type), 4 * block_threads(),
        [&](int at) { return __ldg(&as<const uint4>(words + at)); },
        [&](int at, uint4 four) { as<uint4>(shared + at) = four; });
}
