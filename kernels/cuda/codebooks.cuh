/* The codebooks of IQ1, IQ2 and IQ3 in the form that a GPU looks up, which the compiler works out.
 *
 * An entry of IQ2 or IQ3 is its weights' magnitudes, a byte each. An entry of IQ1 has weight j in nibble j, as a
 * selector for permute(), since as bytes it would take 16 KiB of shared memory. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/formats/codebook.h"

constexpr int MAX_CODEBOOK_WORDS = 2048;

LAYOUT_FUNCTION bool is_iq1(weight_type type) {
    return type == TYPE_IQ1_S || type == TYPE_IQ1_M;
}

LAYOUT_FUNCTION int entry_words(weight_type type) {
    return is_iq1(type) ? 1 : codebook_entry_weights(type) / 4;
}

LAYOUT_FUNCTION int codebook_words(weight_type type) {
    return layout_has_codebook(type) ? entry_words(type) << codebook_index_bits(type) : 0;
}

/* IQ2's three codebooks lie together, and take two words an entry. */
LAYOUT_FUNCTION int first_codebook_word(weight_type type) {
    int start = codebook_start(type);
    return is_iq1(type) ? start : start + (entry_words(type) == 2 ? start : CODEBOOK_IQ3_XXS) - CODEBOOK_IQ2_XXS;
}

struct alignas(16) Codebooks {
    uint32_t words[CODEBOOK_ENTRIES + CODEBOOK_IQ3_XXS - CODEBOOK_IQ2_XXS];
};

constexpr Codebooks widened_codebooks() noexcept {
    constexpr uint32_t ENTRIES[CODEBOOK_ENTRIES] = {
#include "kernels/formats/codebook_entries.h"
    };
    constexpr weight_type TYPES[] = {TYPE_IQ1_S, TYPE_IQ2_XXS, TYPE_IQ2_XS, TYPE_IQ2_S, TYPE_IQ3_XXS, TYPE_IQ3_S};
    Codebooks books = {};
    for (weight_type type : TYPES) {
        const int start = codebook_start(type), first = first_codebook_word(type), words = entry_words(type);
        const int weights = codebook_entry_weights(type), bits = 32 * words / weights;
        uint64_t values[8] = {};
        for (int i = 0; i < 8; i++) values[i] = is_iq1(type) ? i : nibble_value(type, i);
        for (int e = 0, count = codebook_words(type) / words; e < count; e++) {
            uint64_t wide = 0;
            for (int j = 0; j < weights; j++)
                wide |= values[ENTRIES[start + e] >> (j % 4 * 8 + j / 4 * 4) & 7] << bits * j;
            for (int w = 0; w < words; w++) books.words[first + e * words + w] = static_cast<uint32_t>(wide >> 32 * w);
        }
    }
    return books;
}

static __device__ const Codebooks gpu_codebooks = widened_codebooks();

DEVICE_FUNCTION const uint32_t *global_codebook(weight_type type) {
    return gpu_codebooks.words + first_codebook_word(type);
}

/* The whole block calls this, and then needs a barrier. `shared` is aligned to 16 bytes. */
DEVICE_FUNCTION void share_codebook(weight_type type, uint32_t *shared) {
    const uint32_t *words = global_codebook(type);
    in_batches<4>(
        4 * thread_index(), codebook_words(type), 4 * block_threads(),
        [&](int at) { return __ldg(&as<const uint4>(words + at)); },
        [&](int at, uint4 four) { as<uint4>(shared + at) = four; });
}
