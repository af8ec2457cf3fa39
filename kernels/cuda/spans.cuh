/* Attention cuts the keys of a run into spans, which give a GPU enough blocks, and merges their results. */
#pragma once

#include <limits.h>

#include "kernels/cuda/cache.cuh"
#include "kernels/cuda/runs.cuh"

constexpr int MAX_SPANS = 128;
/* A latent, and its RoPE part. */
constexpr int MAX_KEY_VALUES = 768;

/* Expanded MLA attends with a group of the heads to a part of the keys at a time. */
struct AttentionJob : gpu_attention {
    Runs sequences; /* in place of `runs` and `run_tokens` */
    int all_heads;  /* that a token has in heads.query and `out` */
    int first_key = 0, end_key = INT_MAX;
    const uint16_t *expanded = nullptr; /* in place of the KV cache: [heads][those keys][key_dim + value_dim] */
    float *log_sums = nullptr;          /* optional: [tokens][heads], the logarithms of the sums of exponentials */
    bool resumes = false;               /* `out` and `log_sums` have the results for earlier keys */
    bool ends_at_position = false;      /* no token of a run sees a key past the run's position */

    explicit AttentionJob(const gpu_attention &job)
        : gpu_attention(job), sequences(job.runs, job.run_tokens), all_heads(job.heads.heads) {
    }
};

/* Up to `spans` spans, each of whole tiles of `keys` keys: a power of two that divides a page. */
struct Cut {
    int spans, keys;
};

/* The number of spans, up to `max`, with which `blocks` for each end soonest, if `resident` blocks run at once. A
 * block's start and end cost as much as `overhead` keys. */
inline int quickest_spans(int64_t blocks, int64_t resident, int64_t keys, int64_t overhead, int64_t max) {
    auto cost = [&](int spans) { return ceil_div(blocks * spans, resident) * (keys / spans + overhead); };
    int best = 1;
    for (int spans = 2; spans <= max; spans++)
        if (cost(spans) < cost(best)) best = spans;
    return best;
}

void open_expand_latents(gpu_queue *queue);
void launch_attention(gpu_queue *queue, const AttentionJob &job);
void launch_merge(gpu_queue *queue, const AttentionJob &job, Cut cut);

/* A token stands at the end of the longest key list that it may have. */
DEVICE_FUNCTION int position_of(const gpu_attention &job, int token) {
    int position = settled(job.heads.step.position + token);
    return job.lists.row_bytes ? list_max_length(&job.lists, position) - 1 : position;
}

DEVICE_FUNCTION int first_seen(const gpu_attention &job, int position) {
    return job.window ? max(0, position + 1 - job.window) : 0;
}

/* The keys that a run sees, from the start of a tile. Each span but the last has `length` of them. */
struct Spans {
    int first, end, length;

    DEVICE_FUNCTION Spans(const AttentionJob &job, Cut cut, int position, int tokens)
        : first(max(first_seen(job, position) & -cut.keys, job.first_key)),
          end(min(position + (job.ends_at_position ? 1 : tokens), job.end_key)),
          length(((end - first + cut.spans - 1) / cut.spans + cut.keys - 1) & -cut.keys) {
    }
};
