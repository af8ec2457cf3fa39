/* The memory that a forward pass needs beside the weights. The planner counts it and the backends take it. */
#pragma once

#include "daemon/placement/plan.h"
#include "kernels/arithmetic.h"

/* The bytes in a page of one layer's cache: for each KV head, 64 rows of keys and then 64 of values. MLA has only keys,
 * of kv_rank + rope.dims values. */
struct page_shape {
    int64_t key, value, head, page;
};

static inline struct page_shape workspace_page_shape(const struct description *d, enum cache_type type) {
    bool latent = d->attention == ATTENTION_MLA;
    int64_t key = cache_row_bytes(type, latent ? d->kv_rank + d->rope.dims : d->key_dim);
    int64_t value = latent ? 0 : cache_row_bytes(type, d->value_dim), head = PAGE_TOKENS * (key + value);
    return (struct page_shape){key, value, head, head * d->kv_heads};
}

static inline int64_t workspace_cache_bytes(const struct description *d, const struct capacity *capacity, int layer) {
    int64_t pages = d->layer[layer].windowed ? capacity_window_pages(capacity) : capacity->pages;
    return pages * workspace_page_shape(d, capacity->cache_type).page;
}

int64_t workspace_host_bytes(const struct description *description, const struct capacity *capacity, int shards,
                             int threads, int gpus);
int64_t workspace_gpu_bytes(const struct description *description, const struct capacity *capacity);

/* Hands out consecutive buffers. One without a base only counts. */
struct arena {
    char *base;
    int64_t used;
};

void *arena_take(struct arena *arena, int64_t bytes);

/* The sizes that buffers are made for. */
struct extents {
    int64_t slice;         /* tokens that go through attention together */
    int64_t logit_rows;    /* outputs that go through the head together */
    int64_t routed_stride; /* floats in a row of activations.routed */
    int64_t widest_input;  /* of a projection that takes a whole chunk */
    int64_t network_width, expert_width;
    int64_t head_output; /* values that attention gives for one head, before any expansion */
    int64_t head_key;    /* values in one cached key */
    int64_t page_tables; /* entries in the page tables of one pass */
};

struct extents workspace_extents(const struct description *description, const struct capacity *capacity);

/* What the operations of a pass hand to each other, on one device. */
struct activations {
    float *hidden;       /* [chunk][hidden]: the residual stream */
    float *partial;      /* [chunk][hidden]: this device's share of another's experts */
    float *routed;       /* [chunk][routed_stride]: the normalised row, top_k int32 experts, their mixing weights */
    float *final;        /* with a draft layer: [chunk][hidden], the last pass's rows after its output norm */
    float *joined;       /* likewise: [chunk][2 * hidden], the input of W_DRAFT_PROJECTION */
    float *query_latent; /* [slice][q_rank] */
    float *query;        /* [slice][heads][key_dim] */
    float *key_value;    /* [slice][cache width]: all keys and then all values, or the latent and its rotated part */
    float *latent;       /* MLA: [slice][heads][kv_rank], the absorbed queries and then attention's results */
    float *attended;     /* [slice][heads][value_dim] */
    float *gate_logits;  /* [chunk][experts] */
    float *shared_gates; /* [chunk], before the sigmoid on a card and after it on the host */
    float *logits;       /* [logit_rows][vocabulary] */
};

void workspace_take_activations(struct arena *arena, const struct description *description,
                                const struct capacity *capacity, struct activations *activations);
