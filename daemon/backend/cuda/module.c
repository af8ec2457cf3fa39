/* What the module exports, and its operations on pinned host memory. */
#include <string.h>

#include "daemon/backend/cuda/cuda.h"
#include "daemon/interfaces.h"

static void *pin(int64_t bytes, struct error *error) {
    void *memory = NULL;
    cudaError_t result = cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    if (result == cudaSuccess) return memset(memory, 0, bytes);
    error_set(error, "cannot pin %lld MiB of host memory for the GPUs: %s; lower --chunk",
              (long long)ceil_div(bytes, 1 << 20), cudaGetErrorString(result));
    return NULL;
}

static void unpin(void *memory) {
    cudaFreeHost(memory);
}

static void export_logits(struct backend *backend, const float *from, int64_t count, float *to) {
    struct cuda *cuda = cuda_of(backend);
    gpu_export(&cuda->queue, from, to, count);
}

const struct gpu_module kmoe_cuda_module = {
    .interface = GPU_INTERFACE,
    .discover = cuda_discover,
    .measure = cuda_measure,
    .pin = pin,
    .unpin = unpin,
    .register_store = cuda_register_store,
    .unregister_store = cuda_unregister_store,
    .create = cuda_create,
    .upload = cuda_upload,
    .copy_aside = cuda_copy_aside,
    .pool_memory = cuda_pool_memory,
    .kv = &cuda_kv_page_operations,
    .slots = &cuda_expert_slots,
    .send = cuda_send,
    .receive = cuda_receive,
    .streaming = &cuda_streaming,
    .export_logits = export_logits,
    .start_recording = cuda_start_recording,
    .end_recording = cuda_end_recording,
    .has_graph = cuda_has_graph,
    .replay = cuda_replay,
    .drop_graph = cuda_drop_graph,
    .check = cuda_check,
    .finish = cuda_finish,
};
