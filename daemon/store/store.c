/* The store: a memfd, bound to NUMA nodes and backed by huge pages. */
#include "daemon/store/store.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/mman.h>
#include <numaif.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "kernels/arithmetic.h"
#include "proto/support/kernel_files.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

enum { MAX_NODES = 1024, LONG_BITS = sizeof(long) * CHAR_BIT, COLLAPSE_ATTEMPTS = 3, FAILURES_TO_GIVE_UP = 32 };

enum { MAX_STRIPES = 1024 }; /* of one shard; each is a mapping to the kernel */

enum page_state { PAGE_ABSENT, PAGE_COLLAPSING, PAGE_READY };

#define HUGE_SETTINGS "/sys/kernel/mm/transparent_hugepage"

/* Each shard has its own, since one node's memory may be fragmented while the others' is not. */
struct shard_pages {
    int64_t first, count; /* of the store's huge pages */
    int64_t small;        /* those that are not one */
    int64_t spare;        /* bytes of its node that other shards may still take */
    int node, failures_in_a_row;
};

/* A write to a huge page's range while it is being collapsed makes that fail, so writers wait for it. */
struct store_pages {
    pthread_mutex_t lock;
    pthread_cond_t ready;
    int shard_count;
    struct shard_pages *shards;
    bool warned;
    uint8_t state[]; /* [size / HUGE_PAGE_BYTES] */
};

/* The kernel aligns a mapping to huge pages only where it would use them unasked, so cut one from a larger range. */
void *store_map_aligned(int descriptor, int64_t size) {
    char *range = mmap(NULL, size + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) return NULL;
    int64_t before = (int64_t)(-(uintptr_t)range % HUGE_PAGE_BYTES);
    if (before) munmap(range, before);
    munmap(range + before + size, HUGE_PAGE_BYTES - before);
    int kind = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    void *base = mmap(range + before, size, PROT_READ | PROT_WRITE, kind | MAP_FIXED, descriptor, 0);
    if (base != MAP_FAILED) return base;
    munmap(range + before, size);
    return NULL;
}

static bool bind_range(const struct store *store, int64_t offset, int64_t size, int node) {
    if (node < 0 || node >= MAX_NODES || size == 0) return true;
    unsigned long nodes[MAX_NODES / LONG_BITS] = {0};
    nodes[node / LONG_BITS] = 1UL << node % LONG_BITS;
    if (mbind((char *)store->base + offset, size, MPOL_BIND, nodes, MAX_NODES + 1, 0) == 0) return true;
    if (errno != ENOSYS) /* a kernel without NUMA has one node */
        log_warning("cannot bind the weights to NUMA node %d (mbind: %s); they go where the threads that load them "
                    "run. In a container, allow it with --cap-add SYS_NICE",
                    node, strerror(errno));
    return false;
}

/* What a shard's own node has no room for goes in stripes, each to the node with the most room left. */
static void bind_shards(const struct store *store, const struct plan *plan) {
    struct shard_pages *pages = store->pages->shards;
    for (int s = 0; s < plan->shards; s++) {
        const struct shard_plan *shard = &plan->shard[s];
        int64_t at = shard->size + min64(shard->spare, 0),
                stripe = round_up(shard->size / MAX_STRIPES + 1, HUGE_PAGE_BYTES);
        if (!bind_range(store, shard->offset, at, shard->node)) return;
        for (int64_t size; at < shard->size; at += size) {
            int to = 0;
            for (int other = 1; other < plan->shards; other++)
                if (pages[other].spare > pages[to].spare) to = other;
            size = min64(min64(stripe, shard->size - at), max64(pages[to].spare, HUGE_PAGE_BYTES));
            pages[to].spare -= size;
            if (!bind_range(store, shard->offset + at, size, pages[to].node)) return;
        }
    }
}

static int create_file(int64_t size) {
    int descriptor = memfd_create("kmoe-store", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* Not F_SEAL_WRITE, which fails once CUDA has pinned the pages. */
    if (descriptor < 0 || (ftruncate(descriptor, size) == 0 &&
                           fcntl(descriptor, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL) == 0))
        return descriptor;
    close(descriptor);
    return -1;
}

/* Takes the descriptor, which is -1 after a failure. */
static struct store *map_store(const struct plan *plan, int descriptor, int64_t size, struct error *error) {
    void *base = descriptor < 0 ? NULL : store_map_aligned(descriptor, size);
    struct store *store = base ? malloc(sizeof *store) : NULL;
    struct store_pages *pages = store ? calloc(1, sizeof *pages + size / HUGE_PAGE_BYTES) : NULL;
    if (!pages || !(pages->shards = calloc(plan->shards, sizeof *pages->shards))) {
        error_set(error, "cannot map %s for the weights: %s", size_format(size).text, strerror(errno));
        free(pages);
        free(store);
        if (base) munmap(base, size);
        if (descriptor >= 0) close(descriptor);
        return NULL;
    }
    *store = (struct store){base, size, descriptor, pages};
    for (const struct shard_plan *shard = plan->shard; shard < plan->shard + plan->shards; shard++)
        pages->shards[pages->shard_count++] =
            (struct shard_pages){shard->offset / HUGE_PAGE_BYTES, ceil_div(shard->size, HUGE_PAGE_BYTES),
                                 .spare = shard->spare, .node = shard->node};
    pthread_mutex_init(&pages->lock, NULL);
    pthread_cond_init(&pages->ready, NULL);
    madvise(base, size, MADV_HUGEPAGE);
    madvise(base, size, MADV_DONTDUMP);
    return store;
}

struct store *store_create(const struct plan *plan, int64_t extra_bytes, struct error *error) {
    int64_t size = HUGE_PAGE_BYTES;
    for (int s = 0; s < plan->shards; s++) size = max64(size, plan->shard[s].offset + plan->shard[s].size);
    size = round_up(size, HUGE_PAGE_BYTES);
    struct store *store = map_store(plan, create_file(size + extra_bytes), size, error);
    if (store) bind_shards(store, plan);
    return store;
}

/* For a page that is huge already, collapsing only maps it as one. It stops at a page that it cannot have, so each
 * shard has its own call. The binding to nodes has stayed with the file. */
struct store *store_adopt(const struct plan *plan, int descriptor, int64_t size, bool huge, struct error *error) {
    struct store *store = map_store(plan, fcntl(descriptor, F_DUPFD_CLOEXEC, 0), size, error);
    for (int s = 0; store && huge && s < plan->shards; s++) {
        const struct shard_pages *shard = &store->pages->shards[s];
        madvise((char *)store->base + shard->first * HUGE_PAGE_BYTES, shard->count * HUGE_PAGE_BYTES, MADV_COLLAPSE);
    }
    return store;
}

bool store_is_huge(const struct store *store) {
    for (int s = 0; s < store->pages->shard_count; s++) {
        const struct shard_pages *shard = &store->pages->shards[s];
        if (shard->count && shard->small <= shard->count / 100) return true;
    }
    return false;
}

void store_destroy(struct store *store) {
    if (!store) return;
    munmap(store->base, store->size);
    close(store->descriptor);
    pthread_cond_destroy(&store->pages->ready);
    pthread_mutex_destroy(&store->pages->lock);
    free(store->pages->shards);
    free(store->pages);
    free(store);
}

/* MADV_COLLAPSE works even where shmem_enabled is "never", given one small page to start from, whose node it follows.
 * Returns 0 or an errno. */
static int collapse(char *page) {
    *(volatile char *)page = 0;
    for (int attempt = 1; madvise(page, HUGE_PAGE_BYTES, MADV_COLLAPSE) != 0; attempt++)
        if (errno != EAGAIN || attempt == COLLAPSE_ATTEMPTS) return errno;
    return 0;
}

void store_prefault(char *from, int64_t bytes, bool is_memfd, bool is_first) {
    int64_t unit = is_memfd ? HUGE_PAGE_BYTES : getpagesize();
    char *start = is_first ? from - (uintptr_t)from % unit : from + -(uintptr_t)from % unit;
    if (!is_memfd && start < from + bytes) madvise(start, from + bytes - start, MADV_POPULATE_WRITE);
    for (; is_memfd && start < from + bytes; start += unit) {
        madvise(start, 1, MADV_POPULATE_WRITE);
        if (madvise(start, unit, MADV_COLLAPSE) != 0) madvise(start, unit, MADV_POPULATE_WRITE);
    }
}

/* Whether a first write gets a huge page without MADV_COLLAPSE. */
static bool faults_are_huge(void) {
    char modes[128] = "";
    FILE *file = kernel_file_open(HUGE_SETTINGS, "shmem_enabled");
    bool known = file && fgets(modes, sizeof modes, file);
    if (file) fclose(file);
    return known && !strstr(modes, "[never]") && !strstr(modes, "[deny]");
}

/* A kernel before 6.1 answers EINVAL. */
static void warn_of_small_pages(int cause, int node) {
    if (cause == ENOMEM || cause == EBUSY)
        log_warning("cannot put all weights of NUMA node %d in huge pages (MADV_COLLAPSE: %s), so decoding may be "
                    "slower; its memory is fragmented, which \"sudo sysctl vm.drop_caches=1 vm.compact_memory=1\" "
                    "before the next start cures",
                    node < 0 ? 0 : node, strerror(cause));
    else if (cause != EINVAL || !faults_are_huge())
        log_warning("the weights get no huge pages (MADV_COLLAPSE: %s), so decoding may be slower; use Linux 6.1 or "
                    "later, or run \"echo advise | sudo tee " HUGE_SETTINGS "/shmem_enabled\" and start again",
                    strerror(cause));
}

/* Called with the lock held, which it releases meanwhile. */
static void populate_page(struct store *store, int64_t index) {
    struct store_pages *pages = store->pages;
    struct shard_pages *shard = pages->shards;
    while (shard + 1 < pages->shards + pages->shard_count && index >= shard->first + shard->count) shard++;
    char *page = (char *)store->base + index * HUGE_PAGE_BYTES;
    bool hopeful = shard->failures_in_a_row < FAILURES_TO_GIVE_UP;
    pages->state[index] = PAGE_COLLAPSING;
    pthread_mutex_unlock(&pages->lock);
    int cause = hopeful ? collapse(page) : 0;
    if (cause || !hopeful) madvise(page, HUGE_PAGE_BYTES, MADV_POPULATE_WRITE); /* one call, for 512 faults */
    pthread_mutex_lock(&pages->lock);
    shard->small += cause || !hopeful;
    if (hopeful) shard->failures_in_a_row = cause ? shard->failures_in_a_row + 1 : 0;
    if (cause && cause != EAGAIN && !pages->warned) {
        warn_of_small_pages(cause, shard->node);
        pages->warned = true;
    }
    pages->state[index] = PAGE_READY;
    pthread_cond_broadcast(&pages->ready);
}

void store_populate(struct store *store, int64_t offset, int64_t size) {
    struct store_pages *pages = store->pages;
    int64_t first = offset / HUGE_PAGE_BYTES, end = ceil_div(offset + size, HUGE_PAGE_BYTES);
    pthread_mutex_lock(&pages->lock);
    for (int64_t i = first; i < end; i++)
        if (pages->state[i] == PAGE_ABSENT) populate_page(store, i);
    for (int64_t i = first; i < end; i++)
        while (pages->state[i] != PAGE_READY) pthread_cond_wait(&pages->ready, &pages->lock);
    pthread_mutex_unlock(&pages->lock);
}

bool store_protect(struct store *store, struct error *error) {
    if (mprotect(store->base, store->size, PROT_READ) != 0)
        return fail(error, "cannot make the weights read-only: %s", strerror(errno));
    store_lock(store);
    return true;
}

void store_lock(struct store *store) {
    if (mlock(store->base, store->size) == 0) return;
    int cause = errno;
    struct sysinfo system;
    /* The usual small limit is harmless where there is no swap. */
    bool matters = cause != ENOMEM || sysinfo(&system) != 0 || system.totalswap > 0;
    log_write(matters ? LOG_LEVEL_WARNING : LOG_LEVEL_DEBUG,
              "cannot lock the weights in memory (mlock: %s), so they may be swapped out; raise the limit with "
              "\"ulimit -l unlimited\" or LimitMEMLOCK=infinity",
              strerror(cause));
}
