/* kmoe bench's clients, which run side by side and note when each token comes. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/input.h"

enum { MAX_CLIENTS = 256 };

/* All clients start with the same `shared_tokens`. In each turn, one adds `turn_tokens` of its own, and then the reply.
 */
struct bench_script {
    int clients, turns;
    int shared_tokens, turn_tokens, reply_tokens;
    uint32_t vocabulary;
    struct id_list text; /* prompts are excerpts of it; if it is empty, random tokens */
};

struct bench_turn {
    double sent;   /* clock_seconds */
    double *times; /* [reply_tokens]: when each token came */
    uint32_t prompt_tokens, cached_tokens;
};

/* [clients][turns], in one allocation that the caller frees. NULL sets the error. */
struct bench_turn *bench_replay(const struct invocation *call, const struct bench_script *script);

/* Sorts the values. */
double bench_quantile(double *values, size_t count, double share);

/* agents.c. Replays the script, and prints the figures of the whole job. */
bool bench_agents(const struct invocation *call, const struct bench_script *script, bool json);
