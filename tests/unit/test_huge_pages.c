/* The store's huge pages, on a machine where one NUMA node has none to give. */
#include <errno.h>
#include <linux/mman.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#include "daemon/store/store.h"

#undef fail
#include <cmocka.h>

enum { SHARD_PAGES = 40, SHARD_BYTES = SHARD_PAGES * HUGE_PAGE_BYTES };

static const char *base;
static int fragmented_shard;
static int64_t collapsed[2]; /* pages, in each shard */

/* As the kernel's, it stops at the first page that it cannot have. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
int madvise(void *address, size_t size, int advice) {
    if (advice == MADV_HUGEPAGE) base = address;
    for (size_t at = 0; advice == MADV_COLLAPSE && at < size; at += HUGE_PAGE_BYTES) {
        int64_t shard = ((const char *)address + at - base) / SHARD_BYTES;
        errno = ENOMEM;
        if (shard == fragmented_shard) return -1;
        collapsed[shard]++;
    }
    return 0;
}

static void a_fragmented_node_leaves_the_other_its_huge_pages(void **state) {
    (void)state;
    struct shard_plan shards[] = {{.node = -1, .size = SHARD_BYTES},
                                  {.node = -1, .offset = SHARD_BYTES, .size = SHARD_BYTES}};
    struct plan plan = {.shards = 2, .shard = shards};
    struct error error;
    for (fragmented_shard = 0; fragmented_shard < 2; fragmented_shard++) {
        collapsed[0] = collapsed[1] = 0;
        struct store *store = store_create(&plan, 0, &error);
        assert_non_null(store);
        store_populate(store, 0, store->size);
        assert_int_equal(collapsed[1 - fragmented_shard], SHARD_PAGES);
        struct store *adopted = store_adopt(&plan, store->descriptor, store->size, store_is_huge(store), &error);
        assert_int_equal(collapsed[1 - fragmented_shard], 2 * SHARD_PAGES);
        store_destroy(adopted);
        store_destroy(store);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_fragmented_node_leaves_the_other_its_huge_pages)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
