/* Copies from the store to a GPU. The part of the store that is pinned goes directly. The rest goes through a small
 * pinned ring: from pageable memory the driver would wait for the stream before each copy. */
#include <stdatomic.h>
#include <string.h>

#include "daemon/backend/cuda/cuda.h"

/* The store is pinned from its start up to this address, for all GPUs. */
static atomic_uintptr_t pinned_end;

bool cuda_register_store(void *weights, int64_t bytes, struct error *error) {
    cudaError_t result = cudaSetDevice(cuda_ordinal(1));
    if (result == cudaSuccess)
        result = cudaHostRegister(weights, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
    cudaGetLastError();
    if (result != cudaSuccess)
        return fail(error, "cannot pin the weights for the GPUs: %s", cudaGetErrorString(result));
    pinned_end = (uintptr_t)weights + bytes;
    return true;
}

void cuda_unregister_store(void *weights) {
    pinned_end = 0;
    cudaHostUnregister(weights);
}

void cuda_open_ring(struct cuda *cuda) {
    struct pinned_ring *ring = &cuda->ring;
    ring->part_bytes = min64(PINNED_RING_BYTES / RING_PARTS, pinned_range_bytes(cuda->plan));
    gpu_note(&cuda->queue, cudaHostAlloc((void **)&ring->memory, RING_PARTS * ring->part_bytes, cudaHostAllocPortable));
    for (int part = 0; part < RING_PARTS; part++)
        gpu_note(&cuda->queue, cudaEventCreateWithFlags(&ring->sent[part], cudaEventDisableTiming));
}

void cuda_close_ring(struct cuda *cuda) {
    for (int part = 0; part < RING_PARTS; part++)
        if (cuda->ring.sent[part]) cudaEventDestroy(cuda->ring.sent[part]);
    if (cuda->ring.memory) cudaFreeHost(cuda->ring.memory);
}

static bool is_pinned(const struct cuda *cuda, int64_t offset) {
    return (uintptr_t)(cuda->experts->store + offset) < pinned_end;
}

bool cuda_store_is_pinned(const struct cuda *cuda) {
    return is_pinned(cuda, cuda->plan->device[DEVICE_HOST].weights - 1);
}

/* How many bytes from `offset` on one copy may take. At least one. */
static int64_t reach(struct cuda *cuda, int64_t offset, bool pinned) {
    int64_t range = pinned_range_bytes(cuda->plan);
    if (pinned)
        return min64(range - offset % range, (int64_t)(pinned_end - (uintptr_t)(cuda->experts->store + offset)));
    struct pinned_ring *ring = &cuda->ring;
    if (ring->used == ring->part_bytes) {
        gpu_note(&cuda->queue, cudaEventRecord(ring->sent[ring->part], cuda->copies));
        ring->part = (ring->part + 1) % RING_PARTS;
        ring->used = 0;
        gpu_note(&cuda->queue, cudaEventSynchronize(ring->sent[ring->part]));
    }
    return ring->part_bytes - ring->used;
}

/* Pinned memory with these bytes of the store, which are within reach. */
static const void *source(struct cuda *cuda, int64_t offset, int64_t bytes, bool pinned) {
    if (pinned) return cuda->experts->store + offset;
    struct pinned_ring *ring = &cuda->ring;
    char *place = ring->memory + ring->part * ring->part_bytes + ring->used;
    ring->used += bytes;
    return memcpy(place, cuda->experts->store + offset, bytes);
}

void cuda_copy_from_store(struct cuda *cuda, int64_t offset, int64_t bytes, char *to) {
    for (int64_t done = 0, part; done < bytes; done += part) {
        bool pinned = is_pinned(cuda, offset + done);
        part = min64(bytes - done, reach(cuda, offset + done, pinned));
        gpu_note(&cuda->queue, cudaMemcpyAsync(to + done, source(cuda, offset + done, part, pinned), part,
                                               cudaMemcpyHostToDevice, cuda->copies));
    }
}

void cuda_spread_from_store(struct cuda *cuda, int64_t offset, int64_t width, int64_t panels, char *to, int64_t pitch) {
    for (int64_t done = 0, whole; done < panels; done += max64(whole, 1)) {
        int64_t from = offset + done * width;
        bool pinned = is_pinned(cuda, from);
        whole = min64(panels - done, reach(cuda, from, pinned) / width);
        if (whole)
            gpu_note(&cuda->queue,
                     cudaMemcpy2DAsync(to + done * pitch, pitch, source(cuda, from, whole * width, pinned), width,
                                       width, whole, cudaMemcpyHostToDevice, cuda->copies));
        else
            cuda_copy_from_store(cuda, from, width, to + done * pitch);
    }
}
