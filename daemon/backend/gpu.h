/* The GPUs of this machine, through the CUDA module, which is loaded at run time. */
#pragma once

#include "daemon/backend/gpu_expert_slots.h"
#include "daemon/backend/gpu_streaming.h"
#include "daemon/backend/kv_page_operations.h"
#include "daemon/store/expert_table.h"
#include "kernels/cuda/types.h"

struct gpu_info {
    char name[128];
    int compute_capability; /* 90 for 9.0 */
    int64_t total_bytes;
    int64_t free_bytes; /* with this process's context already made */
    int driver_version; /* of CUDA: 12030 for 12.3 */
    bool watchdog;      /* the driver ends a kernel that runs for a few seconds */
    bool shared;        /* with a display or another program */
    char slot[16];      /* its PCI address, as in /sys/bus/pci/devices */
};

/* Finds the first `max_gpus` usable GPUs, and returns their number. With none, returns 0 and says why in `reason`: no
 * module, no driver, an old driver, or a GPU that the module has no code for. */
int gpu_discover(struct gpu_info gpus[MAX_GPUS], int max_gpus, struct error *reason);

/* One message between devices. The mailbox's ticket rises to its own once it is whole. */
struct message {
    struct mailbox *mailbox;
    uint64_t ticket;
    int64_t floats;
    struct half_rows halves; /* in place of the floats, if it has any rows. No graph has such a message */
    /* Its floats cross the bus beside the GPUs' other work. So the sender leaves them alone until it has been received,
     * and the receiver has no work on their place that an earlier message does not show to be done. */
    bool aside;
};

/* A graph's step has up to GRAPH_TOKENS tokens. A GPU keeps up to GPU_GRAPHS graphs. */
enum { GRAPH_TOKENS = 32, GPU_GRAPHS = 64 };

static inline bool step_has_long_runs(const struct step *step) {
    return step->tokens > step->sequences * GPU_FEW_TOKENS;
}

/* The store is pinned in ranges of this size, a power of two, since a pass may have to wait for one. No copy may cross
 * from one to the next. */
static inline int64_t pinned_range_bytes(const struct plan *plan) {
    enum { LARGEST_PAGE = 64 << 10, MAX_RANGE_BYTES = 256 << 20, RANGES = 64 };
    int64_t bytes = LARGEST_PAGE;
    while (bytes < MAX_RANGE_BYTES && bytes * RANGES < plan->device[DEVICE_HOST].weights) bytes *= 2;
    return bytes;
}

/* What a GPU's backend has beyond the common operations. Those that return nothing keep their first error for `check`
 * and `finish`. */
struct gpu_module {
    uint64_t interface; /* GPU_INTERFACE, which the build derives from the sources */
    int (*discover)(struct gpu_info gpus[MAX_GPUS], int max_gpus, struct error *reason);

    /* Times a GPU that was discovered and its link, in a fraction of a second. It needs no backend. */
    bool (*measure)(int device, struct gpu_rates *rates, struct error *error);

    /* Host memory that every GPU can address. It starts as zeros. */
    void *(*pin)(int64_t bytes, struct error *error);
    void (*unpin)(void *memory);
    /* Pins the next range of the store, so that its experts stream at the bus's speed and not through a ring. */
    bool (*register_store)(void *weights, int64_t bytes, struct error *error);
    void (*unregister_store)(void *weights);

    /* Takes all of the memory that the plan gives `device`, at once. */
    struct backend *(*create)(const struct description *description, const struct plan *plan, int device,
                              const struct expert_table *experts, struct error *error);
    bool (*upload)(struct backend *backend, int64_t offset, const void *bytes, int64_t size, struct error *error);
    /* For one other thread: copies between the GPU and pinned memory, beside its queued work. With `waits`, it returns
     * when this copy and those before it are done. False if the GPU has failed. */
    bool (*copy_aside)(struct backend *backend, const void *from, void *to, int64_t bytes, bool waits);

    /* The start of the GPU's pool, which follows its weights. */
    char *(*pool_memory)(struct backend *backend);

    const struct kv_page_operations *kv;
    const struct gpu_expert_slots *slots;

    void (*send)(struct backend *backend, struct message message, const float *from);
    /* Only in a graph does the GPU wait for the message. Otherwise it must have arrived. */
    void (*receive)(struct backend *backend, struct message message, float *to, bool add);
    const struct gpu_streaming *streaming;
    /* Copies logits to pinned memory. */
    void (*export_logits)(struct backend *backend, const float *from, int64_t count, float *to);

    /* Between these two, operations are recorded as the graph of this number, which is free, and not run. */
    void (*start_recording)(struct backend *backend, int graph);
    void (*end_recording)(struct backend *backend);
    /* False if the driver had no memory for it. Its number is taken all the same. */
    bool (*has_graph)(struct backend *backend, int graph);
    /* Runs the recorded operations, `begin` included, on this step, in parts that count from 0. Returns the message
     * that the caller must await before the next part; it has no mailbox after the last. */
    struct message (*replay)(struct backend *backend, int graph, const struct step *step, int part);
    /* Between passes. */
    void (*drop_graph)(struct backend *backend, int graph);

    /* Does not wait. Sets `busy` if work is still queued, and else leaves it. */
    bool (*check)(struct backend *backend, bool *busy, struct error *error);
    bool (*finish)(struct backend *backend, struct error *error); /* waits for all that is queued */
};

/* NULL until gpu_discover has loaded it. */
const struct gpu_module *gpu_module(void);
