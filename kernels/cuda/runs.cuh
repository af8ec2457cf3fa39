/* Finds a sequence's tokens among a launch's, whether the runs are equal or ragged. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ragged.h"

static_assert(GPU_RAGGED_RUNS <= WARP, "a lane looks at one run");

struct Run {
    int first, tokens;
};

struct Runs {
    gpu_ragged_runs all; /* without `start`, each has `longest` tokens */
    int longest;         /* no run has more */

    Runs(int runs, int run_tokens) : all{nullptr, runs, runs * run_tokens}, longest(run_tokens) {
    }

    explicit Runs(gpu_ragged_runs ragged) : all(ragged), longest(ragged.tokens - ragged.runs + 1) {
    }

    DEVICE_FUNCTION Run at(int index) const {
        if (!all.start) return {index * longest, longest};
        int first = settled(all.start + index);
        return {first - settled(all.start), settled(all.start + index + 1) - first};
    }

    /* The whole warp calls it, with one token. */
    DEVICE_FUNCTION Run of_token(int token) const {
        if (!all.start) return at(token / longest);
        int end = settled(all.start + min(thread_index() % WARP + 1, all.runs)) - settled(all.start);
        return at(__popc(__ballot_sync(ALL_LANES, end <= token)));
    }
};

inline const char *gpu_ragged_violation(gpu_ragged_runs runs) {
    bool sound = runs.start && runs.runs > 0 && runs.runs <= GPU_RAGGED_RUNS && runs.tokens >= runs.runs;
    return sound ? nullptr : "1 to GPU_RAGGED_RUNS runs, each with a token";
}
