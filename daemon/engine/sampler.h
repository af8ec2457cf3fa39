/* From a row of logits to a token and its log-probabilities. */
#pragma once

#include "kernels/cpu/dispatch.h"

enum { MAX_ALTERNATIVES = 64 };

struct logit_bias {
    int32_t id;
    float bias;
};

/* As the protocol's Sampling: each zero is "off". */
struct sampling {
    float temperature;
    int top_k;
    float top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
    int bias_count;
    struct logit_bias *biases;
    uint64_t seed;
    bool seeded;   /* the client chose it */
    uint8_t *mask; /* NULL, or a bit for each token, set if it may be chosen */

    bool logprobs;
    int alternatives; /* at most MAX_ALTERNATIVES; needs `logprobs` */
};

/* The tokens so far: the prompt's, then the reply's. */
struct token_history {
    const int32_t *tokens;
    int prompt_count, count;
};

struct scored_id {
    int32_t id;
    float logprob;
};

struct sampled_token {
    int32_t id;
    float logprob; /* the model's own, before bias, penalties and temperature */
    int alternative_count;
    struct scored_id alternatives[MAX_ALTERNATIVES]; /* in falling order */
};

enum sample_result {
    SAMPLE_OK,
    SAMPLE_NOT_FINITE, /* a logit is NaN or plus infinity */
    SAMPLE_ALL_BANNED, /* every logit is minus infinity, after the mask and the bias */
};

/* Scratch memory for one thread. It keeps nothing from call to call. */
struct sampler;

/* NULL for lack of memory. */
struct sampler *sampler_create(int vocabulary, const struct cpu_kernels *kernels);
void sampler_destroy(struct sampler *sampler);

/* Chooses the next token, and may change `logits`. The random numbers are a function of the seed and the reply's
 * length, so no other request bears on them. */
enum sample_result sampler_choose(struct sampler *sampler, const struct sampling *sampling,
                                  const struct token_history *history, float *logits, struct sampled_token *token);

/* Says how likely `id` is, and which `alternatives` tokens are the likeliest. */
enum sample_result sampler_score(struct sampler *sampler, const float *logits, int32_t id, int alternatives,
                                 struct sampled_token *token);
