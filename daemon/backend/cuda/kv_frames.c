/* Moves KV pages between a GPU's frames and pinned RAM, between passes. The frames are the start of the pool and have
 * no gaps, so the rest of it is in one piece. */
#include "daemon/backend/cuda/kv_frames.h"

#include <stdlib.h>

/* The first pages start in the fixed frames, and the others in RAM. */
static void place_empty_pages(struct kv_frames *kv) {
    for (int slot = 0; slot < kv->slots; slot++) kv->page_in_slot[slot] = NO_PAGE;
    for (int page = 0; page < kv->pages; page++) {
        int slot = page < kv->frames ? NO_SLOT : page - kv->frames;
        kv->state[page] = (struct kv_page_state){.slot = slot, .empty = true};
        kv->place[page] = slot == NO_SLOT ? page : ~slot;
        *(slot == NO_SLOT ? &kv->page_in[page] : &kv->page_in_slot[slot]) = page;
    }
}

static void *pin_slots(int64_t bytes) {
    void *memory = NULL;
    cudaError_t result = cudaSetDevice(cuda_ordinal(1));
    if (result == cudaSuccess) result = cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
    cudaGetLastError();
    return result == cudaSuccess ? memory : NULL;
}

static bool create(struct backend *backend, void *ram, struct error *error) {
    struct cuda *cuda = cuda_of(backend);
    const struct device_plan *plan = &cuda->plan->device[cuda->device];
    int pages = cuda->plan->capacity.pages, slots = plan_kv_slots(cuda->plan, cuda->device);
    struct kv_frames *kv = cuda->kv = malloc(sizeof *kv);
    if (!kv) return fail(error, "out of memory");
    *kv = (struct kv_frames){.plan = plan,
                             .pages = pages,
                             .slots = slots,
                             .frames = plan->fixed_frames,
                             .vram = cuda->pool,
                             .ram = ram,
                             .place = calloc(pages, sizeof *kv->place),
                             .page_in = calloc(pages, sizeof *kv->page_in),
                             .state = calloc(pages, sizeof *kv->state),
                             .page_in_slot = calloc(slots, sizeof *kv->page_in_slot),
                             .copied = calloc(slots, sizeof *kv->copied),
                             .moving = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
                             .changed = true};
    if (!kv->place || !kv->page_in || !kv->state || !kv->page_in_slot || !kv->copied)
        return fail(error, "out of memory");
    place_empty_pages(kv);
    cuda->page_map.frame_bytes = plan->frame_bytes;
    kv_map_ram(cuda);
    return true;
}

void cuda_free_kv_frames(struct cuda *cuda) {
    struct kv_frames *kv = cuda->kv;
    if (!kv) return;
    free(kv->place);
    free(kv->page_in);
    free(kv->state);
    free(kv->page_in_slot);
    free(kv->copied);
    free(kv);
}

static int use(struct backend *backend, const int32_t *pages, int count, int first_written) {
    struct kv_frames *kv = ((struct cuda *)backend)->kv;
    for (int i = 0; i < count; i++) {
        struct kv_page_state *state = &kv->state[pages[i]];
        kv->changed |= !state->used;
        kv->used_pages += !state->used;
        state->used = true;
        state->read_only = i < first_written;
        state->saved &= state->read_only;
    }
    cuda_forget_staged_kv((struct cuda *)backend);
    return kv->used_pages;
}

static const void *staging(struct backend *backend) {
    return ((struct cuda *)backend)->kv->staging;
}

static void release(struct backend *backend, int32_t page, bool kept) {
    struct kv_frames *kv = ((struct cuda *)backend)->kv;
    kv->changed |= kv->state[page].used;
    kv->used_pages -= kv->state[page].used;
    kv->state[page].used = false;
    kv->state[page].empty |= !kept;
}

static char *address_of(const struct kv_frames *kv, int32_t page) {
    int32_t place = kv->place[page];
    return place < 0 ? kv_slot_address(kv, ~place) : kv->vram + place * kv->plan->frame_bytes;
}

static void copy_frame(struct cuda *cuda, const char *from, char *to) {
    gpu_note(&cuda->queue,
             cudaMemcpyAsync(to, from, cuda->kv->plan->frame_bytes, cudaMemcpyDefault, cuda->queue.stream));
}

static void expect(struct backend *backend, int32_t page) {
    struct kv_page_state *state = &((struct cuda *)backend)->kv->state[page];
    state->empty = state->saved = false;
    cuda_forget_staged_kv((struct cuda *)backend);
}

static char *lock_page(struct backend *backend, int32_t page) {
    struct kv_frames *kv = ((struct cuda *)backend)->kv;
    pthread_rwlock_rdlock(&kv->moving);
    return address_of(kv, page);
}

static void unlock_page(struct backend *backend) {
    pthread_rwlock_unlock(&((struct cuda *)backend)->kv->moving);
}

static void copy(struct backend *backend, int32_t from, int32_t to) {
    struct cuda *cuda = cuda_of(backend);
    struct kv_frames *kv = cuda->kv;
    if (from != to) copy_frame(cuda, address_of(kv, from), address_of(kv, to));
    expect(backend, to);
}

/* A free slot, or that of a page in a frame. There is always one: RAM has a slot more than the fixed frames leave. */
static void take_slot(struct kv_frames *kv, int32_t page) {
    int32_t *held;
    do {
        kv->next_slot = (kv->next_slot + 1) % kv->slots;
        held = &kv->page_in_slot[kv->next_slot];
    } while (*held != NO_PAGE && kv->place[*held] < 0);
    if (*held != NO_PAGE) kv->state[*held].slot = NO_SLOT;
    *held = page;
    kv->state[page].slot = kv->next_slot;
    kv->state[page].saved = false;
}

static void move_to_ram(struct cuda *cuda, int32_t page) {
    struct kv_frames *kv = cuda->kv;
    const struct kv_page_state *state = &kv->state[page];
    if (state->slot == NO_SLOT) take_slot(kv, page);
    if (!state->empty && !state->saved) copy_frame(cuda, address_of(kv, page), kv_slot_address(kv, state->slot));
    kv->place[page] = ~state->slot;
}

static void move_to_frame(struct cuda *cuda, int32_t page, int32_t frame) {
    struct kv_frames *kv = cuda->kv;
    struct kv_page_state *state = &kv->state[page];
    const char *from = address_of(kv, page);
    if (kv->place[page] < 0) state->saved = state->read_only;
    kv->place[page] = frame;
    kv->page_in[frame] = page;
    if (!state->empty) copy_frame(cuda, from, address_of(kv, page));
}

/* Gives a page the frame of one that is not in use. `turn` runs over the frames twice, first for empty pages alone.
 * False if there is none. */
static bool replace_unused(struct cuda *cuda, int32_t page, int *turn) {
    const struct kv_frames *kv = cuda->kv;
    for (; *turn < 2 * kv->frames; ++*turn) {
        int frame = *turn % kv->frames;
        const struct kv_page_state *state = &kv->state[kv->page_in[frame]];
        if (state->used || (!state->empty && *turn < kv->frames)) continue;
        move_to_ram(cuda, kv->page_in[frame]);
        move_to_frame(cuda, page, frame);
        return true;
    }
    return false;
}

/* The staging pushes more pages to RAM. For drafts, that pays only where many more are there already. */
static bool wants_staging(const struct cuda *cuda, int64_t staging_bytes) {
    const struct kv_frames *kv = cuda->kv;
    int64_t beyond = kv->used_pages * kv->plan->frame_bytes - kv->room.bytes;
    if (kv->room.for_prefill) return beyond > 0;
    return kv->room.for_drafts && beyond > 2 * staging_bytes && LARGEST(cuda->d, mixer_has_key_lists(&l->mixer));
}

/* Sets the number of frames, and any staging. Only a loan can leave too little room for that, and kernels then reach
 * the pages in RAM in prefill too. */
static void divide_room(struct cuda *cuda) {
    struct kv_frames *kv = cuda->kv;
    const struct device_plan *plan = kv->plan;
    int64_t used = kv->used_pages, staging_bytes = kv->slots * plan->layer_page_bytes;
    bool stages =
        wants_staging(cuda, staging_bytes) && plan->fixed_frames * plan->frame_bytes + staging_bytes <= kv->room.bytes;
    int64_t max = (kv->room.bytes - (stages ? staging_bytes : 0)) / plan->frame_bytes;
    kv->frames = (int)max64(min64(used, max), plan->fixed_frames);
    kv->staging = stages ? kv->vram + kv->frames * plan->frame_bytes : NULL;
    cuda_forget_staged_kv(cuda);
}

static void move_pages(struct cuda *cuda) {
    struct kv_frames *kv = cuda->kv;
    int before = kv->frames, turn = 0;
    divide_room(cuda);
    for (int frame = kv->frames; frame < before; frame++) {
        int32_t page = kv->page_in[frame];
        if (!kv->state[page].used || !replace_unused(cuda, page, &turn)) move_to_ram(cuda, page);
    }
    for (int page = 0, next = before; page < kv->pages; page++) {
        if (!kv->state[page].used) continue;
        if (kv->place[page] < 0 && next < kv->frames) move_to_frame(cuda, page, next++);
        if (kv->place[page] < 0) replace_unused(cuda, page, &turn);
        kv->state[page].empty = false;
    }
    gpu_note(&cuda->queue, cudaMemcpyAsync((void *)cuda->page_map.places, kv->place, kv->pages * sizeof *kv->place,
                                           cudaMemcpyHostToDevice, cuda->queue.stream));
}

static bool move_pages_and_wait(struct cuda *cuda, struct error *error) {
    pthread_rwlock_wrlock(&cuda->kv->moving);
    move_pages(cuda);
    bool ok = cuda_finish(&cuda->backend, error);
    pthread_rwlock_unlock(&cuda->kv->moving);
    return ok;
}

static bool place(struct backend *backend, struct kv_room room, int64_t *used, struct error *error) {
    struct kv_frames *kv = ((struct cuda *)backend)->kv;
    bool moves = kv->changed || room.bytes != kv->room.bytes || room.for_prefill != kv->room.for_prefill ||
                 room.for_drafts != kv->room.for_drafts;
    kv->changed = false;
    kv->room = room;
    bool ok = !moves || move_pages_and_wait(cuda_of(backend), error);
    *used = max64(kv->frames * kv->plan->frame_bytes, min64(kv->used_pages * kv->plan->frame_bytes, room.bytes));
    return ok;
}

const struct kv_page_operations cuda_kv_page_operations = {.pin_slots = pin_slots,
                                                           .create = create,
                                                           .use = use,
                                                           .staging = staging,
                                                           .release = release,
                                                           .copy = copy,
                                                           .expect = expect,
                                                           .lock_page = lock_page,
                                                           .unlock_page = unlock_page,
                                                           .place = place,
                                                           .begin_layer = cuda_begin_kv_layer,
                                                           .end_layer = cuda_end_kv_layer};
