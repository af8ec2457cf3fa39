/* Sparse memory for a part of the KV cache, which systemd's descriptor store can keep for the next daemon. */
#pragma once

#include "daemon/engine/kv_cache/identity.h"
#include "daemon/store/store.h"

/* It starts as zeros, unless it was adopted. */
struct kept_memory {
    char *base;     /* a multiple of HUGE_PAGE_BYTES; NULL for none */
    int64_t size;   /* likewise */
    int descriptor; /* of its memfd; -1 if it is this process's alone */
    bool adopted;
};

/* `layout` covers all that gives the bytes their meaning. Only memory that is `lasting` has a descriptor. */
bool kept_memory_create(struct kept_memory *memory, int64_t size, const struct kv_identity *layout, bool lasting,
                        struct error *error);
/* Maps an earlier daemon's, if it has this size and layout. The caller keeps `descriptor`, which may be -1. */
bool kept_memory_adopt(struct kept_memory *memory, int64_t size, const struct kv_identity *layout, int descriptor);
void kept_memory_close(struct kept_memory *memory);

/* A number that the next daemon can read before it knows the layout. It is 0 for a descriptor of -1, or if none was
 * left. */
void kept_memory_leave_note(const struct kept_memory *memory, int64_t note);
int64_t kept_memory_read_note(int descriptor);

/* Gives whole pages back to the kernel. */
void kept_memory_discard(const struct kept_memory *memory, void *start, int64_t size);
