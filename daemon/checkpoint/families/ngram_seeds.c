/* Primes for the heads, and multipliers from SplitMix64 for PLE and from NumPy's default generator for Engram. */
#include "daemon/checkpoint/families/ngram_seeds.h"

enum { SEED_STEP = 10007 };

static bool is_prime(int64_t number) {
    for (int64_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0) return false;
    return number > 1;
}

void ngram_seed_heads(struct ngram_tables *tables, int64_t min) {
    for (struct ngram_layer *l = tables->layers; l < tables->layers + tables->layer_count; l++)
        for (int head = 0; head < tables->heads; head++) {
            while (!is_prime(min)) min++;
            l->head_rows[head] = min++;
            l->head_offsets[head] = head ? l->head_offsets[head - 1] + l->head_rows[head - 1] : 0;
        }
}

void ngram_seed_ple(struct ngram_tables *tables, int64_t vocabulary, uint64_t seed) {
    const uint64_t gamma = 0x9E3779B97F4A7C15, bound = INT64_MAX / vocabulary / 2;
    for (int layer = 0; layer < tables->layer_count; layer++)
        for (int i = 0; i < tables->size; i++) {
            uint64_t value = seed + (uint64_t)SEED_STEP * layer + gamma * (i + 2);
            value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
            value = (value ^ value >> 27) * 0x94D049BB133111EB;
            tables->layers[layer].multipliers[i] = (int64_t)((value ^ value >> 31) % bound * 2 + 1);
        }
}

typedef unsigned __int128 uint128;

struct pcg64 {
    uint128 state, increment;
};

static uint32_t scramble(uint32_t value, uint32_t *constant, uint32_t multiplier) {
    value ^= *constant;
    *constant *= multiplier;
    value *= *constant;
    return value ^ value >> 16;
}

/* numpy.random.SeedSequence(seed).generate_state(4, uint64) */
static void expand_seed(uint32_t seed, uint64_t *words) {
    uint32_t pool[4], constant = 0x43B0D7E5;
    for (int i = 0; i < 4; i++) pool[i] = scramble(i ? 0 : seed, &constant, 0x931E8875);
    for (int from = 0; from < 4; from++)
        for (int to = 0; to < 4; to++) {
            if (from == to) continue;
            uint32_t mixed = 0xCA01F9DD * pool[to] - 0x4973F715 * scramble(pool[from], &constant, 0x931E8875);
            pool[to] = mixed ^ mixed >> 16;
        }
    constant = 0x8B51F9DD;
    for (int i = 0; i < 4; i++) {
        words[i] = scramble(pool[2 * i % 4], &constant, 0x58F38DED);
        words[i] |= (uint64_t)scramble(pool[2 * i % 4 + 1], &constant, 0x58F38DED) << 32;
    }
}

static uint64_t pcg64_next(struct pcg64 *g) {
    g->state = g->state * ((uint128)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645) + g->increment;
    uint64_t folded = (uint64_t)(g->state >> 64) ^ (uint64_t)g->state;
    unsigned rotation = (unsigned)(g->state >> 122);
    return folded >> rotation | folded << (-rotation & 63);
}

static struct pcg64 pcg64_seeded(uint32_t seed) {
    uint64_t words[4];
    expand_seed(seed, words);
    struct pcg64 g = {.increment = ((uint128)words[2] << 64 | words[3]) << 1 | 1};
    g.state = g.increment + ((uint128)words[0] << 64 | words[1]);
    pcg64_next(&g);
    return g;
}

/* Lemire's method, as Generator.integers has it for a bound over 32 bits. */
static uint64_t pcg64_below(struct pcg64 *g, uint64_t bound) {
    for (;;) {
        uint128 product = (uint128)pcg64_next(g) * bound;
        if ((uint64_t)product >= -bound % bound) return (uint64_t)(product >> 64);
    }
}

void ngram_seed_engram(struct ngram_tables *tables) {
    uint64_t bound = INT64_MAX / tables->compressed_vocabulary / 2;
    for (struct ngram_layer *l = tables->layers; l < tables->layers + tables->layer_count; l++) {
        struct pcg64 generator = pcg64_seeded((uint32_t)SEED_STEP * l->layer);
        for (int i = 0; i < tables->size; i++) l->multipliers[i] = (int64_t)(pcg64_below(&generator, bound) * 2 + 1);
    }
}
