/* Where a layer's cache holds a token's keys and values; workspace.h gives the pages' layout. */
#pragma once

#include "kernels/cuda/launch.cuh"

constexpr int CACHE_PAGE = 64;

/* The widths of one cached head. But for GQA, a value is the start of its key. */
struct HeadShape {
    int key, value, stored;

    __host__ __device__ explicit HeadShape(const gpu_heads &heads)
        : key(heads.latent_dim ? heads.latent_dim + heads.rope_dims : heads.key_dim),
          value(heads.latent_dim ? heads.latent_dim : heads.value_dim),
          stored(heads.latent_dim || heads.compressed ? key : key + value) {
    }

    __host__ __device__ bool has_values() const {
        return stored > key;
    }
};

struct CacheSlot {
    uint8_t *key, *value;
};

DEVICE_FUNCTION const int32_t *token_pages(const gpu_heads &heads, int token) {
    return heads.step.pages + settled(heads.step.first_page + token);
}

DEVICE_FUNCTION CacheSlot cache_slot(const gpu_heads &heads, const int32_t *pages, int kv_head, int position) {
    HeadShape shape(heads);
    int64_t key_bytes = cache_row_bytes(heads.cache_type, shape.key);
    int64_t value_bytes = cache_row_bytes(heads.cache_type, shape.stored - shape.key);
    int64_t page = settled(pages + position / CACHE_PAGE), slot = position % CACHE_PAGE;
    int64_t head_bytes = CACHE_PAGE * (key_bytes + value_bytes);
    uint8_t *keys =
        heads.cache + page_offset(&heads.step.page_map, page, heads.kv_heads * head_bytes) + kv_head * head_bytes;
    return {keys + slot * key_bytes, keys + CACHE_PAGE * key_bytes + slot * value_bytes};
}

/* `head` counts among all tokens' heads. */
DEVICE_FUNCTION float *head_query(const gpu_heads &heads, int64_t head) {
    return heads.query + head * (heads.key_dim + heads.gate_dim);
}

DEVICE_FUNCTION const float *token_cos_sin(const gpu_heads &heads, int64_t token) {
    return heads.step.cos_sin + token * (heads.rope_dims + heads.cos_sin_gap);
}
