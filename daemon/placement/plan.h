/* A plan: where every byte of a model will live, decided from headers alone. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "kernels/arithmetic.h"
#include "kernels/cache_row.h"

/* Device 0 is this host; GPU g is device 1 + g. */
enum { DEVICE_HOST = 0, MAX_GPUS = 8, MAX_DEVICES = 1 + MAX_GPUS };

/* What holds the matrices of a routed expert whose device is the host: the store, another host by its rank, or the
 * model's files. */
enum { HOLDER_STORE = 0, MAX_HOSTS = 64, HOLDER_DISK = MAX_HOSTS, HOLDERS };

/* Pinned RAM for each GPU, through which it gets any part of the store that is not pinned. */
enum { PINNED_RING_BYTES = 32 << 20 };

/* Tokens in one page of the KV cache. */
enum { PAGE_TOKENS = 64 };

/* What one forward pass, and the KV cache, must be able to hold. */
struct capacity {
    int context;   /* the context length */
    int pages;     /* in the KV pool, which all sequences share */
    int chunk;     /* maximum tokens in one pass */
    int sequences; /* maximum sequences in one pass */
    int window;    /* the model's */
    int drafter_window;
    enum cache_type cache_type;
    int states;     /* slots for sequences' states, at least two for each sequence; 0 if the model has none */
    int long_pass;  /* maximum tokens of a prompt that go through the layers together; 0 for no long passes */
    int min_chunks; /* that keep all GPUs busy in one; 0 unless they take turns at the layers */
    bool has_gpus;
    int running_pages; /* a request waits rather than take the running ones past so many; 0 for no limit */
};

/* With fewer, a GEMM of experts is bound by reading VRAM. And a shorter prompt is bound by the links, and gains more
 * from streaming only its busiest experts, as a pass of one chunk does. */
enum { MIN_SPLIT_CHUNK = 1024, MIN_SPLIT_TOKENS = 3 * MIN_SPLIT_CHUNK };

/* A long pass is cut into chunks of this many tokens, which are as equal as they can be. */
static inline int capacity_chunk_tokens(const struct capacity *capacity, int tokens) {
    int64_t for_gpus = tokens < MIN_SPLIT_TOKENS ? 1 : min64(capacity->min_chunks, ceil_div(tokens, MIN_SPLIT_CHUNK));
    return (int)ceil_div(tokens, max64(ceil_div(tokens, capacity->chunk), for_gpus));
}

/* The window pages that a sequence holds between passes. */
static inline int capacity_sequence_window_pages(const struct capacity *capacity) {
    return (int)ceil_div(capacity->window, PAGE_TOKENS) + 2;
}

/* Layers with a window have a pool of their own, whose pages are free again once the window has passed them. It is
 * large enough never to run dry before the other does. A long pass needs the room of two sequences. */
static inline int capacity_window_pages(const struct capacity *capacity) {
    int64_t each = capacity_sequence_window_pages(capacity), sequences = max64(capacity->sequences, 2);
    return capacity->window ? (int)min64(capacity->pages, sequences * each + capacity->chunk / PAGE_TOKENS) : 0;
}

/* A drafter's layers with a window have a third pool. It serves a few long sequences or many short ones, and any beyond
 * those get no drafts from it. */
static inline int capacity_drafter_window_pages(const struct capacity *capacity) {
    enum { LONG_SEQUENCES = 4, USUAL_PAGES = 512 };
    int64_t each = ceil_div(capacity->drafter_window, PAGE_TOKENS) + 3;
    int64_t kept = min64(max64(capacity->sequences, 2) * each, max64(LONG_SEQUENCES * each, USUAL_PAGES));
    return capacity->drafter_window ? (int)min64(capacity->pages, kept + capacity->chunk / PAGE_TOKENS) : 0;
}

/* A rectangle of one matrix, held as a matrix of its own (or a vector, as F32). Empty if `rows` or `cols` is 0. */
struct piece {
    int device;
    int64_t first_row, rows;
    int64_t first_col, cols;
    int64_t offset; /* among the device's weights; a multiple of PANEL_ALIGNMENT */
};

/* Each matrix has one piece for each shard, and all of them are on one device: for an expert, the one that it is
 * loaded to. The expert table (store/expert_table.h) says where its copies are from then on.
 *
 * On a GPU, piece 0 is the whole. On the host, piece s lies in shard s's range of the store:
 * - gate and up are cut by rows, and down by columns, at the same places: multiples of 32 and of down's block. Where a
 *   group of shards has one such slice (layout_group_shards), they cut all three further, by rows;
 * - a stack of heads gives whole heads to each shard; a vector, or a matrix of hyper-connections, is whole in shard 0;
 * - any other matrix is cut by rows, at multiples of 32.
 * A weight that the plan leaves out (W_K_EXPAND on a GPU) has only empty pieces. An expert that the store does not hold
 * is cut likewise, and its offsets count from its own first byte. */
struct placed {
    struct piece *pieces; /* [count][shards] */
};

struct layer_plan {
    int attention;    /* the device of its attention weights and KV cache */
    int feed_forward; /* of its norm, router, and dense MLP or shared experts */
    int prefill;      /* the GPU that host experts are streamed to for long prompts; DEVICE_HOST for none */
};

/* The layer whose KV cache has this layer's compressed entries and indexer's keys. Where layers share those, each
 * device has one copy, with the first of the layers that it runs. */
static inline int entries_layer(const struct description *d, const struct layer_plan *layers, int layer) {
    const struct mixer_config *m = layer_mixer(d, layer);
    for (int first = m->kv_source; m->shares_entries && first < layer; first++)
        if (layer_mixer(d, first)->shares_entries && layers[first].attention == layers[layer].attention) return first;
    return layer;
}

struct shard_plan {
    int node;             /* NUMA node, as the operating system numbers it */
    int64_t offset, size; /* in the store; multiples of 2 MiB */
    int64_t
        spare; /* what its node has beyond that, likewise. If it is negative, so much lies on the other shards' nodes */
};

/* Bytes on one device. A GPU's pool counts as it is divided when a first prompt begins: `staging`, then experts, and
 * what they leave as `cache`. */
struct device_plan {
    int64_t weights; /* that stay where they are */
    int64_t cache;   /* the KV cache and states. The host's includes the slots for the GPUs' pages */
    int64_t workspace;
    int64_t ngram_table;  /* host: a copy of the n-gram tables, outside the store; 0 while they stay on disk */
    int64_t expert_cache; /* GPU: copies of experts in the store, while no request runs */
    int64_t staging;  /* GPU: what prefill can always borrow, at least two experts, or 0. Host: for experts from disk */
    int64_t overhead; /* GPU: the CUDA context, graphs and page tables. Host: the loader's buffers and the process */
    int64_t supply;
    int64_t read_per_token;

    int64_t pool;         /* GPU: after its weights; see model/vram_pool.h */
    int64_t pool_weights; /* the part of `expert_cache` that fits beside `staging`, and the padding before it */
    /* GPU: one page of all of its layers, and of the largest. 0 if the KV cache lies in arrays outside the pool. */
    int64_t frame_bytes, layer_page_bytes;
    int fixed_frames; /* so many frames always hold pages, and RAM has no slots for those */
};

enum { POOL_ALIGNMENT = 256 };

/* Among the GPU's weights. */
static inline int64_t pool_offset(const struct device_plan *device) {
    return round_up(device->weights, POOL_ALIGNMENT);
}

static inline int64_t device_weights(const struct device_plan *device) {
    return device->weights + device->pool_weights + device->ngram_table;
}

/* The slot that the plan gives to a copy of an expert. */
struct cached_expert {
    int gpu;            /* DEVICE_HOST for none */
    bool may_be_cached; /* with a slot or without: it is in the store, and no rule keeps it on the CPU */
    int64_t offset;     /* in its pool */
};

struct holder_plan {
    int64_t weights; /* the store's are all that it has, before its shards are rounded up */
    int64_t experts, read_per_token;
    int64_t supply; /* for experts, on another host */
};

/* For weights of one type, with all threads. A multiply-add is two operations. */
struct cpu_rate {
    double bytes;      /* a second, in decode */
    double operations; /* a second, in prefill */
};

struct gpu_rates {
    double link;            /* bytes a second from RAM */
    double memory;          /* bytes a second from VRAM */
    double attention, gemm; /* operations a second */
    bool measured;
};

/* How fast this host is. They are never 0, and do not change while the daemon runs; see rates.h. */
struct rates {
    struct cpu_rate cpu[TYPE_ID_LIMIT];
    double ram;                        /* bytes a second, which the CPU and the links share */
    bool cpu_measured;                 /* for the model's types */
    struct gpu_rates gpu[MAX_DEVICES]; /* by device */
};

struct plan {
    struct capacity capacity;
    int devices; /* 1 + GPUs */
    struct device_plan device[MAX_DEVICES];
    int shards;
    struct shard_plan *shard;     /* [shards] */
    int embedding, head;          /* devices; the same if the two are tied. The output norm is with the head */
    struct layer_plan *layer;     /* [layers] */
    struct placed *placed;        /* [weight_count] */
    const uint8_t *homes;         /* [layers][experts]: their devices, where there is no `placed` yet; or NULL */
    int followers;                /* other hosts, whose ranks count from 1 */
    bool follows;                 /* this is the plan of one: it has experts alone */
    uint8_t *holders;             /* [layers][experts]; NULL if the store holds all */
    struct cached_expert *cached; /* [layers][experts], or NULL */
    struct holder_plan holder[HOLDERS];
    int64_t pinned;        /* so many of the store's first bytes are to be pinned for the GPUs */
    int64_t cache_ram;     /* the most that the KV cache's RAM tier takes, beside the host's total */
    int64_t sizing_memory; /* the host's memory from which the default context, KV pool and states followed */
    struct rates rates;
};

/* Only an expert's three matrices leave the store. Their biases stay. */
static inline int plan_holder(const struct plan *plan, const struct weight *weight, int64_t matrix) {
    bool leaves = plan->holders && !weight->drafts &&
                  (weight->role == W_EXPERT_GATE || weight->role == W_EXPERT_UP || weight->role == W_EXPERT_DOWN);
    return leaves ? plan->holders[weight->layer * weight->count + matrix] : HOLDER_STORE;
}

static inline int expert_holder(const struct plan *plan, const struct description *d, int layer, int expert) {
    return plan_holder(plan, d->layer[layer].of[W_EXPERT_DOWN], expert);
}

/* The `shards` pieces of one matrix of a weight. */
static inline const struct piece *plan_pieces(const struct plan *plan, const struct weight *weight, int64_t matrix) {
    return plan->placed[weight->index].pieces + matrix * plan->shards;
}

/* A GPU that is too small for any part, or that rules pass over, stays numbered, but takes and runs nothing. */
static inline bool plan_uses(const struct plan *plan, int device) {
    return device == DEVICE_HOST || plan->device[device].weights || plan->device[device].pool;
}

static inline bool plan_streams(const struct plan *plan) {
    for (int device = 1; device < plan->devices; device++)
        if (plan->device[device].staging) return true;
    return false;
}

static inline struct cached_expert plan_cached_expert(const struct plan *plan, const struct description *d, int layer,
                                                      int expert) {
    return plan->cached ? plan->cached[(int64_t)layer * d->routing.experts + expert] : (struct cached_expert){0};
}

/* The slots in pinned RAM for a GPU's KV pages, if it has frames. Swapping with a fixed frame takes one more. */
static inline int plan_kv_slots(const struct plan *plan, int gpu) {
    int fixed = plan->device[gpu].fixed_frames;
    return plan->capacity.pages - fixed + (fixed > 0);
}

static inline int64_t plan_kv_ram_bytes(const struct plan *plan, int gpu) {
    return plan_kv_slots(plan, gpu) * plan->device[gpu].frame_bytes;
}

static inline int64_t plan_pinned_kv_bytes(const struct plan *plan) {
    int64_t bytes = 0;
    for (int gpu = 1; gpu < plan->devices; gpu++) bytes += plan_kv_ram_bytes(plan, gpu);
    return bytes;
}

/* The part of a pool that is never lent: the fixed frames, and room for one layer of the slots. */
static inline int64_t plan_min_kv_bytes(const struct plan *plan, int gpu) {
    const struct device_plan *device = &plan->device[gpu];
    return device->fixed_frames * device->frame_bytes + plan_kv_slots(plan, gpu) * device->layer_page_bytes;
}

/* At least the GPU's `staging`. */
static inline int64_t plan_lendable_bytes(const struct plan *plan, int gpu) {
    return plan->device[gpu].pool - plan_min_kv_bytes(plan, gpu);
}

/* Of the running requests' tokens, a device holds so many. Attention reads the rest from RAM, over the bus. */
static inline int64_t plan_kv_tokens_in_vram(const struct plan *plan, int device) {
    int64_t frame = plan->device[device].frame_bytes, pages = plan->capacity.pages;
    return (frame ? min64(plan->device[device].pool / frame, pages) : pages) * PAGE_TOKENS;
}

void plan_free(struct plan *plan);
