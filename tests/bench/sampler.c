/* Microseconds to choose a token from 151,936 logits, as Qwen3 has: the best of many tries, on one core. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/sampler.h"
#include "proto/support/clock.h"

enum { VOCABULARY = 151936, HISTORY = 4096, TRIES = 200 };

static float row[VOCABULARY], scratch[VOCABULARY];
static int32_t tokens[HISTORY];

/* The rank of a token's probability is r, and the probability goes as r to the power of -slope. */
static void fill_row(double slope) {
    for (int64_t rank = 0; rank < VOCABULARY; rank++)
        row[rank * 7919 % VOCABULARY] = (float)(20 - slope * log((double)rank + 1));
}

static double microseconds(struct sampler *sampler, struct sampling sampling) {
    double best = INFINITY;
    for (int i = 0; i < TRIES; i++, sampling.seed++) {
        memcpy(scratch, row, sizeof row);
        struct sampled_token token;
        double start = clock_seconds();
        sampler_choose(sampler, &sampling, &(struct token_history){tokens, HISTORY / 2, HISTORY}, scratch, &token);
        best = fmin(best, clock_seconds() - start);
    }
    return best * 1e6;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        struct sampling sampling;
    } cases[] = {
        {"greedy", {.temperature = 0}},
        {"temperature", {.temperature = 1}},
        {"top-k 20, top-p 0.95", {.temperature = 1, .top_k = 20, .top_p = 0.95F}},
        {"top-p 0.95", {.temperature = 1, .top_p = 0.95F}},
        {"min-p 0.05", {.temperature = 1, .min_p = 0.05F}},
        {"penalties, 5 logprobs", {.temperature = 1, .repetition_penalty = 1.1F, .logprobs = true, .alternatives = 5}},
    };
    const struct cpu_kernels *kernels = cpu_kernels_choose(argc > 1 ? argv[1] : NULL);
    struct sampler *sampler = kernels ? sampler_create(VOCABULARY, kernels) : NULL;
    if (!sampler) {
        fprintf(stderr, "usage: %s [an instruction set that this CPU has]\n", argv[0]);
        return EXIT_FAILURE;
    }
    for (int i = 0; i < HISTORY; i++) tokens[i] = i * 31 % VOCABULARY;
    printf("%-24s %8s %8s\n", kernels->name, "peaked", "flat");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        fill_row(2);
        double peaked = microseconds(sampler, cases[i].sampling);
        fill_row(0.5);
        printf("%-24s %8.0f %8.0f\n", cases[i].name, peaked, microseconds(sampler, cases[i].sampling));
    }
    sampler_destroy(sampler);
    return EXIT_SUCCESS;
}
