/* Brings one layer's part of the KV pages in RAM to VRAM, for prefill, whose attention reads each row many times. What
 * the layer writes goes back at once, so RAM is always up to date. All copies are in order with the kernels. */
#include "daemon/backend/cuda/kv_frames.h"

/* Copies the wanted slots. Neighbours go in one call. */
static void copy_wanted(struct cuda *cuda, const struct cuda_layer *layer, enum cudaMemcpyKind kind) {
    struct kv_frames *kv = cuda->kv;
    int64_t ram_pitch = kv->plan->frame_bytes, pitch = kv->plan->layer_page_bytes;
    bool in = kind == cudaMemcpyHostToDevice;
    for (int first = 0, end; first < kv->slots; first = end + 1) {
        for (end = first; end < kv->slots && kv->slot[end].wanted; end++) kv->slot[end].wanted = false;
        if (end == first) continue;
        char *ram = kv_slot_address(kv, first) + layer->frame_offset, *staged = kv->staging + first * pitch;
        gpu_note(&cuda->queue,
                 cudaMemcpy2DAsync(in ? staged : ram, in ? pitch : ram_pitch, in ? ram : staged, in ? ram_pitch : pitch,
                                   layer->frame_bytes, end - first, kind, cuda->queue.stream));
    }
}

/* A step of few tokens for each sequence reads a row about once, or with sparse attention only the selected rows. */
void cuda_begin_kv_layer(struct backend *backend, const struct step *step, int layer) {
    struct cuda *cuda = cuda_of(backend);
    struct kv_frames *kv = cuda->kv;
    int owner = entries_layer(cuda->d, cuda->plan->layer, layer);
    if (!cuda->layer[owner].frame_bytes) return;
    int staged = kv->staging && step_has_long_runs(step) && !step->graph_sized ? owner : NO_LAYER;
    kv->staging_round += staged != kv->staged_layer;
    kv->staged_layer = staged;
    if (staged == NO_LAYER) return;
    for (const int32_t *page = step->pages; page < step->pages + step->page_count; page++) {
        if (kv->place[*page] >= 0) continue;
        struct kv_slot *slot = &kv->slot[~kv->place[*page]];
        slot->wanted |= slot->staged_in != kv->staging_round;
        slot->staged_in = kv->staging_round;
    }
    copy_wanted(cuda, &cuda->layer[owner], cudaMemcpyHostToDevice);
    cuda->page_map.slot_offset = kv->staging - kv->vram - cuda->layer[owner].frame_offset;
    cuda->page_map.slot_bytes = kv->plan->layer_page_bytes;
}

void cuda_end_kv_layer(struct backend *backend, const struct step *step, int layer) {
    struct cuda *cuda = cuda_of(backend);
    struct kv_frames *kv = cuda->kv;
    kv_map_ram(cuda);
    if (!cuda->layer[layer].frame_bytes || kv->staged_layer == NO_LAYER) return;
    for (int token = 0; token < step->tokens; token++) {
        int32_t place = kv->place[step->pages[step->first_page[token] + step->position[token] / PAGE_TOKENS]];
        if (place < 0) kv->slot[~place].wanted = true;
    }
    copy_wanted(cuda, &cuda->layer[layer], cudaMemcpyDeviceToHost);
}
