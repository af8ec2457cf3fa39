/* A memfd whose last bytes say how the others are laid out, or anonymous memory. */
#include "daemon/engine/kv_cache/tiers/kept_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernels/arithmetic.h"
#include "proto/support/size.h"

struct kept_trailer {
    struct kv_identity layout;
    int64_t note;
};

/* Takes the descriptor. The memory holds prompts, so it stays out of core dumps. */
static bool map(struct kept_memory *memory, int64_t size, int descriptor) {
    *memory = (struct kept_memory){store_map_aligned(descriptor, size), size, .descriptor = descriptor};
    if (!memory->base) {
        if (descriptor >= 0) close(descriptor);
        return false;
    }
    madvise(memory->base, size, MADV_HUGEPAGE);
    madvise(memory->base, size, MADV_DONTDUMP);
    return true;
}

/* Past RLIMIT_FSIZE, the write would raise SIGXFSZ. */
static int create_file(int64_t size, const struct kv_identity *layout) {
    struct kept_trailer trailer = {.layout = *layout};
    struct rlimit limit;
    errno = EFBIG;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size + sizeof trailer) return -1;
    int descriptor = memfd_create("kmoe-kv", MFD_CLOEXEC);
    if (descriptor < 0 || pwrite(descriptor, &trailer, sizeof trailer, size) == sizeof trailer) return descriptor;
    close(descriptor);
    return -1;
}

bool kept_memory_create(struct kept_memory *memory, int64_t size, const struct kv_identity *layout, bool lasting,
                        struct error *error) {
    size = round_up(size, HUGE_PAGE_BYTES);
    int descriptor = lasting ? create_file(size, layout) : -1;
    return ((descriptor >= 0 || !lasting) && map(memory, size, descriptor)) ||
           fail(error, "cannot map %s of sparse memory: %s", size_format(size).text, strerror(errno));
}

/* Returns the size of the memory before it, or -1. */
static int64_t read_trailer(int descriptor, struct kept_trailer *trailer) {
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0) return -1;
    int64_t size = status.st_size - (int64_t)sizeof *trailer;
    return pread(descriptor, trailer, sizeof *trailer, size) == sizeof *trailer ? size : -1;
}

bool kept_memory_adopt(struct kept_memory *memory, int64_t size, const struct kv_identity *layout, int descriptor) {
    struct kept_trailer found;
    size = round_up(size, HUGE_PAGE_BYTES);
    if (read_trailer(descriptor, &found) != size || !identity_equals(&found.layout, layout)) return false;
    int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    return memory->adopted = own >= 0 && map(memory, size, own);
}

void kept_memory_close(struct kept_memory *memory) {
    if (!memory->base) return;
    munmap(memory->base, memory->size);
    if (memory->descriptor >= 0) close(memory->descriptor);
    *memory = (struct kept_memory){0};
}

void kept_memory_leave_note(const struct kept_memory *memory, int64_t note) {
    if (memory->base && memory->descriptor >= 0)
        (void)!pwrite(memory->descriptor, &note, sizeof note,
                      memory->size + (off_t)offsetof(struct kept_trailer, note));
}

int64_t kept_memory_read_note(int descriptor) {
    struct kept_trailer trailer;
    return read_trailer(descriptor, &trailer) < 0 ? 0 : trailer.note;
}

void kept_memory_discard(const struct kept_memory *memory, void *start, int64_t size) {
    madvise(start, size, memory->descriptor >= 0 ? MADV_REMOVE : MADV_DONTNEED);
}
