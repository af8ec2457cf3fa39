/* From a row of logits to a token and its log-probabilities.
 *
 * Only the vector kernels read the whole row. They give each block's maximum, and the scalar code then opens
 * just the blocks that can matter. Nothing is sorted but the alternatives. */
#include "daemon/engine/sampler.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/top_k.h"
#include "kernels/arithmetic.h"

enum { BLOCK = 256 };

/* Below this the choice is greedy, so that the reciprocal stays finite. */
#define MIN_TEMPERATURE 1e-20F

struct sampler {
    const struct cpu_kernels *kernels;
    int vocabulary, blocks;
    float *block_maxima;                /* [blocks] */
    float *adjusted;                    /* [vocabulary] */
    uint32_t *occurrences;              /* [vocabulary], all zero between calls */
    struct token_candidate *candidates; /* [vocabulary] */
};

/* A row whose block maxima are in the sampler. A token's weight is exp((logit - maximum) * scale). */
struct row {
    const float *logits;
    float maximum, scale;
    int best_block; /* the first that holds the maximum */
};

struct sampler *sampler_create(int vocabulary, const struct cpu_kernels *kernels) {
    struct sampler *sampler = calloc(1, sizeof *sampler);
    if (!sampler) return NULL;
    int blocks = (int)ceil_div(vocabulary, BLOCK);
    *sampler = (struct sampler){
        .kernels = kernels,
        .vocabulary = vocabulary,
        .blocks = blocks,
        .block_maxima = calloc(blocks, sizeof(float)),
        .adjusted = calloc(vocabulary, sizeof(float)),
        .occurrences = calloc(vocabulary, sizeof(uint32_t)),
        .candidates = calloc(vocabulary, sizeof(struct token_candidate)),
    };
    if (sampler->block_maxima && sampler->adjusted && sampler->occurrences && sampler->candidates) return sampler;
    sampler_destroy(sampler);
    return NULL;
}

void sampler_destroy(struct sampler *sampler) {
    if (!sampler) return;
    free(sampler->block_maxima);
    free(sampler->adjusted);
    free(sampler->occurrences);
    free(sampler->candidates);
    free(sampler);
}

static int block_size(const struct sampler *sampler, int block) {
    return (int)min64(BLOCK, sampler->vocabulary - block * BLOCK);
}

static const float *block_logits(const struct row *row, int block) {
    return row->logits + (int64_t)block * BLOCK;
}

static enum sample_result survey(struct sampler *sampler, const float *logits, struct row *row) {
    *row = (struct row){.logits = logits, .maximum = -INFINITY, .scale = 1};
    for (int block = 0; block < sampler->blocks; block++) {
        float maximum = sampler->kernels->maximum(block_logits(row, block), block_size(sampler, block));
        if (!(maximum < INFINITY)) return SAMPLE_NOT_FINITE;
        sampler->block_maxima[block] = maximum;
        if (maximum <= row->maximum) continue;
        row->maximum = maximum;
        row->best_block = block;
    }
    return row->maximum > -INFINITY ? SAMPLE_OK : SAMPLE_ALL_BANNED;
}

static int32_t likeliest(const struct row *row) {
    int32_t id = row->best_block * BLOCK;
    while (row->logits[id] != row->maximum) id++;
    return id;
}

static float weigh_block(const struct sampler *sampler, const struct row *row, int block, float weights[BLOCK]) {
    return sampler->kernels->exp_sum(block_logits(row, block), row->maximum, row->scale, weights,
                                     block_size(sampler, block));
}

/* The sum of all weights. */
static double weigh(const struct sampler *sampler, const struct row *row) {
    float weights[BLOCK];
    double total = 0;
    for (int block = 0; block < sampler->blocks; block++) total += weigh_block(sampler, row, block, weights);
    return total;
}

/* The logit at which a token has this weight, at most 1. */
static float logit_of_weight(const struct row *row, double weight) {
    return fmaxf((float)(row->maximum + log(weight) / row->scale), -FLT_MAX);
}

/* Makes a candidate of each token whose logit is at least `min`, and returns their number. */
static int gather(struct sampler *sampler, const struct row *row, float min) {
    float weights[BLOCK];
    int count = 0;
    for (int block = 0; block < sampler->blocks; block++) {
        if (sampler->block_maxima[block] < min) continue;
        weigh_block(sampler, row, block, weights);
        const float *logits = block_logits(row, block);
        for (int i = 0, size = block_size(sampler, block); i < size; i++)
            if (logits[i] >= min)
                sampler->candidates[count++] = (struct token_candidate){logits[i], weights[i], block * BLOCK + i};
    }
    return count;
}

/* Makes candidates of the k likeliest tokens that are not banned, and returns their number. */
static int gather_best(struct sampler *sampler, const struct row *row, int k) {
    struct token_candidate *candidates = sampler->candidates;
    /* At least k tokens reach the least of the k highest block maxima. */
    float min = -FLT_MAX;
    if (k <= sampler->blocks) {
        for (int block = 0; block < sampler->blocks; block++)
            candidates[block] = (struct token_candidate){sampler->block_maxima[block], 1, block};
        float lowest = row->maximum;
        for (int i = candidates_keep(candidates, sampler->blocks, k); i--;) lowest = fminf(lowest, candidates[i].logit);
        min = fmaxf(min, lowest);
    }
    int count = gather(sampler, row, min);
    for (int i = 0; i < count; i++) candidates[i].weight = 1;
    count = candidates_keep(candidates, count, k);
    for (int i = 0; i < count; i++) candidates[i].weight = expf((candidates[i].logit - row->maximum) * row->scale);
    return count;
}

static double total_weight(const struct token_candidate *candidates, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) total += candidates[i].weight;
    return total;
}

/* SplitMix64's output function. */
static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

static uint64_t random_bits(uint64_t key, int64_t index) {
    return mix(key + ((uint64_t)index + 1) * 0x9e3779b97f4a7c15U);
}

/* In [0, 1), from the upper bits. */
static double uniform_of(uint64_t bits) {
    return (double)(bits >> 11) * 0x1p-53;
}

/* Gumbel-max sampling, as a race: each token has an exponential variate that only the key and its id decide, and the
 * least variate over weight wins. So with one key, two close distributions nearly always give the same token, and a
 * draft is accepted nearly as often as under rejection sampling. */
struct token_race {
    uint64_t key;
    double time; /* the least so far */
    int32_t winner;
};

/* The token's variate is `start` plus -log(1 - uniform). That is at least `uniform`, so most need no logarithm. */
static void enter_race(struct token_race *race, int32_t id, float weight, double start, double uniform) {
    if (!(start + uniform < race->time * weight)) return;
    double time = (start - log1p(-uniform)) / weight;
    if (time < race->time) race->time = time, race->winner = id;
}

/* The least variate of a block is drawn first, and falls on any one of its tokens. The others' are that plus variates
 * of their own, since the exponential has no memory. So a block is opened only if its likeliest token could win. */
static void race_block(const struct sampler *sampler, const struct row *row, int block, struct token_race *race) {
    uint64_t bits = random_bits(race->key, sampler->vocabulary + block);
    float heaviest = expf((sampler->block_maxima[block] - row->maximum) * row->scale), weights[BLOCK];
    if (!(uniform_of(bits) < BLOCK * race->time * heaviest)) return;
    double start = -log1p(-uniform_of(bits)) / BLOCK;
    weigh_block(sampler, row, block, weights);
    for (int i = 0, id = block * BLOCK; i < block_size(sampler, block); i++, id++)
        enter_race(race, id, weights[i], start, i == (int)(bits % BLOCK) ? 0 : uniform_of(random_bits(race->key, id)));
}

static int32_t draw_from_all(const struct sampler *sampler, const struct row *row, struct token_race race) {
    for (int i = 0; i < sampler->blocks; i++) race_block(sampler, row, (row->best_block + i) % sampler->blocks, &race);
    return race.winner;
}

/* Draws among the candidates whose logit is at least `min`. */
static int32_t draw_from_candidates(const struct sampler *sampler, int count, float min, struct token_race race) {
    for (const struct token_candidate *c = sampler->candidates; c < sampler->candidates + count; c++)
        if (c->logit >= min) enter_race(&race, c->id, c->weight, 0, uniform_of(random_bits(race.key, c->id)));
    return race.winner;
}

static int32_t draw(struct sampler *sampler, const struct row *row, const struct sampling *sampling, int position) {
    struct token_race race = {random_bits(mix(sampling->seed), position), INFINITY, likeliest(row)};
    bool top_k = sampling->top_k > 0 && sampling->top_k < sampler->vocabulary;
    bool top_p = sampling->top_p > 0 && sampling->top_p < 1;
    if (!top_k && !top_p && sampling->min_p == 0) return draw_from_all(sampler, row, race);

    float min = logit_of_weight(row, sampling->min_p);
    int count;
    double total = 0;
    if (top_k) {
        count = gather_best(sampler, row, sampling->top_k);
        total = total_weight(sampler->candidates, count);
    } else if (top_p) {
        /* Tokens lighter than this weigh less than 1 - p together, so the others reach p without them. */
        total = weigh(sampler, row);
        double negligible = fmin((1 - (double)sampling->top_p) * total / sampler->vocabulary, 1);
        count = gather(sampler, row, fmaxf(min, logit_of_weight(row, negligible)));
    } else {
        count = gather(sampler, row, min);
    }
    if (top_p) count = candidates_keep(sampler->candidates, count, sampling->top_p * total);
    return draw_from_candidates(sampler, count, min, race);
}

static bool penalises_repetition(const struct sampling *sampling) {
    return sampling->repetition_penalty != 0 && sampling->repetition_penalty != 1;
}

static bool penalises(const struct sampling *sampling) {
    return penalises_repetition(sampling) || sampling->presence_penalty != 0 || sampling->frequency_penalty != 0;
}

static void penalise(struct sampler *sampler, const struct sampling *sampling, const struct token_history *history,
                     float *logits) {
    bool repetition = penalises_repetition(sampling);
    int first = repetition ? 0 : history->prompt_count;
    /* Bit 0 says that a token occurs, and the others how often in the reply. */
    uint32_t *occurrences = sampler->occurrences;
    for (int i = first; i < history->count; i++) {
        int32_t id = history->tokens[i];
        occurrences[id] = (occurrences[id] | 1) + (i < history->prompt_count ? 0 : 2);
    }
    for (int i = first; i < history->count; i++) {
        int32_t id = history->tokens[i];
        if (!occurrences[id]) continue;
        uint32_t times = occurrences[id] >> 1;
        occurrences[id] = 0;
        float logit = logits[id];
        if (repetition) logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
        if (times) logit -= sampling->presence_penalty + sampling->frequency_penalty * (float)times;
        logits[id] = logit;
    }
}

static void apply_mask(const uint8_t *mask, int vocabulary, float *logits) {
    for (int id = 0; id < vocabulary; id += 8) {
        unsigned bits = mask[id / 8];
        int count = (int)min64(8, vocabulary - id);
        for (int i = 0; bits != 0xff && i < count; i++) logits[id + i] = bits >> i & 1 ? logits[id + i] : -INFINITY;
    }
}

enum sample_result sampler_score(struct sampler *sampler, const float *logits, int32_t id, int alternatives,
                                 struct sampled_token *token) {
    struct row row;
    if (survey(sampler, logits, &row) != SAMPLE_OK) return SAMPLE_NOT_FINITE;
    double normaliser = row.maximum + log(weigh(sampler, &row));
    token->id = id;
    token->logprob = (float)(logits[id] - normaliser);
    token->alternative_count = alternatives ? gather_best(sampler, &row, alternatives) : 0;
    candidates_sort(sampler->candidates, token->alternative_count);
    for (int i = 0; i < token->alternative_count; i++) {
        const struct token_candidate *candidate = &sampler->candidates[i];
        token->alternatives[i] = (struct scored_id){candidate->id, (float)(candidate->logit - normaliser)};
    }
    return SAMPLE_OK;
}

enum sample_result sampler_choose(struct sampler *sampler, const struct sampling *sampling,
                                  const struct token_history *history, float *logits, struct sampled_token *token) {
    float *adjusted = logits;
    bool bans = sampling->bias_count || sampling->mask;
    if (sampling->logprobs && (bans || penalises(sampling)))
        adjusted = memcpy(sampler->adjusted, logits, sampler->vocabulary * sizeof *logits);
    if (sampling->mask) apply_mask(sampling->mask, sampler->vocabulary, adjusted);
    for (int i = 0; i < sampling->bias_count; i++) adjusted[sampling->biases[i].id] += sampling->biases[i].bias;
    if (penalises(sampling)) penalise(sampler, sampling, history, adjusted);

    struct row row;
    enum sample_result result = survey(sampler, adjusted, &row);
    if (result != SAMPLE_OK) return bans ? result : SAMPLE_NOT_FINITE;
    int32_t id = likeliest(&row);
    if (sampling->temperature >= MIN_TEMPERATURE) {
        row.scale = 1 / sampling->temperature;
        id = draw(sampler, &row, sampling, history->count - history->prompt_count);
    }
    if (sampling->logprobs) return sampler_score(sampler, logits, id, sampling->alternatives, token);
    token->id = id;
    token->logprob = 0;
    token->alternative_count = 0;
    return SAMPLE_OK;
}
